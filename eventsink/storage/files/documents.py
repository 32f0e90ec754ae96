"""The file backend keeps each document as a file."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path

from eventsink.disk.filesystem import make_dirs, names_in, read_file, replace_file
from eventsink.errors import StorageError, storage_error, storage_errors
from eventsink.storage.files.paths import Root
from eventsink.storage.version import Version


class FileDocuments:
    """This implements `Documents` on one folder."""

    def __init__(self, folder: Root) -> None:
        self._folder, self._fs = folder, folder.fs

    def location(self, name: str) -> Path:
        return self._folder.path / name

    def read(self, name: str) -> bytes | None:
        with storage_errors("read", path := self.location(name)):
            return read_file(self._fs, path)

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with storage_errors("write", path := self.location(name)):
            for tries_left in (2, 1, 0):
                try:
                    make_dirs(self._fs, path.parent)
                    replace_file(self._fs, path, data, durable=durable, suffix=f".{os.urandom(4).hex()}.tmp")
                    break
                except FileNotFoundError:  # another process removed the folder while it was empty
                    if not tries_left:
                        raise

    def remove(self, name: str) -> None:
        with storage_errors("remove", path := self.location(name)), suppress(FileNotFoundError):
            self._fs.remove(path)
        with suppress(OSError):  # it holds other documents
            self._fs.remove(path.parent)

    def names(self, folder: str = "") -> list[str]:
        try:
            return names_in(self._fs, self._folder.path / folder)
        except StorageError as error:
            if error.errno != errno.ENOTDIR:  # a stray file stands where the folder would
                raise
            return []

    def version(self, name: str) -> Version | None:
        try:
            status = self._folder.status(name)
        except OSError as error:
            raise storage_error("read", self.location(name), error) from error
        return status and Version(*status)
