"""`serve --otlp`: the protocol against a real server, and the filing of spans in any order."""

import gzip
import json
import os
import random
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest
from helpers import eventually
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from otlp_spans import CAPTURES, billed, body_of, captured, emitted, file_after, ids, send, story, waiting
from roots import all_bytes, root_of

from eventsink import EventStore
from eventsink.errors import InvalidArgumentError
from eventsink.events.redaction import MASK
from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor
from eventsink.session.spool import FILED, SpanSpool
from eventsink.web.otlp import endpoint, filing
from eventsink.web.otlp.decoding import read_logs, read_spans
from eventsink.web.otlp.filing import TraceFiler
from eventsink.web.otlp.masking import masked
from eventsink.web.server import WebServer

TOKEN = "a-lasting-secret"
BEARER = {"authorization": f"Bearer {TOKEN}"}
PROTOBUF = BEARER | {"content-type": "application/x-protobuf"}


@contextmanager
def serving(store):
    server = WebServer(store, "127.0.0.1", 0, otlp_token=TOKEN)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with httpx.Client(base_url=server.origin, trust_env=False, verify=False) as client:
            yield server, client
    finally:
        server.stop()
        thread.join()


def export(origin, spans):
    exporter = OTLPSpanExporter(f"{origin}/v1/traces", headers=BEARER, compression=Compression.Gzip)
    assert exporter.export(spans) is SpanExportResult.SUCCESS
    exporter.shutdown()


@pytest.mark.parametrize("seed", range(8))
def test_any_delivery_gives_what_the_span_processor_records(store, tmp_path, seed):
    rng, direct, filer = random.Random(seed), EventStore(tmp_path / "direct"), TraceFiler(store)
    spans = emitted("chat", "other", "chat", "chat", processor=EventSinkSpanProcessor(direct))
    left = spans + rng.choices(spans, k=10)
    rng.shuffle(left)
    while left:
        size = rng.randint(1, 7)
        send(filer, left[:size])
        left, filer = left[size:], TraceFiler(store) if rng.random() < 0.2 else filer
        file_after(filer, -60)
    file_after(filer)
    send(filer, rng.sample(spans, 9))
    file_after(filer)
    assert ids(store) == ["chat", "other"]
    assert billed(store) == [1000] * 9
    assert [story(store, name) for name in ids(store)] == [story(direct, name) for name in ids(direct)]
    assert not waiting(store)


@pytest.mark.parametrize("seed", range(8))
def test_spans_that_come_after_their_trace_was_filed_are_billed_once_in_its_session(store, seed):
    rng, filer, spans = random.Random(seed), TraceFiler(store), emitted("chat", "chat")
    for span in rng.sample(spans * 2, 24):
        send(filer, [span])
        file_after(filer)
    assert (ids(store), billed(store), waiting(store)) == (["chat"], [1000] * 6, [])


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_real_emitters_are_read_as_the_processors_read_them(store, tmp_path, path):
    direct, late = EventStore(tmp_path / "direct"), EventStore(tmp_path / "late")
    (spans, logs), filer, rng = captured(path, direct), TraceFiler(store), random.Random(path.stem)
    for _ in range(2):
        filer.take(read_logs(encode_logs(logs).SerializeToString(), is_json=False)[0])
        send(filer, rng.sample(spans, len(spans)))
    file_after(filer)
    said = [[(event.type, event.text) for event in each.session("chat").context()] for each in (store, direct)]
    assert (ids(store), store.costs().total, said[0]) == (["chat"], direct.costs().total, said[1])
    filer, outermost_first = TraceFiler(late), sorted(spans, key=lambda span: -span.end_time)
    for span in outermost_first:
        send(filer, [span])
        file_after(filer)
    assert (ids(late), late.costs().total.requests, waiting(late)) == (["chat"], 2, [])
    assert late.costs().total == direct.costs().total or late.costs().total.lower_bound_requests


@pytest.mark.parametrize("rootless", [0, 1], ids=["the first", "the repeat"])
def test_a_repeat_is_billed_once_after_the_spool_has_forgotten_its_trace(store, rootless):
    filer, spans = TraceFiler(store), emitted("chat")
    for delivery in range(2):
        send(filer, spans[:-1] if delivery == rootless else spans)
        file_after(filer, filing.WAIT_SECONDS)
        file_after(filer, filing.REMEMBERED_SECONDS + 1)
    assert (store.costs().total.requests, waiting(store)) == (3, [])


@pytest.mark.also_on_postgres
def test_spans_without_their_root_wait_and_then_go_under_the_trace_id(store):
    filer, spans = TraceFiler(store), emitted("chat")
    trace_id = f"{spans[0].context.trace_id:032x}"
    send(filer, spans[:-1])
    file_after(filer, filing.WAIT_SECONDS - 60)
    assert ids(store) == []
    file_after(filer, filing.WAIT_SECONDS)
    send(filer, spans)
    file_after(filer)
    assert (billed(store, trace_id), billed(store), waiting(store)) == ([1000] * 3, [], [])
    file_after(filer, filing.REMEMBERED_SECONDS + 1)
    assert not SpanSpool(store.internals.backend).names(FILED)


@pytest.mark.also_on_postgres
def test_a_kill_between_the_session_and_the_spool_repeats_nothing(store, spawn):
    spans = emitted("chat")
    send(TraceFiler(store), spans[:4] + spans[5:])
    child = spawn("""
        from contextlib import nullcontext
        from eventsink.web.otlp import filing, replay
        replay.TraceReplay.sync = lambda _: (store.close(), os.kill(os.getpid(), 9))
        filing.SpanSpool.locked = lambda _: nullcontext()  # or the test would wait for a lease to expire
        filing.TraceFiler(store).file_due(time.time() + 60)
    """)
    assert child.wait() == -9
    assert (len(billed(store)), len(waiting(store))) == (2, 1)
    send(filer := TraceFiler(store), spans)
    file_after(filer)
    assert (billed(store), waiting(store)) == ([1000] * 3, [])


@pytest.mark.also_on_postgres
def test_what_the_real_exporter_was_told_is_stored_survives_a_kill(store):
    command = [sys.executable, "-m", "eventsink", "--root", root_of(store), "serve", "--otlp", "--no-open", "--port=0"]
    with subprocess.Popen(command, env=os.environ | {"EVENTSINK_OTLP_TOKEN": TOKEN}, stdout=subprocess.PIPE) as child:
        try:
            export(child.stdout.readline().decode().partition("/?")[0], emitted("chat"))
        finally:
            child.kill()
    file_after(TraceFiler(store))
    assert billed(store) == [1000] * 3


def test_a_session_that_is_locked_keeps_its_spans_in_the_spool(store, monkeypatch):
    monkeypatch.setattr("eventsink.web.otlp.batches._LOCK_SECONDS", 0.01)
    send(filer := TraceFiler(store), emitted("chat", "other", "chat"))
    lease = store.internals.backend.session("chat").lease("exclusive")
    file_after(filer)
    lease.release(clean=True)
    assert ids(store) == ["other"]
    file_after(filer, 60)
    assert (billed(store), waiting(store)) == ([1000] * 6, [])


@pytest.mark.also_on_postgres
@pytest.mark.parametrize("has_session", [False, True])
def test_rm_erases_spooled_spans_and_they_do_not_come_back(store, cli, has_session):
    filer, spans = TraceFiler(store), emitted("gone", "gone", "kept")
    if has_session:
        send(filer, spans[1:6])
        file_after(filer)
    send(filer, spans[:9])
    send(filer, spans[9:])
    store.close()
    assert b"words of gone" in all_bytes(store)
    cli("rm", "gone", "--yes")
    assert b"words of gone" not in all_bytes(store)
    send(filer, spans)
    file_after(filer, filing.WAIT_SECONDS)
    assert (ids(store), billed(store, "kept"), waiting(store)) == (["kept"], [1000] * 3, [])
    assert b"words of gone" not in all_bytes(store)


def test_deleting_the_text_keeps_the_bill_of_spooled_spans(store):
    filer, spans = TraceFiler(store), emitted("chat", "chat")
    send(filer, spans[:6])
    file_after(filer)
    send(filer, spans[6:])
    store.delete("chat", keep_usage=True)
    assert b"words of" not in all_bytes(store)
    file_after(filer, filing.REMEMBERED_SECONDS + 1)
    send(filer, spans)
    file_after(filer)
    assert billed(store) == [1000] * 6
    assert b"words of" not in all_bytes(store)


def test_a_refused_request_stays_free_when_its_text_is_deleted_in_the_spool(store):
    provider, exporter, filer = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter(), TraceFiler(store)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    given = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "session.id": "chat"}
    with pytest.raises(RuntimeError), provider.get_tracer("test").start_as_current_span("chat", attributes=given):
        raise RuntimeError("Error code: 429 - slow down")
    send(filer, emitted("chat"))
    file_after(filer)
    send(filer, exporter.get_finished_spans())
    store.delete("chat", keep_usage=True)
    file_after(filer)
    assert (billed(store), store.costs().complete, waiting(store)) == ([1000] * 3, True, [])


def json_span(span_id, **more):
    values = {"operation.name": {"stringValue": "chat"}, "usage.input_tokens": {"intValue": "7"}}
    values["input.messages"] = {"stringValue": '[{"role":"user","parts":[{"type":"text","content":"cut \ud83d"}]}]'}
    attributes = [{"key": f"gen_ai.{key}", "value": value} for key, value in values.items()]
    times = {"startTimeUnixNano": "1700000000000000000", "endTimeUnixNano": 1700000001000000000}
    return {"traceId": "AB" * 16, "spanId": span_id, "kind": 3, "attributes": attributes, "new": 1, **times, **more}


def test_the_server_files_protobuf_and_json_and_counts_the_spans_that_it_rejects(store, monkeypatch):
    monkeypatch.setattr(filing, "SETTLE_SECONDS", 0)
    spans = [json_span("01" * 8), json_span("02" * 8, parentSpanId="02" * 8), json_span("00" * 8), json_span("xyz")]
    monkeypatch.setattr(filing, "WAIT_SECONDS", 0)
    with serving(store) as (server, client):
        export(server.origin, emitted("chat"))
        body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})
        answer = client.post("/v1/traces", content=body, headers=BEARER | {"content-type": "application/json"})
        assert (answer.status_code, answer.json()["partialSuccess"]["rejectedSpans"]) == (200, "2")
        assert client.post("/v1/traces", json={}, headers=BEARER).json() == {}
        lines = [{"eventName": "gen_ai.choice", "traceId": "ab" * 16}, {"body": {"stringValue": "not GenAI"}}]
        answer = client.post(
            "/v1/logs", json={"resourceLogs": [{"scopeLogs": [{"logRecords": lines}]}]}, headers=BEARER
        )
        assert answer.json()["partialSuccess"]["rejectedLogRecords"] == "1"
        eventually(lambda: not waiting(store))
    assert (billed(store), billed(store, "ab" * 16)) == ([1000] * 3, [7, 7])


@pytest.mark.parametrize(
    ("value", "tokens"),
    [({"doubleValue": 7.0}, 7), ({"stringValue": "7"}, 7), ({"stringValue": "many"}, 0), ({"doubleValue": "NaN"}, 0)],
)
def test_a_count_of_another_type_is_read_or_else_marked(store, value, tokens):
    span = json_span("01" * 8)
    span["attributes"][1]["value"] = value
    span["attributes"].append({"key": "gen_ai.usage.output_tokens", "value": {"intValue": 5}})
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    (filer := TraceFiler(store)).take(read_spans(body.encode(), is_json=True)[0])
    file_after(filer)
    total = store.costs().total
    assert (total.input_tokens, total.output_tokens, total.lower_bound_requests) == (tokens, 5, int(not tokens))


def test_a_value_that_cannot_be_decoded_is_named():
    span = json_span("01" * 8, attributes=[{"key": "a", "value": {"doubleValue": "N/A"}}])
    with pytest.raises(InvalidArgumentError, match=r"N/A at .*attributes\[0\].value.doubleValue"):
        read_spans(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode(), is_json=True)


def test_refusals_say_why_and_whether_to_try_again(store, monkeypatch):
    body, too_large = body_of(emitted("chat")), endpoint.MAX_BODY_BYTES + 1
    zipped, as_json = PROTOBUF | {"content-encoding": "gzip"}, BEARER | {"content-type": "application/json"}
    with serving(store) as (server, client):

        def post(content, headers=PROTOBUF):
            return client.post("/v1/traces", content=content, headers=headers)

        assert client.get("/", headers=BEARER).status_code == client.get(f"/?token={TOKEN}").status_code == 401
        assert client.get(server.address, follow_redirects=True).status_code == 200
        assert post(body, {"content-type": PROTOBUF["content-type"]}).status_code == 401  # with the browser's cookie
        assert post(body, PROTOBUF | {"authorization": f"Bearer {server.access.token}"}).status_code == 401
        assert client.get("/v1/traces", headers=BEARER).status_code == 405
        assert client.post("/v1/metrics", headers=PROTOBUF).status_code == 404
        assert post(body, BEARER | {"content-type": "text/plain"}).status_code == 415
        for content, headers in [(body[:-3], PROTOBUF), (gzip.compress(body)[:-9], zipped), (b"[]", as_json)]:
            assert post(content, headers).status_code == 400
        assert "not an OTLP request" in post(b'{"resourceSpans": 3}', as_json).json()["message"]
        assert post(gzip.compress(bytes(too_large), 1), zipped).status_code == 413
        assert post(iter([bytes(too_large)])).status_code == 413
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as unsent:
            lines = "".join(f"{key}: {value}\r\n" for key, value in (PROTOBUF | {"content-length": too_large}).items())
            unsent.sendall(f"POST /v1/traces HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n".encode())
            assert b" 413 " in unsent.recv(100)
        assert not waiting(store)
        store.root.mkdir(exist_ok=True)
        (store.root / "otlp").touch()  # no folder can be made there
        assert (post(body).status_code, post(body).headers["retry-after"]) == (503, "2")
        (store.root / "otlp").unlink()
        monkeypatch.setattr(filing, "MAX_WAITING_SPANS", 6)
        assert post(body).status_code == 200
        eventually(lambda: post(body).status_code == 503)


def test_the_command_needs_a_token(cli):
    assert "EVENTSINK_OTLP_TOKEN" in cli("serve", "--otlp", status=2, env={"EVENTSINK_OTLP_TOKEN": ""}).stderr


PROMPT, KEY = "Refund order 7.", "sk-proj-" + "A1b2C3d4" * 4


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_redact_keeps_secrets_out_of_the_spool_and_the_session_and_still_knows_repeats(store, tmp_path, path):
    direct, filer = EventStore(tmp_path / "direct"), TraceFiler(store, redact=True)
    (changed := tmp_path / path.name).write_text(path.read_text().replace(PROMPT, f"{PROMPT} {KEY} "))
    spans, logs = captured(changed, direct)
    assert (KEY.encode() in all_bytes(direct)) == (path.stem != "adk")  # that one has no content
    for _ in range(2):
        filer.take(read_logs(encode_logs(logs).SerializeToString(), is_json=False)[0])
        send(filer, spans)
        assert KEY.encode() not in all_bytes(store)
        file_after(filer)
    assert KEY.encode() not in all_bytes(store)
    said = [[event.text.replace(KEY, MASK) for event in each.session("chat").context()] for each in (store, direct)]
    assert (said[0], store.costs().total) == (said[1], direct.costs().total)


@pytest.mark.parametrize("write", [json.dumps, repr], ids=["JSON", "Python"])
def test_redact_masks_values_by_their_names_inside_attributes(write):
    given = {"arguments": write({"password": "open sesame", "n": 1}), "http.cookie": "a=b", "session.id": KEY}
    kept = {"arguments": write({"password": MASK, "n": 1}), "http.cookie": MASK, "session.id": KEY}
    assert masked({"attributes": given})["attributes"] == kept


def test_serve_redact_masks_new_spans_and_those_that_were_waiting(store):
    command = [sys.executable, "-m", "eventsink", "--root", root_of(store), "serve", "--otlp", "--no-open", "--port=0"]
    environment = os.environ | {"EVENTSINK_OTLP_TOKEN": TOKEN}
    with subprocess.Popen([*command, "--redact"], env=environment, stdout=subprocess.PIPE) as child:
        try:
            export(child.stdout.readline().decode().partition("/?")[0], emitted("chat", words=KEY))
        finally:
            child.kill()
    assert KEY.encode() not in all_bytes(store)
    send(TraceFiler(store), emitted("other", words=KEY))
    file_after(TraceFiler(store, redact=True))
    assert (billed(store), billed(store, "other")) == ([1000] * 3, [1000] * 3)
    assert KEY.encode() not in all_bytes(store)


@pytest.mark.also_on_postgres
def test_backup_says_how_many_waiting_spans_it_left_out(store, cli, tmp_path):
    filer, spans = TraceFiler(store), emitted("chat")
    send(filer, spans)
    send(filer, spans[:2])
    assert "Left out 6 spans" in cli("backup", tmp_path / "copy").stdout
    file_after(filer)
    report = json.loads(cli("backup", tmp_path / "copy", "--json").stdout)
    assert (report["waiting_spans"], report["copied"]) == (0, ["chat"])
