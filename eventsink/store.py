"""`EventStore`: the front door to a root folder."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from eventsink.disk.filesystem import FileSystem, PathLike
from eventsink.errors import EventSinkError, InvalidArgumentError, SessionNotFoundError
from eventsink.events import Gap
from eventsink.events.base import now
from eventsink.events.codec import Redact
from eventsink.events.values import microseconds
from eventsink.index.catalog.brief import SessionFilter, spellings
from eventsink.index.listing import SessionList
from eventsink.internals import StoreInternals
from eventsink.projections.meta import UNFINISHED
from eventsink.session.backends import as_folder, open_backend
from eventsink.session.deletion import delete_text
from eventsink.session.engine import Durability
from eventsink.session.many import Names, SkippedSession, as_list
from eventsink.session.reader import SessionReader
from eventsink.session.resume import ResumedWriter
from eventsink.session.seals import Seal, seal
from eventsink.session.state import fresh_snapshot, load_state
from eventsink.session.verify import Verification, sessions_to_verify, verify
from eventsink.storage.backend import Backend, existing, not_found
from eventsink.storage.ids import new_session_id
from eventsink.storage.reader import warn_of_lost_tail

if TYPE_CHECKING:  # each loads on first use, so that a program which only records starts quickly
    from eventsink.diagnostics import Progress
    from eventsink.index.catalog.catalog import Located
    from eventsink.index.costs import CostReport
    from eventsink.index.search.hits import SearchResults
    from eventsink.index.search.query import Moment
    from eventsink.session.following import Cursors, Follower, Update
    from eventsink.session.rewind import Rewind


class EventStore:
    """The sessions under `root`: by default `$EVENTSINK_ROOT`, else the user's data folder.

    Nothing is created until something is written.
    """

    def __init__(self, root: PathLike | Backend | None = None, *, fs: FileSystem | None = None) -> None:
        self._backend = open_backend(root, fs)
        self.internals = StoreInternals(self._backend)
        self._writers = self.internals.writers

    def __repr__(self) -> str:
        return f"EventStore({str(self._backend.location)!r})"

    def __contains__(self, session_id: str) -> bool:
        return self._backend.session(session_id).exists()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def root(self) -> Path:
        return as_folder(self._backend.location)

    def close(self) -> None:
        """Sync and release now what sinks and adapters have borrowed, as exit does. The store can still be used."""
        self._writers.close()

    def session(self, session_id: str) -> SessionReader:
        return SessionReader(existing(self._backend.session(session_id)))

    def sessions(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        workspace: PathLike | None = None,
        status: str | None = None,
        older_than: timedelta | None = None,
        limit: int | None = None,
        progress: Progress | None = None,
    ) -> SessionList:
        """Each session's meta, most recently updated first."""
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise InvalidArgumentError(f"limit must be a whole number, 0 or more, not {limit!r}.")
        before = None if older_than is None else microseconds(now()) - older_than // timedelta.resolution
        return self.internals.catalog.sessions(
            SessionFilter(tags, spellings(workspace), status, before), limit, progress
        )

    def resolve(self, name: str, *, progress: Progress | None = None) -> str:
        """The session id that a person means by `name`: an id, `last`, or a prefix that only one id has."""
        if name in self:
            return name
        if self._backend.session(name).deleted_at():  # so that deleting `chat-1` twice does not delete `chat-10`
            matches = []
        elif name == "last":
            matches = [meta.id for meta in self.sessions(limit=1, progress=progress)]
        else:
            sessions = map(self._backend.session_by_key, self._backend.keys())
            matches = [each.id for each in sessions if each.id.startswith(name) and each.exists()]
        if len(matches) > 1:
            shown = ", ".join(map(repr, matches[:5])) + (", ..." if len(matches) > 5 else "")
            raise InvalidArgumentError(f"{len(matches)} sessions begin with {name!r}: {shown}. Give more of the id.")
        if not matches:
            raise not_found(self._backend.session(name))
        return matches[0]

    def costs(
        self,
        by: str | Sequence[str] = ("session",),
        *,
        since: date | str | None = None,
        until: date | str | None = None,
        tz: str | tzinfo = "UTC",
        tags: Mapping[str, str] | None = None,
        sessions: Names = None,
        workspace: PathLike | None = None,
        models: Names = None,
        progress: Progress | None = None,
    ) -> CostReport:
        """Totals by session, day, week, month, model, provider, workspace, agent or `tag:KEY`.

        Dates are inclusive, and `models` may be patterns such as `claude-*`.
        """
        from eventsink.index.catalog.spending import cost_report
        from eventsink.index.costs import CostQuery, parse_day, parse_keys, parse_zone

        days = parse_day(since, date.min), parse_day(until, date.max)
        query = CostQuery(parse_keys(by), parse_zone(tz), *days, tags or {}, spellings(workspace), as_list(models))
        ids = as_list(sessions)
        chosen = None if ids is None else [self.session(session_id).session_id for session_id in ids]
        return cost_report(self._backend, query, chosen, progress)

    def search(
        self,
        query: str,
        *,
        sessions: Names = None,
        types: Names = None,
        roles: Names = None,
        tools: Names = None,
        workspace: PathLike | None = None,
        tags: Mapping[str, str] | None = None,
        since: Moment = None,
        until: Moment = None,
        limit: int = 50,
        progress: Progress | None = None,
    ) -> SearchResults:
        """The records that hold every word of `query`, best first. Quotes make a phrase; times are inclusive."""
        from eventsink.index.search.query import SearchQuery

        parsed = SearchQuery.parse(query, types, roles, tools, workspace, tags, since, until, limit)
        return self.internals.searcher.search(parsed, sessions, progress)

    def locate(self, keys: Iterable[str]) -> Located:
        """Every event, in any session, that has one of `keys` among its `lookup_keys`."""
        return self.internals.catalog.locate(keys)

    def follow(
        self, sessions: Names = None, *, cursors: Cursors | None = None, timeout: float | None = None
    ) -> Iterator[Update]:
        """Each new batch of these sessions, or of all, until none has come for `timeout` seconds.

        `cursors` holds one for each session that has been seen, and the others are read from their start. Without
        it, only what is written from now on comes.
        """
        return self._follower(sessions, cursors).updates(timeout)

    def follow_async(
        self, sessions: Names = None, *, cursors: Cursors | None = None, timeout: float | None = None
    ) -> AsyncIterator[Update]:
        return self._follower(sessions, cursors).updates_async(timeout)

    def rewind(
        self,
        session_id: str,
        *,
        turn: int | None = None,
        uuid: str | None = None,
        at: int | None = None,
        dry_run: bool = False,
    ) -> Rewind:
        """Make the context what it was at the end of a turn, or after the record with `uuid` or `seq` `at`."""
        from eventsink.session.rewind import plan_rewind, rewind
        from eventsink.session.turns import Point

        point = Point(turn, uuid, at)
        if dry_run or session_id not in self:
            with self._backend.session(session_id).read(warn_of_lost_tail) as log:
                return plan_rewind(log, load_state(log), point).result
        with self._writers.borrow(session_id) as engine:
            result = rewind(engine, point)
        self._writers.release(session_id)
        return result

    def fork(
        self,
        session_id: str,
        *,
        turn: int | None = None,
        uuid: str | None = None,
        at: int | None = None,
        new_id: str | None = None,
    ) -> str:
        """Copy a session, or its history up to a turn or a record, and return the new id. The copy is not charged."""
        from eventsink.session.fork import fork
        from eventsink.session.turns import Point

        new_id = new_session_id(self.session(session_id).meta.workspace) if new_id is None else new_id
        try:
            with self._backend.session(session_id).read() as source, self._writers.borrow(new_id) as target:
                fork(source, target, Point(turn, uuid, at))
        finally:
            self._writers.release(new_id)
        return new_id

    def open_search_index(self, *, progress: Progress | None = None) -> list[SkippedSession]:
        """Bring the index up to date now, or raise if it cannot be kept. Returns the sessions that it had to skip."""
        return self.internals.searcher.catch_up(progress)

    def rebuild_search_index(self, *, progress: Progress | None = None) -> list[SkippedSession]:
        """`open_search_index`, starting from nothing."""
        return self.internals.searcher.rebuild(progress)

    def verify(self, seals: Iterable[Seal] = ()) -> list[Verification]:
        """Check every session, and that each sealed one still holds what it held."""
        return [verify(*each) for each in sessions_to_verify(self._backend, seals).items()]

    def seal(self, session_id: str) -> Seal:
        """The head of a verified session, to be kept where its writers cannot reach."""
        return seal(self._backend.session(session_id))

    def repair(self, session_id: str, *, dry_run: bool = False) -> list[Gap]:
        """Append a record that names the damage, so that readers step over it. Returns what it newly names."""
        self._writers.release(session_id)
        session = existing(self._backend.session(session_id))
        # The check takes no lock, so that a sound session's writer is left in peace.
        return [] if verify(session).ok else session.repair(fresh_snapshot, dry_run=dry_run)

    def rebuild(self, session_id: str) -> None:
        """Make a session's derived files again from its log."""
        self._writers.release(session_id)
        self.internals.catalog.forget(session_id)
        self._backend.session(session_id).rebuild(fresh_snapshot)

    def delete(
        self,
        session_id: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        older_than: timedelta | None = None,
        keep_usage: bool = False,
        dry_run: bool = False,
    ) -> list[str]:
        """Delete one session, or all that have `tags` and were last updated over `older_than` ago. Returns their ids.

        `keep_usage` removes only the text. If one session cannot be deleted, the rest still are, and then it raises.
        """
        if (session_id is None) == (not tags and older_than is None):
            raise InvalidArgumentError("Say what to delete: either a session id, or tags, older_than or both.")
        if session_id is None:
            chosen = [meta.id for meta in self.sessions(tags=tags, older_than=older_than)]
        else:
            chosen = [self.session(session_id).session_id]
        if dry_run or not chosen:
            return chosen
        failures = []
        with self.internals.searcher.without_index():
            for each in chosen:
                self._writers.release(each)
                try:
                    if keep_usage:
                        delete_text(self._backend.session(each))
                    else:
                        self._backend.session(each).delete()
                    self.internals.catalog.forget(each)
                except EventSinkError as error:
                    failures.append(error)
        if failures:
            raise failures[0]
        return chosen

    def resume(
        self,
        session_id: str | None = None,
        *,
        tools: Iterable[Any] | None = None,
        workspace: PathLike | None = None,
        close_orphans: bool = False,
        allow_tool_changes: bool = False,
        durability: Durability = "written",
        redact: Redact | None = None,
    ) -> ResumedWriter:
        """Carry on a session: by default the latest unfinished one (in `workspace`) that nobody is writing.

        Raises `SessionLockedError` if it is live, and `ToolsChangedError` if `tools` are not the ones it had.
        """
        if session_id is None:
            session_id = self._latest_unfinished(workspace)
        self._writers.release(session_id)
        session = self._backend.session(session_id)
        writer = ResumedWriter(
            session, tools, allow_tool_changes=allow_tool_changes, durability=durability, redact=redact
        )
        if close_orphans:
            writer.close_orphans()
        return writer

    def _follower(self, sessions: Names, cursors: Cursors | None) -> Follower:
        from eventsink.session.following import Follower

        return Follower(self._backend, as_list(sessions), cursors)

    def _latest_unfinished(self, workspace: PathLike | None) -> str:
        unfinished = [meta.id for meta in self.sessions(workspace=workspace) if meta.status in UNFINISHED]
        for session_id in unfinished:
            if self.session(session_id).liveness() != "live":
                return session_id
        live = f" ({len(unfinished)} still running)" if unfinished else ""
        raise SessionNotFoundError(
            f"There is no unfinished session to resume in {self._backend.location}{live}. Start a new one."
        )
