"""This module finds what is new in a request's messages, since every span repeats the history so far."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Event, Message, ToolResult, hash_arguments
from eventsink.events.base import derived_uuid
from eventsink.events.values import Json
from eventsink.recording.channel import Channel
from eventsink.recording.conversation import Conversation
from eventsink.recording.items import ItemEntry
from eventsink.recording.step import Step
from eventsink.runtimes.opentelemetry import messages, spans
from eventsink.runtimes.opentelemetry.messages import answered_call
from eventsink.session.history import ContextEvent

Make = Callable[..., ContextEvent]


class SentItems(NamedTuple):
    """These are a request's instructions and messages. `truncated` names the attributes that were cut short."""

    items: list[Json]
    identities: list[Json]
    truncated: list[str]


class SpanHistory:
    """A span history reads the messages of a lane's requests. It parses only what a span adds to the one before.

    Use it only inside a step of that lane.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._text = ""  # the latest list of messages, without its closing bracket
        self._items: list[Json] = []
        self._identities: list[Json] = []

    def record(self, step: Step, span: ReadableSpan) -> list[str]:
        """Make a request's instructions and messages the context, and return the names of those that are truncated."""
        sent = self.read(span)
        self._add_missing_results(step)
        events_for = _truncated_request_events if "input" in sent.truncated else _request_events
        step.add(*events_for(step.internals.conversation, sent.identities, _maker(step, sent.items, span)))
        return sent.truncated

    def record_call(self, step: Step, tool: ReadableSpan, request: ReadableSpan) -> None:
        """Record the messages of a later `request` up to the one that called `tool`, if the context lacks that one."""
        sent, conversation = self.read(request), step.internals.conversation
        unknown = (at for at, match in enumerate(conversation.match(sent.identities)) if match is None)
        replies = ((at, Message(**sent.items[at])) for at in unknown if sent.items[at].get("role") == "assistant")
        fits = [(fit, at) for at, reply in replies for call in reply.tool_calls if (fit := spans.fit(tool, call))]
        if fits:
            step.add(
                *_request_events(conversation, sent.identities[: max(fits)[1] + 1], _maker(step, sent.items, tool))
            )

    def read(self, span: ReadableSpan) -> SentItems:
        parts, instructions_are_cut = messages.read_list(spans.attribute(span, "system_instructions"))
        first = messages.to_items([{"role": "system", "parts": parts}], instructions_are_cut)
        is_cut = self._read(spans.attribute(span, "input.messages"))
        truncated = [name for name, cut in (("input", is_cut), ("instructions", instructions_are_cut)) if cut]
        return SentItems([*first, *self._items], [*map(self.identity, first), *self._identities], truncated)

    def synthetic_results(self, step: Step) -> dict[datetime | None, ToolResult]:
        """Return the lane's stored results whose calls are known from their tool spans alone, by when those began."""
        events = [*self._channel.reader.lane(step.internals.lane["agent_id"])] if self._channel.stored.exists() else []
        calls = {event.uuid for event in events if isinstance(event, Message) and event.synthetic}
        results = (event for event in events if isinstance(event, ToolResult) and event.call_message_uuid in calls)
        return {result.audit.started_at: result for result in results if result.audit}

    def identity(self, item: Json) -> Json:
        """Return an item's identity as it will be after redaction, so that another process can recognise it."""
        if answered_call(item) or not (redactions := self._channel.redactions):
            return messages.identity(item)
        stored: Any = messages.to_event(item)
        for redact in redactions:
            stored = redact(stored)
        return messages.identity_of(stored)

    def _add_missing_results(self, step: Step) -> None:
        """Give the latest results their content, where the tools' spans had none and the request shows it."""
        conversation = step.internals.conversation
        for item in self._items[up_to_last_reply(self._items) :]:
            call_id = answered_call(item) or ""
            known = conversation.results.get((conversation.caller_of(call_id), call_id))
            if known and known.event.content is None and item["content"] is not None:
                uuid = derived_uuid(known.event.uuid, "content")
                whole: Any = known.event.replace(uuid=uuid, content=item["content"], inherited=True)
                added, replaced = conversation.add_result(whole, messages.identity(item))
                step.add(added, replaced.replace(reason="replaced"))

    def _read(self, attribute: Any) -> bool:
        """Take a span's input messages, and return whether they were truncated."""
        known, self._text = self._text, ""
        text = attribute if isinstance(attribute, str) else ""
        if known and text.startswith(",", len(known)) and text.startswith(known):
            new, is_cut = messages.read_list("[" + text[len(known) + 1 :])
        else:
            (new, is_cut), self._items, self._identities = messages.read_list(attribute), [], []
        items = messages.to_items(new, is_cut)
        self._identities += map(self.identity, items)
        self._items += items
        self._text = text[:-1] if new and not is_cut and text.endswith("]") else ""
        return is_cut


def _maker(step: Step, items: Sequence[Json], span: ReadableSpan) -> Make:
    shared = {"ts": spans.to_datetime(span.start_time), **step.internals.lane}
    return lambda at, **fields: messages.to_event(items[at], **fields, **shared)


def _request_events(conversation: Conversation, items: Sequence[Json], make: Make) -> list[Event]:
    """Return the events that make a request's messages the context.

    Messages up to the model's last reply are history, and are matched with stored ones. Messages after it are new, so
    they never match one that the model has already answered.
    """
    old = up_to_last_reply(items)
    if not old:
        return _without_history(conversation, items, make)
    matches = conversation.match(items)
    entries = conversation.entries
    unanswered = set(entries[up_to_last_reply(conversation.items) :])
    matches[old:] = [match if match in unanswered else None for match in matches[old:]]
    matched = len(entries) if matches[: len(entries)] == entries else 0
    if unknown := [at for at in range(matched, old) if matches[at] is None and not answered_call(items[at])]:
        # Another run of the conversation, or a trimmed request, may have put them out of the context.
        past: defaultdict[str, list[ItemEntry]] = defaultdict(list)
        taken = set(matches)
        for entry in [*conversation.dropped_entries(), *(entry for entry in entries if entry not in taken)]:
            past[entry.digest].append(entry)
        for at in reversed(unknown):
            if alike := past.get(hash_arguments(items[at])):
                matches[at] = alike.pop()
    return conversation.set_items(items, matches, make)


def _truncated_request_events(conversation: Conversation, items: Sequence[Json], make: Make) -> list[Event]:
    """Return the events for a request whose end was truncated. It adds only what follows the whole known context."""
    known = conversation.items
    if items[: len(known)] != known:
        return []
    return [conversation.add(make(at), items[at]) for at in range(len(known), len(items))]


def _without_history(conversation: Conversation, items: Sequence[Json], make: Make) -> list[Event]:
    """Return the events for a request that has no earlier reply in it. Such a request only adds to the context.

    It is a first request, or it comes from an emitter that leaves the history out.
    """
    known = conversation.items
    unanswered = known[up_to_last_reply(known) :]  # results, or the prompts of a request that is tried again
    events: list[Event] = []
    for at, item in enumerate(items):
        if item in unanswered:
            unanswered.remove(item)
        elif item.get("role") != "system" or item not in known:
            events.append(conversation.add(make(at), item))
    return events


def up_to_last_reply(items: Sequence[Json]) -> int:
    """Return how many items there are up to and including the last assistant message."""
    return next((at + 1 for at in reversed(range(len(items))) if items[at].get("role") == "assistant"), 0)
