"""This module passes the spans of a trace to the span processor, in the order of their tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.diagnostics import warn
from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.exported import is_exported, record_exported
from eventsink.runtimes.opentelemetry.late import is_shown
from eventsink.runtimes.opentelemetry.planning import PlannedWrite, PlanningProcessor
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.runtimes.opentelemetry.spans import AGENT, CHATS, operation
from eventsink.runtimes.opentelemetry.writes import EndRequest, EndTool, StartTool
from eventsink.session.spool import ancestry, erased, outline, spans_of
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore
from eventsink.web.otlp.batches import AlreadyFiledError, RunBatches
from eventsink.web.otlp.late_spans import LateSpans, SpanWrite
from eventsink.web.otlp.spans import blank, readable, with_logs


class TraceReplay:
    """A trace replay records whole traces in a store. Only one thread may use it."""

    def __init__(self, store: EventStore) -> None:
        self._exports = SessionPersistenceSink(store, strict=True)  # an export's records keep their own uuids
        self._sink = SessionPersistenceSink(store, strict=True)
        self._sink.internals = self._batches = RunBatches(store.internals)
        self._store, self._processor = store, PlanningProcessor(self._sink)

    def record(self, trace_id: str, new: Mapping[str, Json], filed: Mapping[str, Json]) -> list[Json]:
        """Record the `new` spans of a trace, and return their outlines. `filed` has those of its earlier spans."""
        self._batches.deleted.clear()
        spans, done = {**new, **filed}, set(filed)
        if any("erased" in span for span in spans.values()):
            gone = [id_ for id_ in spans if any("erased" in each for each in ancestry(id_, spans))]
            spans |= {id_: erased(spans[id_]) for id_ in gone}
        kept = with_logs({id_: span for id_, span in spans.items() if "erased" not in span})
        exported = {id_ for id_ in kept.keys() - done if is_exported(kept[id_]["attributes"])}
        record_exported(self._exports, [readable(trace_id, kept[id_]) for id_ in sorted(exported)])
        done |= exported
        spans |= {id_: spans[id_] | {"name": "", "outline": {}} for id_ in exported}  # no later span needs them
        while not done.issuperset(kept):
            try:
                self._replay(trace_id, kept, done)
                break
            except AlreadyFiledError as repeat:
                done |= repeat.span_ids
        if any("position" in each and each["parent"] in filed for each in map(spans.__getitem__, new)):
            warn("log records came after their spans were filed, so their content is missing", trace=trace_id)
        refused = spans_of(self._batches.deleted, trace_id, kept) if self._batches.deleted else ()
        return [erased(spans[id_]) if id_ in refused else outline(spans[id_]) for id_ in new]

    def sync(self) -> None:
        self._exports.flush()
        self._batches.sync()

    def close(self) -> None:
        self._exports.close()
        self._sink.close()

    def _replay(self, trace_id: str, spans: Mapping[str, Json], done: set[str]) -> None:
        """Record the spans that are not `done`. The others only decide where those go, and what they are billed."""
        batches = self._batches
        if batches.has_discarded or done:  # what it remembers of the responses would hide the late spans
            self._processor, batches.has_discarded = PlanningProcessor(self._sink), False
        planned: Iterable[SpanWrite] = (plan := self._plan(trace_id, spans))
        with batches.trace(trace_id):
            if done or self._follows_a_later_trace(plan):
                named = {trace_id, *(span["session"] for span in spans.values() if span["session"])}
                planned = LateSpans(batches, spans, done).writes(plan, {id_ for id_ in named if id_ in self._store})
            upcoming = _next_requests(plan)
            for span, write in planned:
                batches.span, write.run.next_request = span, upcoming.get((write.run, span["id"]))
                self._processor.perform(write)
                if batches.has_ended_run:  # the next run may resume this one, and reads the log for that
                    batches.commit()

    def _follows_a_later_trace(self, plan: Sequence[SpanWrite]) -> bool:
        """Return whether a later turn of the conversation was filed first, with this trace's messages as history."""
        for span, write in plan:
            if chat := _chat_ended_by(write):
                self._batches.span = span
                with write.run.recorder.step() as step:
                    return is_shown(step, chat)
        return False

    def _plan(self, trace_id: str, spans: Mapping[str, Json]) -> list[SpanWrite]:
        processor, plan = self._processor, list[SpanWrite]()
        parents, started = {span["parent"] for span in spans.values()}, dict[str, Any]()
        for span in _starts_and_ends(spans):
            processor.planned = []
            if (id_ := span["id"]) not in started:
                # A request or a tool with nothing inside it is recorded in one step, at its end.
                is_leaf = id_ not in parents and span["operation"] != AGENT
                started[id_] = (blank if is_leaf else readable)(trace_id, span)
                processor.on_start(started[id_])
            else:
                processor.on_end(started[id_] if started[id_].attributes else readable(trace_id, span))
                processor.force_flush()  # it may hold the span back, for a child that it has had already
                del started[id_]
            plan += ((span, write) for write in processor.planned)
        processor.planned = []
        return plan


def _chat_ended_by(write: PlannedWrite) -> ReadableSpan | None:
    work = write.work
    return work.span if isinstance(work, EndRequest) and operation(work.span) in CHATS else None


def _next_requests(plan: Sequence[SpanWrite]) -> dict[tuple[SpanRun, str], ReadableSpan]:
    """Return, by run and span id, the span of the request that follows each tool."""
    found, following = dict[tuple[SpanRun, str], ReadableSpan](), dict[SpanRun, ReadableSpan]()
    for span, write in reversed(plan):
        if chat := _chat_ended_by(write):
            following[write.run] = chat
        elif isinstance(write.work, StartTool | EndTool) and write.run in following:
            found[write.run, span["id"]] = following[write.run]
    return found


def _starts_and_ends(spans: Mapping[str, Json]) -> Iterator[Json]:
    """Yield each span before its children and again after them. Siblings go by their start."""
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
