"""These tests cover one ADK session service that lasts for many runs, and so reads on from where it was."""

import asyncio
import gc
import weakref

import pytest
from roots import edit_log, log_bytes, root_of
from services import PHONE, REFUND, assert_exact, failure_of
from services.google_adk import OWNER, GoogleAdkService, runner_of, send

from eventsink import DamagedLogError, EventStore, SessionDeletedError, SessionPersistenceSink, map_text

ID = GoogleAdkService.SESSION_ID


@pytest.fixture
def service(store, api):
    return GoogleAdkService(store, api.url, "gemini", tool=lambda phone: "done")


@pytest.fixture
def warm(service):
    return service.sessions()


def say(service, sessions, message, agent=None, **options):
    return asyncio.run(send(runner_of(agent or service.agent(), sessions), message, **options))


def get(sessions, session_id=ID):
    return asyncio.run(sessions.get_session(session_id=session_id, **OWNER))


def prompts(service, warm):
    """Return the prompts that the warm service has, after checking all its events and state against a new one's."""
    session = get(warm)
    assert session.model_dump() == get(service.sessions()).model_dump()
    return [each.content.parts[0].text for each in session.events if each.author == "user"]


def contexts(store):
    return [each.request.context for each in store.session(ID).requests()]


def append(sessions, session, text):
    from google.adk.events import Event
    from google.genai.types import UserContent

    return sessions.append_event(session, Event(author="user", content=UserContent(text)))


def test_a_turn_decodes_only_new_records(service, warm, api, monkeypatch):
    from eventsink.recording import conversation
    from eventsink.runtimes.google_adk import sent, view

    def count_calls(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda value: calls.append(name) or real(value))

    calls, counts = [], []
    for place in ((view, "from_record"), (conversation, "from_record"), (sent, "_digest"), (sent, "pieces_of")):
        count_calls(*place)
    for _ in range(5):
        calls.clear()
        api.script = [REFUND]
        say(service, warm, "Refund me.")
        counts.append(len(calls))

    assert counts[2] == counts[3] == counts[4] > 0
    assert contexts(service.store) == [[[0, size]] for size in range(1, 20, 2)]


def test_a_caller_changes_only_its_own_copy(service, warm, api):
    api.script = [REFUND]
    said = say(service, warm, "Refund me.", state_delta={"cart": ["tea"]})
    mine, other = get(warm), get(warm)
    before = other.model_dump()

    mine.state["cart"].append("cake")
    mine.events[0].actions.state_delta["cart"].append("jam")
    mine.events[0].content.parts[0].text = "Changed."
    mine.events[1].get_function_calls()[0].args["phone"] = "changed"
    mine.events[2].get_function_responses()[0].response.clear()
    mine.events.pop()
    said[-1].content.parts[0].text = "Changed."

    assert other.model_dump() == get(warm).model_dump() == before


def test_two_runs_at_once_have_their_own_recorders_and_lose_nothing(service, warm, store, api):
    from eventsink.runtimes.google_adk.sessions import run_of

    async def both():
        await asyncio.gather(*(send(runner_of(service.agent(), warm), text) for text in ("Left.", "Right.")))

    say(service, warm, "First.")
    first, second = (run_of(get(warm)).recorder for _ in range(2))
    with first.step() as one:
        pass
    with second.step() as other:
        assert one.internals.run is not other.internals.run
        assert one.internals.conversation.entries is not other.internals.conversation.entries
    asyncio.run(both())

    assert sorted(prompts(service, warm)) == ["First.", "Left.", "Right."]
    assert_exact(store, api)


@pytest.mark.also_on_postgres
def test_another_workers_turn_and_rewind_are_seen(service, warm, store, api):
    say(service, warm, "One.", state_delta={"number": 1})
    assert prompts(service, warm) == ["One."]
    with EventStore(root_of(store)) as elsewhere:
        worker = GoogleAdkService(elsewhere, api.url, "gemini", tool=None)
        say(worker, worker.sessions(), "Two.", state_delta={"number": 2})
        assert (prompts(service, warm), get(warm).state) == (["One.", "Two."], {"number": 2})
        elsewhere.rewind(ID, turn=1)

    assert (prompts(service, warm), get(warm).state) == (["One."], {"number": 1})
    say(service, warm, "Three.")
    assert (prompts(service, warm), contexts(store)[-1]) == (["One.", "Three."], [[0, 3]])


@pytest.mark.also_on_postgres
def test_damage_and_its_repair_are_seen(service, warm, store):
    for text in ("One.", "Two.", "Three."):
        say(service, warm, text)
    assert prompts(service, warm) == ["One.", "Two.", "Three."]
    store.close()

    edit_log(store, ID, b"Two.", b"Owt.")
    with pytest.raises(DamagedLogError):
        get(warm)
    assert store.repair(ID)

    assert prompts(service, warm) == ["One.", "Three."]


@pytest.mark.also_on_postgres
@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.parametrize("is_asked_between", [False, True])
def test_deleted_text_does_not_come_back(service, warm, store, keep_usage, is_asked_between):
    say(service, warm, "My secret.", state_delta={"note": "secret"})
    stale = get(warm)

    store.delete(ID, keep_usage=keep_usage)
    assert SessionDeletedError in failure_of(append(warm, stale, "The secret again."))
    if is_asked_between:
        assert get(warm) is None
    say(service, service.sessions(), "Afresh.")
    say(service, warm, "And on.")

    assert (prompts(service, warm), get(warm).state) == (["Afresh.", "And on."], {})
    assert b"secret" not in log_bytes(store, ID)


def test_a_result_is_seen_once_whenever_the_session_is_read(service, warm, api):
    def responses():
        return [each.response for event in get(warm).events for each in event.get_function_responses()]

    async def look(tool, args, tool_context, tool_response=None):
        seen.append(await asyncio.to_thread(responses))

    seen, api.script = [], [REFUND]
    say(service, warm, "Refund me.", service.agent(before_tool_callback=look, after_tool_callback=look))

    assert [list(each) for (each,) in seen] == [["error"], ["result"]]
    assert (responses(), prompts(service, warm)) == ([{"result": "done"}], ["Refund me."])


def test_a_callbacks_edit_of_an_old_content_is_on_record(service, warm, store):
    def edit(callback_context, llm_request):
        llm_request.contents[0].parts[0].text = "Edited."

    say(service, warm, "One.")
    say(service, warm, "Two.")
    say(service, warm, "Three.", service.agent(before_model_callback=edit))
    say(service, warm, "Four.")

    (edited, rest), last = contexts(store)[-2:]
    assert (edited["content"], rest, last) == ("Edited.", [1, 5], [[0, 7]])


def test_a_later_run_gets_the_redacted_history(store, api):
    with SessionPersistenceSink(store, redact=lambda e: map_text(e, lambda text: text.replace(PHONE, "***"))) as sink:
        service = GoogleAdkService(sink, api.url, "gemini", tool=None)
        warm = service.sessions()
        for text in ("Hello.", f"Call {PHONE}.", "Thanks."):
            say(service, warm, text)

        assert (prompts(service, warm), contexts(store)[-1]) == (["Hello.", "Call ***.", "Thanks."], [[0, 5]])


def test_memory_holds_only_the_latest_sessions_and_no_deleted_one(service, store, monkeypatch):
    from eventsink.runtimes.google_adk import sessions

    def in_memory():
        gc.collect()
        return sorted(view.session_id for view in views)

    views, make = weakref.WeakSet(), sessions.AdkView
    monkeypatch.setattr(sessions, "AdkView", lambda *given: views.add(view := make(*given)) or view)
    monkeypatch.setattr(sessions, "_MAX_VIEWS", 3)
    warm = service.sessions()
    for name in "abcde":
        asyncio.run(warm.create_session(session_id=name, state={"name": name}, **OWNER))
    assert [get(warm, name).state["name"] for name in "abcdea"] == [*"abcdea"]
    assert in_memory() == ["a", "d", "e"]

    asyncio.run(warm.delete_session(session_id="d", **OWNER))
    store.delete("e")
    assert (get(warm, "e"), in_memory()) == (None, ["a"])
