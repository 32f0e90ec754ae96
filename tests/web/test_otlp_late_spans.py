"""A span that comes after its trace was filed gives the messages, tool calls and totals that it would have in time."""

import random
from decimal import Decimal
from itertools import permutations

import pytest
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from otlp_spans import CAPTURES, captured, emitted, file_after, ids, records, send, waiting

from eventsink import EventStore
from eventsink.projections.tool_runs import ToolRuns
from eventsink.web.otlp import filing
from eventsink.web.otlp.decoding import read_logs
from eventsink.web.otlp.filing import TraceFiler


def delivered(root, *deliveries, logs=(), wait=filing.SETTLE_SECONDS):
    filer = TraceFiler(store := EventStore(root))
    filer.take(read_logs(encode_logs(logs).SerializeToString(), is_json=False)[0])
    for spans in deliveries:
        send(filer, spans)
        file_after(filer, wait)
    assert not waiting(store)
    return store


def tool_calls(store):
    runs = ToolRuns()
    for record in records(store, "chat"):
        runs.apply(record, 0)
    return sorted(
        (run.id, run.tool, run.outcome, str(run.answer and run.answer.duration)) for run in runs.runs if run.is_own
    )


def result(store):
    """Return all that must not depend on the order of records."""
    said = [each for each in records(store, "chat") if each["type"] == "message"]
    return {
        "sessions": ids(store),
        "messages": sorted(str([each.get("agent_id"), each["role"], each["content"]]) for each in said),
        "context": [
            (event.type, event.text) for event in store.session("chat").context() if not is_audit(store, event)
        ],
        "tool calls": tool_calls(store),
        "totals": store.costs().total,
    }


def is_audit(store, event):
    synthetic = {each["uuid"] for each in records(store, "chat") if each.get("synthetic")}
    return not synthetic.isdisjoint([event.uuid, getattr(event, "call_message_uuid", None)])


def branch(top, spans):
    """Return a span with all that is inside it, which its trace is whole without."""
    children = (span for span in spans if span.parent and span.parent.span_id == top.context.span_id)
    return [top, *(inner for child in children for inner in branch(child, spans))]


def without(held, spans):
    return [span for span in spans if span not in held]


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_each_span_of_a_real_emitter_may_come_late(tmp_path, path):
    spans, logs = captured(path, EventStore(tmp_path / "direct"))
    in_time = result(delivered(tmp_path / "in-time", spans, logs=logs))
    for at, span in enumerate(spans):
        held = branch(span, spans)
        late = delivered(tmp_path / f"{at}", without(held, spans), held, spans, logs=logs)
        assert result(late) == in_time, (at, span.name)
        if len(held) > 1:  # its children are filed without it, under the trace id
            late = delivered(tmp_path / f"{at}-alone", without([span], spans), spans, wait=filing.WAIT_SECONDS)
            assert late.costs().total == in_time["totals"], (at, span.name)


def test_a_span_may_come_after_later_turns_of_its_conversation(tmp_path):
    spans = emitted("chat", "chat", "chat")
    in_time = result(delivered(tmp_path / "in-time", spans))
    for at, span in enumerate(spans[:12]):
        held = branch(span, spans)
        assert result(delivered(tmp_path / f"{at}", without(held, spans), held)) == in_time, (at, span.name)


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_spans_that_are_filed_one_by_one_count_each_call_and_response_once(tmp_path, path):
    spans, logs = captured(path, EventStore(tmp_path / "direct"))
    in_time = result(delivered(tmp_path / "in-time", spans, logs=logs))
    for seed in range(3):
        shuffled = random.Random(seed).sample(spans, len(spans))
        late = result(delivered(tmp_path / f"{seed}", *([span] for span in shuffled), logs=logs))
        calls = [[call[1:] for call in each["tool calls"]] for each in (late, in_time)]
        assert (late["totals"], calls[0], late["context"]) == (in_time["totals"], calls[1], in_time["context"]), seed


def nested_requests(outer, *inner):
    """Return a root, a request with the counts `outer`, and inside it one for each of `inner`, in ending order."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def request(scope, counts):
        given = {"operation.name": "chat", "request.model": "gpt-4o", "usage.output_tokens": 10}
        given |= dict(zip(["usage.input_tokens", "usage.cache_read.input_tokens"], counts, strict=False))
        attributes = {f"gen_ai.{key}": value for key, value in given.items()}
        return provider.get_tracer(scope).start_as_current_span("chat", attributes=attributes)

    root = provider.get_tracer("app").start_as_current_span("handle", attributes={"session.id": "chat"})
    with root, request("framework", outer):
        for counts in inner:
            with request("client", counts):
                pass
    return list(exporter.get_finished_spans())


@pytest.mark.also_on_postgres
def test_fuller_counts_that_come_late_are_one_correction(store):
    filer, (inner, *rest) = TraceFiler(store), nested_requests([2000], [2000, 1024])
    for spans in (rest, [inner], [inner, *rest]):
        send(filer, spans)
        file_after(filer)
        file_after(filer, filing.REMEMBERED_SECONDS + 1 if spans == [inner] else 0)
    total = store.costs().total
    assert (total.requests, total.lower_bound_requests, total.cache_read_tokens) == (1, 0, 1024)
    assert total.cost_usd == Decimal("0.00382")  # 976 at $2.50, 1,024 at $1.25 and 10 at $10 a million
    assert [each["type"] for each in records(store, "chat") if "usage" in each["type"]] == ["usage", "usage_correction"]


@pytest.mark.parametrize("counts", [([2000], [500], [2000, 1024]), ([900], [100], [200])], ids=["retry", "in doubt"])
def test_requests_inside_another_are_billed_alike_in_any_order(tmp_path, counts):
    *requests, root = spans = nested_requests(*counts)
    in_time = delivered(tmp_path / "in-time", spans).costs().total
    for at, order in enumerate(permutations(requests)):
        late = delivered(tmp_path / f"{at}", [root], *([span] for span in order), wait=filing.WAIT_SECONDS)
        assert late.costs().total == in_time, at


def test_a_late_span_still_corrects_the_bill_of_a_session_whose_text_was_deleted(store):
    filer, (inner, *rest) = TraceFiler(store), nested_requests([2000], [2000, 1024])
    send(filer, rest)
    file_after(filer)
    store.delete("chat", keep_usage=True)
    send(filer, [inner])
    file_after(filer)
    assert (store.costs().total.requests, store.costs().total.cost_usd) == (1, Decimal("0.00382"))


def test_a_call_that_only_its_tool_span_showed_is_counted_once_when_its_request_comes(tmp_path):
    request, *_, tool, _, agent = emitted("chat")
    in_time, late = (
        result(delivered(tmp_path / name, *deliveries))
        for name, deliveries in [("in-time", [[request, tool, agent]]), ("late", [[tool, agent], [request]])]
    )
    assert (late["tool calls"], late["context"]) == (in_time["tool calls"], in_time["context"])
