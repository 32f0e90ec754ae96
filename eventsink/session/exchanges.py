"""An exchange is one model request, read back together with what it sent and what came of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from eventsink.events import (
    Event,
    Message,
    ModelRequest,
    RequestDetails,
    RequestFinished,
    RequestPart,
    ToolResult,
    Usage,
)
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.context import Range, select_backward
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.open_requests import lost_usage_uuid
from eventsink.projections.state import SessionState
from eventsink.session.history import ContextEvent, without_synthetic_calls
from eventsink.session.request_parts import PART_FIELDS
from eventsink.session.state import empty_state, fold
from eventsink.storage.reader import LogReader


@dataclass(slots=True)
class Exchange(ABC):
    """An exchange is a model request with its response. `SessionReader.requests` returns them.

    Attributes:
        request: The request, with its `settings`, `instructions` and `tools` filled in.
        finished: How it ended, or None if that is not on record.
        replies: The messages that the response became.
        usage: What it used. A response that was billed under several models has one for each.
    """

    request: ModelRequest
    finished: RequestFinished | None = None
    replies: list[Message] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)

    @property
    @abstractmethod
    def messages(self) -> list[Message | ToolResult]:
        """These are the messages and tool results that the model was sent, in order."""


@dataclass(slots=True, kw_only=True)
class StoredExchange(Exchange):
    """A stored exchange also knows where its messages are in the log, which only eventsink's own modules need.

    Attributes:
        lane: Every message and result of its lane. All the lane's exchanges share this list.
        context: The `seq` ranges that were the lane's context when the request was made.
    """

    lane: Sequence[ContextEvent] = field(repr=False)
    context: Sequence[Range] = field(repr=False)

    @property
    def messages(self) -> list[Message | ToolResult]:
        newest_first: Iterator[Json] = ({"seq": event.seq, "event": event} for event in reversed(self.lane))
        chosen = [each["event"] for each in select_backward(self.context, newest_first)]
        context = chosen[::-1]
        if self.request.context is None:
            return context
        return [event for entry in self.request.context for event in self._sent(entry, context)]

    @property
    def last_seq(self) -> int:
        """This is the last record that could have been sent. It follows the request if its details came later."""
        return max([self.request.seq or 0, *(last for _, last in self.context)])

    def left_out(self) -> int:
        """Return how many of its lane's earlier messages the request was not sent, without going through them."""
        if self.request.context is None and self.context == [(1, self.request.seq)]:  # the usual case, made quick
            return 0
        return self._count_up_to(self.last_seq) - sum(map(len, self._sent_spans()))

    def sent_ranges(self) -> tuple[list[Range], list[Json]]:
        """Return the `seq` ranges of its lane that the request was sent, and the messages that only it had.

        Unlike `messages`, this does not go through the context.
        """
        if (entries := self.request.context) is None:
            return list(self.context), []
        ranges = [(self.lane[span[0]].seq or 0, self.lane[span[-1]].seq or 0) for span in self._sent_spans()]
        return ranges, [entry for entry in entries if isinstance(entry, dict)]

    def _sent_spans(self) -> Iterator[range]:
        """Yield the runs of indexes in `lane` that the request was sent."""
        spans = [range(self._count_up_to(first - 1), self._count_up_to(last)) for first, last in self.context]
        starts = [0, *accumulate(map(len, spans))]
        entries = [[0, 0]] if self.request.context is None else self.request.context
        for start, stop in (entry for entry in entries if isinstance(entry, list) and entry):
            wanted = range(starts[-1])[start : stop or None]
            for index in range(bisect_right(starts, wanted.start) - 1, bisect_left(starts, wanted.stop)):
                if span := spans[index][max(wanted.start - starts[index], 0) : wanted.stop - starts[index]]:
                    yield span

    def _count_up_to(self, seq: int) -> int:
        return bisect_right(self.lane, seq, key=lambda event: event.seq or 0)

    def _sent(self, entry: Any, context: list[ContextEvent]) -> list[Any]:
        if isinstance(entry, dict):
            return [from_record(entry | {"uuid": self.request.uuid, "ts": self.request.ts})]
        return context[entry[0] : entry[1] or None] if entry else []  # None stands for a part that damage has taken


class ExchangeReader:
    """An exchange reader puts requests together from a session's events, which it is given in order."""

    def __init__(self) -> None:
        self._parts: Json = {}
        self._lanes: defaultdict[str | None, list[ContextEvent]] = defaultdict(list)
        self._unlisted: set[str] = set()
        self._exchanges: dict[str, StoredExchange] = {}

    def apply(self, event: Event, state: SessionState) -> None:
        """Take in an event. `state` is the session's, as of that event."""
        if isinstance(event, Message | ToolResult):
            self._lanes[event.agent_id] += without_synthetic_calls([event], self._unlisted)
        elif isinstance(event, RequestPart):
            self._parts[event.uuid] = event.value
        elif isinstance(event, ModelRequest):
            ranges = state.lane(event.agent_id).ranges(event.seq or 0)
            request, lane = _with_parts(event, self._parts), self._lanes[event.agent_id]
            self._exchanges[event.uuid] = StoredExchange(request, lane=lane, context=ranges)
        elif exchange := self._exchanges.get(getattr(event, "request_uuid", None) or ""):
            if isinstance(event, RequestDetails):
                seen = state.lane(event.agent_id).ranges(event.seq or 0) if event.has_context else None
                self._exchanges[event.request_uuid] = _with_details(exchange, event, seen, self._parts)
            elif isinstance(event, RequestFinished):
                exchange.finished = event
            elif isinstance(event, Usage):
                exchange.usage.append(event)

    def exchanges(self) -> list[StoredExchange]:
        lanes = self._lanes.values() if self._exchanges else ()
        messages = {event.uuid: event for lane in lanes for event in lane if isinstance(event, Message)}
        for exchange in self._exchanges.values():
            if exchange.finished and exchange.finished.status != "lost":  # a late answer has replaced the settlement
                settlement = lost_usage_uuid(exchange.request.uuid)
                exchange.usage = [each for each in exchange.usage if each.uuid != settlement]
            named = [*((exchange.finished and exchange.finished.message_uuids) or ())]
            named += filter(None, (usage.message_uuid for usage in exchange.usage))
            exchange.replies = [messages[uuid] for uuid in dict.fromkeys(named) if uuid in messages]
        return list(self._exchanges.values())


def read_exchanges(log: LogReader) -> list[StoredExchange]:
    state, reader = empty_state(log.session.id), ExchangeReader()
    for record in log.forward():
        reader.apply(from_record(record.fields), fold(log, state, [record]))
    return reader.exchanges()


def read_exchange(log: LogReader, request: Json) -> tuple[Exchange, int]:
    """Return the exchange of one request's record, and its `left_out`. It keeps no message from outside its context."""
    state, reader, unlisted = empty_state(log.session.id), ExchangeReader(), set[str]()
    offsets: dict[int, int] = {}
    for record in log.forward():
        fields = record.fields
        fold(log, state, [record])
        is_its_own = request["uuid"] in (fields["uuid"], fields.get("request_uuid"))
        if fields["type"] in MESSAGE_TYPES and fields.get("agent_id") == request.get("agent_id"):
            may_be_unlisted = fields.get("synthetic") or fields.get("call_message_uuid") in unlisted
            if not may_be_unlisted or list(without_synthetic_calls([from_record(fields)], unlisted)):
                offsets[fields["seq"]] = record.offset
        elif is_its_own or fields["type"] == "request_part":
            reader.apply(from_record(fields), state)
        if is_its_own and fields["type"] == "request_finished" and fields.get("status") != "lost":
            break
    (exchange,), skipped = reader.exchanges(), 0
    ranges, finished, end = exchange.context, exchange.finished, exchange.last_seq
    for seq, offset in offsets.items():
        if any(first <= seq <= last for first, last in ranges) or (finished and seq > end):
            reader.apply(from_record(log.record_at(offset)), state)
        else:
            skipped += seq <= end
    exchange = reader.exchanges()[0]
    return exchange, exchange.left_out() + skipped


def _with_details(
    exchange: StoredExchange, details: RequestDetails, ranges: Sequence[Range] | None, parts: Json
) -> StoredExchange:
    names = ("model", "provider", *(f"{name}_uuid" for name in PART_FIELDS))
    told = {name: value for name in names if (value := getattr(details, name))}
    told |= {"context": None} if details.has_context else {}
    exchange.request = _with_parts(exchange.request.model_copy(update=told), parts)
    return exchange if ranges is None else replace(exchange, context=ranges)


def _with_parts(request: ModelRequest, parts: Json) -> ModelRequest:
    found = {name: parts.get(getattr(request, f"{name}_uuid")) for name in PART_FIELDS}
    if found["tools"]:
        found["tools"] = [parts[uuid] for uuid in found["tools"] if uuid in parts]
    if request.context:
        found["context"] = list(_entries(request.context, parts))
    return request.model_copy(update=found)


def _entries(context: Sequence[Any], parts: Json) -> Iterator[Any]:
    """Yield a stored context's entries, with the contents of each part in place of its uuid."""
    for entry in context:
        if isinstance(entry, str) and entry.startswith("context:"):
            yield from _entries(parts.get(entry) or [None], parts)
        else:
            yield parts.get(entry) if isinstance(entry, str) else entry
