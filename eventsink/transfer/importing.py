"""Importing other programs' sessions."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import tzinfo
from pathlib import Path

from eventsink.errors import EventSinkError, InvalidArgumentError, NothingToImportError
from eventsink.events.codec import Redact
from eventsink.events.values import Json
from eventsink.formats import format_named, formats
from eventsink.formats._format import Source
from eventsink.formats._reading import BadLine
from eventsink.index.costs import parse_zone
from eventsink.log.paths import PathLike
from eventsink.store import EventStore
from eventsink.transfer.discovery import find_sources
from eventsink.transfer.ledger import Ledger
from eventsink.transfer.merge import ImportOptions, Merged, merge


@dataclass(frozen=True, slots=True)
class FailedImport:
    file: str
    error: str


@dataclass
class ImportReport:
    """Session ids by what became of them. `withheld` ones hold events from before they were deleted here."""

    imported: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    events: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)
    failed: list[FailedImport] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing was left behind, but for last lines that may still be being written."""
        return not self.failed and all(line.unfinished for line in self.bad_lines)

    def to_json(self) -> Json:
        return {"ok": self.ok} | asdict(self)

    def add(self, session_id: str, merged: Merged) -> None:
        (self.imported if merged.added else self.withheld if merged.withheld else self.unchanged).append(session_id)
        self.events += merged.added
        self.bad_lines += merged.bad_lines


def import_sessions(
    store: EventStore,
    paths: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    tags: Mapping[str, str] | None = None,
    redact: Redact | None = None,
    tz: str | tzinfo | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ImportReport:
    """Add whatever is new in the transcripts at or under `paths`, which are only read.

    `tz` is assumed for times that have no zone; by default it is this machine's. `progress` counts bytes.
    """
    options = ImportOptions(dict(tags or {}), redact, parse_zone(tz) if tz else None)
    report, ledger = ImportReport(), Ledger(store.layout, options)
    work = []
    for sources in _find(paths, format, report):
        fingerprint, size = ledger.measure(sources)
        if ledger.has(sources, fingerprint):
            report.unchanged.append(sources[0].session_id)
        else:
            work.append((sources, fingerprint, size))
    done, total = 0, sum(size for _, _, size in work)
    try:
        for sources, fingerprint, size in work:
            try:
                merged = _import_one(store, sources, options)
            except EventSinkError as error:
                report.failed.append(FailedImport(str(sources[0].files[0]), str(error)))
            else:
                report.add(sources[0].session_id, merged)
                ledger.add(sources, fingerprint)
            done += size
            if progress:
                progress(done, total)
    finally:
        ledger.save()
    return report


def _find(paths: PathLike | Iterable[PathLike], format: str | None, report: ImportReport) -> list[list[Source]]:
    """The sources of each session."""
    wanted = [format_named(format)] if format else list(formats().values())
    places = [
        Path(path).expanduser().resolve() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
    if not places:
        raise InvalidArgumentError("Say what to import: a file or a folder.")
    failures: list[OSError] = []
    sessions: defaultdict[str, list[Source]] = defaultdict(list)
    for source in find_sources(places, wanted, failures):
        sessions[source.session_id].append(source)
    report.failed += [FailedImport(str(error.filename), f"It cannot be read: {error.strerror}.") for error in failures]
    if not sessions and not failures:
        raise NothingToImportError(
            f"No transcripts in {', '.join(map(str, places))}. Looked at the content of each .jsonl and .json file "
            f"for these formats: {', '.join(each.name for each in wanted)}."
        )
    return list(sessions.values())


def _import_one(store: EventStore, sources: Sequence[Source], options: ImportOptions) -> Merged:
    session_id, total = sources[0].session_id, Merged()
    try:
        with store.writers.borrow(session_id) as engine:
            for source in sources:
                total += merge(engine, source, options)
            engine.flush()
    finally:
        store.writers.release(session_id)
    return total
