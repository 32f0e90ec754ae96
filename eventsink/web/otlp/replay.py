"""This module passes the spans of a trace to the span processor, in the order of their tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from eventsink.diagnostics import warn
from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor
from eventsink.runtimes.opentelemetry.exported import is_exported, record_exported
from eventsink.runtimes.opentelemetry.spans import AGENT, REQUESTS, TOOL
from eventsink.session.spool import ancestry, erased, outline, spans_of
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore
from eventsink.web.otlp.batches import AlreadyFiledError, RunBatches
from eventsink.web.otlp.spans import blank, readable, with_logs


class TraceReplay:
    """A trace replay records whole traces in a store. Only one thread may use it."""

    def __init__(self, store: EventStore) -> None:
        self._exports = SessionPersistenceSink(store, strict=True)  # an export's records keep their own uuids
        self._sink = SessionPersistenceSink(store, strict=True)
        self._sink.internals = self._batches = RunBatches(store.internals)
        self._processor = EventSinkSpanProcessor(self._sink)

    def record(self, trace_id: str, new: Mapping[str, Json], filed: Mapping[str, Json]) -> list[Json]:
        """Record the `new` spans of a trace, and return their outlines. `filed` has those of its earlier spans."""
        self._batches.deleted.clear()
        self._batches.billed.clear()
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
        billed = self._batches.billed
        return [
            erased(spans[id_]) if id_ in refused else outline(spans[id_]) | {"is_billed": id_ in billed} for id_ in new
        ]

    def sync(self) -> None:
        self._exports.flush()
        self._batches.sync()

    def close(self) -> None:
        self._exports.close()
        self._sink.close()

    def _replay(self, trace_id: str, spans: Mapping[str, Json], done: set[str]) -> None:
        """Record the spans that are not `done`. The others are replayed to no effect, for the new ones to find."""
        batches = self._batches
        if batches.has_discarded:
            self._processor, batches.has_discarded = EventSinkSpanProcessor(self._sink), False
        if done:
            done = done | _billed_already(done, spans)
            spans = {id_: outline(span) if id_ in done else _placed(span, spans, done) for id_, span in spans.items()}
        parents, started = {span["parent"] for span in spans.values()}, dict[str, Any]()
        with batches.trace(trace_id):
            for span in _starts_and_ends(spans, done):
                id_ = span["id"]
                batches.span = None if id_ in done else span
                if id_ not in started:
                    # A request or a tool with nothing inside it is recorded in one step, at its end.
                    is_leaf = id_ not in parents and span["operation"] != AGENT
                    started[id_] = (blank if is_leaf else readable)(trace_id, span)
                    self._processor.on_start(started[id_])
                    continue
                self._processor.on_end(started[id_] if started[id_].attributes else readable(trace_id, span))
                self._processor.force_flush()  # it may hold the span back, for a child that it has had already
                del started[id_]
                if batches.has_ended_run:  # the next run may resume this one, and reads the log for that
                    batches.commit()


def _billed_already(done: set[str], spans: Mapping[str, Json]) -> set[str]:
    """Return the ids of the spans whose request has been billed from another span, inside them or around them."""
    around: dict[str, list[Json]] = {}
    for id_ in (id_ for id_, span in spans.items() if span["operation"] in REQUESTS):
        outer = (each for each in reversed(ancestry(id_, spans)[:-1]) if each["operation"])
        around[id_] = [*takewhile(lambda each: each["operation"] in REQUESTS, outer)]
    found = {each["id"] for id_ in done & around.keys() for each in around[id_]}
    for id_ in sorted(around.keys() - done, key=lambda id_: (-spans[id_]["start"], id_)):
        for outer_span in (each for each in around[id_] if each["id"] in done and each.get("is_billed", True)):
            ours, theirs = (each["outline"].get("gen_ai.response.id") for each in (spans[id_], outer_span))
            if ours == theirs if ours and theirs else outer_span["id"] not in found:  # it stands for one request only
                found |= {id_, outer_span["id"]}
    return found


def _placed(span: Json, spans: Mapping[str, Json], done: set[str]) -> Json:
    """Move a late tool out of a request that is done, with which the processor would have stored it."""
    parent = spans.get(span["parent"])
    if span["operation"] == TOOL and parent and parent["id"] in done and parent["operation"] in REQUESTS:
        return span | {"parent": parent["parent"]}
    return span


def _starts_and_ends(spans: Mapping[str, Json], first: set[str]) -> Iterator[Json]:
    """Yield each span before its children and again after them. Siblings go by their start, after those in `first`."""
    ordered = sorted(spans.values(), key=lambda span: (span["id"] not in first, span["start"], span["end"], span["id"]))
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
