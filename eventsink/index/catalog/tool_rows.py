"""This module turns a log's new records into rows of tool calls. `ToolRuns` does the joining.

Only a query about tools fills these rows, so that an import or a listing does not pay for them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError

from eventsink.events.values import Json, microseconds
from eventsink.index.catalog.schema import short_hash
from eventsink.index.catalog.session_rows import Select
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.projections.tool_runs import ToolRun, ToolRuns, call_ids_in
from eventsink.session.state import apply_each
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection

_CHANGING_COLUMNS = (
    *("time", "is_own", "is_waiting", "outcome", "duration", "is_estimated"),
    *("is_decided_by_person", "approval_offset", "run"),
)
_SAVE_CALL = f"""
    INSERT INTO tool_calls (session, tool, seq, position, id_hash, {", ".join(_CHANGING_COLUMNS)})
    VALUES (?{", ?" * 13}) ON CONFLICT (session, seq, position) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in _CHANGING_COLUMNS)}"""


class SavedCalls:
    """This reads the saved calls of the session with this `number`, for a projection that carries on from them."""

    def __init__(self, number: int | None, select: Select) -> None:
        self._number, self._select = number, select

    def runs(self, id_hashes: Collection[int]) -> Sequence[Any]:
        """Return the `run_columns` of the calls that have these hashes, and of those that are waiting."""

        def statement(sql: StatementBuilder) -> str:
            calls, session = f"SELECT {run_columns(sql)} FROM tool_calls c", sql.value(self._number)
            return f"""
                {calls} {sql.indexed_by("tool_calls_by_id")}
                WHERE session = {session} AND {sql.among("id_hash", id_hashes)}
                UNION {calls} {sql.indexed_by("waiting_tool_calls")} WHERE session = {session} AND is_waiting"""

        return self._select(statement)

    def early_approvals(self) -> list[int]:
        """Return the offsets of the approvals that came before their calls."""
        rows = self._select(lambda sql: f"SELECT byte_offset FROM approvals WHERE session = {sql.value(self._number)}")
        return [offset for (offset,) in rows]


class ToolRows(Projection):
    """This projection collects the tool calls that its records make or change. Call `finish`, and then `save`.

    It carries on from the saved calls of the session with this `number`, and loads only those that the records name.
    """

    def __init__(self, number: int | None) -> None:
        self.reset()
        self._earlier = number

    def reset(self) -> None:
        self._earlier = None
        self._runs = ToolRuns()
        self._call_ids: set[str] = set()
        self._postponed: list[int] = []  # the offsets of the records that must wait for the saved calls
        self._saved_early: list[int] = []
        self._changed: dict[ToolRun, None] = {}
        self._approval_offsets: dict[ToolRun, int | None] = {}
        self._early_offsets: dict[str, int] = {}  # of the approvals that came before their calls, by call id

    def apply(self, record: Record) -> None:
        if self._earlier is None:
            self._join(record.fields, record.offset)
        elif (call_ids := call_ids_in(record.fields)) or record.fields["type"] == "interrupt_cleared":
            self._call_ids.update(call_ids)
            self._postponed.append(record.offset)

    @property
    def adds_rows(self) -> bool:
        """If this is false, no record concerned a tool, and there is no need to save."""
        return self._earlier is None or bool(self._postponed)

    @property
    def early_approvals(self) -> list[int]:
        """After `finish`, this is what `SavedCalls` will return once the rows are saved."""
        return list(self._early_offsets.values())

    def stored_rows(self) -> Iterator[tuple[ToolRun, tuple[Any, ...]]]:
        """Yield each run that has changed with its `run_columns`, after `finish`."""
        for run, (name, (*_, approval_offset, as_json)) in zip(self._changed, self._rows, strict=True):
            yield run, (as_json, name, approval_offset)

    def finish(self, log: LogReader, saved: SavedCalls) -> None:
        """Do the rest of the work that needs the log."""
        if self._postponed:
            self._load_saved(log, saved)
            records = (Record(log.record_at(offset), b"", offset) for offset in self._postponed)
            apply_each(log, records, lambda record: self._join(record.fields, record.offset))
        self._rows = []
        for run in self._changed:
            try:
                self._rows.append((run.tool, _row(run, self._approval_offsets.get(run))))
            except (TypeError, AttributeError, PydanticSerializationError):
                raise log.invalid_record(run.offset) from None

    def save(self, sql: StatementBuilder, key: str, number: int | None, version: str, cursor: str) -> None:
        sql.execute("UPDATE sessions SET tools_version = ?, tools_cursor = ? WHERE key = ?", [version, cursor, key])
        for table in ("tool_calls", "approvals") if self._earlier is None else ():
            sql.execute(f"DELETE FROM {table} WHERE session = ?", [number])
        before, after = set(self._saved_early), set(self._early_offsets.values())
        sql.execute_many(
            "DELETE FROM approvals WHERE session = ? AND byte_offset = ?", [(number, at) for at in before - after]
        )
        sql.execute_many("INSERT INTO approvals VALUES (?, ?)", [(number, at) for at in after - before])
        tools = sql.store_tools({name for name, _ in self._rows})
        sql.execute_many(_SAVE_CALL, ((number, tools[name], *row) for name, row in self._rows))

    def _load_saved(self, log: LogReader, saved: SavedCalls) -> None:
        rows = saved.runs({short_hash(str(each)) for each in self._call_ids})
        self._approval_offsets = {stored_run(row): row[-1] for row in rows}
        self._saved_early = saved.early_approvals()
        approvals = {offset: log.record_at(offset) for offset in self._saved_early}
        self._early_offsets = {approval["tool_call_id"]: offset for offset, approval in approvals.items()}
        by_id = {call_id: approvals[offset] for call_id, offset in self._early_offsets.items()}
        self._runs = ToolRuns(self._approval_offsets, by_id)

    def _join(self, fields: Json, offset: int) -> None:
        is_approval, changed = fields["type"] == "approval", self._runs.apply(fields, offset)
        if is_approval and not changed:
            self._early_offsets[fields["tool_call_id"]] = offset
        for run in changed:
            self._changed[run] = None
            if is_approval:
                self._approval_offsets[run] = offset
        for run in changed if self._early_offsets else ():
            if run.id in self._early_offsets and run.id not in self._runs.early_approvals:
                early = self._early_offsets.pop(run.id)
                if run.decision:
                    self._approval_offsets[run] = early


def run_columns(sql: StatementBuilder) -> str:
    """Return the columns of `tool_calls c` that `stored_run` needs."""
    return f"c.run, {sql.tool_name('c.tool')}, c.approval_offset"


def stored_run(row: Any) -> ToolRun:
    """Return the run in a row of `run_columns`. Its decision has no `by` or `reason`: those are in the approval."""
    run = _run_adapter().validate_json(row[0])
    run.tool = row[1]
    return run


def _row(run: ToolRun, approval_offset: int | None) -> tuple[object, ...]:
    duration, is_estimated = run.timing
    without_text = replace(run, tool="", decision=run.decision and replace(run.decision, by=None, reason=None))
    return (
        *run.key,
        short_hash(run.id),
        microseconds(run.ts) // 1_000_000,
        run.is_own,
        run.waiting,
        run.outcome,
        None if duration is None else duration // timedelta.resolution,
        is_estimated,
        bool(run.decision and not run.decision.is_automatic),
        approval_offset,
        _run_adapter().dump_json(without_text, exclude_defaults=True, warnings="error"),
    )


@cache
def _run_adapter() -> TypeAdapter[ToolRun]:
    return TypeAdapter(ToolRun)
