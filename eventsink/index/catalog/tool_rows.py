"""This module turns a log's new records into rows of tool calls. `ToolRuns` does the joining.

Only a query about tools fills these rows, so that an import or a listing does not pay for them.
"""

from __future__ import annotations

import sqlite3
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

from blake3 import blake3
from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError

from eventsink.events.values import Json, microseconds
from eventsink.index.catalog.schema import short_hash
from eventsink.index.catalog.session_rows import Select
from eventsink.projections.tool_runs import ToolRun, ToolRuns, call_ids_in
from eventsink.session.state import apply_each
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection

# A query gives these columns of `tool_calls c` to `stored_run`.
RUN_COLUMNS = "c.run, (SELECT name FROM tools WHERE tool = c.tool), c.approval_offset"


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
        self._changed: dict[ToolRun, None] = {}
        self._approval_offsets: dict[ToolRun, int | None] = {}
        self._early_offsets: dict[str, int] = {}  # of the approvals that came before their calls, by call id

    def apply(self, record: Record) -> None:
        if self._earlier is None:
            self._join(record.fields, record.offset)
        elif (call_ids := call_ids_in(record.fields)) or record.fields["type"] == "interrupt_cleared":
            self._call_ids.update(call_ids)
            self._postponed.append(record.offset)

    def finish(self, log: LogReader, select: Select) -> None:
        """Do the rest of the work that needs the log."""
        if self._postponed:
            self._load_saved(log, select)
            records = (Record(log.record_at(offset), b"", offset) for offset in self._postponed)
            apply_each(log, records, lambda record: self._join(record.fields, record.offset))
        self._rows, self._names = [], {run.tool for run in self._changed if isinstance(run.tool, str)}
        for run in self._changed:
            try:
                self._rows.append(_row(run, self._approval_offsets.get(run)))
            except (TypeError, AttributeError, PydanticSerializationError):
                raise log.invalid_record(run.offset) from None

    def save(self, connection: sqlite3.Connection, key: str, number: int | None, version: str, cursor: str) -> None:
        execute, execute_many = connection.execute, connection.executemany
        execute("UPDATE sessions SET tools_version = ?, tools_cursor = ? WHERE key = ?", [version, cursor, key])
        if self._earlier is None:
            execute("DELETE FROM tool_calls WHERE session = ?", [number])
        if self._earlier is None or self._postponed:
            execute("DELETE FROM approvals WHERE session = ?", [number])
        execute_many("INSERT INTO approvals VALUES (?, ?)", ((number, at) for at in self._early_offsets.values()))
        execute_many("INSERT OR IGNORE INTO tools VALUES (?, ?)", ((_tool_number(name), name) for name in self._names))
        execute_many(f"REPLACE INTO tool_calls VALUES (?{', ?' * 12})", ((number, *row) for row in self._rows))

    def _load_saved(self, log: LogReader, select: Select) -> None:
        calls = f"SELECT {RUN_COLUMNS} FROM tool_calls c INDEXED BY"
        rows = select(
            lambda sql: (
                f"""{calls} tool_calls_by_id WHERE session = {sql.value(self._earlier)}
            AND id_hash IN {sql.many(short_hash(str(each)) for each in self._call_ids)}
            UNION {calls} waiting_tool_calls WHERE session = {sql.value(self._earlier)} AND is_waiting"""
            )
        )
        self._approval_offsets = {stored_run(row): row[-1] for row in rows}
        early = select(lambda sql: f"SELECT offset FROM approvals WHERE session = {sql.value(self._earlier)}")
        approvals = {offset: log.record_at(offset) for (offset,) in early}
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


def stored_run(row: Any) -> ToolRun:
    """Return the run in a row of `RUN_COLUMNS`. Its decision has no `by` or `reason`: those are in the approval."""
    run = _run_adapter().validate_json(row[0])
    run.tool = row[1]
    return run


def _row(run: ToolRun, approval_offset: int | None) -> tuple[object, ...]:
    duration, is_estimated = run.timing
    without_text = replace(run, tool="", decision=run.decision and replace(run.decision, by=None, reason=None))
    return (
        *run.key,
        short_hash(run.id),
        _tool_number(run.tool),
        microseconds(run.ts) // 1_000_000,
        run.is_own,
        run.waiting,
        run.outcome,
        None if duration is None else duration // timedelta.resolution,
        is_estimated,
        approval_offset,
        _run_adapter().dump_json(without_text, exclude_defaults=True, warnings="error"),
    )


def _tool_number(name: str) -> int:
    return int.from_bytes(blake3(name.encode()).digest(8), signed=True)


@cache
def _run_adapter() -> TypeAdapter[ToolRun]:
    return TypeAdapter(ToolRun)
