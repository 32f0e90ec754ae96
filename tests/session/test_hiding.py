"""Deleting a session together with its id."""

from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from helpers import jsonl, texts, user

import eventsink as es
from eventsink.relay.outbox import Outbox
from eventsink.relay.receiver import Receiver
from eventsink.relay.ship_state import ShippedSession, ShipState
from eventsink.relay.wire import subject_of
from eventsink.runtimes.loop import EventSinkRecorder
from eventsink.storage.chain import Cursor
from eventsink.storage.ids import session_key

ID = "quillfeather@example.com"
KEY = session_key(ID)


def mentions(root):
    return [
        str(path.relative_to(root))
        for path in root.rglob("*")
        if "quillfeather" in path.name or (path.is_file() and b"quillfeather" in path.read_bytes())
    ]


def messages_of(store):
    outbox = Outbox(store.internals.backend, {}, None, 10_000)
    return [
        SimpleNamespace(subject=subject_of("eventsink", KEY), headers=each.headers, data=each.data)
        for each in outbox.fragments(outbox.changed())
    ]


def collect(store, messages):
    with closing(Receiver(store.internals.backend)) as receiver:
        receiver.receive(messages)
    return receiver.report


def test_a_hidden_id_is_in_no_file_and_nothing_brings_the_session_back(store, root, tmp_path, monkeypatch):
    monkeypatch.setattr("eventsink.delivery.RETRY_SECONDS", 600)
    with es.EventStore(tmp_path / "laptop") as laptop, es.SessionPersistenceSink(laptop) as sink:
        sink.bus.emit(ID, user("pears"), es.Usage(model="m", cost_usd=1))
    backend, messages = store.internals.backend, messages_of(laptop)
    es.import_sessions(store, laptop.root)
    backend.documents.write("cache/imports.json", ID.encode())
    for keys in ([KEY, "other"], [KEY]):
        ShipState(backend, "stream").save([ShippedSession(key, Cursor()) for key in keys])
    assert collect(store, [SimpleNamespace(subject=messages[0].subject, headers=None, data=b"?")]).set_aside
    sink = es.SessionPersistenceSink(store, lock_timeout=0)
    sink.bus.emit("other", user("pears"))
    with store.resume(ID):
        sink.bus.emit(ID, user("waiting"), es.Usage(model="m", cost_usd=1))
    assert (sink.backlog, len(store.sessions()), len(store.search("pears"))) == (2, 2, 2)

    es.backup(store, copy := tmp_path / "backup")

    store.delete(ID, hide_id=True)
    assert mentions(root) == []
    assert (es.backup(store, copy).deleted, mentions(copy)) == ({ID}, [])
    assert es.EventStore(copy).internals.backend.session(ID).deleted_at()

    with suppress(es.EventsNotStoredError):
        sink.close()
    assert es.import_sessions(store, laptop.root).withheld == [ID]
    assert collect(store, messages).withheld == {ID}
    assert ([each.id for each in store.sessions()], mentions(root)) == (["other"], [])
    assert list(ShipState(backend, "stream").load()) == ["other"]


def test_hiding_takes_the_temporary_files_that_kills_have_left(store, root, tmp_path, emit):
    emit(ID, user())
    store.delete(ID)
    es.backup(store, copy := tmp_path / "backup")
    for place in (root, copy):
        (place / "deleted" / f".{KEY}.jsonl.tmp").write_text("{")
    store.internals.backend.documents.write(f"cache/shipped/phoenix/.{KEY}.0a1b2c3d.tmp", b"{")

    store.delete(ID, hide_id=True)
    es.backup(store, copy)

    assert (mentions(root), mentions(copy)) == ([], [])


def test_a_running_agent_does_not_bring_a_hidden_id_back(store, root):
    call = {"id": "c1", "type": "function", "function": {"name": "forget", "arguments": "{}"}}
    recorder = EventSinkRecorder(ID, store)
    with recorder.request(model="gpt-4o", messages=[{"role": "user", "content": "Forget me."}]) as request:
        request.response = {"model": "gpt-4o", "choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}

    with pytest.raises(es.SessionDeletedError), recorder.tool(call) as run:
        run.result = store.delete(ID, hide_id=True)

    assert mentions(root) == []


def test_rm_hides_an_id_that_was_deleted_earlier_and_the_id_can_be_used_again(store, root, emit, cli):
    emit(ID, user())
    store.delete(ID)
    assert f"deleted/{KEY}.jsonl" in mentions(root)

    assert "must be upgraded" in cli("rm", ID, "--hide-id", "--yes").stderr
    assert mentions(root) == []

    emit(ID, user("again"))
    assert texts(store.session(ID).context()) == ["again"]
    store.delete(ID)
    assert mentions(root) == []


def test_a_tombstone_that_an_older_process_adds_is_merged_into_the_hidden_one(store, root, emit):
    emit(ID, user())
    first, session = store.session(ID).meta.log_id, store.internals.backend.session(ID)
    store.delete(ID, hide_id=True)
    session.folder.tombstones.write_bytes(jsonl({"deleted_at": "2999-01-01T00:00:00Z", "log_id": "second"}))

    store.delete(ID, hide_id=True)

    assert (session.deleted_logs(), mentions(root)) == ([first, "second"], [])


def test_an_id_is_not_hidden_while_its_usage_or_another_programs_file_stays(store, root, emit):
    emit("chat:ann", user())
    with pytest.raises(es.InvalidArgumentError, match="while the usage is kept"):
        store.delete("chat:ann", keep_usage=True, hide_id=True)

    (root / "chat_ann.jsonl").touch()
    with pytest.raises(es.EventSinkError, match=r"chat_ann\.jsonl, is named after it"):
        store.delete("chat:ann", hide_id=True)
    assert store.internals.backend.keys("deleted") == [session_key("chat:ann")]
