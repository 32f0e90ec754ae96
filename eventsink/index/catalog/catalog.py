"""`Catalog` is all that the rest of eventsink knows about the catalog."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any, NamedTuple, TypeVar

from eventsink.billing.price_book import PriceBook
from eventsink.diagnostics import Progress
from eventsink.events import Event
from eventsink.events.codec import from_record
from eventsink.events.lifecycle import EMPTY
from eventsink.index.catalog.breakdown_queries import CostBreakdown, breakdown, last_day_of_spend
from eventsink.index.catalog.cost_queries import cost_report
from eventsink.index.catalog.list_queries import listed_rows, outcomes_by_session, recent_names
from eventsink.index.catalog.refresh import Refresh
from eventsink.index.catalog.response_queries import SessionResponses, keys_with_responses, responses_of
from eventsink.index.catalog.schema import short_hash
from eventsink.index.catalog.spend_queries import StoredSpend, spend_by_session
from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.catalog.status_queries import RecentSpend, is_charged_twice, recent_spend
from eventsink.index.catalog.tool_queries import (
    StoredRuns,
    ToolCounts,
    ToolQuery,
    count_by_tool,
    keys_with_calls,
    page_of_runs,
    runs_of,
)
from eventsink.index.catalog.window_queries import latest_codex_sessions, latest_limits
from eventsink.index.costs import CostQuery, CostReport
from eventsink.index.listing import SessionFilter, SessionList
from eventsink.index.scope import Days
from eventsink.projections.meta import SessionMeta
from eventsink.projections.usage_limits import CODEX
from eventsink.session.engine import Engine
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import load_state
from eventsink.session.uncounted import UncountedFinder
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.storage.ids import session_key
from eventsink.storage.reader import LogReader

T = TypeVar("T")
Skipped = dict[str, SkippedSession]  # by key


class ResponseCopy(NamedTuple):
    """This is one session's copy of a response. `requests` is after corrections, so it is 0 for a voided copy."""

    session_id: str
    inherited: bool
    requests: int


class Located(NamedTuple):
    """These are the events that `EventStore.locate` found.

    Attributes:
        events: The events by session id, oldest first.
        skipped_sessions: The sessions that could not be read. They may hold more such events.
    """

    events: dict[str, list[Event]]
    skipped_sessions: list[SkippedSession]


class Catalog(ABC):
    """A catalog answers questions that span sessions. Each query first reads on in any log whose rows are behind.

    It is safe across threads, processes and `fork`. A subclass says where the rows are kept.
    """

    _meta_columns: str  # the columns of `sessions s` that `_stored_meta` takes

    def __init__(self, backend: Backend, prices: PriceBook) -> None:
        self._backend, self._prices = backend, prices

    def catch_up(
        self, session_ids: Iterable[str] | None = None, progress: Progress | None = None
    ) -> list[SkippedSession]:
        """Do now the reading that the next query would, for these sessions or all. Return those that it skipped."""
        keys = None if session_ids is None else list(map(session_key, session_ids))
        return self._ask(lambda sql, skipped: None, keys, progress)[1]

    @abstractmethod
    def keeping_up(self, engine: Engine) -> AbstractContextManager[None]:
        """Catch up with what the block writes, without reading a new session back. The block must end with a flush."""

    @abstractmethod
    def rebuild(self, progress: Progress | None = None) -> list[SkippedSession]:
        """Read every log from its start, and return the sessions that had to be skipped."""

    @abstractmethod
    def forget(self, session_ids: Sequence[str]) -> None:
        """Erase these sessions' rows. One that exists is read afresh before the next answer."""

    @abstractmethod
    def compact(self) -> None:
        """Remove the stray copies of erased rows, as far as the database allows."""

    def sessions(self, wanted: SessionFilter, limit: int | None, progress: Progress | None) -> SessionList:
        """Return the meta of the `limit` most recently updated sessions that pass the filter."""
        columns = f"id, {self._meta_columns}"
        return self._listed(*self._ask(lambda sql, _: listed_rows(sql, columns, wanted, limit), wanted.keys, progress))

    def page_of_sessions(
        self, wanted: SessionFilter, by_cost: bool, limit: int, offset: int
    ) -> tuple[list[SessionMeta], list[SkippedSession]]:
        """Return the meta of some sessions in order, newest or dearest first, and the sessions that were skipped."""
        rows, skipped = self._ask(
            lambda sql, _: listed_rows(sql, f"id, {self._meta_columns}", wanted, limit, offset, by_cost=by_cost),
            wanted.keys,
            tools_of=replace(wanted, outcomes=()) if wanted.outcomes else None,
        )
        return list(self._metas(rows, skipped)), skipped

    def outcomes_of(self, session_ids: Iterable[str]) -> dict[str, Counter[str]]:
        """Return how many of each session's own tool calls had each outcome, by id."""
        wanted = SessionFilter(set(map(session_key, session_ids)))
        return self._ask(lambda sql, _: outcomes_by_session(sql, wanted), wanted.keys, None, wanted)[0]

    def recent_names(self) -> dict[str, list[str]]:
        """Return some values of `project`, `program`, `branch` and `tag`, as of the last query."""
        return self._ask(lambda sql, _: recent_names(sql), ())[0]

    def meta_of(self, session_ids: Iterable[str]) -> dict[str, SessionMeta]:
        """Return the meta of each of these sessions that can be read, by id."""
        keys = set(map(session_key, session_ids))
        return {meta.id: meta for meta in self.sessions(SessionFilter(keys), None, None)} if keys else {}

    def last_active(self, progress: Progress | None) -> SessionList:
        """Return the meta of the session that was active last, and of any whose last activity is in the future."""

        def find(sql: StatementBuilder, skipped: Skipped) -> list[Any]:
            select, future = f"SELECT id, {self._meta_columns} FROM sessions s", sql.future()
            past = f"{select} WHERE (active IS NULL OR active <= {future})"
            order = f"ORDER BY {sql.latest_first('active')}, id DESC LIMIT 1"
            last = [*sql.run(f"{past} AND status != '{EMPTY}' {order}")] or [*sql.run(f"{past} {order}")]
            return [*last, *sql.run(f"{select} WHERE {sql.later_than('active', future)}")]

        return self._listed(*self._ask(find, None, progress))

    def session_ids(self, wanted: SessionFilter) -> list[str]:
        """Return the ids of the sessions that pass the filter, with the most recently updated first."""
        return [row[0] for row in self._ask(lambda sql, _: listed_rows(sql, "id", wanted, None), wanted.keys)[0]]

    def costs(self, query: CostQuery, progress: Progress | None) -> CostReport:
        keys = query.sessions.keys
        uncounted = UncountedFinder(self._backend).find(keys)  # first, so that what is appended meanwhile is in a log

        def report(sql: StatementBuilder, skipped: Skipped) -> CostReport:
            return cost_report(sql, query, *self._gaps(sql, query.sessions, skipped), self._prices)

        def report_unless_forked(sql: StatementBuilder, skipped: Skipped) -> CostReport | None:
            forks = f"SELECT count(*) FROM sessions s WHERE is_fork AND {all_of(sql.sessions(query.sessions))}"
            return None if next(sql.run(forks))[0] else report(sql, skipped)

        if "window" in query.by:  # any session can open a window, so all must be current
            (found, of_codex), _ = self._ask(
                lambda sql, skipped: (report(sql, skipped), latest_codex_sessions(sql)), None, progress
            )
            has_codex = any(row.keys["program"] == CODEX for row in found.rows)
            limits = latest_limits(self._backend, of_codex, query.days.zone) if has_codex else []
            return replace(found, uncounted=uncounted, limits=limits)
        # What a fork inherited depends on the other sessions, so those must be current too.
        alone = None if keys is None else self._ask(report_unless_forked, keys, progress)[0]
        return replace(alone or self._ask(report, None, progress)[0], uncounted=uncounted)

    def cost_breakdown(self, query: CostQuery, limit: int, offset: int) -> CostBreakdown:
        """Return a page of a query's groups, their days and the period before, all as of one moment."""
        keys, uncounted = query.sessions.keys, UncountedFinder(self._backend).find(query.sessions.keys)

        def answer(sql: StatementBuilder, skipped: Skipped) -> tuple[CostBreakdown, list[str]]:
            lost, unreadable = self._gaps(sql, SessionFilter(), skipped)  # any session can open a window
            unreadable = [each for each in unreadable if keys is None or session_key(each.session_id) in keys]
            found = breakdown(sql, query, lost, unreadable, self._prices, limit, offset)
            return found, latest_codex_sessions(sql) if "window" in query.by else []

        found, of_codex = self._ask(answer)[0]
        limits = latest_limits(self._backend, of_codex, query.days.zone)
        return found._replace(report=replace(found.report, uncounted=uncounted, limits=limits))

    def last_day_of_spend(self, query: CostQuery) -> date | None:
        """Return the last day, up to today, on which a stored response passes the query's filters."""
        return self._ask(lambda sql, _: last_day_of_spend(sql, query), query.sessions.keys)[0]

    def responses(
        self, query: CostQuery, skipped: list[SkippedSession], progress: Progress | None = None
    ) -> Iterator[SessionResponses]:
        """Yield the responses that `costs` adds up, one session at a time, and note unreadable sessions in `skipped`.

        No transaction is open while the caller has a session, and `progress` counts the sessions that it is done with.
        """

        def ask(find: Callable[[StatementBuilder, CostQuery, list[int]], T], asked: CostQuery) -> T:
            wanted = asked.sessions

            def answer(sql: StatementBuilder, failed: Skipped) -> tuple[T, list[SkippedSession]]:
                lost, unreadable = self._gaps(sql, wanted, failed)
                return find(sql, asked, lost), unreadable

            found, unreadable = self._ask(answer, wanted.keys, progress if asked is query else None)[0]
            skipped.extend(each for each in unreadable if each not in skipped)
            return found

        keys = ask(keys_with_responses, query)
        for done, session in enumerate(map(self._backend.session_by_key, keys), 1):
            one = replace(query, sessions=query.sessions.for_session(session.key))
            if found := ask(partial(responses_of, session=session), one):
                yield found
            if progress:
                progress(done, len(keys))

    def recent_spend(self, program: str, today: Days, seconds: float) -> tuple[RecentSpend, int]:
        """Return today's spend and the program's window, and how many sessions or causes leave a gap in them.

        Raises `OutOfTimeError` if the rows are still behind after that many `seconds`.
        """
        uncounted, deadline = UncountedFinder(self._backend).find(), time.monotonic() + seconds

        def answer(refresh: Refresh) -> tuple[RecentSpend, int]:
            refresh.deadline = deadline
            refresh.update_sessions(None)
            with refresh.reading(None) as sql:
                lost, skipped = self._gaps(sql, SessionFilter(), refresh.skipped)
                return recent_spend(sql, lost, program, today, self._prices), len(skipped) + len(uncounted)

        return self._run(answer)

    def is_charged_twice(self, session_id: str) -> bool:
        """Return whether a session shares a charge with another, as far as the others' rows have got."""
        key = session_key(session_id)
        return self._ask(lambda sql, _: is_charged_twice(sql, key), [key])[0]

    def spend(self, keep: Callable[[StoredSpend], T]) -> dict[str, T]:
        """Return what `keep` makes of each readable session's spend, by key. It is called inside a transaction."""
        return self._ask(lambda sql, _: {key: keep(spend) for key, spend in spend_by_session(sql)})[0]

    def shared_responses(self, prefix: str) -> dict[str, list[ResponseCopy]]:
        """Return the copies of each response that several sessions hold and whose uuid begins with `prefix`."""
        statement = """
            SELECT uuid, s.id, inherited, net_requests FROM responses r CROSS JOIN sessions s
            WHERE uuid_hash IN (SELECT uuid_hash FROM responses GROUP BY 1 HAVING count(*) > 1)
            AND s.number = r.session AND net_requests IS NOT NULL ORDER BY uuid, s.id, byte_offset"""

        def find(sql: StatementBuilder, skipped: Skipped) -> dict[str, list[ResponseCopy]]:
            copies: defaultdict[str, dict[str, ResponseCopy]] = defaultdict(dict)
            for uuid, session_id, inherited, requests in sql.run(statement):
                if uuid.startswith(prefix):
                    copies[uuid][session_id] = ResponseCopy(session_id, bool(inherited), requests)
            return {uuid: list(each.values()) for uuid, each in copies.items() if len(each) > 1}

        return self._ask(find)[0]

    def locate(self, keys: Iterable[str]) -> Located:
        """Return every event, in any session, that has one of `keys` among its `lookup_keys`."""
        wanted = set(keys)

        def find_candidates(sql: StatementBuilder, skipped: Skipped) -> dict[tuple[str, str], list[int]]:
            offsets = defaultdict(list)
            for _, session_id, cursor, offset in sql.run(f"""
                SELECT DISTINCT key, id, cursor, byte_offset FROM lookup_keys CROSS JOIN sessions
                WHERE number = session AND {sql.among("key_hash", map(short_hash, wanted))} ORDER BY 1, 4"""):
                offsets[session_id, cursor].append(offset)
            return offsets

        candidates, skipped = self._ask(find_candidates)
        found: dict[str, list[Event]] = {}
        for (session_id, cursor), offsets in candidates.items():
            with skipping(session_id, skipped), self._backend.session(session_id).read() as log:
                records = map(log.record_at, offsets if log.contains(Cursor.parse(cursor).position) else ())
                if events := [from_record(each) for each in records if wanted.intersection(each["lookup_keys"])]:
                    found[session_id] = events
        return Located(found, skipped)

    def tool_counts(
        self, query: ToolQuery, progress: Progress | None
    ) -> tuple[dict[str, ToolCounts], list[SkippedSession]]:
        """Return the counts of each tool's calls, and the sessions that had to be skipped."""
        return self._ask_of_tools(count_by_tool, query, progress)

    def tool_calls(
        self,
        query: ToolQuery,
        read: Callable[[LogReader, StoredRuns], Iterable[T]],
        skipped: list[SkippedSession],
        progress: Progress | None,
    ) -> Iterator[T]:
        """Yield what `read` makes of each session's log and runs, and note unreadable sessions in `skipped`."""
        keys, unreadable = self._ask_of_tools(keys_with_calls, query, progress)
        skipped += unreadable
        if query.sessions.keys is not None:
            keys = list(filter(set(keys).__contains__, query.sessions.keys))  # in the caller's order
        for session in map(self._backend.session_by_key, keys):
            one = replace(query, sessions=query.sessions.for_session(session.key))
            (cursor, runs), unreadable = self._ask_of_tools(runs_of, one, None)
            skipped += unreadable
            with skipping(session.id, skipped), session.read() as log:
                if log.contains(cursor.position):  # else it was deleted just now
                    yield from read(log, runs)

    def page_of_tool_calls(
        self,
        query: ToolQuery,
        read: Callable[[LogReader, StoredRuns], Iterable[T]],
        by_duration: bool,
        limit: int,
        offset: int,
    ) -> tuple[list[T], list[SkippedSession]]:
        """Return what `read` makes of each of some runs, newest or slowest first, and the skipped sessions."""
        find = partial(page_of_runs, by_duration=by_duration, limit=limit, offset=offset)
        runs, skipped = self._ask_of_tools(find, query, None)
        places: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for place, each in enumerate(runs):
            places[each.key, each.cursor].append(place)
        found: dict[int, T] = {}
        for (key, cursor), own in places.items():
            session = self._backend.session_by_key(key)
            with skipping(session.id, skipped), session.read() as log:
                if log.contains(Cursor.parse(cursor).position):  # else it was deleted just now
                    stored = [(runs[place].run, runs[place].approval_offset) for place in own]
                    found.update(zip(own, read(log, stored), strict=True))
        return [found[place] for place in sorted(found)], skipped

    @abstractmethod
    def _run(self, work: Callable[[Refresh], T], progress: Progress | None = None) -> T:
        """Do the work with a new refresh, and again with another after a `CatalogChangedError`."""

    @abstractmethod
    def _lost_requests(self, sql: StatementBuilder, wanted: SessionFilter, skipped: list[SkippedSession]) -> list[int]:
        """Return the row ids of the open requests that no process is waiting for."""

    @abstractmethod
    def _stored_meta(self, session_id: str, *columns: Any) -> SessionMeta | None:
        """Return the meta of a session's snapshot if it is current, given the session's `_meta_columns`."""

    def _gaps(
        self, sql: StatementBuilder, wanted: SessionFilter, skipped: Skipped
    ) -> tuple[list[int], list[SkippedSession]]:
        """Return the row ids of these sessions' lost requests, and those of the sessions that cannot be read."""
        unreadable = [each for key, each in skipped.items() if wanted.keys is None or key in wanted.keys]
        return self._lost_requests(sql, wanted, unreadable), unreadable

    def _ask_of_tools(
        self, answer: Callable[[StatementBuilder, ToolQuery, Skipped], T], query: ToolQuery, progress: Progress | None
    ) -> tuple[T, list[SkippedSession]]:
        return self._ask(
            lambda sql, skipped: answer(sql, query, skipped), query.sessions.keys, progress, query.sessions
        )

    def _ask(
        self,
        answer: Callable[[StatementBuilder, Skipped], T],
        keys: Collection[str] | None = None,
        progress: Progress | None = None,
        tools_of: SessionFilter | None = None,
    ) -> tuple[T, list[SkippedSession]]:
        """Bring these sessions or all up to date, and return the answer with the sessions that were skipped."""

        def ask(refresh: Refresh) -> tuple[T, list[SkippedSession]]:
            refresh.update_sessions(keys)
            if tools_of:
                refresh.update_tools(tools_of)
            with refresh.reading(keys) as sql:
                return answer(sql, refresh.skipped), [each for _, each in sorted(refresh.skipped.items())]

        return self._run(ask, progress)

    def _listed(self, rows: Iterable[Any], skipped: list[SkippedSession]) -> SessionList:
        return SessionList(self._metas(rows, skipped), skipped)

    def _metas(self, rows: Iterable[Any], skipped: list[SkippedSession]) -> Iterator[SessionMeta]:
        return filter(None, (self._stored_meta(*row) or self._folded_meta(row[0], skipped) for row in rows))

    def _folded_meta(self, session_id: str, skipped: list[SkippedSession]) -> SessionMeta | None:
        with skipping(session_id, skipped), self._backend.session(session_id).read() as log:
            return load_state(log).meta
        return None
