"""This module runs an import: it finds the sources, merges those that have changed, and assigns shared responses."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta, tzinfo
from pathlib import Path

from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import Redact
from eventsink.events.values import Json
from eventsink.formats import eventsink_root
from eventsink.formats.common.database import reusing_connections
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import BadLine
from eventsink.retention import Removal, remove_sessions
from eventsink.session.backends import sessions_folder
from eventsink.session.packing import check_packable
from eventsink.storage.backend import Backend
from eventsink.storage.ids import session_key
from eventsink.store import EventStore
from eventsink.transfer.import_cache import ImportCache
from eventsink.transfer.moving import StoreMove, moves_into
from eventsink.transfer.options import ImportOptions, MergeResult
from eventsink.transfer.places import FoundSources, SearchPlace, places_to_search
from eventsink.transfer.request import ImportRequest
from eventsink.transfer.shared_responses import assign_payers
from eventsink.transfer.staleness import ImportedPlace, note_imported
from eventsink.transfer.unattended import sort_jobs
from eventsink.transfer.watching import ImportWatch
from eventsink.transfer.withheld_text import note_withheld
from eventsink.transfer.workers import ImportJob, Outcome, run_here, run_in_processes

_BYTES_WORTH_A_PROCESS = 8 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class FailedImport:
    """This names a `file` that could not be imported in full, and gives the `error`."""

    file: str
    error: str


@dataclass
class FormatSummary:
    """This says in which `places` one format was found, with how many `sessions`, and how many were `imported`."""

    places: list[str] = field(default_factory=list)
    sessions: int = 0
    imported: int = 0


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
        packed: The ids of the sessions that `pack` has packed.
        by_format: For each format that was found, its `places`, its number of `sessions`, and how many were `imported`.
        empty_paths: The paths that were asked for and held nothing that could be read.
        deleted_at_source: The ids of the sessions that are still here, though an imported root has deleted them.
    """

    imported: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    events: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)
    failed: list[FailedImport] = field(default_factory=list)
    unmasked: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    by_format: dict[str, FormatSummary] = field(default_factory=dict)
    empty_paths: list[str] = field(default_factory=list)
    packed: list[str] = field(default_factory=list)
    deleted_at_source: list[str] = field(default_factory=list)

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
    format: str | Importer | Iterable[str | Importer] | None = None,
    tags: Mapping[str, str] | None = None,
    usage_only: bool = False,
    redact: Redact | None = None,
    tz: str | tzinfo | None = None,
    processes: int = 1,
    progress: Progress | None = None,
    mask_stored: bool = False,
    pack: bool | timedelta = False,
) -> ImportReport:
    """Import other programs' transcripts, or another root, adding only what the store does not have yet.

    The sources are only read. A bad line or an unreadable file is listed in the report, and the rest is imported.

    Args:
        store: The store to import into.
        paths: Files, folders to search, or `postgresql://` URLs. Without any, each program's usual places are searched.
        format: The only format or formats to look for, by name or as an `Importer`. By default all are.
        tags: Tags to give every imported session.
        usage_only: Whether to import only tokens, times and session details, and no text.
        redact: A function that masks secrets before events are stored, such as `redact_secrets`.
        tz: The time zone assumed for times that have none. The default is this machine's.
        processes: The most processes to use. With more than one, `redact` must be a module-level function, and a script
            needs a `__main__` guard.
        progress: A function that is called with the bytes done so far and the bytes in all.
        mask_stored: Whether to apply `redact` also to what these sessions hold already. That replaces their logs.
        pack: Whether to pack these sessions afterwards, as `EventStore.pack` does. Given an age, only those that were
            last active longer ago are packed.

    Raises:
        NothingToImportError: No transcript was found.
        InvalidArgumentError: A path, the format or the time zone does not exist, or a format needs a path.
    """
    request = ImportRequest(
        paths,
        format=format,
        tags=tags,
        usage_only=usage_only,
        redact=redact,
        tz=tz,
        processes=processes,
        mask_stored=mask_stored,
        pack=pack,
    )
    return run_import(store, request, progress=progress)


def run_import(
    store: EventStore, request: ImportRequest, watch: ImportWatch | None = None, progress: Progress | None = None
) -> ImportReport:
    """Do the work of `import_sessions`. Calls that share a `watch` read only what running sessions have gained."""
    if request.mask_stored and not request.redact:
        raise InvalidArgumentError("Masking what is stored needs redaction. Pass --redact, or `redact=`, as well.")
    backend, began_ns = store.internals.backend, time.time_ns()
    if request.is_packing:
        check_packable(backend)
    importers, options, report = request.importers(), request.options(), ImportReport()
    places = places_to_search(request.paths, importers, backend)
    moves = moves_into(store, places)
    found, due = (watch or ImportWatch()).search(
        places, sessions_folder(backend), may_be_empty=any(each.has_tombstones for each in moves.values())
    )
    moved, done = _move({} if options.redact or options.usage_only else moves, found, options.tags, progress)
    to_merge = {id_: rest for id_ in due if (rest := [s for s in found.by_session.get(id_, ()) if s not in done])}
    report.failed += [
        FailedImport(str(each.filename), f"It cannot be read: {each.strerror}.") for each in found.failures
    ]
    report.empty_paths = [each.name for each in places if not (each.is_usual or found.by_place[each.path])]
    cache = ImportCache(backend, options)
    jobs, usage_jobs = _plan(backend, to_merge, options, cache, watch, report)
    if jobs or usage_jobs or moved.total() or ((report.unchanged or moved) and not cache.has_assigned_payers):
        cache.has_assigned_payers = False
        try:
            total = sum(job.size for job in jobs + usage_jobs)
            groups = [(jobs, options), (usage_jobs, replace(options, usage_only=True))]
            outcomes = (
                each for group in groups if group[0] for each in _outcomes(store, *group, request.processes, watch)
            )
            _collect(outcomes, total, report, cache, progress)
            failures = _failed_logs(backend, assign_payers(store))
            report.failed += failures
            cache.has_assigned_payers = not failures
        finally:
            cache.save()
    _add_moved(report, moved)
    for move in moves.values():
        report.deleted_at_source += move.copy_tombstones()
    _note_places(store, places, found, began_ns)
    _count_by_format(report, places, found)
    if request.mask_stored:
        masking = remove_sessions(store.internals, report.unmasked, Removal(mask=request.redact))
        report.masked, report.unmasked = masking.deleted, list(masking.failed)
        report.failed += _failed_logs(backend, masking.failed.items())
    if request.is_packing:
        stored = [each for each in (*report.imported, *report.unchanged, *report.withheld) if each in store]
        age = request.pack if isinstance(request.pack, timedelta) else None
        packing = store.pack(stored, older_than=age, progress=progress)
        report.packed = packing.packed
        report.failed += _failed_logs(backend, packing.failed.items())
    return report


def _plan(
    backend: Backend,
    sources_by_session: Mapping[str, Sequence[Source]],
    options: ImportOptions,
    cache: ImportCache,
    watch: ImportWatch | None,
    report: ImportReport,
) -> tuple[list[ImportJob], list[ImportJob]]:
    """Return the jobs to run as asked and those for usage alone, and report the sessions that need neither."""
    measured = {id_: ImportJob(each, *cache.measure(each)) for id_, each in sources_by_session.items()}
    newly_watched = watch.choose({id_: job.modified_ns for id_, job in measured.items()}) if watch else set()
    jobs = []
    for session_id, job in measured.items():
        if session_id not in newly_watched and cache.has(job.sources, job.fingerprint):
            report.unchanged.append(session_id)
        else:
            jobs.append(job)
    jobs.sort(key=lambda job: -job.modified_ns)  # whoever stops a long import has the sessions that matter most
    note_withheld(
        backend.documents,
        [id_ for id_, sources in sources_by_session.items() if sources[0].format != eventsink_root.NAME],
        usage_only=options.usage_only,
        is_masked=bool(options.redact),
        may_clear=not (watch and watch.unattended),
    )
    if not (watch and watch.unattended):
        return jobs, []
    jobs, usage_jobs, unchanged, report.withheld = sort_jobs(backend, jobs, options, cache, watch)
    report.unchanged += unchanged
    return jobs, usage_jobs


def _failed_logs(backend: Backend, errors: Iterable[tuple[str, object]]) -> list[FailedImport]:
    return [FailedImport(str(backend.session(session_id).log_location), str(error)) for session_id, error in errors]


def _move(
    moves: Mapping[Path, StoreMove], found: FoundSources, tags: Mapping[str, str], progress: Progress | None
) -> tuple[Counter[str], set[Source]]:
    """Run the moves. Return how many records each copied session gained, and the sources that need no merging."""
    added, done = Counter[str](), set[Source]()
    for path, move in moves.items():
        move.copy_logs(tags, progress)
        move.copy_documents()
        added.update(move.added)
        done.update(each for each in found.by_place[path] if move.has_copied(each))
    return added, done


def _add_moved(report: ImportReport, moved: Counter[str]) -> None:
    """Report the moved sessions, each once, though another source may have added to it too."""
    report.events += moved.total()
    report.imported = list(imported := dict.fromkeys([*+moved, *report.imported]))
    report.unchanged = [each for each in dict.fromkeys([*moved, *report.unchanged]) if each not in imported]


def _outcomes(
    store: EventStore, jobs: Sequence[ImportJob], options: ImportOptions, processes: int, watch: ImportWatch | None
) -> Generator[Outcome, None, None]:
    if watch:
        yield from run_here(store, [job for job in jobs if watch.watches(job.sources)], options, watch)
        jobs = [job for job in jobs if not watch.watches(job.sources)]
    count = min(processes, len(jobs), sum(job.size for job in jobs) // _BYTES_WORTH_A_PROCESS)
    backend = store.internals.backend
    if count > 1 and not options.own_importers and (backend.folder is None or backend.folder.is_local):
        yield from run_in_processes(store, jobs, options, count)
    else:
        yield from run_here(store, jobs, options)


def _collect(
    outcomes: Generator[Outcome, None, None],
    total: int,
    report: ImportReport,
    cache: ImportCache,
    progress: Progress | None,
) -> None:
    done = 0
    with closing(outcomes), reusing_connections():
        for (sources, fingerprint, size, _), result in outcomes:
            report.failed += [FailedImport(str(sources[0].files[0]), error) for error in result.errors]
            if result.added or not result.errors:
                report.add(sources[0].session_id, result)
            if not (result.errors or result.was_unmasked):
                cache.add(sources, fingerprint)
            done += size
            if progress:
                progress(done, total)


def _note_places(store: EventStore, places: list[SearchPlace], found: FoundSources, began_ns: int) -> None:
    """Remember the folders and databases, but no path that names a session, since its id may have to be erased."""
    imported, own_root = {}, store.internals.backend.folder
    for path, importers, *_ in (each for each in places if not each.store):
        sources = found.by_place[path]
        names = {name for each in sources for name in (each.session_id, session_key(each.session_id))}
        holds_the_store = own_root and own_root.path.resolve().is_relative_to(path)
        if sources and not holds_the_store and names.isdisjoint([*path.parts, path.stem]):
            formats_found = sorted({source.format for source in sources})
            suffixes = sorted({end for each in importers if each.name in formats_found for end in each.suffixes})
            imported[str(path)] = ImportedPlace(began_ns, formats_found, suffixes)
    if imported:
        note_imported(store.internals.backend.documents, imported)


def _count_by_format(report: ImportReport, places: list[SearchPlace], found: FoundSources) -> None:
    imported = set(report.imported)
    for place, sources in {each.name: found.by_place[each.path] for each in places}.items():
        for name in dict.fromkeys(source.format for source in sources):
            report.by_format.setdefault(name, FormatSummary()).places.append(place)
    for session_id, of_session in found.by_session.items():
        summary = report.by_format[next(iter(of_session)).format]
        summary.sessions += 1
        summary.imported += session_id in imported
