"""The file backend keeps the tombstones of each session id in one file, under the key or its hidden one."""

from __future__ import annotations

from contextlib import closing
from datetime import datetime
from pathlib import Path

from eventsink.disk.filesystem import make_dirs, read_file, rename, replace_file, write_all
from eventsink.errors import storage_errors
from eventsink.storage import tombstones
from eventsink.storage.files.paths import SessionFolder


def write_tombstone(
    folder: SessionFolder, log_id: str | None, *, kept_usage: bool, is_masking: bool = False, reuse: Path | None = None
) -> None:
    """Add a line for this deletion, since an id can be used and deleted again. The caller holds the lock.

    The file `reuse` is overwritten and becomes the tombstone, which takes no free space.
    """
    fs, path = folder.fs, folder.hidden_tombstones if is_hidden(folder) else folder.tombstones
    line = tombstones.tombstone_line(log_id, kept_usage=kept_usage, is_masking=is_masking)
    lines = (read_file(fs, path) or b"") + line + b"\n"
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
    return tombstones.deleted_at(_lines(folder), log_id)


def deleted_logs(folder: SessionFolder) -> list[str]:
    return tombstones.deleted_logs(_lines(folder))


def _lines(folder: SessionFolder) -> list[bytes]:
    with storage_errors("read", folder.tombstones):
        return _read(folder).splitlines()


def _read(folder: SessionFolder) -> bytes:
    """Read the tombstones under both names, in the order that cannot miss a file which is being hidden."""
    newer, older = (read_file(folder.fs, path) or b"" for path in (folder.tombstones, folder.hidden_tombstones))
    return older + newer
