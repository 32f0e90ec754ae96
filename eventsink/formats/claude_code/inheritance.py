"""Which lines of a fork are copies of its parent's."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import ClaudeEntry
from eventsink.formats.common.fields import name_or_none


def named_parent(entry: Json, session_id: str) -> str | None:
    """The session that a copy says it came from."""
    origin = entry["forkedFrom"] if type(entry.get("forkedFrom")) is dict else entry
    parent = origin.get("sessionId")
    return None if parent == session_id else name_or_none(parent)


def mark_older_copies(entries: Iterator[ClaudeEntry]) -> Iterator[ClaudeEntry]:
    """Some versions name no parent. Their copies come first, and are older than the bookkeeping above them.

    A prompt may be a moment older than that too, so only a run that holds a reply or a summary counts as copied.
    """
    opened_at = None
    pending: list[ClaudeEntry] = []
    is_copied = False
    for entry in entries:
        value, ts = entry.line.value, entry.shared.get("ts")
        if "uuid" not in value:
            opened_at = opened_at or ts
        elif not (ts and opened_at and ts < opened_at):
            pending.append(entry)
            break
        is_copied = is_copied or value.get("type") == "assistant" or bool(value.get("isCompactSummary"))
        pending.append(entry)
        if is_copied:
            yield from map(_as_copy, pending)
            pending = []
    yield from pending
    yield from entries


def _as_copy(entry: ClaudeEntry) -> ClaudeEntry:
    if "uuid" in entry.line.value:
        entry.shared["inherited"] = True
    return entry
