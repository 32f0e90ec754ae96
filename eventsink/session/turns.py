"""This module finds a point in a session: the end of a turn, or a record. It searches from the end of the log."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta, starts_turn
from eventsink.storage.chain import START, Position, Record
from eventsink.storage.reader import LogReader


class Point(NamedTuple):
    """A point is the last record to keep, named in exactly one of three ways."""

    turn: int | None = None
    uuid: str | None = None
    seq: int | None = None

    def find(self, log: LogReader, meta: SessionMeta) -> Json:
        given = {name: value for name, value in self._asdict().items() if value is not None}
        if len(given) != 1:
            raise InvalidArgumentError("Say where to go back to: either a turn, a uuid or a record's number.")
        if self.turn is not None:
            return _end_of_turn(log, meta, self.turn)
        ((name, value),) = given.items()
        records = (record.fields for record in log.backward(meta.head))
        if record := next((record for record in records if record[name] == value), None):
            return record
        raise InvalidArgumentError(f"Session {meta.id!r} has no record with {name} {value!r}.")


def _start_of_turn(log: LogReader, meta: SessionMeta, turn: int) -> Position:
    """Return the position just before a turn's prompt. Turn 0 is all that comes before the first prompt."""
    prompts_to_pass = meta.turn_count - turn + 1
    if turn > 0:
        for record in log.backward(meta.head):
            if prompts_to_pass <= 0:
                return record.end
            prompts_to_pass -= starts_turn(record.fields)
    return START


def _end_of_turn(log: LogReader, meta: SessionMeta, turn: int) -> Json:
    if 0 <= turn <= meta.turn_count and (last := _last_of_turn(log.forward(_start_of_turn(log, meta, turn)), turn)):
        return last
    raise InvalidArgumentError(f"Session {meta.id!r} has turns 0 to {meta.turn_count}, and no turn {turn}.")


def _last_of_turn(records: Iterable[Record], turn: int) -> Json | None:
    last, is_over, is_batch_open = None, False, False
    for fields, _, _ in records:
        if starts_turn(fields) and (last or not turn):
            break
        if "agent_id" not in fields and turn:
            is_over = _lies_between_turns(fields, is_over, is_batch_open)
        is_batch_open = "more" in fields
        if not is_over:
            last = fields
    return last


def _lies_between_turns(record: Json, so_far: bool, is_batch_open: bool) -> bool:
    """Return whether a record is a compaction, a rewind or new instructions that follow a turn's last message.

    A reordering of the turn's messages is part of the turn, and so is the list that they were saved in.
    """
    if record["type"] in MESSAGE_TYPES:
        return bool(record.get("synthetic")) or record.get("role") in ("system", "developer")
    if record["type"] == "context_set":
        is_saved_with_them = is_batch_open and record.get("reason") == "replaced"
        return so_far or not (is_saved_with_them or ("append" in record and "ranges" not in record))
    return so_far or record["type"] == "compaction_boundary"
