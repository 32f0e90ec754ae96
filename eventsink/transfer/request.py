"""This module holds what a caller asks of an import, so that the rounds of a watch can ask the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta, tzinfo

from eventsink.disk.filesystem import PathLike
from eventsink.events.codec import Redact
from eventsink.formats import format_named
from eventsink.formats.common.importer import Importer
from eventsink.index.scope import parse_zone
from eventsink.transfer.options import ImportOptions


@dataclass
class ImportRequest:
    """An import request holds the arguments of `import_sessions`, which describes them."""

    paths: PathLike | Iterable[PathLike] = ()
    _: KW_ONLY
    format: str | Importer | Iterable[str | Importer] | None = None
    tags: Mapping[str, str] | None = None
    usage_only: bool = False
    redact: Redact | None = None
    tz: str | tzinfo | None = None
    processes: int = 1
    mask_stored: bool = False
    pack: bool | timedelta = False

    def __post_init__(self) -> None:
        self._formats = [self.format] if isinstance(self.format, str | Importer) else list(self.format or ())

    @property
    def is_packing(self) -> bool:
        return bool(self.pack) or isinstance(self.pack, timedelta)

    def importers(self) -> list[Importer]:
        """Return the importers that were asked for. The list is empty if any will do."""
        return [format_named(each) if isinstance(each, str) else each for each in self._formats]

    def options(self) -> ImportOptions:
        """Return the options that apply to each source."""
        own = {each.name: each for each in self._formats if isinstance(each, Importer)}
        zone = parse_zone(self.tz) if self.tz else None
        return ImportOptions(dict(self.tags or {}), self.redact, zone, self.usage_only, own_importers=own)
