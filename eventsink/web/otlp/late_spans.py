"""This module reduces the writes of a whole trace to those that its late spans add, and corrects its bill."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.billing.bill import Response
from eventsink.billing.corrections import correction_to, priced_afresh
from eventsink.events import Usage
from eventsink.events.codec import to_draft
from eventsink.events.usage import COUNTS
from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry import late, usage
from eventsink.runtimes.opentelemetry.planning import PlannedWrite
from eventsink.runtimes.opentelemetry.request import SpanReply, SpanRequest
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.runtimes.opentelemetry.spans import REQUESTS, to_datetime
from eventsink.runtimes.opentelemetry.writes import EndRequest, EndRun, EndTool, StartRun, StartTool
from eventsink.session.spool import ancestry
from eventsink.web.otlp.batches import RunBatches

_REASON = "a span of this request came late"
_DECIDES_THE_PRICE = (*COUNTS, "lower_bound", "tier", "platform")

SpanWrite = tuple[Json, PlannedWrite]  # a write, and the span that it is noted under


class _FiledResponse(NamedTuple):
    session_id: str
    span_id: str
    response: Response


class LateSpans:
    """This class compares what a trace would be billed, had it come whole, with what its `done` spans were billed.

    Args:
        batches: Where the trace is being written.
        spans: All the trace's spans, by id.
        done: The ids of those that were filed before.
    """

    def __init__(self, batches: RunBatches, spans: Mapping[str, Json], done: set[str]) -> None:
        self._batches, self._spans, self._done = batches, spans, done
        self._same_request = _same_requests(spans)

    def writes(self, planned: Sequence[SpanWrite], sessions: set[str]) -> Iterator[SpanWrite]:
        """Yield what is left to write of the whole trace's plan, and correct the responses in `sessions` meanwhile."""
        works = [write.work for _, write in planned]
        requests = dict.fromkeys(_id(work.span) for work in works if isinstance(work, EndRequest))
        tools = [work.span for work in works if isinstance(work, StartTool | EndTool) and _id(work.span) in self._done]
        filed = self._filed(sessions)
        paired = self._paired([id_ for id_ in requests if self._late_span_of(id_)], filed)
        for each in filed:
            self._correct(each, None)  # the spans that it was taken from turn out to be parts of another's request
        for noted, write in planned:
            match work := write.work:
                case EndRequest(span=span) if cause := self._late_span_of(_id(span)):
                    if earlier := paired.get(_id(span)):
                        self._correct(earlier, SpanReply.of(span).usage(span, work.outcome))
                        if "message_uuid" not in earlier.response.usage:
                            yield cause, write._replace(work=partial(_add_messages, span, tools))
                    elif _id(span) not in self._done or any(usage.counts(span)):
                        yield cause, write._replace(work=partial(_end_request, work, tools))
                case EndTool(span=span) if _id(span) not in self._done:
                    yield self._spans[_id(span)], write._replace(work=partial(_end_tool, work))
                case StartRun() | EndRun() if noted["id"] not in self._done:
                    yield noted, write

    def _late_span_of(self, span_id: str) -> Json | None:
        """Return a late span that reports this one's request, if there is any. The span itself comes first."""
        ids = [span_id, *sorted(self._same_request.get(span_id, ()))]
        return next((self._spans[id_] for id_ in ids if id_ not in self._done), None)

    def _filed(self, sessions: set[str]) -> list[_FiledResponse]:
        """Return the stored responses that a late span reports again."""
        ids = {id_ for id_ in self._done & self._same_request.keys() if self._late_span_of(id_)}
        return [
            _FiledResponse(session_id, span_id, response)
            for session_id in (sorted(sessions) if ids else ())
            for span_id, response in self._batches.responses(session_id)
            if span_id in ids
        ]

    def _paired(self, span_ids: list[str], filed: list[_FiledResponse]) -> dict[str, _FiledResponse]:
        """Take out of `filed` the response that each of these spans stands for, going by the surest signs first."""

        def response_ids(span_id: str, stored: Json) -> set[str | None]:
            return {self._spans[span_id]["outline"].get("gen_ai.response.id"), stored.get("request_id")}

        signs: list[Callable[[str, Json], bool]] = [
            lambda id_, stored: datetime.fromisoformat(stored["ts"]) == to_datetime(self._spans[id_]["end"]),
            lambda id_, stored: "request_id" in stored and len(response_ids(id_, stored)) == 1,
            lambda id_, stored: True,
        ]
        paired: dict[str, _FiledResponse] = {}
        for is_same in signs:
            for id_ in (id_ for id_ in reversed(span_ids) if id_ not in paired):
                related = (each for each in filed if each.span_id in self._same_request.get(id_, ()))
                if found := next((each for each in related if is_same(id_, each.response.usage)), None):
                    paired[id_] = found
                    filed.remove(found)
        return paired

    def _correct(self, filed: _FiledResponse, used: Usage | None) -> None:
        stored, wanted = filed.response.corrected(), None
        if used:
            given = to_draft(used).fields
            is_same = all((given.get(name) or None) == (stored.get(name) or None) for name in _DECIDES_THE_PRICE)
            if is_same and filed.response.totals.requests and given.get("model") in (None, stored.get("model")):
                return
            wanted = {name: stored[name] for name in ("model", "provider") if name in stored} | given
        self._batches.span = self._late_span_of(filed.span_id)
        with self._batches.hold(filed.session_id, self._batches.lock_timeout) as held:
            priced = wanted and priced_afresh(wanted, held.engine.prices)
            if correction := correction_to(filed.response, priced, _REASON):
                self._batches.write_held(held, [correction])


def _same_requests(spans: Mapping[str, Json]) -> dict[str, set[str]]:
    """Return for each request span those that may report its request: by nesting, or by having its response id."""
    groups: dict[str, set[str]] = {}
    first_with_id: dict[str, str] = {}
    for id_, span in spans.items():
        if span["operation"] not in REQUESTS:
            continue
        outer = (each for each in reversed(ancestry(id_, spans)) if each["operation"])
        related = [each["id"] for each in takewhile(lambda each: each["operation"] in REQUESTS, outer)]
        if isinstance(response_id := span["outline"].get("gen_ai.response.id"), str):
            first = first_with_id.setdefault(response_id, id_)
            related += [first] if spans[first]["scope"][0] != span["scope"][0] else []
        largest, *others = sorted((groups.setdefault(each, {each}) for each in related), key=len, reverse=True)
        for other in (other for other in others if other is not largest):
            largest |= other
            groups |= dict.fromkeys(other, largest)
    return groups


def _end_request(end: EndRequest, tools: list[ReadableSpan], run: SpanRun) -> None:
    precedes_a_tool = any((tool.start_time or 0) > (end.span.start_time or 0) for tool in tools)
    with run.recorder.step() as step:
        is_late = precedes_a_tool or late.is_overtaken(step, end.span)
    request = late.LateRequest(run.lane.history, tools) if is_late else SpanRequest(run.lane.history)
    replace(end, request=request)(run)


def _add_messages(span: ReadableSpan, tools: list[ReadableSpan], run: SpanRun) -> None:
    with run.recorder.step() as step:
        late.LateRequest(run.lane.history, tools, is_repeat=True).add_messages(step, span)


def _end_tool(end: EndTool, run: SpanRun) -> None:
    with run.recorder.step() as step:
        if not late.audit_result(step, end.span, end.outcome):
            run.tool_end(step, end.span, end.call_id, end.outcome)


def _id(span: ReadableSpan) -> str:
    assert span.context
    return f"{span.context.span_id:016x}"
