"""This module passes the spans of a trace to the span processor, in the order of their tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor
from eventsink.runtimes.opentelemetry.exported import is_exported, record_exported
from eventsink.runtimes.opentelemetry.spans import CHATS, operation
from eventsink.session.spool import ancestry, erased, outline, spans_of
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore
from eventsink.web.otlp.batches import AlreadyFiledError, RunBatches

_KINDS = {2: SpanKind.SERVER, 3: SpanKind.CLIENT, 4: SpanKind.PRODUCER, 5: SpanKind.CONSUMER}
_STATUSES = {1: StatusCode.OK, 2: StatusCode.ERROR}


class TraceReplay:
    """A trace replay records whole traces in a store. Only one thread may use it."""

    def __init__(self, store: EventStore) -> None:
        self._exports = SessionPersistenceSink(store, strict=True)  # an export's records keep their own uuids
        self._sink = SessionPersistenceSink(store, strict=True)
        self._sink.internals = self._batches = RunBatches(store.internals)
        self._processor = EventSinkSpanProcessor(self._sink)

    def record(self, trace_id: str, new: Mapping[str, Json], filed: Mapping[str, Json]) -> list[Json]:
        """Record the `new` spans of a trace, and return their outlines. `filed` has those of its earlier spans."""
        spans, done = {**new, **filed}, set(filed)
        if any("erased" in span for span in spans.values()):
            gone = [id_ for id_ in spans if any("erased" in each for each in ancestry(id_, spans))]
            spans |= {id_: erased(spans[id_]) for id_ in gone}
        kept = {id_: span for id_, span in spans.items() if "erased" not in span}
        exported = {id_ for id_ in kept.keys() - done if is_exported(kept[id_]["attributes"])}
        record_exported(self._exports, [_readable(trace_id, kept[id_]) for id_ in sorted(exported)])
        done |= exported
        spans |= {id_: spans[id_] | {"name": "", "attributes": {}} for id_ in exported}  # no later span needs them
        while True:
            try:
                self._replay(trace_id, kept, done)
                break
            except AlreadyFiledError as repeat:
                done |= repeat.span_ids
        refused = spans_of(self._batches.deleted, trace_id, kept) if self._batches.deleted else ()
        return [erased(spans[id_]) if id_ in refused or id_ not in kept else outline(spans[id_]) for id_ in new]

    def sync(self) -> None:
        self._exports.flush()
        self._sink.flush()

    def close(self) -> None:
        self._exports.close()
        self._sink.close()

    def _replay(self, trace_id: str, spans: Mapping[str, Json], done: set[str]) -> None:
        """Record the spans that are not `done`. Of the others, only their ancestors are replayed, to no effect."""
        batches = self._batches
        if batches.has_discarded:
            self._processor, batches.has_discarded = EventSinkSpanProcessor(self._sink), False
        if done:
            done = done | _outer_requests(trace_id, spans, done)
            needed = (each for id_ in spans.keys() - done for each in ancestry(id_, spans))
            spans = {each["id"]: outline(each) if each["id"] in done else each for each in needed}
        started: dict[str, Any] = {}
        with batches.trace(trace_id):
            for span in _starts_and_ends(spans):
                batches.span = None if span["id"] in done else span
                if span["id"] not in started:
                    started[span["id"]] = _readable(trace_id, span)
                    self._processor.on_start(started[span["id"]])
                else:
                    self._processor.on_end(started.pop(span["id"]))
                    if batches.has_ended_run:  # the next run may resume this one, and reads the log for that
                        batches.commit()


def _outer_requests(trace_id: str, spans: Mapping[str, Json], done: set[str]) -> set[str]:
    """Return the ids of the spans whose request has been billed already, from a span directly inside them."""
    chats = {id_ for id_, span in spans.items() if operation(_readable(trace_id, span)) in CHATS}
    return {spans[id_]["parent"] for id_ in chats & done} & chats


def _starts_and_ends(spans: Mapping[str, Json]) -> Iterator[Json]:
    """Yield each span before its children and again after them. Siblings come in the order in which they started."""
    ordered = sorted(spans.values(), key=lambda span: (span["start"], span["end"], span["id"]))
    children, seen = defaultdict[str, list[Json]](list), set[str]()
    for span in ordered:
        children[span["parent"]].append(span)
    # The second part finds the spans that are their own ancestors.
    for top in [*(span for span in ordered if span["parent"] not in spans), *ordered]:
        stack = [] if top["id"] in seen else [top]
        while stack:
            yield (span := stack[-1])
            if span["id"] in seen:
                stack.pop()
            else:
                seen.add(span["id"])
                stack += (child for child in reversed(children[span["id"]]) if child["id"] not in seen)


def _readable(trace_id: str, span: Json) -> ReadableSpan:
    def context(span_id: str) -> SpanContext:
        return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=False)

    status = _STATUSES.get(span["status"], StatusCode.UNSET)
    return ReadableSpan(
        span["name"],
        context(span["id"]),
        context(span["parent"]) if span["parent"] else None,
        Resource(span["resource"]),
        span["attributes"],
        [Event(*event) for event in span["events"]],
        kind=_KINDS.get(span["kind"], SpanKind.INTERNAL),
        status=Status(status, span["message"] or None if status is StatusCode.ERROR else None),
        start_time=span["start"],
        end_time=span["end"],
        instrumentation_scope=InstrumentationScope(*span["scope"]),
    )
