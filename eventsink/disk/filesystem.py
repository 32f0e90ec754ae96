"""This module has the few file operations that eventsink needs, so that tests can replace them or make them fail."""

from __future__ import annotations

import errno
import io
import os
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from eventsink.errors import storage_errors

PathLike = str | os.PathLike[str]
Mode = Literal["read", "append", "overwrite"]


class File(Protocol):
    """A file is open and unbuffered. Its failures are `OSError`s."""

    def read(self, offset: int, size: int) -> bytes: ...

    def write(self, offset: int, data: bytes) -> int:
        """Write, and return how many bytes were taken, which may be too few. In `append` mode they go to the end."""

    def stat(self) -> tuple[int, bool]:
        """Return the file's size, and whether it still has a name."""

    def is_at(self, path: Path) -> bool: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None: ...

    def try_lock(self) -> bool: ...

    def unlock(self) -> None: ...

    def close(self) -> None: ...


class FileSystem(Protocol):
    """A file system is what a store keeps its files on. Pass one as `EventStore(root, fs=...)`.

    Its failures are `OSError`s, and what it creates is private to the user.
    """

    def open(self, path: Path, mode: Mode) -> File:
        """Open the file at `path`. `mode` is `read`, `append` or `overwrite`, and only `append` creates the file."""

    def stamp(self, path: Path) -> tuple[int, int] | None:
        """Return the file's size and a number that changes when it is written, or None if `path` is missing."""

    def list_dir(self, path: Path) -> list[str]:
        """Return the names in the folder `path`, in any order."""

    def make_dir(self, path: Path) -> None:
        """Create the folder `path`, whose parent exists. Raises `FileExistsError` if it is there already."""

    def sync_dir(self, path: Path) -> None:
        """Make the names in the folder `path` survive a power cut."""

    def replace(self, source: Path, target: Path) -> None:
        """Rename `source` to `target` in one step, replacing any file that is there."""

    def remove(self, path: Path) -> None:
        """Remove the file or the empty folder at `path`."""


class LocalFile:
    def __init__(self, descriptor: int, mode: Mode) -> None:
        self._file = io.FileIO(descriptor, "r" if mode == "read" else "r+")
        self._appends = mode == "append"

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def write(self, offset: int, data: bytes) -> int:
        if not self._appends:
            self._file.seek(offset)
        return self._file.write(data)

    def stat(self) -> tuple[int, bool]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_nlink > 0

    def is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(self._identity, path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_open_only_here(self) -> bool:
        """Return whether it is certain that nobody else has the file open. Linux grants a write lease only then."""
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # an opener's SIGIO would end this process
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                return True
        return False

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def sync(self) -> None:
        _sync(self._file.fileno())

    def try_lock(self) -> bool:
        import filelock  # slow to import, and readers never need it

        return filelock.lock_descriptor(self._file.fileno(), blocking=False)

    def unlock(self) -> None:
        import filelock

        filelock.unlock_descriptor(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @cached_property
    def _identity(self) -> os.stat_result:
        return os.fstat(self._file.fileno())


@dataclass(frozen=True)
class LocalFileSystem:
    """This file system is the real disk."""

    def open(self, path: Path, mode: Mode) -> File:
        flags = {"read": os.O_RDONLY, "append": os.O_RDWR | os.O_APPEND | os.O_CREAT, "overwrite": os.O_RDWR}[mode]
        descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)
        try:
            return LocalFile(descriptor, mode)
        except OSError:
            os.close(descriptor)
            raise

    def stamp(self, path: Path) -> tuple[int, int] | None:
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size, status.st_mtime_ns

    def list_dir(self, path: Path) -> list[str]:
        return os.listdir(path)  # noqa: PTH208 - names, without building a Path for each

    def make_dir(self, path: Path) -> None:
        path.mkdir(0o700)

    def sync_dir(self, path: Path) -> None:
        if sys.platform != "win32":  # Windows cannot open a folder
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def replace(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()


@dataclass(frozen=True)
class Folder:
    """A folder is a path together with the file system that it is on."""

    path: Path
    fs: FileSystem

    @property
    def is_local(self) -> bool:
        """A local folder is on the real disk, so SQLite, tantivy and other processes can use it too."""
        return isinstance(self.fs, LocalFileSystem)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's cache
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        getattr(os, "fdatasync", os.fsync)(descriptor)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_all(file: File, offset: int, data: bytes) -> None:
    while data:
        written = file.write(offset, data)
        offset, data = offset + written, data[written:]


def read_file(fs: FileSystem, path: Path) -> bytes | None:
    try:
        with closing(fs.open(path, "read")) as file:
            return file.read(0, file.stat()[0])
    except FileNotFoundError:
        return None


def names_in(fs: FileSystem, folder: Path) -> list[str]:
    """List a folder in order, without its hidden files. One that is missing is empty."""
    with storage_errors("list", folder), suppress(FileNotFoundError):
        return sorted([name for name in fs.list_dir(folder) if name[0] != "."])
    return []


def remove_tree(fs: FileSystem, path: Path) -> None:
    try:
        fs.remove(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        for name in fs.list_dir(path):
            remove_tree(fs, path / name)
        fs.remove(path)


def make_dirs(fs: FileSystem, path: Path) -> None:
    """Create a folder and its missing parents, and sync the parents: every later session depends on them."""
    if fs.stamp(path) is None:
        make_dirs(fs, path.parent)
        with suppress(FileExistsError):
            fs.make_dir(path)
        fs.sync_dir(path.parent)


def replace_file(fs: FileSystem, path: Path, data: bytes, *, durable: bool = True, suffix: str = ".tmp") -> None:
    """Replace a file so that readers see the old content or the new.

    The caller either holds a lock that guards `path`, or gives the temporary file a `suffix` that nobody else uses.
    """
    temporary = path.with_name(f".{path.name.lstrip('.')}{suffix}")
    try:
        with closing(fs.open(temporary, "append")) as file:
            file.truncate(0)
            write_all(file, 0, data)
            if durable:
                file.sync()
        rename(fs, temporary, path)
    except OSError:
        with suppress(OSError):
            fs.remove(temporary)
        raise
    if durable:
        fs.sync_dir(path.parent)


def rename(fs: FileSystem, source: Path, target: Path) -> None:
    """Rename a file. Windows refuses while a reader has the target open, so this tries a few times."""
    for pause in (0.005, 0.02, 0.1):
        with suppress(PermissionError):
            return fs.replace(source, target)
        time.sleep(pause)
    return fs.replace(source, target)
