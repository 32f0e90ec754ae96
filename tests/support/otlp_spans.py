"""Spans for the tests of `serve --otlp`, and ways to deliver them and read the result."""

import json
import time
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Status, StatusCode, set_span_in_context

from eventsink.runtimes.opentelemetry import EventSinkLogProcessor, EventSinkSpanProcessor
from eventsink.session.spool import WAITING, SpanSpool
from eventsink.web.otlp import filing
from eventsink.web.otlp.decoding import read_spans

CAPTURES = sorted((Path(__file__).parents[1] / "runtimes/emitters").glob("*.json"))
CHAT = {"request.model": "gpt-4o", "provider.name": "openai", "usage.input_tokens": 1000, "usage.output_tokens": 50}


def emitted(*conversations, processor=None, words="words"):
    """Return the spans of one turn for each id, as they ended: chat, a subagent's chat and agent, tool, chat, agent."""
    provider, exporter, histories = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter(), {}
    for each in filter(None, (SimpleSpanProcessor(exporter), processor)):
        provider.add_span_processor(each)

    def span(operation, attributes):
        named = {f"gen_ai.{key}": value for key, value in ({"operation.name": operation} | attributes).items()}
        return provider.get_tracer("test").start_as_current_span(operation, attributes=named)

    def ask(history, said, replied):
        history += [{"role": "user", "parts": [said]}, {"role": "assistant", "parts": [replied]}]
        texts = {"input.messages": json.dumps(history[:-1]), "output.messages": json.dumps(history[-1:])}
        with span("chat", CHAT | texts | {"response.finish_reasons": ["stop"]}):
            pass

    for number, name in enumerate(conversations):
        history, call = histories.setdefault(name, []), f"call_{number}"
        text = {"type": "text", "content": f"{words} of {name} {number}"}
        with span("invoke_agent", {"conversation.id": name}):
            ask(history, text, {"type": "tool_call", "id": call, "name": "weather"})
            tool = {"tool.name": "weather", "tool.call.id": call, "tool.call.result": "rain"}
            with span("execute_tool", tool), span("invoke_agent", {"agent.name": "helper"}):
                ask([], text, text)
            ask(history, {"type": "tool_call_response", "id": call, "result": "rain"}, text)
    return list(exporter.get_finished_spans())


def captured(path, direct):
    """Emit again what a real emitter sent, into the store `direct`, and return the spans and the log records."""
    provider, logs = TracerProvider(shutdown_on_exit=False), LoggerProvider(shutdown_on_exit=False)
    spans, lines, started = InMemorySpanExporter(), InMemoryLogRecordExporter(), {}
    provider.add_span_processor(processor := EventSinkSpanProcessor(direct))
    provider.add_span_processor(SimpleSpanProcessor(spans))
    logs.add_log_record_processor(EventSinkLogProcessor(processor))
    logs.add_log_record_processor(SimpleLogRecordProcessor(lines))
    for step in json.loads(path.read_text())["steps"]:
        known = started.get(step.get("parent") or step["span"])
        given = {"attributes": step["attributes"], "context": known and set_span_in_context(known)}
        if step["step"] == "start":
            tracer = provider.get_tracer(step["scope"])
            started[step["span"]] = tracer.start_span(step["name"], start_time=int(step["time"]), **given)
        elif step["step"] == "log":
            logs.get_logger("test").emit(event_name=step["name"], body=step["body"], **given)
        else:
            known.set_attributes(step["attributes"])
            for event in step["events"]:
                known.add_event(**event)
            known.set_status(Status(StatusCode[step["status"]]))
            known.end(int(step["time"]))
    processor.force_flush()
    return list(spans.get_finished_spans()), lines.get_finished_logs()


def body_of(spans):
    return encode_spans(spans).SerializeToString()


def send(filer, spans):
    filer.take(read_spans(body_of(spans), is_json=False)[0])


def file_after(filer, seconds=filing.SETTLE_SECONDS):
    while filer.file_due(time.time() + seconds):
        pass


def ids(store):
    return sorted(meta.id for meta in store.sessions())


def records(store, session_id):
    with store.internals.backend.session(session_id).read() as log:
        return [each.fields for each in log.forward()]


def story(store, session_id="chat"):
    keys = ("type", "agent_id", "role", "content", "input_tokens", "output_tokens", "cost", "status")
    kept = (each for each in records(store, session_id) if each.get("name") != "otlp_spans")
    return [[each.get(key) for key in keys] for each in kept]


def billed(store, session_id="chat"):
    return [each["input_tokens"] for each in records(store, session_id) if each["type"] == "usage"]


def waiting(store):
    return SpanSpool(store.internals.backend).names(WAITING)
