"""This module reads ahead, so that `show` can print each result beside its call in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from eventsink import events as ev
from eventsink.projections.tool_runs import ToolRun
from eventsink.storage.chain import Record
from eventsink.transcript.entries import EntryReader, TranscriptEntry, is_summary

_MAX_RECORDS, _MAX_BYTES = 1000, 8 * 1024 * 1024  # how far it reads ahead


@dataclass(slots=True)
class PlacedEntry:
    """A placed entry is an entry together with what is known of the records after it.

    Attributes:
        followers: For each call that it makes, the approvals and the result that are printed with that call.
        summary: For a compaction, its summary.
        is_moved: Whether it is such a follower or summary, and so is not printed in its own place.
        sees_the_end: Whether all the later records were read. It is None if there was no looking ahead.
    """

    entry: TranscriptEntry
    followers: dict[ToolRun, list[TranscriptEntry]] = field(default_factory=dict)
    summary: ev.Message | None = None
    is_moved: bool = False
    sees_the_end: bool | None = None


def looking_ahead(records: Iterable[Record], reader: EntryReader) -> Iterator[PlacedEntry]:
    """Yield the records' entries in order, with results and approvals moved up to their calls.

    Nothing moves past a prompt, an interrupt, a compaction or a subagent's first message.
    """
    held: deque[tuple[PlacedEntry, int]] = deque()
    open_calls: dict[ToolRun, list[TranscriptEntry]] = {}  # those that a result may still move up to
    lanes: set[str | None] = set()
    size, turn = 0, None
    compaction: PlacedEntry | None = None  # the latest, while it is held
    try:
        for record in records:
            entry = reader.read(record)
            event, placed = entry.event, PlacedEntry(entry)
            if isinstance(event, ev.Message):
                if entry.turn != turn or event.agent_id not in lanes:
                    open_calls.clear()
                lanes.add(event.agent_id)
                turn, placed.followers = entry.turn, {run: [] for run in entry.runs}
                open_calls |= placed.followers
                if compaction:
                    _join_summary(compaction, placed)
            elif isinstance(event, ev.Interrupt | ev.CompactionBoundary):
                open_calls.clear()
                if isinstance(event, ev.CompactionBoundary):
                    compaction = placed
                    for earlier, _ in held:
                        _join_summary(compaction, earlier)
            elif isinstance(event, ev.ToolResult | ev.Approval) and entry.runs and entry.runs[0] in open_calls:
                take = open_calls.pop if isinstance(event, ev.ToolResult) else open_calls.__getitem__
                take(entry.runs[0]).append(entry)
                placed.is_moved = True
            held.append((placed, len(record.line)))
            size += len(record.line)
            # The last record always stays, so that even a huge call can be joined to the result that comes next.
            while len(held) > 1 and (len(held) > _MAX_RECORDS or size > _MAX_BYTES):
                placed, length = held.popleft()
                size, placed.sees_the_end = size - length, False
                compaction = None if placed is compaction else compaction
                for run in placed.followers:
                    open_calls.pop(run, None)
                yield placed
    except Exception:  # what stands before damage is still worth seeing
        yield from (placed for placed, _ in held)
        raise
    for placed, _ in held:
        placed.sees_the_end = True
        yield placed


def _join_summary(compaction: PlacedEntry, other: PlacedEntry) -> None:
    boundary, message = compaction.entry.event, other.entry.event
    if not isinstance(boundary, ev.CompactionBoundary) or not isinstance(message, ev.Message):
        return
    if not compaction.summary and other.entry.turn == compaction.entry.turn and is_summary(message, boundary):
        compaction.summary, other.is_moved = message, True
