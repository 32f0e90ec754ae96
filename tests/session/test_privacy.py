"""Redaction, deletion and retention."""

import dataclasses
import json
from datetime import UTC, datetime, timedelta

import pytest
from helpers import calling, log_path, stored, texts, user

import eventsink as es
from eventsink.events.redaction import mask_secrets

BODY = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
KEY = "sk-ant-api03-" + BODY


def holds(root, text):
    return [path for path in root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        *(
            (f"use {prefix}{BODY}.", "use *.")
            for prefix in ("sk-", "sk-proj-", "sk_live_", "ghp_", "github_pat_", "glpat-", "AIza", "xoxb-", "hf_")
        ),
        ("id AKIA" + "ABCDEFGH12345678 ok", "id * ok"),
        (f"eyJ{BODY}.eyJ{BODY}.{BODY}", "*"),
        (json.dumps(f"line\n{KEY}"), '"line\\n*"'),
        (f"a\n-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4\n{BODY}\n-----END RSA PRIVATE KEY-----\nb", "a\n*\nb"),
        (json.dumps([f"-----BEGIN PRIVATE KEY-----\n{BODY}", 1]), '["*", 1]'),
        (f'curl -H "Authorization: Bearer {BODY}" x', 'curl -H "Authorization: Bearer *" x'),
        ("postgres://app:hunter2@db/x", "postgres://app:*@db/x"),
        (f"AWS_SECRET_ACCESS_KEY={BODY}/+\nX=1", "AWS_SECRET_ACCESS_KEY=*\nX=1"),
        ('{"password": "correct-horse", "n": 1}', '{"password": "*", "n": 1}'),
    ],
    ids=lambda text: text[:14],
)
def test_common_secrets_are_masked(text, masked):
    assert mask_secrets(text) == mask_secrets(mask_secrets(text)) == masked.replace("*", "[REDACTED]")


@pytest.mark.parametrize(
    "text",
    [
        "the task-management-and-planning-tool uses sk-learn-style-estimators-everywhere",
        "token = get_token2(user); max_tokens=40960000; password: required",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 at https://example.com:8080/a@b",
        f"gAAAA{BODY}-sk-{BODY}",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask_secrets(text) == text


@pytest.mark.parametrize("piece", ["sk-", "eyJ", "token=", "://a:", "-----BEGIN PRIVATE KEY-----", "SG.", "Bearer "])
def test_masking_finishes_on_long_repetitive_text(piece):
    assert mask_secrets(piece * 100_000 + f' "{KEY}').endswith("[REDACTED]")


def test_redaction_reaches_everywhere_before_hashing_and_is_off_by_default(store, root, emit):
    @dataclasses.dataclass
    class Client:
        credentials: str

    def events():
        native = {KEY: (KEY.encode() + b"\xff", Client(KEY)), "headers": {"X-Api-Key": BODY}, "tokens": 5}
        call = es.ToolCall(id="c", name="n", arguments={"env": [KEY], "client": Client(KEY)})
        return [
            es.SessionStarted(uuid="1", goal=KEY, tags={"k": KEY}),
            user([es.Text(text=KEY), es.Thinking(thinking=KEY), call], uuid="2", native=native),
            es.ToolResult(uuid="3", tool_call_id="c", content=KEY.encode(), audit=es.Audit(error=KEY)),
            es.Interrupt(uuid="4", reason=KEY, state={"s": KEY}, system_prompt=KEY),
        ]

    with es.SessionPersistenceSink(store, strict=True, redact=es.redact_secrets) as sink:
        sink.bus.emit("s", *events())
        sink.bus.emit("s", *events())
    with (
        es.SessionWriter.create(".", KEY, "m", "p", root=root, redact=es.redact_secrets) as writer,
        es.SessionPersistenceSink(store) as sink,
    ):
        sink.attach(writer)
        sink.bus.emit(writer.session_id, user(KEY))

    assert not holds(root, BODY)
    assert store.session("s").context()[0].native == {
        "[REDACTED]": (b"[REDACTED]\xff", {"credentials": "[REDACTED]"}),
        "headers": {"X-Api-Key": "[REDACTED]"},
        "tokens": 5,
    }
    assert (len(stored(store)), all(store.verify())) == (4, True)
    emit("plain", user(KEY))
    assert holds(root, BODY)


def test_a_redaction_of_your_own_and_one_that_fails(store, root, caplog):
    def redact(event):
        if event.text == "SECRET":
            raise ValueError(event.text)
        return es.map_text(event, lambda text: text.replace("555-0100", "<phone>"))

    sink = es.SessionPersistenceSink(store, redact=redact)
    sink.bus.emit("s", user("call 555-0100"))
    sink.bus.emit("s", user("SECRET"))

    with pytest.raises(es.EventsNotStoredError) as raised:
        sink.close()
    assert texts(store.session("s").context()) == ["call <phone>"]
    assert "SECRET" not in caplog.text + str(raised.value)


def test_record_redacts(cli, root):
    cli("record", "s", "--redact", stdin=json.dumps({"type": "message", "role": "user", "content": KEY, "own": KEY}))

    assert not holds(root, BODY)
    assert holds(root, "[REDACTED]")


@pytest.fixture
def conversation(store, emit):
    usage = es.Usage(model="gpt-4o", input_tokens=9, tags={"step": "x"}, native="PRIVATE", note="PRIVATE", agent="a")
    emit("s", es.SessionStarted(goal="PRIVATE", name="PRIVATE", tags={"customer": "acme"}, metadata={"a": "PRIVATE"}))
    emit("s", user("PRIVATE"), calling("c", name="PRIVATE"), usage, es.StateSaved(key="k", value="PRIVATE"))
    emit("s", es.UsageCorrection(usage_uuid=usage.uuid, input_tokens=1, reason="PRIVATE"), es.SessionFinished())
    store.close()
    with log_path(store).open("ab") as log:
        log.write(b'{"seq":9,"content":"PRIVATE')
    emit("s", es.Label(text="PRIVATE"))


@pytest.mark.usefixtures("conversation")
def test_deleting_leaves_no_text_and_frees_the_id(store, root, emit):
    old = store.session("s").meta.log_id
    assert store.delete("s") == ["s"]

    assert ("s" in store, holds(root, "PRIVATE"), list((root / "sessions").iterdir())) == (False, [], [])
    with pytest.raises(es.SessionNotFoundError):
        store.delete("s")
    emit("s", user("new"))
    assert texts(store.session("s").context()) == ["new"]
    assert store.session("s").meta.log_id != old


@pytest.mark.usefixtures("conversation")
def test_keep_usage_removes_the_text_and_keeps_the_bill(store, root):
    by = "session,day,model,provider,workspace,agent,tag:customer,tag:step"
    before, bill = store.session("s").meta, store.costs(by)
    store.delete("s", keep_usage=True)

    after = store.session("s").meta
    assert (holds(root, "PRIVATE"), store.costs(by), store.session("s").verify().findings) == ([], bill, [])
    for name in ("cost", "cost_by_model", "tags", "created_at", "updated_at", "status"):
        assert getattr(after, name) == getattr(before, name)
    assert stored(store)[0]["replaces"] == [{"log_id": before.log_id, "seq": before.head.seq, "hash": before.head.hash}]
    assert (after.text_deleted, after.message_count) == (True, 0)


def test_a_log_names_the_deleted_logs_that_it_follows(store, emit):
    log_ids = []
    for _ in range(3):
        emit("s", es.SessionStarted(follows=["made up"]))
        assert stored(store)[0].get("follows", []) == log_ids
        assert "follows" not in stored(store, store.fork("s"))[0]
        log_ids.append(store.session("s").meta.log_id)
        store.delete("s")
    emit("s", user("hi"))
    store.delete("s", keep_usage=True)
    assert stored(store)[0]["follows"] == log_ids


def test_a_backlog_does_not_bring_a_deleted_session_back(store, root, monkeypatch):
    monkeypatch.setattr("eventsink.delivery.RETRY_SECONDS", 600)
    with es.SessionPersistenceSink(store, lock_timeout=0) as sink:
        with es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s"):
            sink.bus.emit("s", user("PRIVATE"))
            with pytest.raises(es.SessionLockedError):
                store.delete("s")
        assert sink.backlog == 1
        store.delete("s")
        with pytest.raises(es.EventsNotStoredError, match="deleted while events waited"):
            sink.flush()
        assert "s" not in store
        sink.bus.emit("s", user("new"))

    assert texts(store.session("s").context()) == ["new"]


def test_hiding_an_id_that_is_deleted_already_discards_what_has_waited_since(store, emit, monkeypatch):
    monkeypatch.setattr("eventsink.delivery.RETRY_SECONDS", 600)
    emit("s", user("first"))
    store.delete("s")
    with es.SessionPersistenceSink(store, lock_timeout=0) as sink:
        held = store.internals.backend.session("s").lease("exclusive")
        sink.bus.emit("s", user("PRIVATE"))
        held.release(clean=True)

        store.delete("s", hide_id=True)

        with pytest.raises(es.EventsNotStoredError, match="deleted while events waited"):
            sink.flush()
    assert "s" not in store


@pytest.fixture
def aged(emit, store):
    for session_id, days, customer in (("chat-1", 100, "acme"), ("chat-10", 100, "other"), ("new", 1, "acme")):
        emit(session_id, es.SessionStarted(ts=datetime.now(UTC) - timedelta(days=days), tags={"customer": customer}))
    store.close()


@pytest.mark.usefixtures("aged")
def test_deleting_by_tag_and_age(store):
    assert store.delete(tags={"customer": "acme"}, dry_run=True) == ["new", "chat-1"]
    assert store.delete(tags={"customer": "acme"}, older_than=timedelta(days=30)) == ["chat-1"]
    with pytest.raises(es.InvalidArgumentError):
        store.delete(tags={})
    assert len(store.sessions()) == 2


@pytest.mark.usefixtures("aged")
def test_rm_asks_first(store, cli):
    assert "Would delete 2 sessions" in cli("rm", "--older-than", "30d", "--dry-run").stdout
    for answer in ("n\n", ""):
        assert "chat-10" in cli("rm", "--older-than", "30d", stdin=answer, status=1).stderr
    for wrong in ([], ["--older-than", "1m"], ["new", "--tag", "a=b"]):
        cli("rm", "--yes", *wrong, status=2)
    assert len(store.sessions()) == 3

    cli("rm", "chat-1", stdin="y\n")
    cli("rm", "chat-1", "--yes", status=1)
    assert json.loads(cli("rm", "--tag", "customer=acme", "--keep-usage", "-y", "--json").stdout)["deleted"] == ["new"]
    assert {meta.id: meta.text_deleted for meta in store.sessions()} == {"new": True, "chat-10": False}


def test_a_damaged_session_can_be_deleted_but_its_bill_cannot_be_trusted(store, emit):
    emit("s", user("first"), user())
    store.close()
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"first", b"fyrst"))

    with pytest.raises(es.DamagedLogError):
        store.delete("s", keep_usage=True)
    store.delete("s")
    assert "s" not in store
