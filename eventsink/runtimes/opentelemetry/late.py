"""This module records the messages of a span that comes after later ones, which have shown most of them already."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Custom, Message, ToolCall, ToolResult, hash_arguments, new_uuid
from eventsink.events.values import Json
from eventsink.recording.items import CallKey, ItemEntry, key_of
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.opentelemetry import messages, spans
from eventsink.runtimes.opentelemetry.history import SpanHistory, up_to_last_reply
from eventsink.runtimes.opentelemetry.request import SpanReply, SpanRequest


class LateRequest(SpanRequest):
    """A late request adds only the messages that its lane lacks, and puts them in their place in the context.

    Args:
        history: The lane's history.
        tools: The tool spans of its trace that are on record.
        is_repeat: Whether the request is on record already, from another span.
    """

    def __init__(self, history: SpanHistory, tools: Sequence[ReadableSpan], *, is_repeat: bool = False) -> None:
        super().__init__(history)
        self._tools, self._is_repeat = tools, is_repeat
        self._next = 0  # the position in the context after the last message that was found or added
        self._candidates: list[ItemEntry] = []  # the entries that may be its prompt and its reply

    def add_messages(self, step: Step, span: ReadableSpan) -> None:
        """Record the request's messages, and nothing else of it."""
        reply = SpanReply.of(span)
        self._add_input(step, span)
        self._add_reply(step, span, reply.items, reply.reason)

    def _add_input(self, step: Step, span: ReadableSpan) -> list[str]:
        conversation, start = step.internals.conversation, spans.to_datetime(span.start_time)
        sent, found = self._history.read(span), list[ItemEntry]()
        stored = defaultdict[str, deque[ItemEntry]](deque)
        for entry in [*conversation.entries, *conversation.dropped_entries()]:
            stored[entry.digest].append(entry)
        old = up_to_last_reply(sent.items)
        for item, identity in zip(sent.items[:old], sent.identities, strict=False):
            alike = stored[hash_arguments(identity)]
            found.append(self._take(step, alike.popleft() if alike else None, item, ts=start))
        self._find_candidates(conversation.entries, start, has_reply=bool(SpanReply.of(span).items))
        for item, identity in zip(sent.items[old:], sent.identities[old:], strict=True):
            is_prompt = item.get("role") not in (None, "system")
            among = self._candidates if is_prompt else [*conversation.entries[self._next :], *conversation.entries]
            same = next((entry for entry in among if entry.item == identity and entry not in found), None)
            found.append(self._take(step, same, item, ts=start))
        places = {entry: range(at, at + 1) for at, entry in enumerate(conversation.entries)}
        self._sent = [places.get(entry, entry.event) for entry in found]
        return sent.truncated

    def _add_reply(self, step: Step, span: ReadableSpan, items: list[Json], reason: str | None) -> list[ItemEntry]:
        model, end = spans.name_in(span, "response.model", "request.model"), spans.to_datetime(span.end_time)
        if self._sent is None:
            start = spans.to_datetime(span.start_time)
            self._find_candidates(step.internals.conversation.entries, start, has_reply=True)
        entries = []
        for item in items:
            identity = self._history.identity(item)
            same = next((entry for entry in self._candidates if _gist(entry.item) == _gist(identity)), None)
            if same and same.item != identity and not self._is_repeat:  # as when a history leaves the reasoning out
                step.add(Custom(name="late_reply", data=item["content"], ts=end, **step.internals.lane))
            entries.append(self._take(step, same, item, ts=end, model=model, stop_reason=reason))
        return entries

    def _find_candidates(self, entries: list[ItemEntry], start: datetime, *, has_reply: bool) -> None:
        """Choose among the entries between the replies of the requests before and after this one.

        Their prompts may be the next request's own, unless a reply from that request's history follows them.
        """
        replies = [at for at, entry in enumerate(entries) if entry.item.get("role") == "assistant"]
        self._next = max([self._next, *(at + 1 for at in replies if entries[at].event.ts <= start)])
        # A reply has its model only if it came from its own span.
        own = (at for at in replies if at >= self._next and getattr(entries[at].event, "model", None))
        end = next(own, len(entries))
        if self._is_repeat:  # that reply is this request's own
            self._candidates = entries[self._next : end + 1]
            return
        between = entries[self._next : end]
        shown = up_to_last_reply([entry.item for entry in between]) if has_reply else len(between)
        self._candidates = [entry for at, entry in enumerate(between) if at < shown or entry.event.ts <= start]

    def _take(self, step: Step, entry: ItemEntry | None, item: Json, **fields: Any) -> ItemEntry:
        """Move on past `entry`. If there is none, store `item` at the current position."""
        conversation = step.internals.conversation
        if entry:
            with suppress(ValueError):  # it stands earlier, or has left the context
                self._next = conversation.entries.index(entry, self._next) + 1
            return entry
        entries = [*conversation.entries]
        while self._next < len(entries) and entries[self._next].event.ts < fields["ts"] and not self._is_repeat:
            self._next += 1
        event = messages.to_event(item, **fields, **step.internals.lane)
        results = self._audited_results(step, event) if isinstance(event, Message) else []
        step.add(conversation.add(event.replace(inherited=True) if results else event, self._history.identity(item)))
        step.add(*(conversation.add(result, messages.identity_of(result)) for result in results))
        added = conversation.entries[len(entries) :]
        _reorder(step, [*entries[: self._next], *added, *entries[self._next :]])
        self._next += len(added)
        return added[0]

    def _audited_results(self, step: Step, message: Message) -> list[ToolResult]:
        """Return copies of the results of those of a message's calls that were counted from their tool spans alone."""
        fitting = [(tool, call) for call in message.tool_calls for tool in self._tools if spans.fit(tool, call)]
        stored = self._history.synthetic_results(step) if fitting else {}
        copies: dict[str, ToolResult] = {}
        for tool, call in fitting:
            if call.id not in copies and (result := stored.pop(spans.to_datetime(tool.start_time), None)):
                link = {"tool_call_id": call.id, "call_message_uuid": message.uuid}
                copies[call.id] = result.replace(uuid=new_uuid(), inherited=True, **link)
        return [*copies.values()]


def is_overtaken(step: Step, span: ReadableSpan) -> bool:
    """Return whether the lane has a message from after the start of `span`."""
    start = spans.to_datetime(span.start_time)
    return any(entry.event.ts > start for entry in step.internals.conversation.entries)


def is_shown(step: Step, span: ReadableSpan) -> bool:
    """Return whether the context ends with messages from a later request's history that include this one's reply."""
    end = spans.to_datetime(span.end_time)
    later = takewhile(lambda entry: entry.event.ts > end, reversed(step.internals.conversation.entries))
    shown = [_gist(entry.item) for entry in later if not getattr(entry.event, "model", None)]
    return bool(shown) and any(_gist(item) in shown for item in SpanReply.of(span).items)


def audit_result(step: Step, span: ReadableSpan, outcome: spans.SpanOutcome) -> bool:
    """Replace the result that a later request showed of a tool span's call, and return whether there was one."""
    conversation, start = step.internals.conversation, spans.to_datetime(span.start_time)
    calls: dict[CallKey, ToolCall] = {(e.event.uuid, call.id): call for e in conversation.entries for call in e.calls}
    shown = [
        (entry, result, calls[key_of(result)])
        for entry in conversation.entries
        if isinstance(result := entry.event, ToolResult) and result.ts > start and not result.audit
        if key_of(result) in calls and spans.fit(span, calls[key_of(result)])
    ]
    if not shown:
        return False
    earlier, result, call = max(shown, key=lambda each: spans.fit(span, each[2]))
    content, entries = spans.attribute(span, "tool.call.result"), [*conversation.entries]
    step.add(*spans.approvals(span, step.internals.lane))
    tool, end = RunningTool(call, result.call_message_uuid, False), spans.to_datetime(span.end_time)
    audited = step.finish_tool(tool, spans.audit(span, outcome), result.content if content is None else content, ts=end)
    conversation.add(audited, earlier.item)
    _reorder(step, [conversation.entries[-1] if entry is earlier else entry for entry in entries])
    return True


def _reorder(step: Step, entries: list[ItemEntry]) -> None:
    """Make entries that are all on record the context."""
    items = [entry.item for entry in entries]
    step.add(*step.internals.conversation.set_items(items, entries, lambda at: entries[at].event))


def _gist(item: Json) -> object:
    """Return what a reply keeps when a later request repeats it."""
    message = Message(**item) if "role" in item else None
    return message and (message.role, message.text, [(call.name, call.arguments) for call in message.tool_calls])
