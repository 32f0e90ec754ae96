import json

import pytest
from helpers import SAMPLES, jsonl, needs_samples, texts
from support.coding_agents import check_samples

from eventsink import Message, ToolResult, import_sessions
from eventsink.formats.gemini import IMPORTER
from eventsink.testing import check_importer

AT = "2026-01-05T10:00:00.000Z"
HEADER = {"sessionId": "s", "projectHash": "abc", "startTime": AT, "kind": "main"}
TOKENS = {"input": 100, "cached": 60, "output": 7, "thoughts": 3, "tool": 5}
CALL = {"id": "c1", "name": "read_file", "args": {"file_path": "a.py"}}
RESPONSE = {"functionResponse": {"id": "c1", "name": "read_file", "response": {"error": "no file"}}}
ENDED = CALL | {"status": "error", "result": [RESPONSE], "timestamp": AT}


def user(id_, content, **fields):
    return {"id": id_, "timestamp": AT, "type": "user", "content": content} | fields


def copied(id_, content):
    return user(id_, content, type="gemini")


def reply(id_, content, **fields):
    return copied(id_, content) | {"model": "gemini-2.5-pro", "tokens": TOKENS} | fields


TALK = [user("u1", "One?"), reply("r1", "One."), user("u2", "Two?"), reply("r2", "Two.")]
REWRITTEN = [
    user("k", "<state_snapshot>Counted.</state_snapshot>"),
    copied("ok", "Got it."),
    user("u2b", [{"text": "Two?"}]),
    copied("r2b", [{"text": "Two."}]),
]


@pytest.fixture
def chats(tmp_path):
    (chats := tmp_path / "project" / "chats").mkdir(parents=True)
    (chats.parent / ".project_root").write_text("/srv/shop\n")
    return chats


@pytest.fixture
def imported(store, chats):
    def imported(*lines, requests):
        (chats / "session.jsonl").write_bytes(jsonl(HEADER, *lines))
        check_importer(IMPORTER, chats.parent, {"s": {"requests": requests}})
        import_sessions(store, chats)
        session = store.session("s")
        assert [event.native for event in session if event.native_format == IMPORTER.name] == [HEADER, *lines]
        return session

    return imported


@needs_samples
def test_real_sessions_equal_the_ledger_and_keep_every_line(store):
    sessions = check_samples(store, "gemini", traceless=["tools"])  # the `auto` model's routing request

    for path in (SAMPLES / "coding-agents" / "gemini" / "home").rglob("*.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        session = store.session(id_ := lines[0]["sessionId"])
        assert [event.native for event in session if event.native_format == IMPORTER.name] == lines
        assert session.meta.parent_session_id == sessions[id_].get("parent")
        assert (session.meta.status == "completed") == (sessions[id_]["scenario"] != "killed")


def test_a_message_that_is_written_again_gives_each_call_result_and_count_once(imported):
    session = imported(
        user("env", "<session_context>Linux</session_context>"),
        user("u", [{"text": "Read a.py"}, {"text": "x = 1"}], displayContent="Read a.py"),
        reply("r", "", tokens=None),
        reply("r", "", toolCalls=[CALL | {"status": "scheduled"}]),
        reply("r", "", toolCalls=[ENDED]),
        user("answers", [RESPONSE]),
        {"$patch": {"updates": [{"id": "r", "content": [{"functionCall": CALL}]}]}},
        reply("last", "It is missing."),
        requests=2,
    )

    meta, messages = session.meta, list(session.events(types=Message))
    assert [each.text for each in messages if each.role == "user" and not each.synthetic] == ["Read a.py"]
    assert [call.side_effect for each in messages for call in each.tool_calls] == ["read_only"]
    assert [(each.text, each.is_error) for each in session.events(types=ToolResult)] == [("no file", True)]
    assert (meta.cost.input_tokens, meta.cost.cache_read_tokens, meta.cost.output_tokens) == (90, 120, 20)
    assert (meta.workspace, meta.status) == ("/srv/shop", "completed")


@pytest.mark.parametrize(
    "change", [[*REWRITTEN, {"$patch": {"removeIds": ["u1", "r1", "u2", "r2"]}}], [{"$set": {"messages": REWRITTEN}}]]
)
def test_a_compaction_keeps_the_originals_and_marks_its_own_requests(imported, change):
    session = imported(*TALK, *change, {"$rewindTo": "r2b"}, requests=4)

    assert texts(session.context()) == [REWRITTEN[0]["content"], "Got it.", "Two?"]
    assert (session.meta.message_count, session.meta.cost.lower_bound_requests) == (6, 2)


@pytest.mark.parametrize(
    ("change", "context"),
    [
        ({"$rewindTo": "u2"}, ["One?", "One."]),
        ({"$rewindTo": "unknown"}, []),
        ({"$patch": {"removeIds": ["r1"]}}, ["One?", "Two?", "Two."]),
        ({"$patch": {"orderIds": ["u2", "r2", "gone", "u1", "r1"]}}, ["Two?", "Two.", "One?", "One."]),
    ],
)
def test_changes_shape_the_context_and_never_the_bill(imported, change, context):
    assert texts(imported(*TALK, change, user("u3", "Three?"), requests=2).context()) == [*context, "Three?"]


def test_a_summary_is_the_name_and_an_error_ends_the_session(imported):
    session = imported(*TALK, user("e", "Quota", type="error"), {"$set": {"summary": "Counting"}}, requests=3)

    assert (session.meta.name, session.meta.status) == ("Counting", "failed")


def test_an_older_document_and_the_log_that_it_becomes_are_one_session(store, chats, tmp_path):
    messages = [TALK[0], reply("r1", "Looking.", toolCalls=[ENDED]), TALK[3]]
    (earlier := tmp_path / "earlier").mkdir()
    (earlier / "session.json").write_text(json.dumps(HEADER | {"messages": [TALK[0], reply("r1", "Looking.")]}))
    (chats / "session.json").write_text(json.dumps(HEADER | {"messages": messages}, indent=2))
    check_importer(IMPORTER, chats, {"s": {"requests": 2}}, earlier=earlier)
    (chats / "session.jsonl").write_bytes(jsonl(HEADER, *messages, user("u3", "More?"), reply("r3", "No.")))

    import_sessions(store, chats)

    assert texts(store.session("s").context()) == ["One?", "Looking.", "", "no file", "Two.", "More?", "No."]
    assert store.costs().total.requests == 3


def test_a_file_with_only_bookkeeping_makes_no_session(store, chats):
    (chats / "session.jsonl").write_bytes(jsonl(HEADER, user("env", "<session_context>"), user("i", "Hi", type="info")))

    assert (import_sessions(store, chats).ok, list(store.sessions())) == (True, [])
