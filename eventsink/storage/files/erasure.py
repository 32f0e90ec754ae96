"""This module erases a session's files. The caller holds the session's lock."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eventsink.disk.filesystem import is_disk_full, remove_tree
from eventsink.errors import StorageError
from eventsink.storage.files import journal, packing
from eventsink.storage.files.paths import SessionFolder
from eventsink.storage.files.tombstones import write_tombstone


def delete(folder: SessionFolder, log_id: str | None) -> None:
    """Remove the folder. The tombstone comes first, so that a crash half way leaves a session to delete again."""
    _write_tombstone_on_any_disk(folder, log_id)
    _remove_all_but(folder, folder.log, folder.packed_log)
    with journal.changing_folder(folder):
        remove_tree(folder.fs, folder.path)
    folder.fs.sync_dir(folder.root.sessions)


@contextmanager
def replacing(folder: SessionFolder) -> Iterator[None]:
    """Remove the new log if the block fails, and say what helps if the disk is full."""
    try:
        yield
    except OSError as error:
        with suppress(OSError):
            folder.fs.remove(folder.new_log)
        if not is_disk_full(error):
            raise
        full = StorageError(
            f"Cannot delete the text of {folder.path}: the disk has no room for the log that replaces it, so the log "
            "is unchanged. Free some space, or delete a session with its usage, which needs none."
        )
        full.errno = error.errno
        raise full from error


def prepare_replacement(folder: SessionFolder, lines: Iterable[bytes]) -> None:
    """Remove everything but the log and its meta, and write the new log beside the old one."""
    _remove_all_but(folder, folder.log, folder.packed_log, folder.meta)
    packing.write_new_log(folder, lines)
    if folder.fs.stamp(folder.packed_log):  # the new log takes the same form, so that one rename erases the old
        packing.write_new_packed_log(folder, folder.new_log)


def replace_log(folder: SessionFolder, log_id: str | None, *, is_masking: bool) -> None:
    write_tombstone(folder, log_id, kept_usage=True, is_masking=is_masking)
    with suppress(FileNotFoundError):
        folder.fs.remove(folder.meta)
    folder.fs.sync_dir(folder.path)
    if folder.fs.stamp(folder.packed_log):
        packing.install_new_packed_log(folder, folder.new_log)
    else:
        packing.install_new_log(folder)


def _write_tombstone_on_any_disk(folder: SessionFolder, log_id: str | None) -> None:
    """Write the tombstone while the log is still whole. On a full disk, the files beside the log make room for it."""
    if _fits(folder, log_id):
        return
    _remove_all_but(folder, folder.log, folder.packed_log, folder.meta)
    with suppress(FileNotFoundError):
        folder.fs.remove(folder.root.journal)
    if not _fits(folder, log_id):  # another program took the space
        write_tombstone(folder, log_id, kept_usage=False, reuse=folder.meta if folder.fs.stamp(folder.meta) else None)


def _fits(folder: SessionFolder, log_id: str | None) -> bool:
    """Write the tombstone, and return whether the disk had room for it."""
    try:
        write_tombstone(folder, log_id, kept_usage=False)
    except OSError as error:
        if not is_disk_full(error):
            raise
        return False
    return True


def _remove_all_but(folder: SessionFolder, *kept: Path) -> None:
    for name in folder.fs.list_dir(folder.path):
        if (path := folder.path / name) not in kept:
            remove_tree(folder.fs, path)
    folder.fs.sync_dir(folder.path)
    with suppress(FileNotFoundError):
        remove_tree(folder.fs, folder.root.pending / folder.key)
