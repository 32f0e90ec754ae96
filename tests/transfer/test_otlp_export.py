"""`export --format otlp`, against an endpoint on loopback that answers as it is told."""

import gzip
import json
import random
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from helpers import eventually
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from roots import all_bytes, edit_log, set_prices

from eventsink import EventStore, SessionPersistenceSink
from eventsink import events as ev
from eventsink.errors import EventSinkError
from eventsink.transfer.otlp import endpoint as endpoints
from eventsink.transfer.otlp import exporting
from eventsink.web.otlp import filing
from eventsink.web.otlp.decoding import read_spans
from eventsink.web.otlp.filing import WAIT_SECONDS, TraceFiler
from eventsink.web.server import WebServer

START = datetime(2026, 3, 1, tzinfo=UTC)
MODEL = {"model": "claude-sonnet-4-5", "provider": "anthropic"}


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers, answer = server.answers.pop(0) if server.answers else (200, {}, b"")
        server.requests.append((self.path, self.headers, body))
        if status == 200:
            server.spans += service.ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
        server.after_request()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(answer)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(endpoints, "RETRY_DELAYS", (0, 0))
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.answers, server.requests, server.spans, server.after_request = [], [], [], lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def send(store, collector):
    """Exports, and returns the spans that the endpoint newly took."""

    def run(*sessions, text=False, path=""):
        known, endpoint = len(collector.spans), endpoints.ExportEndpoint(collector.url + path)
        export = exporting.OtlpExport(store.internals.backend, endpoint, sessions or None, with_text=text)
        try:
            export.send_changes()
        finally:
            export.lock.close()
        run.report = export.report
        return collector.spans[known:]

    return run


def at(seconds):
    return START + timedelta(seconds=seconds)


def values(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def names(spans):
    return [span.name.split()[0] for span in spans]


def total(spans, name="output_tokens"):
    return sum(values(span).get(f"gen_ai.usage.{name}", 0) for span in spans)


def chat(emit, session="s"):
    """Every piece of text holds SECRET."""
    call = ev.ToolCall(id="c", name="delegate", arguments={"task": "SECRET task"})
    sub, audit = {"agent_id": "a", "agent": "SECRET agent"}, ev.Audit(error="SECRET error")
    counts = {"input_tokens": 10, "cache_read_tokens": 20, "cache_write_tokens": 3, "cache_write_1h_tokens": 4}
    emit(
        session,
        ev.SessionStarted(name="SECRET name", workspace="/SECRET", program="loop", tags={"team": "red"}, ts=at(0)),
        ev.Message(role="user", content="SECRET prompt", ts=at(0)),
        ev.ModelRequest(uuid="r", instructions="SECRET instructions", ts=at(1), **MODEL),
        ev.Message(uuid="m", role="assistant", content=[ev.Thinking(thinking="SECRET idea"), call], ts=at(2)),
        ev.Usage(uuid="u", message_uuid="m", request_uuid="r", output_tokens=5, ts=at(2), **counts, **MODEL),
        ev.Message(role="user", content="SECRET task", ts=at(3), **sub),
        ev.Usage(output_tokens=7, lower_bound=True, note="SECRET note", tags={"team": "blue"}, ts=at(4), **sub),
        ev.ToolResult(tool_call_id="c", content="SECRET result", is_error=True, audit=audit, ts=at(5)),
        ev.Message(uuid="m2", role="assistant", content="SECRET reply", ts=at(6)),
        ev.Usage(message_uuid="m2", output_tokens=9, reasoning_tokens=2, web_searches=1, ts=at(6), **MODEL),
    )


@pytest.mark.also_on_postgres
def test_a_turn_is_one_trace_with_its_times_counts_and_tags_and_is_sent_once(store, emit, send):
    chat(emit)
    spans = send()
    turn, first, helper, unpriced, call, last = spans
    assert names(spans) == ["invoke_agent", "chat", "invoke_agent", "chat", "execute_tool", "chat"]
    assert len({span.trace_id for span in spans}) == 1
    parents = [b"", turn.span_id, call.span_id, helper.span_id, turn.span_id, turn.span_id]
    assert [span.parent_span_id for span in spans] == parents
    times = [(span.start_time_unix_nano, span.end_time_unix_nano) for span in (turn, first, call, last)]
    assert [[ns / 1e9 - START.timestamp() for ns in pair] for pair in times] == [[0, 6], [1, 2], [2, 5], [5, 6]]
    assert (total(spans), total(spans, "input_tokens"), total(spans, "cache_creation.input_tokens")) == (21, 37, 7)
    assert total(spans, "cost") == pytest.approx(float(store.session("s").meta.cost.cost_usd))
    assert "gen_ai.usage.cost" not in values(unpriced)
    assert [values(span)["eventsink.tag.team"] for span in (first, unpriced)] == ["red", "blue"]
    assert send() == []
    assert send(path="/other") == spans


def test_text_goes_only_when_it_is_asked_for(emit, send, collector):
    chat(emit)
    emit("s", ev.UsageCorrection(usage_uuid="u", output_tokens=1, reason="SECRET reason"))
    send()
    send(text=True, path="/other")
    (_, _, bare), (_, _, full) = collector.requests
    assert b"SECRET" not in bare
    for word in ("name", "prompt", "idea", "task", "agent", "note", "result", "error", "reply", "reason"):
        assert f"SECRET {word}".encode() in full


def test_a_running_turn_sends_what_is_over_and_the_rest_later(emit, send):
    call = ev.ToolCall(id="c", name="look")
    emit("s", ev.Message(role="user", content="go"), ev.Usage(message_uuid="m", output_tokens=5, **MODEL))
    assert (send(), send.report.running) == ([], {"s"})
    emit("s", ev.Message(uuid="m", role="assistant", content=[call]))
    assert names(send()) == ["chat"]
    emit("s", ev.ToolResult(tool_call_id="c", content="seen"))
    assert names(send()) == ["execute_tool"]
    emit("s", ev.SessionFinished())
    assert (names(send()), send.report.running) == (["invoke_agent"], set())


def test_a_turn_that_falls_quiet_is_over_but_a_call_that_awaits_approval_is_not(emit, send, monkeypatch):
    call = ev.ToolCall(id="c", name="pay")
    emit("quiet", ev.Message(role="user", content="go"))
    emit("paused", ev.Message(role="user", content="go"), ev.Interrupt(reason="ask", pending_tool_calls=[call]))
    assert names(send()) == ["invoke_agent"]
    monkeypatch.setattr(exporting, "QUIET_TIME", timedelta(0))
    assert (names(send()), send.report.sessions) == (["invoke_agent"], {"quiet"})
    emit("paused", ev.Approval(tool_call_id="c", decision="approved"), ev.ToolResult(tool_call_id="c"))
    assert [values(span)["eventsink.tool.outcome"] for span in send()] == ["ok"]


def test_a_late_correction_is_a_signed_span_in_its_turn(emit, send):
    chat(emit)
    before = send()
    emit("s", ev.Message(role="user", content="more"), ev.UsageCorrection(usage_uuid="u", output_tokens=-2))
    [correction] = send()
    assert (total([correction]), correction.parent_span_id) == (-2, before[0].span_id)


def test_a_lost_request_counts_until_its_answer_comes(store, emit, send):
    progress = ev.RequestProgress(request_uuid="r", usage={"output_tokens": 3}, usage_uuid="u", ts=at(1))
    emit("s", ev.Message(role="user", content="go", ts=at(0)), ev.ModelRequest(uuid="r", ts=at(0), **MODEL), progress)
    lost = send()
    assert total(lost) == 3
    emit("s", ev.Usage(uuid="u", output_tokens=50, ts=at(2), **MODEL))
    assert total(lost + send()) == store.session("s").meta.cost.output_tokens == 50


def test_a_fork_sends_only_its_own_responses(store, emit, send):
    chat(emit)
    store.fork("s", new_id="branch")
    assert send("branch") == []
    emit("branch", ev.Message(role="user", content="more", ts=at(9)), ev.Usage(output_tokens=100, ts=at(10), **MODEL))
    emit("branch", ev.SessionFinished())
    assert (names(own := send("branch")), total(own)) == (["invoke_agent", "chat"], 100)


@pytest.mark.also_on_postgres
def test_a_deletion_sends_nothing_again_and_leaves_no_cursor(store, sink, emit, send):
    for session in ("kept", "gone", "hidden"):
        chat(emit, session)
    sink.close()
    send()
    documents = store.internals.backend.documents
    [folder] = documents.names("cache/shipped")
    store.delete("kept", keep_usage=True)
    store.delete("gone")
    store.delete("hidden", hide_id=True)
    assert "hidden" not in documents.names(f"cache/shipped/{folder}")
    assert send(text=True) == []
    assert documents.names(f"cache/shipped/{folder}") == ["kept"]


def test_a_session_that_is_deleted_while_it_waits_is_not_sent(store, sink, emit, send, collector):
    chat(emit)
    sink.close()
    collector.answers, collector.after_request = [(503, {}, b"")], lambda: store.delete("s")
    assert (send(text=True), len(collector.requests)) == ([], 1)


def test_it_retries_and_carries_on_where_it_stopped(emit, send, collector, monkeypatch):
    monkeypatch.setattr(exporting, "MAX_BATCH_SPANS", 2)
    monkeypatch.setattr(endpoints, "time", SimpleNamespace(sleep=(waits := []).append))
    chat(emit)
    collector.answers = [(429, {"Retry-After": "7"}, b""), (200, {}, b""), *[(503, {}, b"")] * 3]
    with pytest.raises(endpoints.EndpointUnavailableError, match="503"):
        send()
    assert (waits[0], len(collector.spans), len(send())) == (7, 2, 4)
    assert len({span.span_id for span in collector.spans}) == 6


def test_a_request_that_is_too_large_is_split_and_a_refused_span_is_offered_again(emit, send, collector):
    chat(emit)
    collector.answers = [(413, {}, b""), (400, {}, b"")]
    assert (len(send()), send.report.rejected_spans, len(send())) == (3, 3, 3)


@pytest.mark.parametrize("status", [200, 307, 401, 500])
def test_any_other_answer_stops_the_export_and_loses_nothing(emit, send, collector, status):
    chat(emit)
    collector.answers = [(status, {"Location": "/elsewhere", "Content-Type": "text/html"}, b"<p>")]
    with pytest.raises(EventSinkError, match=f"answered {status}"):
        send()
    assert (len(collector.requests), len(send())) == (1, 6)


def test_a_damaged_session_is_named_and_stops_no_other(store, sink, emit, send):
    chat(emit, "a")
    chat(emit, "b")
    sink.close()
    edit_log(store, "a", b"SECRET reply", b"SECRET REPLY")
    assert total(send()) >= 21
    assert ("b" in send.report.sessions, send.report.skipped_sessions) == (True, {"a"})


def test_a_partial_success_is_reported_and_no_credential_is_kept_or_shown(store, emit, cli, collector):
    chat(emit)
    partial = {"rejected_spans": 2, "error_message": "too old for hunter2"}
    collector.answers = [(200, {}, service.ExportTraceServiceResponse(partial_success=partial).SerializeToString())]
    command = "export", "--format", "otlp", "--endpoint", f"{collector.url}?key=hunter3"
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20hunter2, x-project-name=p"}
    done = cli(*command, "--json", env=env, status=1)
    path, headers, _ = collector.requests[0]
    assert (path, headers["Authorization"]) == ("/v1/traces?key=hunter3", "Bearer hunter2")
    assert (json.loads(done.stdout)["rejected_spans"], "too old" in done.stderr) == (2, True)
    outputs = [done, cli(*command, env=env), cli(*command, "--resend", env=env)]
    assert [each.stdout.split()[1] for each in outputs[1:]] == ["0", "6"]
    outputs.append(cli(*command, env={"OTEL_EXPORTER_OTLP_HEADERS": "Bearer hunter2"}, status=2))
    outputs.append(cli(*command[:-1], collector.url.replace("//", "//me:hunter4@"), status=2))
    assert "hunter" not in "".join(each.stdout + each.stderr for each in outputs)
    assert b"hunter" not in all_bytes(store)


def test_there_is_no_default_endpoint(emit, cli, collector):
    chat(emit)
    done = cli("export", "--format", "otlp", env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}, status=2)
    assert ("--endpoint" in done.stderr, collector.requests) == (True, [])


def test_following_sends_new_sessions_until_it_is_stopped(emit, cli, spawn, collector):
    chat(emit, "a")
    command = "export", "--format", "otlp", "--endpoint", collector.url
    code = "from eventsink.cli import main; sys.argv[1:1] = ['--root', root]; main()"
    follower = spawn(code, *command, "--follow")
    eventually(lambda: len(collector.spans) == 6)
    chat(emit, "b")
    eventually(lambda: len(collector.spans) == 12)
    assert "Another export" in cli(*command, status=1).stderr
    follower.terminate()
    assert follower.wait() == 0


@pytest.mark.parametrize("usage_comes_first", [True, False])
def test_a_usage_that_names_no_message_shares_a_span_with_the_reply_beside_it(emit, send, usage_comes_first):
    emit("s", ev.Message(role="user", content="go"))
    for n in (1, 2):
        reply = ev.Message(role="assistant", content=[ev.ToolCall(id=f"c{n}", name="look")])
        pair = [reply, ev.Usage(output_tokens=n, **MODEL)]
        emit("s", *pair[:: -1 if usage_comes_first else 1], ev.ToolResult(tool_call_id=f"c{n}"))
    emit("s", ev.SessionFinished())
    chats = [span for span in send(text=True) if span.name.startswith("chat")]
    calls = [json.loads(values(span)["gen_ai.output.messages"])[0]["parts"][0]["id"] for span in chats]
    assert (calls, [total([span]) for span in chats]) == (["c1", "c2"], [1, 2])


def take_in(store, *bodies):
    """Files requests as `serve --otlp` does, without the wait."""
    filer = TraceFiler(store)
    for body in bodies:
        filer.take(read_spans(body, is_json=False)[0])
        while filer.file_due(time.time() + WAIT_SECONDS + 1):
            pass
    filer._replay.close()


def bills(store):
    return {str(row.keys): row.cost for row in store.costs(by=("session", "model", "provider", "day", "tag:team")).rows}


@pytest.mark.also_on_postgres
@pytest.mark.parametrize("text", [False, True])
def test_taking_an_export_in_again_gives_the_same_totals_in_any_order(
    store, sink, emit, send, collector, new_root, monkeypatch, text
):
    monkeypatch.setattr(exporting, "MAX_BATCH_SPANS", 1)
    chat(emit)
    emit("s", ev.Usage(uuid="exact", cost_usd="0.1234567890123456789012345", ts=at(7), **MODEL))
    emit("s", ev.Usage(model="gpt-3.5-turbo", provider="openai", input_tokens=9, web_searches=1, ts=at(7)))
    emit("s", ev.Usage(model="private", input_tokens=9, ts=at(7)), ev.ModelRequest(uuid="lost", ts=at(8), **MODEL))
    send(text=text)
    emit("s", ev.Usage(request_uuid="lost", output_tokens=4, ts=at(9), **MODEL))
    emit(
        "s",
        ev.UsageCorrection(usage_uuid="u", output_tokens=-2),
        ev.UsageCorrection(usage_uuid="exact", cost_usd="-0.1"),
    )
    store.fork("s", new_id="branch")
    emit("branch", ev.Usage(output_tokens=100, ts=at(10), **MODEL), ev.SessionFinished())
    send(text=text)
    bodies = [body for _, _, body in collector.requests]
    for order in (bodies, random.Random(20).sample(bodies * 2, 2 * len(bodies))):
        with EventStore(new_root()) as copy:
            set_prices(copy, "[models.private]\ninput = 5\noutput = 5\n")  # its own prices change nothing
            take_in(copy, *order)
            assert bills(copy) == bills(store)
            meta = copy.session("s").meta
            assert (meta.program, meta.tags, meta.turn_count) == ("loop", {"team": "red"}, 1)
            assert (b"SECRET result" in all_bytes(copy)) == text


def test_deleting_the_text_keeps_the_exact_bill_of_an_export_that_is_in_the_spool(
    store, emit, send, collector, new_root
):
    chat(emit)
    emit("s", ev.Usage(cost_usd="0.123", ts=at(7), **MODEL), ev.UsageCorrection(usage_uuid="u", output_tokens=-2))
    emit("s", ev.SessionFinished())
    send(text=True)
    [(_, _, body)] = collector.requests
    with EventStore(new_root()) as copy:
        with SessionPersistenceSink(copy) as sink:
            sink.bus.emit("s", ev.Message(role="user", content="earlier"))
        TraceFiler(copy).take(read_spans(body, is_json=False)[0])
        copy.delete("s", keep_usage=True)
        take_in(copy, b"")
        assert copy.costs().total == store.costs().total
        assert not [word for word in (b"prompt", b"note", b"reply", b"result") if b"SECRET " + word in all_bytes(copy)]
        take_in(copy, body)
        assert copy.costs().total == store.costs().total


def test_an_export_changes_neither_its_own_store_nor_a_copy_that_was_deleted(store, emit, send, collector, new_root):
    chat(emit)
    send(text=True)
    head, [(_, _, body)] = store.session("s").meta.head, collector.requests
    take_in(store, body)
    assert store.session("s").meta.head == head
    for keep_usage in (True, False):
        with EventStore(new_root()) as copy:
            with SessionPersistenceSink(copy) as sink:
                sink.bus.emit("s", ev.Message(role="user", content="earlier"))
            copy.delete("s", keep_usage=keep_usage)
            take_in(copy, body)
            assert all_bytes(copy).count(b"SECRET") == keep_usage  # a usage keeps its agent's name
            assert [meta.cost for meta in copy.sessions()] == [store.session("s").meta.cost] * keep_usage


def test_serve_takes_an_export_over_http(store, emit, cli, new_root, monkeypatch):
    monkeypatch.setattr(filing, "SETTLE_SECONDS", 0)
    chat(emit)
    with EventStore(new_root()) as copy:
        server = WebServer(copy, "127.0.0.1", 0, otlp_token="a-lasting-secret")
        (thread := threading.Thread(target=server.run)).start()
        try:
            env = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20a-lasting-secret"}
            cli("export", "--format", "otlp", "--endpoint", server.origin, env=env)
            eventually(lambda: "s" in copy and copy.session("s").meta.cost == store.session("s").meta.cost)
        finally:
            server.stop()
            thread.join()
