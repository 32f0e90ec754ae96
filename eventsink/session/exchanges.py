"""An exchange is one model request, read back together with what it sent and what came of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eventsink.events import Event, Message, ModelRequest, RequestDetails, RequestFinished, ToolResult, Usage
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.context import Range, select_backward
from eventsink.projections.open_requests import lost_usage_uuid
from eventsink.session.history import ContextEvent, without_synthetic_calls
from eventsink.session.request_parts import PART_FIELDS
from eventsink.session.state import empty_state, fold
from eventsink.storage.reader import LogReader


@dataclass(slots=True)
class Exchange:
    """An exchange is a model request with its response. `SessionReader.requests` returns them.

    Attributes:
        request: The request, with its `settings`, `instructions` and `tools` filled in.
        finished: How it ended, or None if that is not on record.
        replies: The messages that the response became.
        usage: What it used. A response that was billed under several models has one for each.
    """

    request: ModelRequest
    _lane: Sequence[ContextEvent] = field(repr=False)
    _ranges: Sequence[Range] = field(repr=False)
    finished: RequestFinished | None = None
    replies: list[Message] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)

    @property
    def messages(self) -> list[Message | ToolResult]:
        """These are the messages and tool results that the model was sent, in order."""
        newest_first: Iterator[Json] = ({"seq": event.seq, "event": event} for event in reversed(self._lane))
        chosen = [each["event"] for each in select_backward(self._ranges, newest_first)]
        context = list(without_synthetic_calls(reversed(chosen)))
        if self.request.context is None:
            return context
        return [event for entry in self.request.context for event in self._sent(entry, context)]

    def _sent(self, entry: Any, context: list[ContextEvent]) -> list[Any]:
        if isinstance(entry, dict):
            return [from_record(entry | {"uuid": self.request.uuid, "ts": self.request.ts})]
        return context[entry[0] : entry[1] or None] if entry else []  # None stands for a part that damage has taken


def read_exchanges(log: LogReader) -> list[Exchange]:
    state = empty_state(log.session.id)
    parts: Json = {}
    lanes: defaultdict[str | None, list[ContextEvent]] = defaultdict(list)
    exchanges: dict[str, Exchange] = {}
    for record in log.forward():
        fold(log, state, [record])
        event: Event = from_record(record.fields)
        exchange = exchanges.get(record.fields.get("request_uuid", ""))
        if isinstance(event, Message | ToolResult):
            lanes[event.agent_id].append(event)
        elif event.type == "request_part":
            parts[event.uuid] = record.fields.get("value")
        elif isinstance(event, ModelRequest):
            ranges = state.lane(event.agent_id).ranges(record.end.seq)
            exchanges[event.uuid] = Exchange(_with_parts(event, parts), lanes[event.agent_id], ranges)
        elif exchange and isinstance(event, RequestDetails):
            seen = state.lane(event.agent_id).ranges(record.end.seq) if event.has_context else None
            exchanges[event.request_uuid] = _with_details(exchange, event, seen, parts)
        elif exchange and isinstance(event, RequestFinished):
            exchange.finished = event
        elif exchange and isinstance(event, Usage):
            exchange.usage.append(event)
    messages = {event.uuid: event for lane in lanes.values() for event in lane if isinstance(event, Message)}
    for exchange in exchanges.values():
        if exchange.finished and exchange.finished.status != "lost":  # a late answer has replaced the settlement
            exchange.usage = [each for each in exchange.usage if each.uuid != lost_usage_uuid(exchange.request.uuid)]
        named = [*((exchange.finished and exchange.finished.message_uuids) or ())]
        named += filter(None, (usage.message_uuid for usage in exchange.usage))
        exchange.replies = [messages[uuid] for uuid in dict.fromkeys(named) if uuid in messages]
    return list(exchanges.values())


def _with_details(exchange: Exchange, details: RequestDetails, ranges: Sequence[Range] | None, parts: Json) -> Exchange:
    names = ("model", "provider", *(f"{name}_uuid" for name in PART_FIELDS))
    told = {name: value for name in names if (value := getattr(details, name))}
    told |= {"context": None} if details.has_context else {}
    exchange.request = _with_parts(exchange.request.model_copy(update=told), parts)
    return exchange if ranges is None else replace(exchange, _ranges=ranges)


def _with_parts(request: ModelRequest, parts: Json) -> ModelRequest:
    found = {name: parts.get(getattr(request, f"{name}_uuid")) for name in PART_FIELDS}
    if found["tools"]:
        found["tools"] = [parts[uuid] for uuid in found["tools"] if uuid in parts]
    if request.context:
        found["context"] = [parts.get(entry) if isinstance(entry, str) else entry for entry in request.context]
    return request.model_copy(update=found)
