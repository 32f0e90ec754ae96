"""A tombstone notes that a session was deleted, without its content. It keeps older events from coming back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from eventsink.disk.filesystem import make_dirs, read_file, replace_file
from eventsink.errors import storage_errors
from eventsink.events.base import now
from eventsink.events.values import format_time
from eventsink.storage.files.paths import SessionFolder


def write_tombstone(folder: SessionFolder, log_id: str | None, *, kept_usage: bool, is_masking: bool = False) -> None:
    """Add a line for this deletion, since an id can be used and deleted again. The caller holds the lock."""
    note = {"deleted_at": format_time(now()), "log_id": log_id, "kept_usage": kept_usage}
    line = json.dumps(note | {"masked": True} if is_masking else note)
    make_dirs(folder.fs, folder.tombstones.parent)
    replace_file(folder.fs, folder.tombstones, (read_file(folder.fs, folder.tombstones) or b"") + line.encode() + b"\n")


def deleted_at(folder: SessionFolder, log_id: str | None = None) -> datetime | None:
    """Return when this id, or the log with this `log_id`, was last deleted."""
    deletions = [*_deletions(folder, with_masked=log_id is not None)]
    return next((moment for each, moment in reversed(deletions) if log_id in (None, each)), None)


def deleted_logs(folder: SessionFolder) -> list[str]:
    """Return the `log_id` of each log that was deleted under this id, oldest first."""
    return list(dict.fromkeys(log_id for log_id, _ in _deletions(folder) if isinstance(log_id, str)))


def _deletions(folder: SessionFolder, *, with_masked: bool = True) -> Iterator[tuple[object, datetime]]:
    with storage_errors("read", folder.tombstones):
        lines = (read_file(folder.fs, folder.tombstones) or b"").splitlines()
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            note = json.loads(line)
            if with_masked or "masked" not in note:
                yield note["log_id"], datetime.fromisoformat(note["deleted_at"])
