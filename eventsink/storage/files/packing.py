"""This module turns `events.jsonl` into `events.jsonl.zst` and back, and says which of the two is the log.

The new form is synced and renamed into place before the old one is removed, so a crash can leave both. So can an older
eventsink or a copying program. If one begins with all of the other, the longer is the log. Otherwise they are two logs,
and the session counts as damaged until a repair separates them. All but `open_current` need the session's lock.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

from eventsink.disk.filesystem import File, make_dirs, rename, write_all
from eventsink.disk.lines import chunks
from eventsink.errors import DamagedLogError
from eventsink.storage.files.packed_file import Origin, PackedFile, packed_parts
from eventsink.storage.files.paths import TRIES_WHILE_PACKING, SessionFolder

TWO_LOGS = "events.jsonl and events.jsonl.zst hold different logs, as when an older eventsink writes a packed session"


def open_current(folder: SessionFolder) -> File | PackedFile:
    """Open the form that is the log. Raises `FileNotFoundError` if there is none, and `DamagedLogError` for two."""
    for _ in range(TRIES_WHILE_PACKING):
        with ExitStack() as opened:
            plain, packed = (_open(folder, path, opened) for path in (folder.log, folder.packed_log))
            current = PackedFile(packed) if packed else plain
            if plain and packed and current:
                if not _begin_alike(plain, current):
                    if plain.is_at(folder.log) and packed.is_at(folder.packed_log):
                        raise DamagedLogError(folder.log, 1, 0, TWO_LOGS)
                    continue
                current = plain if plain.stat()[0] >= max(current.stat()[0], 1) else current
                (packed if current is plain else plain).close()
            if current:
                opened.pop_all()
                return current
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(folder.log))


def settle(folder: SessionFolder) -> bool:
    """Remove the form that is not the log, if both are there. Returns whether the log is packed."""
    if folder.fs.stamp(folder.packed_log) is None:
        return False
    if folder.fs.stamp(folder.log) is None:
        return True
    with closing(open_current(folder)) as current:
        is_packed = isinstance(current, PackedFile)
    with closing(folder.fs.open(folder.packed_log if is_packed else folder.log, "overwrite")) as kept:
        kept.sync()
    folder.fs.sync_dir(folder.path)
    if is_packed:
        _remove(folder, folder.log)
    else:
        remove_packed(folder)
    return is_packed


def write_new_packed_log(
    folder: SessionFolder, source: Path, between_frames: Callable[[], object] = lambda: None
) -> None:
    """Write the packed form of the plain file `source`, and check it. If `between_frames` raises, nothing is left."""
    fs, temporary = folder.fs, folder.new_packed_log
    try:
        with closing(fs.open(source, "read")) as plain, closing(fs.open(temporary, "append")) as file:
            origin = Origin(*folder.root.status(source.relative_to(folder.root.path).as_posix()) or (0, 0))
            file.truncate(0)
            for part in packed_parts(plain, origin):
                between_frames()
                write_all(file, 0, part)
            if folder.root.is_local:
                with suppress(OSError):  # without it, caches check the log once more
                    os.utime(temporary, ns=(origin.modified_ns, origin.modified_ns))
            file.sync()
            packed = PackedFile(file)
            if packed.stat()[0] != plain.stat()[0] or not _begin_alike(plain, packed):
                raise OSError(errno.EIO, "the packed copy does not read back as the log")
    except BaseException:
        with suppress(OSError):
            fs.remove(temporary)
        raise


def install_new_packed_log(folder: SessionFolder, source: Path) -> None:
    rename(folder.fs, folder.new_packed_log, folder.packed_log)
    folder.fs.sync_dir(folder.path)
    _remove(folder, source)


def write_plain(folder: SessionFolder, packed: PackedFile) -> None:
    """Put the plain log beside the packed one, for `remove_packed` to follow."""
    try:
        write_new_log(folder, chunks(packed, 0, packed.stat()[0]))
        install_new_log(folder)
    except OSError:
        with suppress(OSError):
            folder.fs.remove(folder.new_log)
        raise


def unpack(folder: SessionFolder) -> None:
    """Make the log plain, if it is not."""
    if settle(folder):
        with closing(folder.fs.open(folder.packed_log, "read")) as file:
            write_plain(folder, PackedFile(file))
        remove_packed(folder)


def remove_packed(folder: SessionFolder) -> None:
    """Remove the packed form once the plain one is in place. A damaged one is kept, since more may be saved from it."""
    fs = folder.fs
    with closing(fs.open(folder.packed_log, "read")) as file:
        is_sound = PackedFile(file).is_sound()
    if is_sound:
        _remove(folder, folder.packed_log)
        return
    names = (folder.path / f"damaged-{number}.zst" for number in count(1))
    rename(fs, folder.packed_log, next(path for path in names if fs.stamp(path) is None))
    fs.sync_dir(folder.path)


def has_two_logs(folder: SessionFolder) -> bool:
    try:
        open_current(folder).close()
    except (DamagedLogError, FileNotFoundError) as error:
        return isinstance(error, DamagedLogError)
    return False


def move_second_log(folder: SessionFolder, copy: SessionFolder) -> None:
    """Make the plain log the conflicting copy `copy`, so that the packed one is the session's log again."""
    _remove(folder, folder.checkpoint, folder.meta)  # they may describe either
    make_dirs(folder.fs, copy.path)
    rename(folder.fs, folder.log, copy.log)
    folder.fs.sync_dir(copy.path)
    folder.fs.sync_dir(folder.path)


def write_new_log(folder: SessionFolder, parts: Iterable[bytes]) -> None:
    with closing(folder.fs.open(folder.new_log, "append")) as file:
        file.truncate(0)
        for part in parts:
            write_all(file, 0, part)
        file.sync()


def install_new_log(folder: SessionFolder) -> None:
    rename(folder.fs, folder.new_log, folder.log)
    folder.fs.sync_dir(folder.path)


def _open(folder: SessionFolder, path: Path, opened: ExitStack) -> File | None:
    try:
        return opened.enter_context(closing(folder.fs.open(path, "read")))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _begin_alike(plain: File, packed: File | PackedFile) -> bool:
    """Return whether the longer of the two begins with all of the shorter."""
    size = min(plain.stat()[0], packed.stat()[0])
    return all(a == b for a, b in zip(chunks(plain, 0, size), chunks(packed, 0, size), strict=False))


def _remove(folder: SessionFolder, *paths: Path) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            folder.fs.remove(path)
    folder.fs.sync_dir(folder.path)
