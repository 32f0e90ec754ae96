"""This module runs an import: it finds the sources, merges those that have changed, and assigns shared responses."""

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
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import BadLine
from eventsink.index.scope import parse_zone
from eventsink.retention import Removal, remove_sessions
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
    """This names a `file` that could not be imported in full, and gives the `error`."""

    file: str
    error: str


@dataclass
class ImportReport:
    """An import report says what an import added and what it had to leave out.

    Attributes:
        imported: The ids of the sessions that gained events.
        unchanged: The ids of the sessions that had nothing new.
        withheld: The ids of the sessions that gained nothing because their events date from before they were deleted.
        events: How many events were added.
        bad_lines: The lines that were left out, each with its `file`, `line` and `reason`.
        failed: The files that could not be imported in full, each with its `file` and `error`.
        unmasked: The ids of the sessions that still hold secrets from before, which `redact` would have masked.
        masked: The ids of the sessions in which `mask_stored` has masked such secrets.
    """

    imported: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    events: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)
    failed: list[FailedImport] = field(default_factory=list)
    unmasked: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """This is true if nothing was left out, apart from last lines that a program may still be writing."""
        return not self.failed and all(line.unfinished for line in self.bad_lines)

    def to_json(self) -> Json:
        """Return the report as a dict of JSON values, including `ok`."""
        return {"ok": self.ok} | asdict(self)

    def add(self, session_id: str, merged: MergeResult) -> None:
        """Add `merged`, the result of importing the session `session_id`, to this report."""
        (self.imported if merged.added else self.withheld if merged.withheld else self.unchanged).append(session_id)
        self.events += merged.added
        self.unmasked += [session_id] if merged.was_unmasked else []
        self.bad_lines += merged.bad_lines


def import_sessions(
    store: EventStore,
    paths: PathLike | Iterable[PathLike] = (),
    *,
    format: str | Importer | None = None,
    tags: Mapping[str, str] | None = None,
    usage_only: bool = False,
    redact: Redact | None = None,
    tz: str | tzinfo | None = None,
    processes: int = 1,
    progress: Progress | None = None,
    mask_stored: bool = False,
) -> ImportReport:
    """Import other programs' transcripts, or another root, adding only what the store does not have yet.

    The sources are only read. A bad line or an unreadable file is listed in the report, and the rest is imported.

    Args:
        store: The store to import into.
        paths: Files, or folders to search. Without any, the usual folder of `format` is searched.
        format: The only format to look for, by name or as an `Importer`. By default each file's is detected.
        tags: Tags to give every imported session.
        usage_only: Whether to import only tokens, times and session details, and no text.
        redact: A function that masks secrets before events are stored, such as `redact_secrets`.
        tz: The time zone assumed for times that have none. The default is this machine's.
        processes: The most processes to use. With more than one, `redact` must be a module-level function, and a script
            needs a `__main__` guard.
        progress: A function that is called with the bytes done so far and the bytes in all.
        mask_stored: Whether to apply `redact` also to what these sessions hold already. That replaces their logs.

    Raises:
        NothingToImportError: No transcript was found.
        InvalidArgumentError: A path, the format or the time zone does not exist, or neither a path nor a usual folder
            was given.
    """
    if mask_stored and not redact:
        raise InvalidArgumentError("Masking what is stored needs redaction. Pass --redact, or `redact=`, as well.")
    importer = format_named(format) if isinstance(format, str) else format
    own = format if isinstance(format, Importer) else None
    options = ImportOptions(dict(tags or {}), redact, parse_zone(tz) if tz else None, usage_only, own_importer=own)
    backend = store.internals.backend
    report, cache = ImportReport(), ImportCache(backend, options)
    jobs = []
    for sources in _find(store, _places_to_search(paths, importer), importer, report):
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
    if mask_stored:
        masking = remove_sessions(store.internals, report.unmasked, Removal(mask=redact))
        report.masked, report.unmasked = masking.deleted, list(masking.failed)
        report.failed += [
            FailedImport(str(backend.session(each).log_location), str(e)) for each, e in masking.failed.items()
        ]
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
    in_processes = count > 1 and not options.own_importer and (backend.folder is None or backend.folder.is_local)
    outcomes = (
        run_in_processes(backend.location, jobs, options, count) if in_processes else run_here(store, jobs, options)
    )
    with closing(outcomes):
        for (sources, fingerprint, size), result in outcomes:
            report.failed += [FailedImport(str(sources[0].files[0]), error) for error in result.errors]
            if result.added or not result.errors:
                report.add(sources[0].session_id, result)
            if not (result.errors or result.was_unmasked):
                cache.add(sources, fingerprint)
            done += size
            if progress:
                progress(done, total)


def _places_to_search(paths: PathLike | Iterable[PathLike], importer: Importer | None) -> list[Path]:
    places = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not places:
        if not (importer and (usual := importer.usual_places())):
            known = ", ".join(each.name for each in formats().values() if each.usual_places())
            raise InvalidArgumentError(f"Say what to import: a path, or a format that has a usual folder ({known}).")
        if not (places := [place for place in usual if place.exists()]):
            raise NothingToImportError(f"There is no {usual[0]}, where {importer.name} usually keeps its transcripts.")
    return [place.expanduser().resolve() for place in places]


def _find(store: EventStore, places: list[Path], importer: Importer | None, report: ImportReport) -> list[list[Source]]:
    """Return the sources grouped by session, and add unreadable files to `report`."""
    wanted = [importer] if importer else list(formats().values())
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
