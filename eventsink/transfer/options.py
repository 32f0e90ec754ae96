"""How an import is to be done, and what came of it for one session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo

from eventsink.disk.filesystem import FileSystem, LocalFileSystem
from eventsink.events.codec import Redact
from eventsink.formats.common.reading import BadLine


@dataclass(frozen=True)
class ImportOptions:
    tags: Mapping[str, str] = field(default_factory=dict)
    redact: Redact | None = None
    zone: tzinfo | None = None
    usage_only: bool = False
    fs: FileSystem = field(default_factory=LocalFileSystem)


@dataclass
class MergeResult:
    """`withheld` counts the events that a deletion keeps out."""

    added: int = 0
    withheld: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def __add__(self, other: MergeResult) -> MergeResult:
        return MergeResult(**{name: value + getattr(other, name) for name, value in vars(self).items()})
