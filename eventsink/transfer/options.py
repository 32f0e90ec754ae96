"""This module defines the options of an import, and its result for one session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo

from eventsink.disk.filesystem import FileSystem, LocalFileSystem
from eventsink.events.codec import Redact
from eventsink.formats import format_named
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import BadLine


@dataclass(frozen=True)
class ImportOptions:
    """These options apply to every source of an import. `fs` is the file system that holds the sources.

    `own_importers` are those that the caller passed, which need not be installed.
    """

    tags: Mapping[str, str] = field(default_factory=dict)
    redact: Redact | None = None
    zone: tzinfo | None = None
    usage_only: bool = False
    fs: FileSystem = field(default_factory=LocalFileSystem)
    own_importers: Mapping[str, Importer] = field(default_factory=dict)

    def importer_of(self, source: Source) -> Importer:
        return self.own_importers.get(source.format) or format_named(source.format)


@dataclass
class MergeResult:
    """A merge result says what an import did to one session.

    Attributes:
        added: How many events were stored.
        withheld: How many events were kept out because the session had been deleted.
        was_unmasked: Whether the session already held something that `redact` would mask.
        bad_lines: The lines that were left out.
        errors: Why the sources could not be imported in full.
    """

    added: int = 0
    withheld: int = 0
    was_unmasked: bool = False
    bad_lines: list[BadLine] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def __add__(self, other: MergeResult) -> MergeResult:
        return MergeResult(**{name: value + getattr(other, name) for name, value in vars(self).items()})
