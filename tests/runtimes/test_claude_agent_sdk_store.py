"""These tests check the store's own contract, without the CLI."""

import asyncio
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta
from uuid import uuid4

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance
from claude_agent_sdk.testing import session_store_conformance as suite
from roots import log_bytes, root_of

from eventsink import EventStore, SessionPersistenceSink, redact_secrets
from eventsink.errors import EventSinkError, SessionDeletedError
from eventsink.events import Custom, Message, ToolResult, Usage
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore, hooks

SESSION = "0b9c1f0e-6f6b-4d55-9d0a-3f4f4b1f2a10"
KEY = {"project_key": "-work", "session_id": SESSION}
SECRET = "sk-ant-" + "A1" * 20


def entry(kind, content, uuid=None, **message):
    message |= {"role": kind, "content": content}
    return {"type": kind, "uuid": uuid or str(uuid4()), "timestamp": "2026-01-01T00:00:00.000Z", "message": message}


def reply(content, output=5, stop_reason="end_turn", id="msg_1", uuid=None):
    usage = {"input_tokens": 10, "output_tokens": output}
    details = {"id": id, "model": "claude-sonnet-4-5", "stop_reason": stop_reason, "usage": usage}
    return entry("assistant", content, uuid, **details) | {"requestId": f"req_{id}"}


def append(sessions, *entries, key=KEY):
    asyncio.run(sessions.append(key, list(entries)))


def load(store, key=KEY):
    return asyncio.run(EventSinkSessionStore(store).load(key))


def hear(options, event, **details):
    (hook,) = options.hooks[event][0].hooks
    heard = {"hook_event_name": event, "session_id": SESSION, "transcript_path": f"projects/-work/{SESSION}.jsonl"}
    return asyncio.run(hook(heard | details, None, {}))


@pytest.fixture
def sessions(store):
    return EventSinkSessionStore(store)


@pytest.mark.also_on_postgres
def test_the_sdks_conformance_suite_passes_with_nothing_skipped(new_root):
    made = []

    def make():
        made.append(EventSinkSessionStore(new_root()))
        return made[-1]

    asyncio.run(run_session_store_conformance(make))

    assert [name for name in suite._OPTIONAL_METHODS if not suite._has_optional(made[0], name, frozenset())] == []
    assert len(made) == 1 + 14  # a probe, and one for each contract


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_repeated_uuid_is_stored_once_and_an_entry_without_one_every_time(sessions, store, is_restarted):
    question, answer, mode = entry("user", "hi"), reply("hello"), {"type": "mode", "mode": "normal"}
    append(sessions, question, mode, answer, question)

    append(EventSinkSessionStore(store) if is_restarted else sessions, answer, mode, mode)

    assert load(store) == [question, mode, answer, mode, mode]
    assert store.session(SESSION).meta.cost.requests == 1


def test_entries_that_cannot_be_understood_or_are_not_plain_json_come_back_exactly(sessions, store):
    entries = [
        entry("user", "nul \0 and half \ud83d"),
        {"type": "assistant", "uuid": "no message"},
        {"type": "user", "uuid": 7, "message": {"content": [{"type": "tool_result"}]}},
        {"type": "custom-title", "customTitle": ["a list"], "timestamp": "never"},
        {"type": "agent_metadata", "agentType": "\udc00"},
        {"type": "x", "value": {"$str": "a tag"}, "big": 2**80, "cwd": 3},
    ]

    append(sessions, *entries)

    assert load(store) == entries
    assert store.session(SESSION).verify().ok


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_count_that_becomes_final_later_is_corrected_once(sessions, store, is_restarted):
    append(sessions, reply("one", output=1, stop_reason=None))
    assert store.session(SESSION).meta.cost.lower_bound_requests == 1

    for last in (reply("two", 40, uuid="b"), reply("two", 50, uuid="b"), reply("two", 50, uuid="b")):
        append(EventSinkSessionStore(store) if is_restarted else sessions, last)

    cost = store.session(SESSION).meta.cost
    assert (cost.requests, cost.output_tokens, cost.lower_bound_requests) == (1, 50, 0)
    assert str(cost.cost_usd.normalize()) == "0.00078"


def test_two_stores_take_turns_on_one_session(store):
    both, entries = [EventSinkSessionStore(store), EventSinkSessionStore(store)], []
    for turn in range(6):
        entries += [{"type": "mode"}, reply("hello", id=f"msg_{turn}")]
        append(both[turn % 2], *entries[-2:])

    assert load(store) == entries
    assert store.session(SESSION).meta.cost.requests == 6


def test_a_sinks_redaction_and_subscribers_apply(store):
    heard, prompt = [], {"type": "last-prompt", "lastPrompt": SECRET}
    with SessionPersistenceSink(store, redact=redact_secrets, strict=True) as sink:
        sink.bus.subscribe(lambda _, event: heard.append(event.type), types=(Message, Usage))
        append(EventSinkSessionStore(sink), entry("user", f"Use {SECRET}"), reply("ok"), prompt)
        append(EventSinkSessionStore(sink), prompt)

    assert heard == ["message", "message", "usage"]
    assert SECRET.encode() not in log_bytes(store, SESSION)
    assert [each.get("lastPrompt") for each in load(store)] == [None, None, "[REDACTED]", "[REDACTED]"]


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_batch_that_meets_a_locked_session_is_stored_once(store, is_strict):
    first, batch = entry("user", "hi"), [{"type": "mode"}, reply("hello")]
    with SessionPersistenceSink(store, strict=is_strict, lock_timeout=0.05) as sink:
        sessions = EventSinkSessionStore(sink)
        append(sessions, first)
        with store.resume(SESSION):
            if is_strict:
                with pytest.raises(EventSinkError):
                    append(sessions, *batch)
            else:
                append(sessions, *batch)
        if is_strict:
            append(sessions, *batch)  # as the SDK does

        assert asyncio.run(sessions.load(KEY)) == [first, *batch]


def test_a_session_that_was_deleted_starts_afresh(sessions, store):
    question = entry("user", "hi")
    append(sessions, question)
    EventStore(root_of(store)).delete(SESSION)
    append(EventSinkSessionStore(store), {"type": "mode"})

    append(sessions, question)

    assert load(store) == [{"type": "mode"}, question]


def test_subpaths_keep_their_names_and_a_deleted_one_can_be_written_again(sessions, store):
    keys = [KEY | {"subpath": path} for path in ("subagents/workflows/a/agent-1", "subagents/agent-1", "../x")]
    entries = [entry("user", f"task {number}", uuid="same") for number in range(3)]
    for key, each in zip(keys, entries, strict=True):
        append(sessions, each, key=key)

    asyncio.run(sessions.delete(keys[0]))
    assert load(store, keys[0]) is None
    append(sessions, entries[0], key=keys[0])

    assert sorted(asyncio.run(sessions.list_subkeys(KEY))) == sorted(key["subpath"] for key in keys)
    assert [load(store, key) for key in keys] == [[each] for each in entries]


def test_another_project_neither_sees_nor_deletes_a_session(sessions, store):
    append(sessions, entry("user", "hi"))
    other = KEY | {"project_key": "-other"}

    assert load(store, other) is None
    asyncio.run(sessions.delete(other))

    assert [meta.id for meta in store.sessions()] == [SESSION]


def test_the_sdks_helpers_list_rename_and_fork(sessions, store, tmp_path):
    where = {"directory": str(tmp_path)}
    question = entry("user", "hi") | {"sessionId": SESSION, "parentUuid": None}
    answer = reply([{"type": "text", "text": "hello"}]) | {"sessionId": SESSION, "parentUuid": question["uuid"]}
    append(sessions, question, answer, key=KEY | {"project_key": sdk.project_key_for_directory(tmp_path)})

    asyncio.run(sdk.rename_session_via_store(sessions, SESSION, "Greeting", **where))
    fork = asyncio.run(sdk.fork_session_via_store(sessions, SESSION, title="Copy", **where)).session_id

    listed = asyncio.run(sdk.list_sessions_from_store(sessions, **where))
    assert {each.session_id: each.summary for each in listed} == {SESSION: "Greeting", fork: "Copy"}
    assert (store.session(SESSION).meta.name, store.session(fork).meta.parent_session_id) == ("Greeting", SESSION)
    assert store.costs().total.requests == 1


def test_a_tool_is_timed_without_its_wait_for_approval(sessions, store):
    append(sessions, reply([{"type": "tool_use", "id": "t", "name": "Read", "input": {}}]))
    hear(options := sessions.attach(), "PostToolUse", tool_use_id="t", duration_ms=12)

    result = entry("user", [{"type": "tool_result", "tool_use_id": "t", "content": "text"}])
    append(sessions, result | {"timestamp": "2026-01-01T00:05:00.000Z"})

    del options
    audit = store.session(SESSION).events(types=ToolResult)[0].audit
    assert (audit.duration, audit.side_effect) == (timedelta(milliseconds=12), "read_only")


def test_a_call_that_the_transcript_is_late_with_is_stored_as_a_note(sessions, store, monkeypatch):
    monkeypatch.setattr(hooks, "TIMEOUT_SECONDS", 0)

    assert hear(sessions.attach(), "PreToolUse", tool_use_id="t", tool_name="Bash", tool_input={"command": "ls"}) == {}

    (note,) = store.session(SESSION).events(types=Custom)
    assert note.data == {"id": "t", "name": "Bash", "arguments": {"command": "ls"}}


def test_attaching_keeps_the_callers_hooks_and_can_be_repeated(sessions):
    own = sdk.HookMatcher(hooks=[print])
    options = sdk.ClaudeAgentOptions(hooks={"PreToolUse": [own]})

    attached = sessions.attach(sessions.attach(options))

    assert attached.hooks["PreToolUse"][1:] == [own]
    assert (options.hooks, options.session_store) == ({"PreToolUse": [own]}, None)


def test_a_missing_extra_gives_the_install_command():
    code = "import sys; sys.modules['claude_agent_sdk'] = None; import eventsink.runtimes.claude_agent_sdk"

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert "needs the claude-agent-sdk extra. Run:" in done.stderr


def test_a_prompt_and_a_tool_that_cannot_be_stored_are_refused(sink, monkeypatch):
    monkeypatch.setattr(hooks, "TIMEOUT_SECONDS", 0)
    options = EventSinkSessionStore(sink).attach()
    sink.close()

    prompt = hear(options, "UserPromptSubmit")
    tool = hear(options, "PreToolUse", tool_use_id="t", tool_name="Bash", tool_input={})

    assert (prompt["decision"], tool["hookSpecificOutput"]["permissionDecision"]) == ("block", "deny")
    assert "The sink is closed" in prompt["reason"]


@pytest.mark.parametrize("has_hooks", [True, False])
def test_entries_that_go_on_from_a_deleted_transcript_are_not_stored(sessions, store, has_hooks):
    options, question = sessions.attach(), entry("user", "hi")
    if has_hooks:
        hear(options, "UserPromptSubmit")
    append(sessions, question)
    store.delete(SESSION)

    with nullcontext() if has_hooks else pytest.raises(SessionDeletedError):
        append(sessions, reply("a secret") | {"parentUuid": question["uuid"]})

    assert SESSION not in store
    assert not has_hooks or "was deleted" in hear(options, "UserPromptSubmit")["reason"]


def test_a_session_that_is_deleted_after_it_was_loaded_is_not_carried_on(sessions, store):
    append(sessions, entry("user", "hi"))
    asyncio.run(sessions.load(KEY))
    store.delete(SESSION)

    answer = hear(sessions.attach(sdk.ClaudeAgentOptions(resume=SESSION)), "UserPromptSubmit")

    assert ("was deleted" in answer["reason"], SESSION in store) == (True, False)


def test_a_response_whose_write_fails_ends_its_request_when_it_is_sent_again(sessions, store, monkeypatch):
    hear(options := sessions.attach(), "UserPromptSubmit")
    batch = [entry("user", "hi"), reply("hello")]
    with monkeypatch.context() as patch:
        patch.setattr("eventsink.session.engine.encode_record", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            append(sessions, *batch)

    append(sessions, *batch)

    (exchange,) = store.session(SESSION).requests()
    assert [each.text for each in (*exchange.messages, *exchange.replies)] == ["hi", "hello"]
    assert (options.session_store, exchange.finished.status, store.costs().total.output_tokens) == (sessions, "ok", 5)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ({"status": 529}, "refused"),
        ({"status": 504}, "error"),
        ({"connection": {"code": "ECONNREFUSED"}}, "refused"),
        ({"connection": {"code": "ECONNRESET"}}, "error"),
    ],
)
def test_each_attempt_of_a_request_is_on_record(sessions, store, error, status):
    hear(options := sessions.attach(), "UserPromptSubmit")
    notice = {"type": "system", "subtype": "api_error", "uuid": "e", "error": error | {"formatted": "it failed"}}

    append(sessions, entry("user", "hi"), notice, reply("hello"))

    del options
    first, second = store.session(SESSION).requests()
    assert (first.finished.status, first.finished.error, second.finished.status) == (status, "it failed", "ok")
    assert [message.text for message in (*first.messages, *second.messages)] == ["hi", "hi"]
    assert store.costs().total.lower_bound_requests == (status == "error")


def test_a_response_without_counts_is_marked(sessions, store):
    hear(options := sessions.attach(), "UserPromptSubmit")

    append(sessions, entry("user", "hi"), entry("assistant", "hello", id="m", model="claude-sonnet-4-5", usage={}))

    del options
    assert (store.costs().total.requests, store.costs().complete) == (1, False)


def test_a_request_that_an_earlier_process_left_open_is_marked_when_the_session_goes_on(sessions, store):
    hear(first := sessions.attach(), "UserPromptSubmit")

    hear(second := sessions.attach(first), "UserPromptSubmit")

    assert [each.finished and each.finished.status for each in store.session(SESSION).requests()] == [
        "interrupted",
        None,
    ]
    assert (len(second.hooks["PreToolUse"]), store.costs().total.lower_bound_requests) == (1, 1)
