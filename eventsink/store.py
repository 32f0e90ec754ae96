"""`EventStore` is the entry point for reading, searching and maintaining stored sessions."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from eventsink.billing.price_book import named_price_file
from eventsink.disk.filesystem import FileSystem, PathLike
from eventsink.errors import InvalidArgumentError, SessionNotFoundError
from eventsink.events import Gap
from eventsink.events.codec import Redact
from eventsink.index.listing import SessionFilter, SessionList
from eventsink.index.scope import Days, parse_zone
from eventsink.internals import StoreInternals
from eventsink.projections.meta import UNFINISHED
from eventsink.retention import (
    Removal,
    finish_earlier_removal,
    is_removable_without_log,
    last_session,
    list_sessions,
    named_for_removal,
    remove_sessions,
    time_ago,
)
from eventsink.session.backends import as_folder, open_backend
from eventsink.session.engine import Durability
from eventsink.session.lineage import with_successors
from eventsink.session.many import Names, SkippedSession, as_list, chosen_sessions
from eventsink.session.reader import SessionReader
from eventsink.session.resume import ResumedWriter
from eventsink.session.seals import Seal, seal
from eventsink.session.state import fresh_snapshot, load_state
from eventsink.session.verify import Verification, sessions_to_verify, verify
from eventsink.storage.backend import Backend, existing, not_found
from eventsink.storage.ids import new_session_id, session_key
from eventsink.storage.reader import warn_of_lost_tail

if TYPE_CHECKING:  # each loads on first use, so that a program which only records starts quickly
    from eventsink.diagnostics import Progress
    from eventsink.index.catalog.catalog import Located
    from eventsink.index.costs import CostReport
    from eventsink.index.search.hits import SearchResults
    from eventsink.index.search.query import Moment
    from eventsink.session.following import Cursors, Follower, Update
    from eventsink.session.packing import PackReport
    from eventsink.session.rewind import Rewind


class EventStore:
    """An event store holds the sessions under one root: a folder, or a schema in PostgreSQL.

    To record, give the store to a `SessionPersistenceSink` or to a runtime's adapter. A store may be shared between
    threads. Its `internals` are for eventsink's own modules, and are not public API.

    Args:
        root: A folder or a `postgresql://` URL. The default is `$EVENTSINK_ROOT`, or else the user's data folder.
            A folder is not created until something is written.
        fs: A file system to use in place of the real disk, such as `eventsink.testing.MemoryFileSystem`.
        prices: A price file to use in place of the root's `prices.toml`. The default is `$EVENTSINK_PRICES`, if set.

    Raises:
        PriceFileError: The named price file is missing or invalid.
    """

    def __init__(
        self, root: PathLike | Backend | None = None, *, fs: FileSystem | None = None, prices: PathLike | None = None
    ) -> None:
        self._backend = open_backend(root, fs)
        self.internals = StoreInternals(self._backend, named_price_file(prices))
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
        """The root is the absolute path of the store's folder. On PostgreSQL, this raises `InvalidArgumentError`."""
        return as_folder(self._backend.location)

    def close(self) -> None:
        """Sync and release the sessions that sinks and adapters have open, as exit does. The store stays usable."""
        self._writers.close()

    def session(self, session_id: str) -> SessionReader:
        """Return a reader of the session `session_id`. Raises `SessionNotFoundError` if there is none."""
        return SessionReader(existing(self._backend.session(session_id)))

    def sessions(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        workspace: PathLike | None = None,
        status: str | None = None,
        older_than: timedelta | None = None,
        programs: Names = None,
        projects: Names = None,
        branches: Names = None,
        since: date | str | None = None,
        until: date | str | None = None,
        tz: str | tzinfo = "UTC",
        edited: PathLike | None = None,
        limit: int | None = None,
        progress: Progress | None = None,
    ) -> SessionList:
        """List each session's meta, most recently updated first.

        A session that cannot be read is left out, and named in the result's `skipped_sessions`.

        Args:
            tags: Only sessions that have all of these tags.
            workspace: Only sessions that ran in this folder.
            status: Only sessions with this status, such as `"active"` or `"completed"`.
            older_than: Only sessions that were last active longer ago than this, and wait for no model or tool.
            programs: Only sessions of these programs, such as `claude-code`. Each name may be a pattern, in any case.
            projects: Only sessions whose workspace has one of these short names.
            branches: Only sessions that were on one of these git branches at some time.
            since: Only sessions that were last active on this day or later. It is written as for `costs`.
            until: Only sessions that began on this day or earlier.
            tz: The time zone in which days begin.
            edited: Only sessions in which a tool wrote, edited or patched this file. It is a path, the tail of one such
                as `src/cart.py`, or a pattern. The result's `edits` has the calls. Shell commands count only if they
                carry a patch.
            limit: Return at most this many.
            progress: A function that is called with how much is done and the total, while logs are read.
        """
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise InvalidArgumentError(f"limit must be a whole number, 0 or more, not {limit!r}.")
        statuses, days = None if status is None else [status], Days(since, until, tz)
        wanted = SessionFilter(None, tags, workspace, statuses, time_ago(older_than), under_way=days)
        wanted = wanted.where_run(programs, projects, branches)
        if edited is None:
            return list_sessions(self.internals, wanted, limit, progress)
        from eventsink.index.edits import sessions_that_edited
        from eventsink.index.path_pattern import PathPattern

        path = PathPattern(edited)
        wanted = replace(wanted, keys=self.internals.searcher.keys_with(path.facets, progress))
        candidates = list_sessions(self.internals, wanted, None, progress)
        return sessions_that_edited(self.internals.catalog, candidates, path, limit, progress)

    def resolve(self, name: str, *, progress: Progress | None = None) -> str:
        """Return the id of the session that a person means by a name.

        Args:
            name: A session id, `last` for the session that was active last, or a prefix that only one id has.
            progress: A function that is called with how much is done and the total, while logs are read.
        """
        if name in self or self._with_successors(name) != [name]:
            return name
        if self._backend.session(name).deleted_at():  # so that deleting `chat-1` twice does not delete `chat-10`
            matches = []
        elif name == "last":
            matches = last_session(self.internals, progress)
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
        programs: Names = None,
        projects: Names = None,
        branches: Names = None,
        within: Mapping[str, str | None] | None = None,
        progress: Progress | None = None,
    ) -> CostReport:
        """Add up cost and tokens in groups. Each response counts under its own time, model and tags.

        Args:
            by: What to group by: any of `session`, `day`, `week`, `month`, `model`, `provider`, `workspace`, `agent`,
                `program`, `project`, `branch`, `tag:KEY` and `window`, which is five hours long and adds `program`.
            since: The first day to count: a date, or text such as `2026-12-25`, `2026-12`, `7d` or `yesterday`.
            until: The last day to count.
            tz: The time zone in which days begin: an IANA name, `local` or a `tzinfo`.
            tags: Only responses that have all of these tags, of their own or from their session.
            sessions: Only this session id, or these.
            workspace: Only sessions that ran in this folder.
            models: Only these models. A name may be a pattern such as `claude-*`, and its case is ignored.
            programs: Only sessions of these programs, such as `claude-code`. Each name may be a pattern, in any case.
            projects: Only sessions whose workspace has one of these short names.
            branches: Only responses that came while their session was on one of these git branches.
            within: Only the responses of one row of a cost report, given as its `keys`. Each value must match exactly.
            progress: A function that is called with how much is done and the total, while logs are read.
        """
        from eventsink.index.costs import cost_query

        query = cost_query(
            self._backend,
            by,
            since=since,
            until=until,
            tz=tz,
            tags=tags,
            sessions=sessions,
            workspace=workspace,
            models=models,
            programs=programs,
            projects=projects,
            branches=branches,
            within=within,
        )
        return self.internals.catalog.costs(query, progress)

    def search(
        self,
        query: str,
        *,
        prefix: bool = False,
        sessions: Names = None,
        types: Names = None,
        roles: Names = None,
        tools: Names = None,
        workspace: PathLike | None = None,
        tags: Mapping[str, str] | None = None,
        programs: Names = None,
        projects: Names = None,
        branches: Names = None,
        since: Moment = None,
        until: Moment = None,
        tz: str | tzinfo = "UTC",
        limit: int = 50,
        offset: int = 0,
        progress: Progress | None = None,
    ) -> SearchResults:
        """Find the records that hold every word of a query, best first.

        Args:
            query: The words to find. Words in double quotes must stand together as a phrase.
            prefix: Let each word, and the last word of each phrase, be the beginning of a longer one.
            sessions: Only this session id, or these.
            types: Only records of these types, such as `"message"`.
            roles: Only messages with these roles.
            tools: Only calls and results of these tools. Each is a name or a pattern such as `mcp__*`, in any case.
            workspace: Only sessions that ran in this folder.
            tags: Only sessions that have all of these tags.
            programs: Only sessions of these programs, such as `claude-code`. Each name may be a pattern, in any case.
            projects: Only sessions whose workspace has one of these short names.
            branches: Only sessions that were on one of these git branches at some time.
            since: Only records from this time or day on. A day is written as for `costs`.
            until: Only records up to and including this time, day or month.
            tz: The time zone of days, and of times in text that names none.
            limit: Return at most this many hits.
            offset: Leave out this many of the best. Pages that are read so hold each hit once.
            progress: A function that is called with how much is done and the total, while logs are read.
        """
        from eventsink.index.search.query import SearchQuery

        zone = parse_zone(tz)
        parsed = SearchQuery.parse(query, types, roles, tools, workspace, tags, since, until, limit, zone, prefix)
        parsed = parsed.skipping(offset)
        named = self._with_successors(sessions)
        keys = None if named is None else {each.key for each in chosen_sessions(self._backend, named)}
        if programs is None and projects is None and branches is None:
            return self.internals.searcher.search(parsed, keys, progress)
        wanted = SessionFilter(keys).where_run(programs, projects, branches)
        chosen = self.internals.catalog.sessions(wanted, None, progress)
        hits = self.internals.searcher.search(parsed, {session_key(meta.id) for meta in chosen}, progress)
        hits.skipped_sessions = [*chosen.skipped_sessions, *hits.skipped_sessions]
        return hits

    def locate(self, keys: Iterable[str]) -> Located:
        """Find every event, in any session, that has one of `keys` among its `lookup_keys`."""
        return self.internals.catalog.locate(keys)

    def follow(
        self, sessions: Names = None, *, cursors: Cursors | None = None, timeout: float | None = None
    ) -> Iterator[Update]:
        """Yield each new batch of records as it is written, by any process.

        Args:
            sessions: The id or ids to follow. By default it follows every session, new ones included.
            cursors: The last `Update.cursor` of each session that has been seen. Other sessions are read from their
                start. Without this argument, only what is written from now on comes.
            timeout: Stop when nothing has come for this many seconds. By default it never stops.
        """
        return self._follower(sessions, cursors).updates(timeout)

    def follow_async(
        self, sessions: Names = None, *, cursors: Cursors | None = None, timeout: float | None = None
    ) -> AsyncIterator[Update]:
        """Yield each new batch of records as `follow` does, without blocking the event loop.

        Args:
            sessions: The id or ids to follow. By default it follows every session, new ones included.
            cursors: The last `Update.cursor` of each session that has been seen. Other sessions are read from their
                start. Without this argument, only what is written from now on comes.
            timeout: Stop when nothing has come for this many seconds. By default it never stops.
        """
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
        """Make a session's context what it was at an earlier point. The history keeps everything.

        Name the point in exactly one way. A record in a subagent's lane rewinds that lane.

        Args:
            session_id: The session to rewind.
            turn: The last turn to keep. Turns count from 1, and turn 0 is what came before the first prompt.
            uuid: The uuid of the last record to keep.
            at: The `seq` of the last record to keep.
            dry_run: Return what would happen, and change nothing.
        """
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
        """Copy a session's history into a new session, and return the new id. The copy is not charged again.

        Name at most one point. Without one, the whole history is copied.

        Args:
            session_id: The session to copy.
            turn: The last turn to keep. Turns count from 1, and turn 0 is what came before the first prompt.
            uuid: The uuid of the last record to keep.
            at: The `seq` of the last record to keep.
            new_id: The id of the copy. By default one is made up.
        """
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
        """Bring the search index up to date now, and return the sessions that it had to skip.

        A search does this by itself, but goes on without an index where this raises `StorageError`. `progress` is
        called with the bytes that are done and the total.
        """
        return self.internals.searcher.catch_up(progress)

    def rebuild_search_index(self, *, progress: Progress | None = None) -> list[SkippedSession]:
        """Make the search index again from the logs, and return the sessions that it had to skip.

        `progress` is called with the bytes that are done and the total.
        """
        return self.internals.searcher.rebuild(progress)

    def verify(self, seals: Iterable[Seal] = ()) -> list[Verification]:
        """Check that every session is as it was written, and that it still holds what any of `seals` says it held."""
        return [verify(*each) for each in sessions_to_verify(self._backend, seals).items()]

    def seal(self, session_id: str) -> Seal:
        """Check the session `session_id` and return its head, to be kept where the session's writers cannot reach."""
        return seal(self._backend.session(session_id))

    def repair(self, session_id: str, *, dry_run: bool = False) -> list[Gap]:
        """Make a damaged session readable again, and return the gaps that were found.

        This appends a record that names the damaged bytes, so that readers step over them. The bytes stay in the log.

        Args:
            session_id: The session to repair. A sound one is left alone.
            dry_run: Return the gaps, and change nothing.
        """
        self._writers.release(session_id)
        session = existing(self._backend.session(session_id))
        # The check takes no lock, so that a sound session's writer is left in peace.
        return [] if verify(session).ok else session.repair(fresh_snapshot, dry_run=dry_run)

    def rebuild(self, session_id: str) -> None:
        """Make `meta.json`, and all else that is derived from the log of `session_id`, again."""
        self._writers.release(session_id)
        self.internals.catalog.forget([session_id])
        self._backend.session(session_id).rebuild(fresh_snapshot)

    def pack(
        self, sessions: Names = None, *, older_than: timedelta | None = None, progress: Progress | None = None
    ) -> PackReport:
        """Compress the logs of idle sessions. They read as before, and the next write to one unpacks it.

        A session that is in use is left as it is, and one that fails stops no other. The report names both kinds.

        Args:
            sessions: Only this session id, or these.
            older_than: Only sessions that were last active longer ago than this.
            progress: A function that is called with how many sessions are done and the total.
        """
        from eventsink.session.packing import check_packable, pack_sessions

        check_packable(self._backend)
        return pack_sessions(self._writers, chosen_sessions(self._backend, sessions), time_ago(older_than), progress)

    def delete(
        self,
        session_id: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        older_than: timedelta | None = None,
        keep_usage: bool = False,
        dry_run: bool = False,
        ever_tagged: bool = False,
        drop_tags: Names = None,
        hide_id: bool = False,
    ) -> list[str]:
        """Delete one session, or all that match a filter, and return their ids.

        Each session is checked against the filter again under its lock, so one that has just been used stays. If one
        session cannot be deleted, the rest still are, and then this raises.

        Args:
            session_id: The one id to delete, with any successors that were collected. Pass either this or a filter.
            tags: Delete the sessions that have all of these tags.
            older_than: Delete the sessions that were last active longer ago than this, and wait for no model or tool.
            keep_usage: Delete only the text, and keep token counts, costs, tags and times.
            dry_run: Return the ids, and delete nothing.
            ever_tagged: Count each of `tags` also if a session had it earlier, or has it on a response.
            drop_tags: With `keep_usage`, the name or names of the tags to delete with the text.
            hide_id: Keep only a digest of each id, also of a `session_id` that was deleted earlier. Every process that
                uses the store must have this option: an older one would not know of the deletion.
        """
        if (session_id is None) == (not tags and older_than is None):
            raise InvalidArgumentError("Say what to delete: either a session id, or tags, older_than or both.")
        removal, wanted = Removal(keep_usage, as_list(drop_tags) or (), hide_id), None
        if session_id is None:
            wanted = SessionFilter(tags=tags, idle_since=time_ago(older_than), ever_tagged=ever_tagged)
            chosen = [meta.id for meta in list_sessions(self.internals, wanted)]
        else:
            if not dry_run:
                finish_earlier_removal(self.internals, [session_id], removal)
            named = map(self._backend.session, named_for_removal(self._backend, [session_id], removal))
            chosen = [(each if is_removable_without_log(each, removal) else existing(each)).id for each in named]
        if dry_run:
            return chosen
        report = remove_sessions(self.internals, chosen, removal, wanted, with_pending=wanted is None)
        if report.failed:
            raise next(iter(report.failed.values()))
        return report.deleted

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
        """Open a session to carry on writing it. The writer also says whether it crashed, and which calls are open.

        Args:
            session_id: The session. The default is the latest unfinished one that nobody is writing.
            tools: The agent's tools, to be compared with those that the session was recorded with.
            workspace: Without a `session_id`, choose only among the sessions that ran in this folder.
            close_orphans: Answer each call that has no result as interrupted, so that a provider accepts the context.
            allow_tool_changes: Accept different `tools`, and record them.
            durability: `"written"` survives a crash of the process, and is synced within about a second. `"synced"`
                survives a power cut as soon as the call returns.
            redact: A function that gets each event before it is hashed, and returns the one to store. See
                `redact_secrets`.

        Raises:
            SessionLockedError: Another writer is running the session.
            ToolsChangedError: `tools` are not the ones that the session had.
        """
        if session_id is None:
            session_id = self._latest_unfinished(workspace)
        self._writers.release(session_id)
        session, prices = self._backend.session(session_id), self.internals.prices.path
        writer = ResumedWriter(
            session, tools, allow_tool_changes=allow_tool_changes, durability=durability, redact=redact, prices=prices
        )
        if close_orphans:
            writer.close_orphans()
        return writer

    def _with_successors(self, sessions: Names) -> list[str] | None:
        return None if sessions is None else with_successors(self._backend, as_list(sessions) or ())

    def _follower(self, sessions: Names, cursors: Cursors | None) -> Follower:
        from eventsink.session.following import Follower

        return Follower(self._backend, as_list(sessions), cursors)

    def _latest_unfinished(self, workspace: PathLike | None) -> str:
        unfinished = self.internals.catalog.session_ids(SessionFilter(workspace=workspace, statuses=UNFINISHED))
        for session_id in unfinished:
            if self.session(session_id).liveness() != "live":
                return session_id
        live = f" ({len(unfinished)} still running)" if unfinished else ""
        raise SessionNotFoundError(
            f"There is no unfinished session to resume in {self._backend.location}{live}. Start a new one."
        )
