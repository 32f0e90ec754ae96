"""This module finds the sessions that edited a file. The search index narrows them, and the catalog has their calls."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, islice

from eventsink.diagnostics import Progress
from eventsink.index.catalog.catalog import Catalog
from eventsink.index.catalog.tool_queries import StoredRuns, ToolQuery
from eventsink.index.listing import FileEdit, SessionFilter, SessionList
from eventsink.index.path_pattern import PathPattern
from eventsink.index.scope import ANY_NAME, Days
from eventsink.projections.file_edits import edited_paths
from eventsink.projections.tool_calls import calls_in
from eventsink.storage.ids import session_key
from eventsink.storage.reader import LogReader


def sessions_that_edited(
    catalog: Catalog, candidates: SessionList, wanted: PathPattern, limit: int | None, progress: Progress | None
) -> SessionList:
    """Return the first `limit` of the candidates in which a call that succeeded changed a wanted file."""
    metas, skipped = {meta.id: meta for meta in candidates}, list(candidates.skipped_sessions)

    def read(log: LogReader, runs: StoredRuns) -> Iterator[tuple[str, list[FileEdit]]]:
        if edits := [edit for edit in _edits(log, runs, metas[log.session.id].workspace) if edit.path in wanted]:
            yield log.session.id, edits

    query = ToolQuery(SessionFilter(list(map(session_key, metas))), ANY_NAME, ["ok"], Days(None, None, "UTC"))
    most = len(metas) if limit is None else min(limit, len(metas))
    found = dict(islice(catalog.tool_calls(query, read, skipped, progress), most))
    return SessionList(map(metas.__getitem__, found), list({each.session_id: each for each in skipped}.values()), found)


def _edits(log: LogReader, runs: StoredRuns, workspace: str | None) -> Iterator[FileEdit]:
    for offset, together in groupby((run for run, _ in runs if run.source == "message"), lambda run: run.offset):
        calls = calls_in(log.record_at(offset))
        for run in together:
            for path in edited_paths(calls[run.index], workspace):
                yield FileEdit(path, run.seq, run.uuid, run.ts, run.tool, run.id, run.agent_id)
