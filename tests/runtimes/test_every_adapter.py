"""These tests check what must hold whichever runtime made the session."""

import asyncio
import json

import chats
import pytest
from chats import (
    ClaudeAgentSDK,
    KeyedChats,
    LangGraph,
    OpenAIAgents,
    OpenTelemetry,
    OwnLoop,
    PydanticAI,
    Strands,
    pydantic_texts,
    said,
)
from roots import edit_log, elsewhere, log_bytes

from eventsink import Budget, EventStore, Message, SessionPersistenceSink, StateDeleted, StateSaved, ToolResult, Usage
from eventsink.errors import DamagedLogError, EventSinkError
from eventsink.testing import MemoryFileSystem

RESUMABLE = [*chats.RESUMABLE, Strands]
ALL = [*RESUMABLE, OpenTelemetry]


def after_two_turns(api, store):
    chat = api(store)
    chat.turn(1)
    chat.turn(2)
    assert chat.history() == said(1, 2)
    return chat


def context(store, chat):
    return [event.text for event in store.session(chat.id).context() if event.text]


def damage_and_repair(store, chat, *marks):
    """Damage the first record that holds all the marks, and repair the session."""
    store.close()
    line = next(line for line in log_bytes(store, chat.id).splitlines() if all(mark in line for mark in marks))
    edit_log(store, chat.id, line, b"#" + line[1:])
    assert store.repair(chat.id)


def test_the_commands_read_every_adapters_session(store, cli):
    ids = {after_two_turns(api, store).id for api in ALL}
    store.close()

    cli("verify")
    costs = json.loads(cli("cost", "--json").stdout)
    assert {row["session"]: (row["requests"], row["output_tokens"]) for row in costs["rows"]} == dict.fromkeys(
        ids, (4, 40)
    )
    assert [row["session"] for row in costs["rows"] if row["unpriced_requests"]] == [OpenTelemetry.id]  # no provider
    hits = json.loads(cli("search", '"rain on day 2"', "--json").stdout)
    assert sorted(hit["session_id"] for hit in hits) == sorted(ids)
    assert ["weather", str(2 * len(ids))] in [line.split()[:2] for line in cli("tools").stdout.splitlines()]
    for session_id in ids:
        shown = cli("show", session_id).stdout
        assert [shown.count(text) for text in said(2)] == [1, 1, 1]


@pytest.mark.parametrize("api", ALL)
def test_a_session_can_be_exported_as_a_page(store, cli, tmp_path, api):
    cli("export", after_two_turns(api, store).id, "--format", "html", "-o", page := tmp_path / "page.html")

    assert [text for text in said(1, 2) if text not in page.read_text()] == []


@pytest.mark.parametrize("api", ALL)
def test_each_message_names_the_one_before_it_and_each_result_its_call(store, api):
    session = store.session(after_two_turns(api, store).id)

    events = session.events(types=(Message, ToolResult))
    assert [event.parent_uuid for event in events] == [None, *(event.uuid for event in events[:-1])]
    assert [event.call_message_uuid for event in events[2::4]] == [event.uuid for event in events[1::4]]
    assert [usage.message_uuid for usage in session.events(types=Usage)] == [event.uuid for event in events[1::2]]
    assert [lane.agent_id for lane in session.lanes()] == [None]


@pytest.mark.parametrize("api", ALL)
@pytest.mark.files
def test_another_file_system_will_do(root, api):
    store = EventStore(root, fs=MemoryFileSystem())
    first = api(store)
    first.turn(1)
    second = api(store)
    second.messages = getattr(first, "messages", None)

    second.turn(2)

    assert [event.text for event in store.session(api.id).events(types=Message) if "question" in event.text] == [
        "question 1",
        "question 2",
    ]
    assert (second.history(), root.exists()) == (said(1, 2), False)


@pytest.mark.parametrize("api", RESUMABLE)
@pytest.mark.files
def test_a_resumed_writer_is_read_on_its_own_file_system(root, api):
    store = EventStore(root, fs=MemoryFileSystem())
    api(store).turn(1)

    with store.resume(api.id) as writer:
        chat = api(writer)
        assert chat.history() == said(1)
        chat.turn(2)

    assert (context(store, chat), store.session(api.id).meta.message_count, root.exists()) == (said(1, 2), 8, False)


@pytest.mark.parametrize("api", RESUMABLE)
def test_a_subscriber_hears_each_stored_event_once(store, api):
    heard = []
    with SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.subscribe(lambda _, event: heard.append(event.uuid))
        after_two_turns(api, sink)

    assert heard == [event.uuid for event in store.session(api.id).events()[1:] if event.type != "request_part"]


@pytest.mark.parametrize("api", RESUMABLE)
def test_a_restart_adds_only_what_is_new(store, api):
    after_two_turns(api, store)

    api(store := elsewhere(store)).turn(3)

    assert (store.session(api.id).meta.message_count, store.costs().total.requests) == (12, 6)


@pytest.mark.parametrize("api", [ClaudeAgentSDK, OwnLoop, OpenTelemetry])
def test_a_lenient_sink_keeps_what_it_cannot_write_until_the_session_is_free(store, api, monkeypatch):
    with SessionPersistenceSink(store, lock_timeout=0.02) as sink:
        (chat := api(sink)).turn(1)
        if api is OwnLoop:  # reading back would raise while there is a backlog
            monkeypatch.setattr(chat.recorder, "messages", chat.recorder.messages().copy)
        elif api is ClaudeAgentSDK:
            monkeypatch.setattr(chat, "entries", chat.entries().copy)
        with store.resume(chat.id):
            chat.turn(2)
            assert sink.backlog
        sink.flush()

    assert (context(store, chat), store.costs().total.requests) == (said(1, 2), 4)


@pytest.mark.parametrize("api", [LangGraph, ClaudeAgentSDK, OwnLoop, OpenTelemetry])
def test_a_muted_bus_records_nothing(sink, api):
    with sink.bus.batch_signal.muted():
        api(sink).turn(1)

    assert api.id not in sink.store


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.parametrize("api", RESUMABLE)
def test_a_session_that_is_deleted_under_an_adapter_begins_again(store, api, keep_usage):
    chat = after_two_turns(api, store)

    store.delete(chat.id, keep_usage=keep_usage)

    assert chat.history() == []
    chat.turn(3)
    assert chat.history() == context(store, chat) == said(3)
    assert store.costs().total.requests == (6 if keep_usage else 2)


@pytest.mark.parametrize("api", RESUMABLE)
def test_a_rewind_reaches_the_adapters_that_resume_from_the_context(store, api):
    chat = after_two_turns(api, store)

    store.rewind(chat.id, turn=1)
    chat.turn(3)

    assert chat.history() == (said(1, 3) if api in (OpenAIAgents, OwnLoop, Strands) else said(1, 2, 3))
    assert context(store, chat) == (said(1, 3) if api is ClaudeAgentSDK else chat.history())
    assert (store.session(chat.id).meta.message_count, store.costs().total.requests) == (12, 6)


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("api", [*RESUMABLE, KeyedChats])
def test_a_repaired_session_carries_on_without_the_lost_message(store, api, is_live):
    chat = after_two_turns(api, store)
    damage_and_repair(store, chat, b'"type":"message"', b"answer 1")
    chat = chat if is_live else api(store := elsewhere(store))

    chat.turn(3)

    assert chat.history() == context(store, chat) == [text for text in said(1, 2, 3) if text != "answer 1"]
    assert store.costs().total.requests == (0 if api is KeyedChats else 6)


@pytest.mark.parametrize("api", ALL)
def test_a_live_budget_forgets_the_usage_that_a_repair_lost(store, sink, api):
    with Budget(store, sink.bus, 100) as live:
        chat = api(sink)
        chat.turn(1)
        assert live.status(chat.id).cost.requests == 2
        damage_and_repair(store, chat, b'"type":"usage"')

        chat.turn(2)

        with Budget(store, sink.bus, 100) as new:
            assert live.status(chat.id).cost == new.status(chat.id).cost == store.session(chat.id).meta.cost
        assert live.status(chat.id).cost.requests == 3


@pytest.mark.parametrize("api", [PydanticAI, LangGraph, ClaudeAgentSDK, Strands])
def test_an_adapter_marks_its_saved_state_as_its_own(store, api):
    saved = store.session(after_two_turns(api, store).id).events(types=(StateSaved, StateDeleted))

    assert {bool(event.internal or event.native_format) for event in saved} == {True}


@pytest.mark.parametrize(("api", "mark"), [(LangGraph, b'"lists":{"'), (PydanticAI, b'"entries":[{')])
def test_saved_state_that_rests_on_a_lost_record_names_the_cause(store, api, mark):
    chat = after_two_turns(api, store)
    damage_and_repair(store, chat, mark)

    with pytest.raises(EventSinkError, match="has lost to damage a record"):
        chat.history()

    if api is LangGraph:  # as the error advises
        chat.saver.delete_thread(chat.id)
        chat.turn(3)
        assert chat.history() == context(store, chat) == said(3)
    else:
        assert pydantic_texts(asyncio.run(chat.capability.message_history(chat.id))) == said(1, 2)


@pytest.mark.parametrize("api", RESUMABLE)
def test_a_log_that_has_lost_its_end_is_not_resumed_as_if_it_were_whole(store, api):
    chat = after_two_turns(api, store)
    store.close()
    lines = log_bytes(store, chat.id).splitlines(keepends=True)
    last = next(at for at in reversed(range(len(lines) // 2)) if b'"more":true' not in lines[at])
    edit_log(store, chat.id, b"".join(lines[last + 1 :]), b"")

    with pytest.raises(DamagedLogError):
        chat.turn(3)
