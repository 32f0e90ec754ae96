"""A refresh finds the sessions whose rows are behind their logs, reads on in those logs, and saves the new rows."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from eventsink.diagnostics import Progress
from eventsink.index.catalog.session_rows import SessionRows
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.catalog.tool_rows import SavedCalls, ToolRows
from eventsink.index.listing import SessionFilter
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Tracker
from eventsink.storage.version import Version

SAVE_SECONDS = 0.5  # this keeps each transaction short, and is the most work that an interruption loses
_MAX_ROUNDS = 5
_REPORT_BYTES = 4 << 20


class CatalogChangedError(Exception):
    """Another thread or process removed rows that a query relied on, so the query must start again."""


class OutOfTimeError(Exception):
    """A refresh has passed its deadline. It has saved what it read, so the next one carries on from there."""


class RowState(NamedTuple):
    """This is a session's number, and the state of its log that its rows describe. All are None without rows."""

    number: int | None = None
    version: str | None = None
    cursor: str | None = None

    @property
    def carried_on(self) -> int | None:
        """This is the session's number if its rows can be added to, and None if they must be replaced."""
        return self.number if self.version else None

    def resume(self) -> tuple[Cursor | None, Version | None]:
        return (
            (Cursor.parse(self.cursor), Version.parse(self.version)) if self.cursor and self.version else (None, None)
        )


class RowUpdate(NamedTuple):
    """An update takes a session from the state `before` to `version` and `cursor`. Without `rows`, it removes them."""

    key: str
    before: RowState
    rows: SessionRows | ToolRows | None = None
    version: Version | None = None
    cursor: Cursor = Cursor()


class Refresh(ABC):
    """A refresh serves one query. `skipped` holds the sessions that it could not read, by key.

    Logs are read outside any transaction. An update is then saved only if the session's row is still as it was found,
    so threads and processes never undo each other's work.
    """

    def __init__(self, backend: Backend, progress: Progress | None = None) -> None:
        self.skipped: dict[str, SkippedSession] = {}
        self.deadline = float("inf")  # by `time.monotonic`
        self._backend, self._progress = backend, progress
        self._done = self._total = 0

    @abstractmethod
    def transaction(self, *, write: bool = False) -> AbstractContextManager[StatementBuilder]: ...

    @abstractmethod
    def update_sessions(self, keys: Collection[str] | None) -> None:
        """Bring the sessions with these keys up to date, or else all."""

    @abstractmethod
    def update_tools(self, wanted: SessionFilter) -> None:
        """Bring the tool calls of these sessions up to date, after `update_sessions`."""

    @abstractmethod
    def reading(self, keys: Collection[str] | None) -> AbstractContextManager[StatementBuilder]:
        """Open the query's own transaction, unless one of the sessions has lost its rows since the refresh."""

    @abstractmethod
    def _erased(self, sql: StatementBuilder, updates: Sequence[RowUpdate]) -> set[str]:
        """Return the keys of the updates whose rows must not be saved, as when their log has gone."""

    def save(self, updates: Sequence[RowUpdate], prefix: str = "") -> list[str]:
        """Save the updates in one transaction, and return the keys of those that were overtaken by another change."""
        if not updates:
            return []
        overtaken = []
        with self.transaction(write=True) as sql:
            erased = self._erased(sql, updates)
            states = _states(sql, [update.key for update in updates], prefix)
            for update in updates:
                key, (number, *_), rows, version, cursor = update
                if states.get(key, RowState()) != update.before or key in erased:
                    overtaken.append(key)
                elif rows:
                    rows.save(sql, key, number, str(version), str(cursor))
                else:
                    sql.delete_rows(key, is_unread=key in self.skipped)
        return overtaken

    def _catch_up(self, behind: Mapping[str, Version | None], unread: Collection[str]) -> None:
        """Read on in the logs that are `behind` these versions. Those that are `unread` are known to have no rows."""
        self._total = sum(map(_size, behind.values()))

        def read(key: str, before: RowState) -> RowUpdate | None:
            update = self._read(key, before, self._read_session)
            self._advance(_size(behind[key]))
            is_known = update.rows is None and before.number is None and (key in self.skipped) == (key in unread)
            return None if is_known else update

        self._update(behind, "", read)

    def _catch_up_tools(self, behind: Mapping[str, Version], total: int) -> None:
        """Do as `_catch_up` for tool calls. Progress is counted in sessions here, of which there are `total`."""
        self._done, self._total = 0, total
        self._advance(total - len(behind))

        def read(key: str, before: RowState) -> RowUpdate | None:
            if before.number is None:
                raise CatalogChangedError
            update = self._read(key, before, self._read_tools)
            self._advance(1)
            return update if update.rows else None

        self._update(behind, "tools_", read)

    def _update(
        self, behind: Mapping[str, Version | None], prefix: str, read: Callable[[str, RowState], RowUpdate | None]
    ) -> None:
        keys = list(behind)
        for round_number in range(_MAX_ROUNDS):
            if not keys:
                return
            with self.transaction() as sql:
                states = _states(sql, keys, prefix)
            overtaken, unsaved, save_at = [], [], time.monotonic() + SAVE_SECONDS
            for key in keys:
                before, needed = states.get(key, RowState()), behind[key]
                if round_number and needed and before.version and Version.parse(before.version).extends(needed):
                    self.skipped.pop(key, None)  # whoever overtook this query has read far enough
                elif update := read(key, before):
                    unsaved.append(update)
                if time.monotonic() > save_at:
                    overtaken += self.save(unsaved, prefix)
                    unsaved, save_at = [], time.monotonic() + SAVE_SECONDS
                    if time.monotonic() > self.deadline and key != keys[-1]:
                        raise OutOfTimeError
            keys = overtaken + self.save(unsaved, prefix)
        if keys:
            raise CatalogChangedError

    def _read(self, key: str, before: RowState, read: Callable[[LogReader, RowState], RowUpdate]) -> RowUpdate:
        session = self._backend.session_by_key(key)
        skipped: list[SkippedSession] = []
        self.skipped.pop(key, None)
        with skipping(session.id, skipped), session.read() as log:
            return read(log, before)
        self.skipped.update((key, each) for each in skipped)
        return RowUpdate(key, before)

    def _read_session(self, log: LogReader, before: RowState) -> RowUpdate:
        state, tracker = load_state(log), Tracker(SessionRows(before.carried_on), *before.resume())
        report_at = _REPORT_BYTES
        for batch in tracker.batches(log, state.meta.head.offset):
            if batch[-1].offset > report_at:
                self._report(batch[-1].offset)
                report_at = batch[-1].offset + _REPORT_BYTES
        tracker.projection.finish(log, state, self._select)
        return RowUpdate(log.session.key, before, tracker.projection, log.version, tracker.cursor)

    def _read_tools(self, log: LogReader, before: RowState) -> RowUpdate:
        tracker = Tracker(ToolRows(before.carried_on), *before.resume())
        tracker.catch_up(log).finish(log, SavedCalls(before.number, self._select))
        return RowUpdate(log.session.key, before, tracker.projection, log.version, tracker.cursor)

    def _select(self, make_statement: Callable[[StatementBuilder], str]) -> list[Any]:
        try:
            with self.transaction() as sql:
                return list(sql.run(make_statement(sql)))
        except OSError as error:  # it must not be taken for a fault of the session that is being read
            raise CatalogChangedError from error

    def _advance(self, amount: int) -> None:
        self._report(amount)
        self._done += amount

    def _report(self, offset: int) -> None:
        if self._progress and offset and self._done < self._total:
            self._progress(min(self._done + offset, self._total), self._total)


def _size(version: Version | None) -> int:
    return 1 + (version.size if version else 0)


def _states(sql: StatementBuilder, keys: Iterable[str], prefix: str) -> dict[str, RowState]:
    columns = f"key, number, {prefix}version, {prefix}cursor"
    rows = sql.run(f"SELECT {columns} FROM sessions WHERE {sql.among('key', keys)}")
    return {key: RowState(*state) for key, *state in rows}
