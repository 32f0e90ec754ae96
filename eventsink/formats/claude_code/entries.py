"""This module merges the lines of a session's files into one stream, and gives each its time and its lane."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from eventsink.events.values import Json, format_time
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.reading import MALFORMED, SourceLine, SourceReader

AGENT_META = "agent-meta"  # the type given to what a subagent's `.meta.json` holds


class ClaudeEntry(NamedTuple):
    """An entry is one line of a transcript. `shared` holds the fields that all of the line's events get."""

    line: SourceLine
    shared: Json


def time_of(text: Any, reader: SourceReader) -> str | None:
    """Return a timestamp as records store it, or None if it is unusable. A line without a time is still imported."""
    try:
        if len(text) == 24 and text[10::13] == "TZ" and text[19] == "." and datetime.fromisoformat(text).year > 1969:
            return f"{text[:23]}000Z" if text < "9999" else None
        return format_time(reader.time(text))
    except (*MALFORMED, OSError):
        return None


def main_entries(path: Path, reader: SourceReader, lanes: dict[Any, str | None]) -> Iterator[ClaudeEntry]:
    """Yield the entries of a session's main file.

    Version 1.0 writes subagents into this file too, each as its own chain of parent uuids. Each chain becomes a lane,
    and `lanes` collects the lane of each such line's uuid.
    """
    for line in reader.lines(path):
        value, shared = line.value, _timed(line, reader)
        if value.get("isSidechain"):
            uuid, parent = name_or_none(value.get("uuid")), name_or_none(value.get("parentUuid"))
            lanes[uuid] = name_or_none(value.get("agentId")) or (parent and lanes.get(parent)) or uuid
            shared["agent_id"] = lanes[uuid] or "sidechain"
        yield ClaudeEntry(line, shared)


def lane_named(file_stem: str) -> str:
    """Return the id of the lane for a subagent's file."""
    return file_stem.removeprefix("agent-") or file_stem


def subagent_entries(path: Path, reader: SourceReader) -> Iterator[ClaudeEntry]:
    """Yield the entries of a subagent's file, starting with one for its `.meta.json` if it has one."""
    stem = path.name.split(".")[0]
    lane: Json = {"agent_id": lane_named(stem)}
    about = reader.document(path.with_name(f"{stem}.meta.json"))
    if about and (agent := name_or_none(about.value.get("agentType"))):
        lane["agent"] = agent
    if reader.has_begun(path):
        about = None
    for line in reader.lines(path):
        shared = _timed(line, reader) | lane
        if agent_id := name_or_none(line.value.get("agentId")):
            shared["agent_id"] = agent_id
        if about:
            yield ClaudeEntry(about._replace(value={"type": AGENT_META} | about.value), shared.copy())
            about = None
        yield ClaudeEntry(line, shared)


def interleaved(main: Iterator[ClaudeEntry], subagents: Sequence[Path], reader: SourceReader) -> Iterator[ClaudeEntry]:
    """Merge the main entries and the subagents' by time, keeping the order within each file.

    A subagent's file is open only from its first line to its last.
    """
    if not subagents:
        yield from main
        return
    queue: list[tuple[str, int, ClaudeEntry | None, Iterator[ClaudeEntry]]] = [("", 0, None, main)]
    for number, path in enumerate(subagents, 1):
        queue.append((_first_time(path, reader), number, None, subagent_entries(path, reader)))
    heapq.heapify(queue)
    while queue:
        ts, number, entry, rest = heapq.heappop(queue)
        if entry:
            yield entry
        if entry := next(rest, None):
            heapq.heappush(queue, (entry.shared.get("ts", ts), number, entry, rest))


def _timed(line: SourceLine, reader: SourceReader) -> Json:
    ts = time_of(line.value.get("timestamp"), reader)
    return {"ts": ts} if ts else {}


def _first_time(path: Path, reader: SourceReader) -> str:
    times = (time_of(line.value.get("timestamp"), reader) for line in SourceReader(reader.fs).lines(path))
    return next(filter(None, times), "")
