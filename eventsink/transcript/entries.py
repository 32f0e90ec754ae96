"""This module holds the rules that every view shares, and applies them to one record at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eventsink.billing.totals import USAGE_TYPES
from eventsink.events import CompactionBoundary, Event, Interrupt, Message, UnknownEvent
from eventsink.events.codec import from_record
from eventsink.events.flags import is_internal
from eventsink.events.values import Json
from eventsink.formats.common import claude_markup, codex_markup
from eventsink.lru import BoundedDict
from eventsink.projections.meta import starts_turn
from eventsink.projections.tool_runs import ToolRun, ToolRuns
from eventsink.storage.chain import Record

_BOOKKEEPING_TYPES = frozenset(
    {"session_started", "session_updated", "running_total"}
    | {"model_request", "request_details", "request_part", "request_progress"}
)
_NOT_A_MESSAGE = -1
_UNPARSED = UnknownEvent.model_construct(type="unparsed")


def is_bookkeeping(record: Json) -> bool:
    """Return whether a record is of no interest to a reader. An adapter's saved state is; an application's is not."""
    if record["type"] in ("state_saved", "state_deleted"):
        return is_internal(record)
    if record["type"] == "request_finished":
        return record.get("status") == "ok"
    if record["type"] == "custom":
        return record.get("data") is None
    return record["type"] in _BOOKKEEPING_TYPES


def asks_for_approval(event: Event) -> bool:
    """Return whether an event is a pause for a decision on some calls. That is no failure, as other interrupts are."""
    return isinstance(event, Interrupt) and bool(event.pending_tool_calls)


def is_summary(message: Message, boundary: CompactionBoundary) -> bool:
    """Return whether a message is a compaction's summary and nothing more, so that it is shown with the compaction."""
    is_prompt = message.role == "user" and not message.synthetic and not message.agent_id
    if boundary.summary_uuid is None and boundary.native_format == "claude-code":  # older releases only link back
        is_named = message.role == "user" and message.parent_uuid == boundary.uuid
    else:
        is_named = message.uuid == boundary.summary_uuid
    return is_named and message.agent_id == boundary.agent_id and not is_prompt and not message.tool_calls


def billed_uuid(record: Json) -> str | None:
    """Return the uuid of the message that a usage is for, or of the usage that a correction is for."""
    if record["type"] not in USAGE_TYPES:
        return None
    uuid = record.get("message_uuid" if record["type"] == "usage" else "usage_uuid")
    return uuid if isinstance(uuid, str) else None


_WITHOUT_MARKUP: dict[object, Callable[[Json], Json]] = {
    "claude-code": claude_markup.for_reading,
    "codex": codex_markup.for_reading,
}


class ParsedRecord(NamedTuple):
    """A parsed record is a record's fields and its event, without the `native` payload, which no view shows."""

    fields: Json
    event: Event

    @classmethod
    def of(cls, fields: Json) -> ParsedRecord:
        if "native" in fields:
            fields = fields.copy()
            del fields["native"]
        try:
            for_reading = _WITHOUT_MARKUP.get(fields.get("native_format"))
            return cls(fields, from_record(for_reading(fields) if for_reading else fields))
        except (ValueError, TypeError, KeyError):  # even the fields that all events have are wrong
            return cls(fields, UnknownEvent.model_construct(type=fields["type"], seq=fields["seq"]))


@dataclass(slots=True, eq=False)
class TranscriptEntry:
    """An entry is a record, with what it means in its session.

    Attributes:
        turn: The turn that the record is stored in. Turn 0 is all that comes before the first prompt.
        runs: The tool calls that the record makes, answers, decides or waits on. Later records go on changing them.
        claimed: For a message, the uuids of its responses that were stored before it.
        names_unseen: Whether it is a usage or a correction for a record that the reader has not seen.
    """

    fields: Json
    event: Event
    turn: int
    runs: list[ToolRun]
    _turn_of: Mapping[str, int]
    claimed: Sequence[str] = ()
    names_unseen: bool = False

    @property
    def charged_turn(self) -> int:
        """A usage or a correction counts toward this turn's cost. It changes if the message comes in the next turn."""
        return self._turn_of[response_uuid(self.fields)]


class EntryReader:
    """An entry reader turns a session's records, given in order, into entries.

    Args:
        turn: The turn that the log has reached before the first record that the reader is given.
        max_calls: How many tool call ids to remember. By default it remembers all.
        max_uuids: How many messages and responses to remember the turn of. By default it remembers all.
    """

    def __init__(self, turn: int = 0, max_calls: int | None = None, max_uuids: int | None = None) -> None:
        self._turn, self._runs = turn, ToolRuns(limit=max_calls)
        self._turn_of: dict[str, int] = {} if max_uuids is None else BoundedDict(max_uuids)
        # These hold the uuids of responses by the message that they wait for, in this turn and in the last.
        self._early: dict[str, list[str]] = {}
        self._earlier: dict[str, list[str]] = {}

    def read(self, record: Record) -> TranscriptEntry:
        entry = self.skim(*ParsedRecord.of(record.fields))
        if not isinstance(entry.event, UnknownEvent):
            try:
                entry.runs = self._runs.apply(entry.fields, record.offset)
            except (ValueError, TypeError):  # a result whose times cannot be read answers no call
                entry.runs = []
        return entry

    def skim(self, fields: Json, event: Event = _UNPARSED) -> TranscriptEntry:
        """Work out only a record's turn and the turn that pays for it, which needs no parsing."""
        if starts_turn(fields):
            self._turn, self._early, self._earlier = self._turn + 1, {}, self._early
        entry, uuid = TranscriptEntry(fields, event, self._turn, [], self._turn_of), fields["uuid"]
        if fields["type"] in USAGE_TYPES:
            self._charge(entry)
        elif fields["type"] == "message":
            entry.claimed = (*self._earlier.pop(uuid, ()), *self._early.pop(uuid, ()))
            for each in (uuid, *entry.claimed):
                self._turn_of[each] = self._turn
        elif fields["type"] != "tool_result":
            self._turn_of[uuid] = _NOT_A_MESSAGE
        return entry

    def turn_of(self, uuid: str) -> int:
        return self._turn_of[uuid]

    def _charge(self, entry: TranscriptEntry) -> None:
        """Charge a response, with its corrections, to the turn of its message, however late it was stored.

        The message may also follow, in this turn or the next. A response without one is charged where it is stored.
        """
        named, uuid = billed_uuid(entry.fields), response_uuid(entry.fields)
        turn = self._turn_of.get(named, _NOT_A_MESSAGE) if named else _NOT_A_MESSAGE
        if named and named not in self._turn_of:
            entry.names_unseen = True
            self._early.setdefault(named, []).append(uuid)
        self._turn_of[uuid] = self._turn if turn == _NOT_A_MESSAGE else turn


def response_uuid(record: Json) -> str:
    """Return the uuid of the usage record that a usage is, or that a correction corrects."""
    return (record["type"] == "usage_correction" and billed_uuid(record)) or str(record["uuid"])
