"""A tombstone is a line that notes a deletion, without the content. It keeps older events from coming back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from eventsink.events.base import now
from eventsink.events.values import format_time


def tombstone_line(log_id: str | None, *, kept_usage: bool, is_masking: bool = False) -> bytes:
    note = {"deleted_at": format_time(now()), "log_id": log_id, "kept_usage": kept_usage}
    return json.dumps(note | {"masked": True} if is_masking else note).encode()


def deleted_at(lines: Iterable[bytes], log_id: str | None = None) -> datetime | None:
    """Return when the id that has these tombstones, or its log with this `log_id`, was last deleted."""
    deletions = [*_deletions(lines, with_masked=log_id is not None)]
    return next((moment for each, moment in reversed(deletions) if log_id in (None, each)), None)


def deleted_logs(lines: Iterable[bytes]) -> list[str]:
    """Return the `log_id` of each log that these tombstones name, oldest first."""
    return list(dict.fromkeys(log_id for log_id, _ in _deletions(lines) if isinstance(log_id, str)))


def _deletions(lines: Iterable[bytes], *, with_masked: bool = True) -> Iterator[tuple[object, datetime]]:
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            note = json.loads(line)
            if with_masked or "masked" not in note:
                yield note["log_id"], datetime.fromisoformat(note["deleted_at"])
