import pytest
from helpers import jsonl, needs_samples, texts
from support.coding_agents import check_samples

from eventsink import Message, ToolResult, Usage, import_sessions
from eventsink.formats.qwen import IMPORTER
from eventsink.testing import check_importer

AT = "2026-01-05T10:00:05.000Z"
SHARED = {"sessionId": "s", "timestamp": AT, "cwd": "/srv/shop", "gitBranch": "main"}
CALL = {"functionCall": {"id": "c1", "name": "glob", "args": {}}}
RESPONSE = {"functionResponse": {"id": "c1", "name": "glob", "response": {"output": "a.py"}}}


def said(uuid, kind, part, **fields):
    parts = [{"text": part} if isinstance(part, str) else part]
    return SHARED | {"uuid": uuid, "type": kind, "message": {"parts": parts}} | fields


def system(uuid, subtype, **payload):
    return SHARED | {"uuid": uuid, "type": "system", "subtype": subtype, "systemPayload": payload}


def telemetry(uuid, name="api_response", **fields):
    event = {"event.name": f"qwen-code.{name}", "event.timestamp": AT, "prompt_id": "s########0", "model": "gpt-4o"}
    counts = {"input_token_count": 100, "output_token_count": 10, "thoughts_token_count": 4, "total_token_count": 110}
    return system(uuid, "ui_telemetry", uiEvent=event | counts | fields)


def reply(uuid, part, **fields):
    counts = {"promptTokenCount": 100, "candidatesTokenCount": 10, "thoughtsTokenCount": 4, "totalTokenCount": 110}
    return said(uuid, "assistant", part, usageMetadata=counts, model="gpt-4o", **fields)


TALK = [said("u1", "user", "One?"), telemetry("t1"), reply("r1", "One.")]


@pytest.fixture
def imported(store, tmp_path):
    def imported(files, **totals):
        for name, lines in files.items():
            (path := tmp_path / "project" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jsonl(*lines))
        check_importer(IMPORTER, tmp_path / "project", {id_: {"output_tokens": n} for id_, n in totals.items()})
        import_sessions(store, tmp_path / "project")
        return store.session("s")

    return imported


@needs_samples
def test_real_sessions_equal_the_ledger(store):
    for id_, expected in check_samples(store, "qwen").items():
        meta = store.session(id_).meta
        assert (meta.parent_session_id, meta.metadata) == (expected.get("parent"), {"branch": "main"})
        assert (meta.status == "completed") == (expected["scenario"] != "killed")


@pytest.mark.parametrize(
    ("lines", "output"),
    [
        (TALK, 10),
        ([TALK[0], TALK[2]], 10),
        ([TALK[0], TALK[2], TALK[1]], 10),
        ([*TALK, telemetry("t2"), reply("r2", "Again.")], 20),
        ([TALK[0], telemetry("t1", total_token_count=114, auth_type="gemini"), TALK[2]], 14),
    ],
)
def test_a_response_counts_once_whichever_lines_report_it(imported, lines, output):
    session = imported({"chats/s": lines}, s=output)

    replies = [each.uuid for each in session.events(types=Message) if each.role == "assistant"]
    assert [each.message_uuid for each in session.events(types=Usage)] == replies


def test_a_subagent_is_a_lane_and_a_fork_pays_only_for_what_is_new(store, imported):
    lane = {"agentId": "a1", "agentName": "reviewer"}
    main = [*TALK, telemetry("t2", subagent_id="a1", subagent_name="reviewer")]
    copies = [line | {"sessionId": "f", "forkedFrom": {"sessionId": "s"}} for line in main]
    subagent = [said("au", "user", "Review.", **lane), reply("ar", "Fine.", **lane)]

    session = imported(
        {"chats/s": main, "subagents/s/agent-a1": subagent, "chats/f": [*copies, telemetry("t3")]}, s=20, f=10
    )

    assert (texts(session.context("a1")), session.meta.status) == (["Review.", "Fine."], "completed")
    assert store.session("f").meta.parent_session_id == "s"


def test_a_copy_of_a_subagents_file_adds_nothing(imported):
    subagent = [said("au", "user", "Review.", agentId="a1"), reply("ar", "Fine.", agentId="a1")]

    session = imported({"chats/s": TALK, "subagents/s/agent-a1": subagent, "subagents/s/agent-a1 (1)": subagent}, s=10)

    assert texts(session.context("a1")) == ["Review.", "Fine."]


def test_a_subagents_lines_fall_in_the_turn_that_ran_it(imported):
    later = said("u2", "user", "Two?", timestamp="2026-01-05T11:00:00.000Z")
    subagent = [said("au", "user", "Review.", agentId="a1", timestamp="2026-01-05T10:30:00.000Z")]

    session = imported({"chats/s": [*TALK, later], "subagents/s/agent-a1": subagent}, s=10)

    assert texts(session.events(types=Message)) == ["One?", "One.", "Review.", "Two?"]


def test_the_context_follows_compactions_and_rewinds(imported):
    history = [{"role": "user", "parts": [{"text": "Summary."}]}, {"role": "model", "parts": [{"text": "One."}]}]
    lines = [
        *TALK,
        telemetry("t2", prompt_id="compress-1"),
        system("k", "chat_compression", compressedHistory=history),
        telemetry("memory", subagent_id="m1"),
        said("u2", "user", "Two?"),
        system("back", "rewind") | {"parentUuid": "memory"},
        said("u3", "user", "Three?"),
        system("title", "custom_title", customTitle="Counting"),
        telemetry("t3", "api_error"),
    ]

    session = imported({"chats/s": lines}, s=30)

    assert texts(session.context()) == ["Summary.", "One.", "Three?"]
    assert (session.meta.name, session.meta.status, session.meta.message_count) == ("Counting", "failed", 5)


@pytest.mark.parametrize(("decision", "is_timed"), [("auto_accept", True), ("accept", False)])
def test_a_tools_time_is_taken_unless_it_includes_an_approval(imported, decision, is_timed):
    run = telemetry("t2", "tool_call", call_id="c1", duration_ms=2000, decision=decision)

    session = imported({"chats/s": [*TALK[:2], reply("r1", CALL), run, said("x", "tool_result", RESPONSE)]}, s=10)

    (result,) = session.events(types=ToolResult)
    assert (result.text, bool(result.audit.started_at), session.meta.status) == ("a.py", is_timed, "interrupted")
