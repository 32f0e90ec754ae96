"""This module records the spans that `export --format otlp` made, which carry their usage records exactly.

Each span is read alone and gives events with stable uuids, so the totals do not depend on order or repeats.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink import events as ev
from eventsink.billing.totals import USAGE_TYPES
from eventsink.diagnostics import warn
from eventsink.events.codec import to_draft
from eventsink.events.values import Json, hash_arguments
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.recording.channel import Channel
from eventsink.runtimes.opentelemetry import messages, spans
from eventsink.runtimes.opentelemetry.emitters.content import fields_of
from eventsink.session.deletion import spend_only, without_text
from eventsink.sink import SessionPersistenceSink
from eventsink.transfer.otlp import attributes as names

_ANSWERED = ("ok", "error", "rejected", "interrupted")


def is_exported(attributes: Mapping[str, Any]) -> bool:
    return names.LOG_ID in attributes


def bill_attributes(attributes: Mapping[str, Any]) -> Json:
    """Return the attributes by which an exported span is known and billed, without their text."""
    if not is_exported(attributes):
        return {}
    records = {name: fields_of(attributes[name]) for name in (names.USAGE, names.CORRECTION) if name in attributes}
    bill = {name: json.dumps(without_text(record)) for name, record in records.items()}
    return bill | {names.LOG_ID: attributes[names.LOG_ID]}


def record_exported(sink: SessionPersistenceSink, exported: Iterable[ReadableSpan]) -> None:
    """Store what exported spans add to their sessions. One that cannot be read gives a warning."""
    for span in sorted(exported, key=lambda span: (span.start_time, bool(span.parent))):
        try:
            _record(sink, span, span.attributes or {})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            warn("a span's eventsink attributes are not as an export writes them", error=type(error).__name__)


def _record(sink: SessionPersistenceSink, span: ReadableSpan, given: Mapping[str, Any]) -> None:
    events = [*_details(span, given), *_conversation(span, given), *_bill(given)]
    channel = Channel(given["gen_ai.conversation.id"], sink)
    with channel.hold(strict=True) as held:
        assert held
        meta, deleted_at = held.engine.state.meta, channel.stored.deleted_at()
        if meta.log_id == given[names.LOG_ID]:  # a store that exports to itself would otherwise grow without end
            return
        new = [event for event in events if not held.engine.find(event.uuid)]
        if not deleted_at or spans.to_datetime(span.start_time) > deleted_at:
            channel.write(held, new, strict=True)
        elif meta.text_deleted:
            held.write_drafts(spend_only((to_draft(it) for it in new if it.type in USAGE_TYPES), channel.stored), False)


def _details(span: ReadableSpan, given: Mapping[str, Any]) -> Iterator[ev.Event]:
    details: Json = {
        "program": given.get(names.PROGRAM),
        "name": given.get(names.SESSION_NAME),
        "parent_session_id": given.get(names.PARENT_SESSION),
        "tags": json.loads(given.get(names.SESSION_TAGS, "null")),
    }
    yield ev.SessionUpdated(uuid=f"details:{hash_arguments(details)}", ts=spans.to_datetime(span.start_time), **details)


def _bill(given: Mapping[str, Any]) -> Iterator[ev.Event]:
    if names.USAGE in given:
        yield ev.Usage(**json.loads(given[names.USAGE]))
        if names.CORRECTION in given:
            yield ev.UsageCorrection(**json.loads(given[names.CORRECTION]))


def _conversation(span: ReadableSpan, given: Mapping[str, Any]) -> Iterator[ev.Event]:
    assert span.context
    uuid, lane = f"{span.context.span_id:016x}", given.get("gen_ai.agent.id")
    start, end = spans.to_datetime(span.start_time), spans.to_datetime(span.end_time)
    if prompted_at := given.get(names.PROMPTED_AT):
        prompt = "" if lane else "".join(_texts(given.get("gen_ai.input.messages"), "user")[-1:])
        ts = datetime.fromisoformat(prompted_at)
        yield ev.Message(uuid=f"{span.context.trace_id:032x}", role="user", content=prompt, ts=ts)
    if outcome := given.get(names.OUTCOME):
        arguments = parsed_arguments(given.get("gen_ai.tool.call.arguments"))
        call = ev.ToolCall(id=given["gen_ai.tool.call.id"], name=given["gen_ai.tool.name"], arguments=arguments)
        yield ev.Message(uuid=uuid, role="assistant", content=[call], synthetic=True, ts=start, agent_id=lane)
        if outcome in _ANSWERED:
            yield ev.ToolResult(
                uuid=f"{uuid}:result",
                tool_call_id=call.id,
                call_message_uuid=uuid,
                content=given.get("gen_ai.tool.call.result"),
                is_error=outcome != "ok",
                audit=ev.Audit(started_at=start, finished_at=end, exit_status=outcome),
                ts=end,
                agent_id=lane,
            )
    reply = "\n".join(_texts(given.get("gen_ai.output.messages"), "assistant"))
    if reply and given.get("gen_ai.operation.name") == "chat":
        model = given.get("gen_ai.request.model")
        yield ev.Message(uuid=uuid, role="assistant", content=reply, model=model, ts=end, agent_id=lane)


def _texts(attribute: Any, role: str) -> list[str]:
    items = messages.to_items(messages.read_list(attribute)[0])
    return [text for item in items if item.get("role") == role and (text := ev.Message(**item).text)]
