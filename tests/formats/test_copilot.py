import pytest
from coding_agents import check_samples
from helpers import jsonl, needs_samples, texts

from eventsink import Message, ToolResult, Usage, import_sessions
from eventsink.formats.copilot import IMPORTER
from eventsink.testing import check_importer

START = ("session.start", {"sessionId": "s", "copilotVersion": "1", "context": {"cwd": "/srv/shop", "branch": "dev"}})
COUNTS = {"model": "claude-sonnet-4.5", "inputTokens": 100, "cacheReadTokens": 60, "cacheWriteTokens": 30}
COUNTS |= {"outputTokens": 10}
SHUTDOWN = ("session.shutdown", {"modelMetrics": {"claude-sonnet-4.5": {"usage": COUNTS}}})


def turn(prompt, reply, *lane, **fields):
    return [
        ("user.message", {"content": prompt}, *lane),
        ("session.usage_record", {"usage": COUNTS | {"apiCallId": reply}}, *lane),
        ("assistant.message", {"content": reply, "apiCallId": reply, "model": COUNTS["model"]} | fields, *lane),
    ]


@pytest.fixture
def load(store, tmp_path):
    def load(*events, workspace="", **totals):
        lines = [
            {"id": f"e{n}", "timestamp": f"2026-01-05T10:00:{n:02}Z"}
            | dict(zip(("type", "data", "agentId"), each, strict=False))
            for n, each in enumerate([START, *events])
        ]
        (folder := tmp_path / "copilot").mkdir()
        (folder / "events.jsonl").write_bytes(jsonl(*lines))
        (folder / "workspace.yaml").write_text(workspace)
        check_importer(IMPORTER, folder, {"s": totals})
        import_sessions(store, folder)
        return store.session("s")

    return load


@needs_samples
def test_real_files_match_the_ledger(store):
    for id_, expected in check_samples(store, "copilot").items():
        assert store.session(id_).meta.status == ("interrupted" if expected["scenario"] == "killed" else "completed")
    assert store.costs().complete


def test_a_subagent_has_a_lane_and_no_total_is_counted_again(load):
    child = [("subagent.started", {"agentName": "explore"}, "a"), *turn("look", "seen", "a")]

    session = load(*turn("one", "two"), SHUTDOWN, *child, SHUTDOWN, requests=2, input_tokens=20, cache_write_tokens=60)

    assert [(lane.agent, texts(session.context(lane.agent_id))) for lane in session.lanes()] == [
        (None, ["one", "two"]),
        ("explore", ["look", "seen"]),
    ]
    replies = [each.uuid for each in session.events(types=Message) if each.role == "assistant"]
    assert [each.message_uuid for each in session.events(types=Usage)] == replies


@pytest.mark.parametrize(("success", "context"), [(True, ["short"]), (False, ["one", "two"])])
def test_a_compaction_is_billed_even_if_cancelled_and_keeps_what_came_while_it_ran(load, success, context):
    done = (
        "session.compaction_complete",
        {"success": success, "summaryContent": "short", "compactionTokensUsed": COUNTS},
    )

    session = load(
        *turn("one", "two"), ("session.compaction_start", {}), *turn("three", "four"), done, output_tokens=30
    )

    assert texts(session.context()) == [*context, "three", "four"]


def test_a_tools_time_leaves_out_the_wait_for_permission(load):
    call = {"toolCallId": "c"}
    failed = ("tool.execution_complete", call | {"success": False, "error": {"message": "gone"}})
    asked = turn("one", "two", toolRequests=[call | {"name": "view"}])

    session = load(
        *asked, ("tool.execution_start", call), ("permission.completed", call), failed, ("session.error", {})
    )

    (result,) = session.events(types=ToolResult)
    took = (result.audit.finished_at - result.audit.started_at).total_seconds()
    assert (result.text, result.is_error, took, session.meta.status) == ("gone", True, 1, "failed")


def test_a_version_without_usage_records_is_marked_and_its_total_is_shown(load, store):
    prompt, _, reply = turn("one", "two")

    load(prompt, reply, SHUTDOWN, output_tokens=0)

    assert ([each.cause for each in store.costs().unpriced], bool(store.costs().unitemised)) == (["not_recorded"], True)


@pytest.mark.parametrize("written", ["Bob's cart", "'Bob''s cart'", '"Bob\'s cart"\r'])
def test_the_title_and_branch_are_kept(load, written):
    meta = load(*turn("one", "two"), workspace=f"client_name: cli\nname: {written}\n").meta

    assert (meta.name, meta.metadata, meta.workspace) == ("Bob's cart", {"branch": "dev"}, "/srv/shop")
