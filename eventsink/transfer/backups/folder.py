"""This module does what a backup needs of its own folder beyond `Backend`. A backup is always files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from eventsink.disk.filesystem import FileSystem, make_dirs, read_file, remove_tree, rename, replace_file
from eventsink.disk.lines import chunks
from eventsink.errors import InvalidArgumentError, Location, StorageError, storage_errors
from eventsink.index.search.folder import IndexFolder
from eventsink.storage.backend import Backend
from eventsink.storage.chain import START
from eventsink.storage.files import packing
from eventsink.storage.files.backend import FileBackend, FileSession
from eventsink.storage.files.paths import Root, SessionFolder
from eventsink.storage.version import Version

_MARKER, _VERSIONS, _STAGING = "backup.json", ".backup", ".staging"
_HARMLESS_NAMES = ("lost+found", ".DS_Store", f".{_MARKER}")  # the last begins a marker that was not finished


class BackupFolder:
    """A backup folder is a root whose `backup.json` names the store that it is a copy of."""

    def __init__(self, path: Path, fs: FileSystem) -> None:
        self._root, self._fs = Root(path, fs), fs
        self.backend = FileBackend(self._root)

    @contextmanager
    def claimed_for(self, source: Backend) -> Iterator[None]:
        """Make this the backup of `source` or refuse, and keep other runs out until the block ends."""
        self._claim(source)
        with closing(self.backend.job_lock("backup")) as lock:
            if not lock.take():
                raise StorageError(f"Another backup is writing to {self._root.path}. Wait for it to finish.")
            yield

    def erase(self, key: str) -> None:
        """Remove all that is kept under a key. The meta goes first, so that what a crash leaves is sound."""
        folder = self._root.folder_by_key(key)
        with storage_errors("delete", folder.path):
            _remove(self._fs, folder.meta, self._root.pending / key, folder.write_lock, folder.waiter_lock)
            _remove(self._fs, folder.path)

    def erase_all_but_log(self, key: str) -> None:
        folder = self._root.folder_by_key(key)
        with storage_errors("delete", folder.path):
            paths = {folder.path / name for name in self._fs.list_dir(folder.path)}
            _remove(self._fs, *paths - {folder.log, folder.packed_log})
            _remove(self._fs, self._root.pending / key)

    def erase_caches(self) -> None:
        """Remove what reading the backup has left in it, and what else holds ids: the journal and temporary files."""
        cache = self._root.path / "cache"
        with IndexFolder(self.backend, self._root).locked(), storage_errors("delete", cache):
            _remove(self._fs, cache, self._root.journal)
            with suppress(FileNotFoundError):  # a run that was killed may have left a tombstone unfinished
                names = self._fs.list_dir(tombstones := self._root.tombstones)
                _remove(self._fs, *(tombstones / name for name in names if name.endswith(".tmp")))

    def write_tombstones(self, name: str, lines: list[bytes]) -> None:
        """Replace one file of tombstones. Without any lines, remove it."""
        with storage_errors("write", path := self._root.tombstones / f"{name}.jsonl"):
            if lines:
                make_dirs(self._fs, path.parent)
                replace_file(self._fs, path, b"\n".join(lines) + b"\n")
            else:
                _remove(self._fs, path)

    def _claim(self, source: Backend) -> None:
        path, location = self._root.path, source.location
        if isinstance(location, Path) and path.resolve().is_relative_to(location := location.resolve()):
            raise InvalidArgumentError(f"{path} is the store's own folder, or is inside it. Back up to another place.")
        with storage_errors("read", path):
            try:
                names = self._fs.list_dir(path)
            except FileNotFoundError:
                names = []
            except NotADirectoryError:
                raise InvalidArgumentError(f"{path} is not a folder. Name a new or empty one.") from None
        if _MARKER in names:
            self._check_owner(location)
        elif any(not name.startswith(_HARMLESS_NAMES) for name in names):
            raise InvalidArgumentError(f"{path} holds other things, and is not a backup. Name a new or empty folder.")
        elif isinstance(location, Path) and not location.exists():  # a mistyped root must not look backed up
            raise InvalidArgumentError(f"There is no store at {location}, so nothing was backed up. Check the root.")
        else:
            source.documents.version(_MARKER)  # a mistyped server raises here, before the folder is tied to it
            self.backend.documents.write(_MARKER, f"{_marker_for(location)}\n".encode())

    def _check_owner(self, location: Location) -> None:
        """Raise unless `backup.json` names this store. A person edits that file when the store has moved."""
        marker = self._root.path / _MARKER
        try:
            owner = str(json.loads(self.backend.documents.read(_MARKER) or b"")["source"])
        except (ValueError, LookupError, TypeError) as error:
            cause = f"is not valid JSON ({error})" if isinstance(error, ValueError) else 'has no "source"'
            raise InvalidArgumentError(
                f"{marker} {cause}. If this folder is the backup of {location}, write {_marker_for(location)} there."
            ) from None
        if owner != str(location) and not _is_same_folder(owner, location):
            raise InvalidArgumentError(
                f"{self._root.path} is the backup of {owner}, not of {location}. Name another folder, "
                f'or if that store has moved, correct "source" in {marker}.'
            )


class CopyFolder:
    """A copy folder holds the copy of one log. All its files are in the session's folder, so a deletion takes them."""

    def __init__(self, session: FileSession) -> None:
        self.session, self._folder, self._fs = session, session.folder, session.folder.fs

    def checked_versions(self) -> tuple[Version | None, Version | None]:
        """Return the versions that the original and the copy had when the copy was last found complete and sound."""
        with suppress(OSError, ValueError):
            original, copy = (read_file(self._fs, self._folder.path / _VERSIONS) or b"").decode().splitlines()
            return Version.parse(original), Version.parse(copy)
        return None, None

    def forget_check(self) -> None:
        with storage_errors("remove", path := self._folder.path / _VERSIONS):
            _remove(self._fs, path)

    def note_checked(self, original: Version | None) -> None:
        with storage_errors("write", path := self._folder.path / _VERSIONS):
            replace_file(self._fs, path, f"{original}\n{self.session.version()}\n".encode(), durable=False)

    def conflicting_copy(self, number: int) -> CopyFolder:
        """Return the conflicting copy with this number, which begins empty if it is the next one."""
        copy = FileSession(self._folder.conflict(number))
        return CopyFolder(copy if copy.exists() else self.session.add_conflicting_copy(self.session, START))

    @contextmanager
    def staged(self, parts: Iterable[bytes]) -> Iterator[FileSession]:
        """Write a whole log beside the copy, where it can be checked and then passed to `install`."""
        root = Root(self._folder.path / _STAGING, self._fs)
        staged = SessionFolder(root, self._folder.key, self._folder.session_id)
        try:
            with storage_errors("write", staged.log):
                make_dirs(self._fs, staged.path)
                packing.write_new_log(staged, parts)
                packing.install_new_log(staged)
            yield FileSession(staged)
        finally:
            with suppress(OSError):
                _remove(self._fs, root.path)

    def install(self, staged: FileSession) -> None:
        folder = self._folder
        with storage_errors("write", folder.log):
            packing.unpack(folder)  # so that one rename replaces the log
            _remove(self._fs, folder.checkpoint, folder.meta)
            rename(self._fs, staged.folder.log, folder.log)
            self._fs.sync_dir(folder.path)

    def set_log_aside(self) -> Path:
        """Copy the log to a file of its own, and return its path. The log stays, so that the session is never gone."""
        folder, number = self._folder, 1
        with storage_errors("write", folder.path), closing(packing.open_current(folder)) as log:
            while self._fs.stamp(path := folder.path / f"earlier-{number}.jsonl"):
                number += 1
            packing.write_new_log(folder, chunks(log, 0, log.stat()[0]))
            rename(self._fs, folder.new_log, path)
            self._fs.sync_dir(folder.path)
        return path


def _marker_for(location: Location) -> str:
    return json.dumps({"source": str(location)})


def _is_same_folder(name: str, location: Location) -> bool:
    """Return whether `name` is another spelling of a store's folder, as with `~` or a slash at its end."""
    with suppress(OSError, ValueError, RuntimeError):  # the last for an unknown `~user`
        path = Path(name).expanduser()
        return isinstance(location, Path) and path.is_absolute() and path.samefile(location)
    return False


def _remove(fs: FileSystem, *paths: Path) -> None:
    """Remove the files and folders that exist, each for good before the next."""
    for path in paths:
        with suppress(FileNotFoundError):
            remove_tree(fs, path)
            fs.sync_dir(path.parent)
