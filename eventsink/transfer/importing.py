"""Importing other programs' sessions."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import tzinfo
from pathlib import Path

from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError, NothingToImportError
from eventsink.events.codec import Redact
from eventsink.events.values import Json
from eventsink.formats import format_named, formats
from eventsink.formats.common.format import Source
from eventsink.formats.common.reading import BadLine
from eventsink.index.scope import parse_zone
from eventsink.session.backends import sessions_folder
from eventsink.store import EventStore
from eventsink.transfer.discovery import find_sources
from eventsink.transfer.import_cache import ImportCache
from eventsink.transfer.options import ImportOptions, MergeResult
from eventsink.transfer.shared_responses import assign_payers
from eventsink.transfer.workers import ImportJob, run_here, run_in_processes

_BYTES_WORTH_A_PROCESS = 8 * 1024 * 1024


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

    def add(self, session_id: str, merged: MergeResult) -> None:
        (self.imported if merged.added else self.withheld if merged.withheld else self.unchanged).append(session_id)
        self.events += merged.added
        self.bad_lines += merged.bad_lines


def import_sessions(
    store: EventStore,
    paths: PathLike | Iterable[PathLike] = (),
    *,
    format: str | None = None,
    tags: Mapping[str, str] | None = None,
    usage_only: bool = False,
    redact: Redact | None = None,
    tz: str | tzinfo | None = None,
    processes: int = 1,
    progress: Progress | None = None,
) -> ImportReport:
    """Add whatever is new in the transcripts at or under `paths`, or else in the usual folder of `format`.

    Sources are only read. `tz` is assumed for times that have no zone; by default it is this machine's. `progress`
    counts bytes. With more `processes`, `redact` must be a module's function, and a script needs a `__main__` guard.
    """
    options = ImportOptions(dict(tags or {}), redact, parse_zone(tz) if tz else None, usage_only)
    backend = store.internals.backend
    report, cache = ImportReport(), ImportCache(backend, options)
    jobs = []
    for sources in _find(store, _places_to_search(paths, format), format, report):
        job = ImportJob(sources, *cache.measure(sources))
        if cache.has(sources, job.fingerprint):
            report.unchanged.append(sources[0].session_id)
        else:
            jobs.append(job)
    if jobs or (report.unchanged and not cache.has_assigned_payers):
        cache.has_assigned_payers = False
        try:
            _run(store, jobs, options, processes, report, cache, progress)
            failures = list(assign_payers(store))
            report.failed += [FailedImport(str(backend.session(each).log_location), str(e)) for each, e in failures]
            cache.has_assigned_payers = not failures
        finally:
            cache.save()
    return report


def _run(
    store: EventStore,
    jobs: Sequence[ImportJob],
    options: ImportOptions,
    processes: int,
    report: ImportReport,
    cache: ImportCache,
    progress: Progress | None,
) -> None:
    done, total = 0, sum(job.size for job in jobs)
    count = min(processes, len(jobs), total // _BYTES_WORTH_A_PROCESS)
    backend = store.internals.backend
    in_processes = count > 1 and (backend.folder is None or backend.folder.is_local)
    outcomes = (
        run_in_processes(backend.location, jobs, options, count) if in_processes else run_here(store, jobs, options)
    )
    with closing(outcomes):
        for (sources, fingerprint, size), result in outcomes:
            report.failed += [FailedImport(str(sources[0].files[0]), error) for error in result.errors]
            if result.added or not result.errors:
                report.add(sources[0].session_id, result)
            if not result.errors:
                cache.add(sources, fingerprint)
            done += size
            if progress:
                progress(done, total)


def _places_to_search(paths: PathLike | Iterable[PathLike], format: str | None) -> list[Path]:
    places = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not places:
        if not (format and (usual_folder := format_named(format).usual_folder)):
            known = ", ".join(each.name for each in formats().values() if each.usual_folder)
            raise InvalidArgumentError(f"Say what to import: a path, or a format that has a usual folder ({known}).")
        if not (places := [usual_folder()])[0].is_dir():
            raise NothingToImportError(f"There is no {places[0]}, where {format} usually keeps its transcripts.")
    return [place.expanduser().resolve() for place in places]


def _find(store: EventStore, places: list[Path], format: str | None, report: ImportReport) -> list[list[Source]]:
    """The sources of each session."""
    wanted = [format_named(format)] if format else list(formats().values())
    failures: list[OSError] = []
    sessions: defaultdict[str, list[Source]] = defaultdict(list)
    for source in find_sources(places, wanted, failures, leave_out=sessions_folder(store.internals.backend)):
        sessions[source.session_id].append(source)
    report.failed += [FailedImport(str(error.filename), f"It cannot be read: {error.strerror}.") for error in failures]
    if not sessions and not failures:
        raise NothingToImportError(
            f"No transcripts in {', '.join(map(str, places))}. Looked at the content of each .jsonl and .json file "
            f"for these formats: {', '.join(each.name for each in wanted)}. A transcript has one JSON object a "
            "line, ending in LF or CRLF."
        )
    return list(sessions.values())
