"""This module remembers which files have been imported, so that an unchanged file need not be read again."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from blake3 import blake3

from eventsink.formats.common.idle import is_idle
from eventsink.formats.common.importer import Source
from eventsink.storage.backend import Backend
from eventsink.storage.version import Version
from eventsink.transfer.options import ImportOptions

_VERSION = 3  # raise it when all importers learn to read more: every file is then read again
_SAVE_EVERY_SECONDS = 5
_SIZE_OF_A_PART = 100_000  # a guess at one session in a database, for showing progress
_DOCUMENT = "cache/imported.json"


class ImportCache:
    """The import cache holds a fingerprint of each imported source.

    It can be deleted, and an import then compares each source with its log. `has_assigned_payers` is false if an import
    stopped before `assign_payers` had finished, so that the next import runs it.
    """

    def __init__(self, backend: Backend, options: ImportOptions, document: str = _DOCUMENT) -> None:
        self._backend, self._options, self._document = backend, options, document
        self._entries: dict[str, list[str | int]] = {}
        self._saved_at = time.monotonic()
        self.has_assigned_payers = False
        with suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads(backend.documents.read(self._document) or b"{}")
            self._entries, self.has_assigned_payers = dict(saved["files"]), saved["settled"] is True

    def measure(self, sources: Sequence[Source], options: ImportOptions | None = None) -> tuple[str, int, int]:
        """Return a fingerprint of a session's files and of the import's options, their total size and latest time."""
        stamps = [self._options.fs.stamp(file) for source in sources for file in source.files + source.depends_on]
        versions = [(self._options.importer_of(source).version, source.revision) for source in sources]
        modified_ns = max((stamp[1] for stamp in stamps if stamp), default=0)
        if all(source.key and source.revision for source in sources):  # the file changes with its other sessions too
            stamps = []
        has_ended = bool(stamps) and is_idle(modified_ns / 1e9)
        state = repr((_settings(options or self._options), sources[0].session_id, versions, stamps, has_ended))
        size = sum(stamp[0] for stamp in stamps if stamp) or _SIZE_OF_A_PART
        return blake3(state.encode()).hexdigest(16), size, modified_ns

    def has(self, sources: Sequence[Source], fingerprint: str) -> bool:
        """Return whether these sources were imported with this fingerprint, and their log has not shrunk since."""
        match self._entries.get(_name_of(sources)):
            case [saved, int(size)] if saved == fingerprint:
                return self._log_size(sources[0]) >= size
        return False

    def knows(self, sources: Sequence[Source]) -> bool:
        """Return whether these sources were ever imported, however they have changed since."""
        return _name_of(sources) in self._entries

    def add(self, sources: Sequence[Source], fingerprint: str) -> None:
        """Note that the sources have been imported, and save the cache every few seconds."""
        self._entries[_name_of(sources)] = [fingerprint, self._log_size(sources[0])]
        if time.monotonic() > self._saved_at + _SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        """Write the cache. A failure is ignored, since it only makes the next import slower."""
        with suppress(OSError):
            saved = {"settled": self.has_assigned_payers, "files": self._entries}
            self._backend.documents.write(self._document, json.dumps(saved).encode(), durable=False)
        self._saved_at = time.monotonic()

    def _log_size(self, source: Source) -> int:
        return (self._backend.session(source.session_id).version() or Version()).size


def _settings(options: ImportOptions) -> tuple[object, ...]:
    redaction = [getattr(options.redact, "__qualname__", "")] if options.redact else []
    return _VERSION, sorted(options.tags.items()), options.usage_only, *redaction


def _name_of(sources: Sequence[Source]) -> str:
    """Return a digest of the first file's path, since the path may hold an id that is to be hidden."""
    return blake3(os.fsencode(sources[0].files[0]) + sources[0].key.encode(errors="replace")).hexdigest(16)
