import asyncio

import pytest
from helpers import texts, user

import eventsink as es


def test_receivers_choose_a_session_or_a_type_and_can_leave():
    bus, by_session, by_type, plain = es.EventBus(), [], [], []
    leave = bus.subscribe(lambda session_id, event: by_session.append(event.type), session_id="a")
    bus.subscribe(lambda session_id, event: by_type.append(session_id), types=es.Usage)
    bus.event_signal.connect(lambda sender, event: plain.append(sender), sender="b", weak=False)

    bus.emit("a", user(), es.Usage())
    leave()
    bus.emit("a", user())
    bus.emit("b", es.Usage())

    assert (by_session, by_type, plain) == (["message", "usage"], ["a", "b"], ["b"])


def test_a_receiver_that_raises_costs_nobody_an_event(store, sink, caplog):
    heard = []

    def broken(session_id, event):
        heard.append(texts(store.session("s").context()))
        raise ValueError(event.text)

    for _ in range(3):
        sink.bus.subscribe(broken)
    sink.bus.emit("s", user("SECRET"))

    assert heard == [["SECRET"]] * 3
    assert "broken" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_failing_strict_sink_costs_another_sink_nothing(store, sink, tmp_path):
    (tmp_path / "file").touch()
    es.SessionPersistenceSink(es.EventStore(tmp_path / "file" / "root"), sink.bus, strict=True)

    with pytest.raises(es.StorageError):
        sink.bus.emit("s", user())
    assert texts(store.session("s").context()) == ["hi"]


def test_async_receivers_hear_both_kinds_of_emit():
    bus, heard = es.EventBus(), []

    async def receiver(session_id, event):
        heard.append(event.text)

    async def main():
        await bus.emit_async("s", user("awaited"))
        bus.emit("s", user("in a loop"))
        await asyncio.sleep(0)

    bus.subscribe(receiver)
    bus.emit("s", user("no loop"))
    asyncio.run(main())

    assert heard == ["no loop", "awaited", "in a loop"]


def test_emit_takes_an_id_and_events():
    with pytest.raises(es.InvalidSessionIdError):
        es.EventBus().emit(user())
    with pytest.raises(es.InvalidEventError, match="not a dict"):
        es.EventBus().emit("s", {"type": "message"})
