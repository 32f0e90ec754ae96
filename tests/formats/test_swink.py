"""Importing and exporting Swink's files."""

import json
import shutil
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import SAMPLES, assistant, calling, needs_samples, texts, user

from eventsink import (
    Approval,
    Audit,
    ContextSet,
    Custom,
    EventStore,
    Extension,
    Image,
    Interrupt,
    Label,
    Message,
    ModelChange,
    StateSaved,
    Thinking,
    ThinkingLevelChange,
    ToolResult,
    Usage,
    UsageCorrection,
    export_session,
)
from eventsink.compat.transcripts import CustomMessage, JsonlSessionStore
from eventsink.events.codec import to_draft
from eventsink.formats.common.transcripts import kind_of
from eventsink.transfer.importing import import_sessions

SWINK = SAMPLES / "swink"

BEGIN = {"_append": True, "phase": "begin"}
PARTS = ("input", "output", "cache_read", "cache_write", "total")
SPEC = {"provider": "acme", "model_id": "big", "thinking_level": "high", "thinking_budgets": {"budgets": {"high": 9}}}


def header(sequence=1, **fields):
    times = {"created_at": "2026-04-01T09:00:00.123456789Z", "updated_at": f"2026-04-02T09:00:{sequence:02}Z"}
    return {"id": "s", "title": "Herbs", **times, "version": 1, "sequence": sequence} | fields


def commit(sequence, **fields):
    return {"_meta": True, "data": header(sequence, **fields)}


def prompt(text="hi", at=0, **fields):
    return {"role": "user", "content": [{"type": "text", "text": text}], "timestamp": 1775034000 + at} | fields


def reply(text="hello", at=1, cost=0.25, **fields):
    bill = {"usage": dict(zip(PARTS, (1000, 100, 0, 0, 1100), strict=True)), "cost": dict.fromkeys(PARTS, 0.0)}
    bill["cost"]["total"] = cost
    source = {"provider": "acme", "model_id": "big", "stop_reason": "stop", "error_message": None}
    return prompt(text, at, role="assistant") | bill | source | fields


def entry(kind, **data):
    return {"entry_type": kind, "data": data | {"timestamp": 1775034005}}


def state(value):
    return {"_state": True, "data": value}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture
def load(store, tmp_path):
    def write_and_import(*lines, end="\n", start=""):
        text = start + "".join((line if isinstance(line, str) else json.dumps(line)) + end for line in lines)
        (tmp_path / "s.jsonl").write_bytes(text.encode())
        return import_sessions(store, tmp_path / "s.jsonl")

    return write_and_import


def context(store):
    return texts(store.session("s").context())


def check_shape(value, **kinds):
    assert {name: type(value[name]) for name in kinds} == kinds
    assert all(value[name] >= 0 for name, kind in kinds.items() if kind is int)


def check_spec(spec):
    check_shape(spec, provider=str, model_id=str)
    assert spec["thinking_level"] in ("off", "minimal", "low", "medium", "high", "extra_high")


def check_message(message):
    """What Swink's reader requires."""
    check_shape(message, content=list, timestamp=int)
    if message["role"] == "assistant":
        check_shape(message, provider=str, model_id=str)
        check_shape(message["usage"], **dict.fromkeys(PARTS, int))
        check_shape(message["cost"], **dict.fromkeys(PARTS, float))
        assert message["stop_reason"] in ("stop", "length", "tool_use", "aborted", "error", "transfer")
    elif message["role"] != "user":
        assert message["role"] == "tool_result"
        check_shape(message, tool_call_id=str, is_error=bool)
    for block in message["content"]:
        names = {"text": ["text"], "thinking": ["thinking"], "tool_call": ["id", "name"], "extension": ["type_name"]}
        if block["type"] == "image":
            place = {"base64": "data", "url": "url", "file": "path"}[block["source"]["type"]]
            check_shape(block["source"], media_type=str, **{place: str})
        else:
            check_shape(block, **dict.fromkeys(names[block["type"]], str))


@needs_samples
@pytest.mark.parametrize("taken_over", [False, True])
def test_every_sample_matches_what_is_expected(store, root, taken_over):
    if taken_over:
        shutil.copytree(SWINK / "sessions", root)
    else:
        report = import_sessions(store, SWINK)
        assert [(Path(bad.file).stem, bad.line) for bad in report.bad_lines] == [("uncommitted", 7), ("uncommitted", 8)]
    transcripts, expected = JsonlSessionStore(store), json.loads((SWINK / "expected.json").read_text())["sessions"]

    assert sorted(meta.id for meta in transcripts.list()) == sorted(expected)
    for session_id, facts in expected.items():
        meta, messages, saved = transcripts.load_full(session_id)
        entries, pause = transcripts.load_entries(session_id)[1], transcripts.load_interrupt(session_id)
        session = store.session(session_id).meta
        tokens = {name: getattr(session.cost, f"{name}_tokens") for name in PARTS[:4]}
        found = {
            "title": meta.title,
            "version": meta.version,
            "sequence": meta.sequence,
            "entries": len(entries),
            "entry_types": Counter(kind_of(to_draft(each).fields) for each in entries),
            "messages": session.message_count,
            "roles": Counter(getattr(each, "role", each.type) for each in store.session(session_id).context()),
            "custom_messages": sum(isinstance(each, CustomMessage) for each in messages),
            "state": saved,
            "tokens": tokens | {"total": sum(tokens.values())},
            "cost_total": float(session.cost.cost_usd),
            "pending_tool_calls": pause and [call.id for call in pause.pending_tool_calls],
        }
        assert found == {name: facts[name] for name in found}


@needs_samples
def test_every_sample_exports_as_it_was_committed(store, tmp_path):
    def body(lines):
        return sorted(
            (line for line in lines[1:] if not {"_append", "_meta"} & line.keys()), key=lambda v: "_state" in v
        )

    import_sessions(store, SWINK)
    for path in (SWINK / "sessions").glob("*.jsonl"):
        report = export_session(store, path.stem, "swink", tmp_path / "out")
        original = [json.loads(line) for line in path.read_bytes().splitlines()[: 5 if "unc" in path.stem else None]]
        exported = read_lines(report.files[0])

        assert exported[0] == {"version": 1, "sequence": 0} | original[0]
        assert (body(exported), report.left_out) == (body(original), {})
    side = "rich.interrupt.json"
    assert json.loads((tmp_path / "out" / side).read_text()) == json.loads((SWINK / "sessions" / side).read_text())


def test_an_imported_session_exports_without_loss(store, load, tmp_path):
    call = {"type": "tool_call", "id": "c1", "name": "ls", "arguments": {}, "partial_json": '{"pa'}
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA", "media_type": "image/png"}}
    lines = [
        header(),
        entry("custom", type_name="before any message", data=1),
        prompt(cache_hint={"action": "read"}, content=[image, {"type": "extension", "type_name": "x", "data": 1}]),
        {"_custom": True, "type": "note", "data": None},
        {"entry_type": "message", "data": reply(content=[call], stop_reason="tool_use", error_kind="network")},
        prompt("3", role="tool_result", tool_call_id="c1", is_error=True, details={"bytes": 1}),
        reply(cost=0.0, content=[]),
        entry("model_change", **{"from": SPEC, "to": SPEC | {"model_id": "small", "provider_config": [1]}}),
        entry("thinking_level_change", **{"from": "off", "to": "low"}),
        entry("compaction", dropped_count=1, tokens_before=2, tokens_after=3),
        entry("label", text="here", message_index=0),
        entry("custom", type_name="compaction", data=None),
        state(None),
    ]
    calls = [{"tool_call_id": "c2", "tool_name": "rm", "arguments": None}]
    pause = {"interrupted_at": 1775034009, "pending_tool_calls": calls, "context_snapshot": [reply()], "model": SPEC}
    (tmp_path / "s.interrupt.json").write_text(json.dumps(pause := pause | {"system_prompt": "Be kind"}))
    assert load(*lines).bad_lines == []

    report = export_session(store, "s", "swink", tmp_path / "out")
    assert (read_lines(report.files[0]), json.loads(Path(report.files[1]).read_text())) == (lines, pause)
    assert report.left_out == {}
    assert texts(JsonlSessionStore(store).load_interrupt("s").context_snapshot) == ["hello"]
    assert store.session("s").meta.cost.requests == 2


def test_only_committed_batches_count_and_the_last_commit_is_the_header(store, load):
    report = load(
        header(), prompt("a"), BEGIN, reply("lost"), BEGIN, prompt("b"), commit(2, title="New"), BEGIN, reply("late")
    )

    meta = JsonlSessionStore(store).load("s")[0]
    assert (context(store), meta.title, meta.sequence) == (["a", "b"], "New", 2)
    assert [(bad.line, bad.unfinished) for bad in report.bad_lines] == [(4, False), (9, True)]
    assert store.session("s").meta.cost.requests == 0


def test_a_grown_file_adds_only_what_is_new(store, load):
    lines = [header(), prompt("ok"), prompt("ok"), reply(), state(1)]
    load(*lines)
    assert load(*lines, "").events == 0

    assert load(*lines, BEGIN, prompt("ok"), reply(), commit(2)).events == 4
    assert context(store) == ["ok", "ok", "hello", "ok", "hello"]
    assert (JsonlSessionStore(store).load("s")[0].sequence, store.session("s").meta.cost.requests) == (2, 2)


def test_a_rewritten_file_counts_no_response_twice_and_its_state_may_return(store, load):
    load(header(), prompt("dropped"), prompt("kept", cache_hint={"action": "read"}), reply("long"), state("a"))
    load(header(2), {"entry_type": "message", "data": prompt("kept")}, reply("trimmed"), state("b"))
    load(header(3), prompt("kept"), reply("trimmed"), state("a"))

    assert (context(store), JsonlSessionStore(store).load_state("s")) == (["kept", "trimmed"], "a")
    assert (store.session("s").meta.message_count, store.session("s").meta.cost.cost_usd) == (4, Decimal("0.25"))


def test_a_cost_of_zero_is_priced_here_or_else_unknown(store, load):
    known, nothing = {"provider": "openai", "model_id": "gpt-4o"}, dict.fromkeys(PARTS, 0)
    load(header(), reply(cost=0.1 + 0.2), reply(cost=0.0), reply(cost=0.0, **known), reply(cost=0.0, usage=nothing))

    costs = [usage.cost_usd for usage in store.session("s").events(types=Usage)]
    assert costs == [Decimal("0.3"), None, Decimal("0.0035")]


@pytest.mark.parametrize(
    "bad",
    [
        "{cut",
        "[]",
        entry("novel"),
        entry("label"),
        {"entry_type": "message", "data": 3},
        prompt(role="system"),
        prompt(timestamp="noon"),
        prompt(timestamp=10**18),
        prompt(content="text"),
        reply(cost=-1.0),
        reply(cost="free"),
        {"_state": True},
        {"_state": "yes", "data": 1},
        {"_meta": True, "data": 3},
        {"_meta": True, "data": header() | {"sequence": "two"}},
    ],
)
def test_a_bad_line_costs_only_itself(store, load, bad):
    report = load(header(), prompt("a"), bad, prompt("b"))

    assert ([line.line for line in report.bad_lines], context(store)) == ([3], ["a", "b"])
    assert store.session("s").meta.name == "Herbs"


def test_a_damaged_header_or_interrupt_costs_only_itself(store, load, tmp_path):
    (tmp_path / "s.interrupt.json").write_text('{"interrupted_at": 1}')
    report = load('{"id":"s","tit', prompt("a"))

    assert [Path(bad.file).name for bad in report.bad_lines] == ["s.interrupt.json", "s.jsonl"]
    assert (context(store), store.session("s").meta.created_at.timestamp()) == (["a"], 1775034000)


def test_the_header_from_before_titles_is_read(store, load):
    load({"id": "s", "model": "big", "system_prompt": "", "created_at": 1775034000, "updated_at": 1775034001}, prompt())

    assert JsonlSessionStore(store).load("s")[0].updated_at.timestamp() == 1775034001


def test_a_bom_crlf_padding_and_blank_lines_read_like_a_clean_file(store, load):
    assert load(json.dumps(header()) + " " * 64, "", prompt(), reply(), end="\r\n", start="\ufeff").bad_lines == []
    assert load(header(), prompt(), reply()).events == 0


def test_an_edited_message_is_exported_as_it_is_now(store, load, tmp_path):
    load(header(), reply("before"))
    transcripts = JsonlSessionStore(store)
    meta, (message,) = transcripts.load("s")
    transcripts.save("s", meta, [message.replace(content="after")])

    assert read_lines(export_session(store, "s", "swink", tmp_path / "out").files[0])[1] == reply("after")


def test_any_session_exports_as_a_valid_file_and_says_what_is_left_out(store, emit, tmp_path):
    first, gone = calling("c1", stop_reason="end_turn"), assistant("rewound")
    bill = Usage(model="gpt-4o", input_tokens=1000, output_tokens=100)
    blocks = [Thinking(thinking="hm"), Image(path="a.png"), Image(data="AAAA"), Extension(name="x")]
    emit("tg:4/..", Message(role="system", content="Be kind"), user(), first, bill)
    emit("tg:4/..", UsageCorrection(usage_uuid=bill.uuid, output_tokens=100))
    emit("tg:4/..", ToolResult(tool_call_id="c1", content={"rows": 3}, audit=Audit()), assistant("x", agent_id="sub"))
    emit("tg:4/..", gone, Usage(model="gpt-4o", input_tokens=5), ContextSet(remove=[gone.uuid]))
    emit("tg:4/..", assistant(blocks, stop_reason="max_tokens"), Usage(model="unheard-of", input_tokens=7))
    emit("tg:4/..", Label(text="here", message_uuid=first.uuid), ModelChange(to_model="big"), Custom(name="x"))
    emit("tg:4/..", ThinkingLevelChange(to_level="high"), StateSaved(key="other"))
    emit("tg:4/..", Approval(tool_call_id="c1", decision="approved"), Interrupt(reason="stop", state="opaque"))

    report = export_session(store, "tg:4/..", "swink", tmp_path / "out")
    head, *messages, label, change, custom, level = read_lines(report.files[0])
    pause = json.loads(Path(report.files[1]).read_text())

    check_shape(head, id=str, title=str, created_at=str, updated_at=str, version=int, sequence=int)
    assert head["id"] == Path(report.files[0]).stem == "tg%3A4%2F%2E%2E"
    for message in messages + pause["context_snapshot"]:
        check_message(message)
    for spec in (change["data"]["from"], change["data"]["to"], pause["model"]):
        check_spec(spec)
    check_shape(pause, interrupted_at=int, pending_tool_calls=list, system_prompt=str)
    check_shape(level["data"], timestamp=int, **{"from": str, "to": str})
    assert (label["data"]["message_index"], custom["data"]["data"]) == (1, None)
    assert [message.get("stop_reason") for message in messages] == [None, "tool_use", None, "length"]
    assert messages[1]["cost"] == dict(zip(PARTS, (0.0025, 0.002, 0.0, 0.0, 0.0045), strict=True))
    assert report.left_out == {
        "system messages": 1,
        "tool audits": 1,
        "subagent messages": 1,
        "messages no longer in the context": 1,
        "usage records without an exported reply": 1,
        "marks that a cost is unknown (it is written as 0)": 1,
        "states saved under other keys": 1,
        "runtime states of interrupts": 1,
        "approvals": 1,
    }
    other = EventStore(tmp_path / "other")
    assert import_sessions(other, tmp_path / "out").bad_lines == []
    cost = other.session(head["id"]).meta.cost
    assert (cost.cost_usd, cost.requests, cost.unpriced_requests) == (Decimal("0.0045"), 2, 1)
