"""Recursive's files, read and written."""

import json
from collections import Counter
from decimal import Decimal

import pytest
from helpers import SAMPLES, assistant, calling, needs_samples, texts, user
from recursive_files import META, entry, write_session

import eventsink as es
from eventsink import export_session, import_sessions


@needs_samples
def test_every_sample_matches_what_is_expected(store):
    expected = json.loads((SAMPLES / "recursive" / "expected.json").read_text())
    report = import_sessions(store, SAMPLES / "recursive")

    assert len(report.bad_lines) == sum(each["unreadable_lines"] for each in expected["sessions"].values())
    for session_id, want in expected["sessions"].items():
        session = store.session(session_id)
        meta, said = session.meta, session.events(types=(es.Message, es.ToolResult))
        assert (meta.status, meta.message_count) == (want["status"], want["messages"])
        assert want["name"] in (None, meta.name)
        assert want["last_uuid"] in (None, meta.last_uuid)
        assert meta.tool_registry_hash == want["tool_registry_hash"]
        assert len(session.context()) == want["context_messages"]
        assert Counter(getattr(event, "role", "tool") for event in said) == want["roles"]
        assert meta.event_counts.get("compaction_boundary", 0) == want["boundaries"]
        assert sum(len(getattr(event, "tool_calls", ())) for event in said) == want["tool_calls"]
        assert sum(bool(getattr(event, "audit", None)) for event in said) == want["audits"]
        cost = meta.cost
        assert want["tokens_from_lines"] == {
            "input": cost.prompt_tokens,
            "output": cost.output_tokens,
            "cache_creation": cost.prompt_tokens - cost.cache_read_tokens,
            "cache_read": cost.cache_read_tokens,
            "reasoning": cost.reasoning_tokens,
        }
        if want["cost_usd"]:
            (own,) = session.events(types=es.Custom)
            assert own.native["cost_usd"] == want["cost_usd"]
            charged_twice = cost.reasoning_tokens * Decimal(15) / 1_000_000
            assert cost.cost_usd + charged_twice == round(Decimal(want["cost_usd"]), 12)
        orphans = [(c.msg_id, c.tool_call_id, c.tool_name, c.args_hash) for c in session.orphaned_tool_calls()]
        assert orphans == [tuple(orphan.values()) for orphan in want["orphans"]]
        assert session.verify().ok
    assert store.session("single-file-session").meta.message_count == expected["single-file-session.json"]["messages"]
    assert store.sessions(workspace="/srv/demo/garden")


@needs_samples
def test_the_export_document_alone_gives_the_same_session(store):
    import_sessions(store, SAMPLES / "recursive" / "export.json")

    (meta,) = store.sessions()
    assert (meta.message_count, meta.cost.input_tokens, len(store.session(meta.id).context())) == (7, 360, 3)


@pytest.mark.parametrize(
    ("provider", "usage", "expected"),
    [
        ("openai", {"input_tokens": 600, "cache_read_tokens": 480, "cache_creation_tokens": 120}, (120, 480, 0)),
        ("openai", {"input_tokens": 600, "cache_read_tokens": 600, "cache_creation_tokens": 0}, (0, 600, 0)),
        ("anthropic", {"input_tokens": 20, "cache_read_tokens": 480, "cache_creation_tokens": 120}, (20, 480, 100)),
        ("anthropic", {"input_tokens": 600, "cache_read_tokens": 480, "cache_creation_tokens": 600}, (600, 480, 0)),
        ("anthropic", {"input_tokens": 600, "cache_read_tokens": 480}, (600, 480, 0)),
    ],
)
def test_overlapping_counts_become_disjoint(store, tmp_path, provider, usage, expected):
    reply = entry(1, "assistant", "ok", usage=usage | {"output_tokens": 5})
    import_sessions(store, write_session(tmp_path / "s", reply, provider=provider))

    cost = store.session("run-1").meta.cost
    assert (cost.input_tokens, cost.cache_read_tokens, cost.cache_write_tokens) == expected


def test_its_rates_are_used_without_charging_reasoning_twice(store, tmp_path):
    usage = {"input_tokens": 1000, "output_tokens": 100, "reasoning_tokens": 50}
    folder = write_session(tmp_path / "s", entry(1, "assistant", "ok", usage=usage))
    pricing = {"input_per_million": 2.0, "output_per_million": 10.0, "cache_hit_input_per_million": 0.2}
    (folder / "cost.json").write_text(json.dumps({"model": "m", "cost_usd": 0.0035, "pricing": pricing}))
    import_sessions(store, folder)

    assert store.session("run-1").meta.cost.cost_usd == Decimal("0.003")


@pytest.mark.parametrize(("word", "status"), [("success", "completed"), ("paused", "paused"), ("odd", "active")])
def test_old_status_words_are_translated(store, tmp_path, word, status):
    import_sessions(store, write_session(tmp_path / "s", entry(1, "user", "hi"), status=word))

    assert store.session("run-1").meta.status == status


def test_a_transcript_copied_without_its_dotfile_is_still_read(store, tmp_path):
    folder = write_session(tmp_path / "run-2", entry(1, "user", "hi"))
    (folder / ".meta.json").unlink()
    import_sessions(store, folder)

    assert texts(store.session("run-2").context()) == ["hi"]


def test_the_workspace_comes_from_the_older_layout(store, tmp_path):
    write_session(tmp_path / "app" / ".recursive" / "sessions" / "slug" / "run-1", entry(1, "user", "hi"))
    import_sessions(store, tmp_path / "app")

    assert store.session("run-1").meta.workspace == str(tmp_path / "app")


def test_a_newer_schema_is_refused_by_name(store, tmp_path):
    report = import_sessions(store, write_session(tmp_path / "s", entry(1, "user", "hi"), schema_version=2))

    assert "newer Recursive" in report.failed[0].error
    assert "run-1" not in store


def test_an_export_has_the_same_context_and_tokens_and_names_what_is_lost(store, emit, tmp_path):
    kept, summary = user("kept"), user("summary", synthetic=True)
    failure = es.ToolResult(tool_call_id="c", content="é" * 400, is_error=True)
    emit("a:b", user("old"), assistant("reply"), es.Usage(input_tokens=5, cache_write_tokens=7, output_tokens=3), kept)
    emit("a:b", summary, es.CompactionBoundary(summary_uuid=summary.uuid, kept_uuids=[kept.uuid]))
    emit("a:b", calling("c"), es.Usage(input_tokens=9, cache_read_tokens=90), failure, es.Label(text="x"))
    emit("a:b", user([es.Text(text="look"), es.Image(url="u")]), assistant("aside", agent_id="sub"))
    report = export_session(store, "a:b", "recursive", tmp_path / "out")
    copy = es.EventStore(tmp_path / "copy")

    assert import_sessions(copy, tmp_path / "out").ok
    before, after = store.session("a:b"), copy.session("a:b")
    assert texts(after.context()) == texts(before.context()) == ["summary", "kept", "", "é" * 400, "look"]
    assert after.meta.cost == before.meta.cost
    assert report.left_out.keys() == {"images", "label records", "records of subagents", "prices of single responses"}
    (transcript,) = (tmp_path / "out").glob("*/*/transcript.jsonl")
    lines = [json.loads(line) for line in transcript.read_bytes().splitlines()]
    assert all(
        isinstance(line["content"], str) and line["id"] and line["timestamp"] for line in lines if "role" in line
    )
    assert lines[-2]["audit"]["exit_status"] == {"type": "err", "message": "é" * 256, "truncated": True}
    assert META.keys() <= json.loads(transcript.with_name(".meta.json").read_text()).keys()
