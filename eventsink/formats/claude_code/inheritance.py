"""This module finds the lines of a fork that are copies of its parent's."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import ClaudeEntry
from eventsink.formats.common.fields import name_or_none


def named_parent(entry: Json, session_id: str) -> str | None:
    """Return the session that an entry says it was copied from, or None if it is this session's own."""
    origin = entry["forkedFrom"] if type(entry.get("forkedFrom")) is dict else entry
    parent = origin.get("sessionId")
    return None if parent == session_id else name_or_none(parent)


def mark_older_copies(entries: Iterator[ClaudeEntry]) -> Iterator[ClaudeEntry]:
    """Yield the entries, and mark as inherited the copies that do not name their parent.

    Such copies come at the start of the file, and are older than the bookkeeping lines above them. The session's own
    first prompt can be slightly older too, so older lines count as copies only if a reply or a summary is among them.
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
