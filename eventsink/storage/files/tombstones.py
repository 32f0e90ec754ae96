"""A tombstone notes that a session was deleted, without its content. It keeps older events from coming back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from eventsink.disk.filesystem import make_dirs, read_file, rename, replace_file, write_all
from eventsink.errors import storage_errors
from eventsink.events.base import now
from eventsink.events.values import format_time
from eventsink.storage.files.paths import SessionFolder


def write_tombstone(
    folder: SessionFolder, log_id: str | None, *, kept_usage: bool, is_masking: bool = False, reuse: Path | None = None
) -> None:
    """Add a line for this deletion, since an id can be used and deleted again. The caller holds the lock.

    The file `reuse` is overwritten and becomes the tombstone, which takes no free space.
    """
    fs, path = folder.fs, folder.hidden_tombstones if is_hidden(folder) else folder.tombstones
    note = {"deleted_at": format_time(now()), "log_id": log_id, "kept_usage": kept_usage}
    line = json.dumps(note | {"masked": True} if is_masking else note)
    lines = (read_file(fs, path) or b"") + line.encode() + b"\n"
    make_dirs(fs, path.parent)
    if reuse is None:
        replace_file(fs, path, lines)
        return
    with closing(fs.open(reuse, "overwrite")) as file:
        write_all(file, 0, lines)
        file.truncate(len(lines))
        file.sync()
    rename(fs, reuse, path)
    fs.sync_dir(path.parent)


def hide(folder: SessionFolder) -> None:
    """Give the tombstones their hidden name, which later ones keep. The caller holds the lock."""
    fs = folder.fs
    if fs.stamp(folder.tombstones) is None:
        return
    if is_hidden(folder):  # an older process has deleted the id again
        replace_file(fs, folder.hidden_tombstones, _read(folder))
        fs.remove(folder.tombstones)
    else:
        rename(fs, folder.tombstones, folder.hidden_tombstones)
    fs.sync_dir(folder.root.tombstones)


def is_hidden(folder: SessionFolder) -> bool:
    return folder.fs.stamp(folder.hidden_tombstones) is not None


def deleted_at(folder: SessionFolder, log_id: str | None = None) -> datetime | None:
    """Return when this id, or the log with this `log_id`, was last deleted."""
    deletions = [*_deletions(folder, with_masked=log_id is not None)]
    return next((moment for each, moment in reversed(deletions) if log_id in (None, each)), None)


def deleted_logs(folder: SessionFolder) -> list[str]:
    """Return the `log_id` of each log that was deleted under this id, oldest first."""
    return list(dict.fromkeys(log_id for log_id, _ in _deletions(folder) if isinstance(log_id, str)))


def _deletions(folder: SessionFolder, *, with_masked: bool = True) -> Iterator[tuple[object, datetime]]:
    with storage_errors("read", folder.tombstones):
        lines = _read(folder).splitlines()
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            note = json.loads(line)
            if with_masked or "masked" not in note:
                yield note["log_id"], datetime.fromisoformat(note["deleted_at"])


def _read(folder: SessionFolder) -> bytes:
    """Read the tombstones under both names, in the order that cannot miss a file which is being hidden."""
    newer, older = (read_file(folder.fs, path) or b"" for path in (folder.tombstones, folder.hidden_tombstones))
    return older + newer
