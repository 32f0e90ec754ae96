import json
import re
import shutil
from datetime import timedelta
from decimal import Decimal
from itertools import permutations
from pathlib import Path

import pytest
from claude_code_files import FORK, HAIKU, OTHER, SESSION, SONNET, Transcript, call, chat, text, time, usage
from helpers import SAMPLES, files_of, needs_samples, stored, texts
from hypothesis import given
from hypothesis import strategies as st

from eventsink import (
    Approval,
    CompactionBoundary,
    Custom,
    EventStore,
    Image,
    RunningTotal,
    Thinking,
    ToolResult,
    Usage,
    import_sessions,
)
from eventsink.events.codec import from_record, to_draft
from eventsink.formats import format_named
from eventsink.formats.common.reading import Candidate, SourceReader
from eventsink.testing import MemoryFileSystem

CLASSES = {
    "requests": "requests",
    "input": "input_tokens",
    "cache_read": "cache_read_tokens",
    "cache_write_5m": "cache_write_tokens",
    "cache_write_1h": "cache_write_1h_tokens",
    "output": "output_tokens",
    "web_searches": "web_searches",
}


@pytest.fixture
def imported(store):
    def run(*transcripts):
        for transcript in transcripts:
            transcript.write()
        assert import_sessions(store, "claude").ok
        session = store.session(transcripts[0].session)
        assert session.verify().ok
        return session

    return run


def counted(session):
    cost = session.meta.cost
    return cost.requests, cost.input_tokens, cost.output_tokens


def in_memory():
    return EventStore("/root", fs=MemoryFileSystem())


@needs_samples
def test_every_sample_matches_what_its_files_record(store):
    expected = json.loads((SAMPLES / "claude-code" / "expected.json").read_text())["sessions"]

    assert import_sessions(store, SAMPLES / "claude-code").ok

    metas = {meta.id: meta for meta in store.sessions()}
    assert metas.keys() == expected.keys()
    for session_id, sample in expected.items():
        assert {
            model: {theirs: getattr(cost, ours) for theirs, ours in CLASSES.items()} | {"usd": cost.cost_usd}
            for model, cost in metas[session_id].cost_by_model.items()
        } == {model: cost | {"usd": Decimal(cost["usd"])} for model, cost in sample["recorded"]["by_model"].items()}
        parent = expected.get(metas[session_id].parent_session_id, {"scenarios": []})
        assert parent["scenarios"] == (["parallel-tools"] if sample["scenarios"] == ["fork"] else [])
        natives = [record["native"] for record in stored(store, session_id) if "native" in record]
        for file in sample["files"]:
            lines = (SAMPLES / "claude-code" / file).read_text().splitlines() if ".jsonl" in file else []
            assert all(json.loads(line) in natives for line in lines)
    assert all(result.ok for result in store.verify())


@needs_samples
def test_the_published_transcripts_match_their_table(store):
    table = (SAMPLES / "published" / "SOURCES.md").read_text()
    rows = re.findall(r"\| `(\w+)…` \| Claude Code [^|]+\|[^|]+\|(.*)\|", table)
    import_sessions(store, SAMPLES / "published" / "claude-code")

    assert len(rows) == 3
    for prefix, figures in rows:
        cost = store.session(store.resolve(prefix)).meta.cost
        written = cost.cache_write_tokens + cost.cache_write_1h_tokens
        ours = [cost.input_tokens, cost.cache_read_tokens, written, cost.output_tokens]
        assert ours == [int(figure.replace(",", "")) for figure in figures.split("|")]


def test_a_transcript_keeps_its_ids_times_blocks_and_lines(imported):
    t = Transcript()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    prompt = t.user([text("look"), picture])
    t.add("attachment", attachment={"type": "date"})
    t.reply("m1", {"type": "thinking", "thinking": "hm", "signature": "sig"}, stop="tool_use")
    t.reply("m1", call("c1", "Read"), stop="tool_use")
    t.result("c1", [text("a"), picture], permissionDecision={"decision": "accept", "source": "config"})
    t.note("never-heard-of", size=1)
    t.note("never-heard-of", size=1)
    t.reply("m2", "seen")
    t.note("custom-title", customTitle="Mine")
    t.note("ai-title", aiTitle="Its own")

    session = imported(t)

    meta, (first, thought, calling, result, _) = session.meta, session.context()
    assert (meta.name, meta.workspace, meta.model, meta.status) == ("Mine", "/srv/app", SONNET, "completed")
    assert (first.uuid, first.ts.isoformat()) == (prompt, "2026-03-01T09:00:00+00:00")
    assert first.content[1] == result.content[1] == Image(media_type="image/png", data="AAAA")
    assert (thought.content, thought.parent_uuid) == ([Thinking(thinking="hm", signature="sig")], t.lines[1]["uuid"])
    assert (result.tool_name, result.call_message_uuid) == ("Read", calling.uuid)
    assert (result.audit.duration, result.audit.side_effect) == (timedelta(seconds=1), "read_only")
    assert [(each.decision, each.by) for each in session.events(types=Approval)] == [("approved", "config")]
    assert [event.native for event in session.events() if event.native] == t.lines
    assert counted(session) == (2, 200, 20)


def test_a_response_counts_once_at_its_largest_output_and_first_time(imported):
    t = Transcript()
    t.reply("m1", call("c1"), usage(5), stop=None)
    t.result("c1")
    t.reply("m1", call("c2"), usage(164), stop="tool_use")
    t.reply("m1", call("c3"), usage(0, 0), stop="tool_use")
    t.reply("m2", "never finished", usage(1), stop=None)
    t.reply("local", "API Error", usage(0, 0), model="<synthetic>", isApiErrorMessage=True)

    session = imported(t)

    assert [(u.output_tokens, u.lower_bound, u.ts.second) for u in session.events(types=Usage)] == [
        (164, None, 0),
        (1, True, 4),
    ]
    assert (list(session.meta.cost_by_model), session.meta.status) == ([SONNET], "failed")


def test_a_gateway_that_reuses_its_message_id_is_still_charged_each_time(imported, store):
    t, twin = Transcript(), Transcript(OTHER, start=50)
    for each in (t, twin):
        each.reply("same", "a", usage(10, 100), requestId=None)
        each.reply("same", "b", usage(10, 100), requestId=None)
        each.reply("same", "c", usage(10, 200), requestId=None)
        each.reply("same", "d", usage(10, 300), requestId=f"{each.session}-1")
        each.reply("same", "e", usage(10, 300), requestId=f"{each.session}-2")

    assert counted(imported(t, twin)) == counted(store.session(OTHER)) == (4, 900, 40)


def test_advisors_tiers_and_other_makers_models_are_priced_as_what_they_are(imported):
    t = Transcript()
    steps = [usage(type="message"), usage(1000, 0, type="advisor_message", model=HAIKU)]
    t.reply("m1", "a", usage(iterations=steps))
    t.reply("m2", "b", usage(0, 1_000_000), model="gpt-4o")
    t.reply("m3", "c", usage(0, 1000, speed="fast"), model="claude-opus-4-8")

    costs = {model: cost.cost_usd for model, cost in imported(t).meta.cost_by_model.items()}

    assert costs == {
        SONNET: Decimal("0.00045"),
        HAIKU: Decimal("0.005"),
        "gpt-4o": Decimal("2.5"),
        "claude-opus-4-8": Decimal("0.01"),
    }


def delegation():
    t, sub = Transcript(), Transcript(start=2, agent="a1")
    t.user("delegate")
    t.reply("m1", call("c1", "Agent"), stop="tool_use")
    sub.user("count")
    sub.reply("s1", "three", usage(2, 70), stop=None, model=HAIKU)
    t.result("c1", timestamp=time(9), toolUseResult={"agentId": "a1", "usage": usage(1461, 70)})
    t.reply("m2", "three", timestamp=time(10))
    return t, sub


@pytest.mark.parametrize("name", [None, "agent-a1.jsonl", f"{SESSION}/subagents/workflows/w1/agent-a1.jsonl"])
@pytest.mark.parametrize("named", ["main", "subagent"])
def test_a_subagent_is_a_lane_whose_last_count_its_result_repairs(store, name, named):
    t, sub = delegation()
    paths = {"main": t.write(), "subagent": sub.write(name)}
    paths["subagent"].with_suffix(".meta.json").write_text('{"agentType": "Explore"}')

    assert import_sessions(store, paths[named]).imported == [SESSION]

    session = store.session(SESSION)
    assert [(lane.agent_id, lane.agent) for lane in session.lanes()] == [(None, None), ("a1", "Explore")]
    assert texts(session.context(agent_id="a1")) == ["count", "three"]
    assert (counted(session), session.meta.cost.lower_bound_requests) == ((3, 270, 1481), 0)
    assert "usage_correction" not in session.meta.event_counts


def test_a_subagent_whose_main_file_comes_later_or_never(imported):
    t, sub = delegation()

    assert counted(imported(sub)) == (1, 70, 2)
    session = imported(t)
    assert (counted(session), session.meta.cost.lower_bound_requests) == ((3, 270, 1481), 0)


def test_subagents_inside_the_main_file_each_get_a_lane(imported):
    t = chat()
    roots = [t.user(name, isSidechain=True, parentUuid=None) for name in ("first", "second")]
    for root in roots:
        t.reply(root, f"to {root}", isSidechain=True, parentUuid=root)

    session = imported(t)

    assert texts(session.context()) == ["question 0", "answer 0"]
    assert texts(session.context(agent_id=roots[0])) == ["first", f"to {roots[0]}"]


def test_a_side_question_that_replays_its_parent_pays_only_for_itself(imported):
    t, aside = chat(), Transcript(start=5, agent="aside")
    aside.copy(t, isSidechain=True, agentId="aside", requestId="another")
    aside.reply("m9", "by the way", usage(7, 300))

    session = imported(t, aside)

    assert counted(session) == (2, 400, 17)
    assert texts(session.context(agent_id="aside")) == ["question 0", "answer 0", "by the way"]


def test_a_compaction_cuts_the_context_and_its_call_is_charged(imported):
    t, calls = chat(turns=2), Transcript(start=4, agent="model-calls")
    calls.add("attachment", attachment={"type": "model_call", "source": "compact", "sent": {"model": HAIKU}})
    came = {"requestId": "r9", "stop_reason": "end_turn", "usage": usage(50, 500)}
    calls.add("attachment", attachment={"type": "model_call", "source": "compact", "came": came})
    calls.write(f"{SESSION}/subagents/model-calls/calls.jsonl.record")
    details = {"preTokens": 9000, "preservedMessages": {"anchorUuid": "summary", "uuids": [t.tip, "lost"]}}
    t.add("system", subtype="compact_boundary", parentUuid=None, logicalParentUuid=t.tip, compactMetadata=details)
    t.user("so far", isCompactSummary=True, uuid="summary")
    t.user("go on")

    session = imported(t)

    assert texts(session.context()) == ["so far", "answer 1", "go on"]
    assert [boundary.tokens_before for boundary in session.events(types=CompactionBoundary)] == [9000]
    assert [(u.model, u.agent, u.input_tokens) for u in session.events(types=Usage)][-1] == (HAIKU, "compact", 500)
    assert counted(session) == (3, 700, 70)


def test_the_running_total_adds_nothing_and_shows_what_is_missing(imported, store):
    t = chat()
    figures = {"inputTokens": 1100, "outputTokens": 10, "webSearchRequests": 1, "costUSD": 0.013449999999999998}
    t.note("cost-state", modelUsage={SONNET: figures})

    session = imported(t)

    assert counted(session) == (1, 100, 10)
    assert session.events(types=RunningTotal)[0].by_model[SONNET].cost_usd == Decimal("0.01345")
    assert store.costs().unitemised_usd == Decimal("0.013")


def test_refusals_interruptions_and_kills(imported):
    t = Transcript()
    t.user("clean up")
    t.reply("m1", call("c1"), stop="tool_use")
    t.result("c1", "The user doesn't want to proceed with this tool use. Stop.", is_error=True)
    t.user([text("[Request interrupted by user for tool use]")])
    session = imported(t)
    assert (session.meta.status, session.meta.last_prompt) == ("interrupted", "clean up")
    assert [(each.decision, each.by) for each in session.events(types=Approval)] == [("rejected", "user")]

    t.user("gently, then")
    t.reply("m2", call("c2"), stop="tool_use")
    session = imported(t)
    assert (session.meta.status, session.pending_interrupt()) == ("interrupted", None)
    assert [orphan.tool_call_id for orphan in session.orphaned_tool_calls()] == ["c2"]

    t.result("c2", "cut off", is_error=True, toolDenialKind="interrupted")
    assert [each.audit.exit_status for each in imported(t).events(types=ToolResult)] == ["rejected", "interrupted"]


def test_a_rewind_leaves_the_context_and_stays_on_the_bill(imported):
    t = chat(turns=3)
    t.user("instead", parentUuid=t.lines[1]["uuid"])

    session = imported(t)

    assert (texts(session.context()), counted(session)[0]) == (["question 0", "answer 0", "instead"], 3)


@pytest.mark.parametrize("link", [lambda n, ids: ids[(n + 1) % len(ids)], lambda n, ids: ids[n], lambda *_: "gone"])
def test_broken_or_circular_links_hide_nothing(imported, link):
    t = chat(turns=3)
    ids = [line["uuid"] for line in t.lines]
    t.lines = [line | {"parentUuid": link(n, ids)} for n, line in enumerate(t.lines)]

    assert [message.uuid for message in imported(t).context()] == ids


def test_a_uuid_that_comes_again_is_one_event_only_if_it_says_the_same(imported):
    t = chat()
    t.lines.append(t.lines[0] | {"slug": "added"})
    t.user("other words", uuid=t.lines[0]["uuid"])

    assert texts(imported(t).context()) == ["question 0", "answer 0", "other words"]


def forked(parent, session, style, start):
    fork = Transcript(session, start)
    if style == "older":
        fork.note("queue-operation", timestamp=time(start - 1))
    own = {} if style == "named" else {"sessionId": session}
    fork.copy(parent, **own | ({"forkedFrom": {"sessionId": parent.session}} if style == "forkedFrom" else {}))
    fork.user("another way")
    fork.reply(f"own-{session}", "yes", usage(7, start))
    return fork


@pytest.mark.parametrize("style", ["named", "forkedFrom", "older", "unmarked"])
def test_a_fork_names_its_parent_and_does_not_pay_for_it_in_any_order(style):
    parent = chat(turns=2)
    fork = forked(parent, FORK, style, 20)
    for order in permutations([parent.write(), fork.write(), forked(fork, OTHER, style, 40).write()]):
        store = in_memory()
        for path in order * 2:
            assert import_sessions(store, path).ok

        sessions = [store.session(session_id) for session_id in (SESSION, FORK, OTHER)]
        assert [counted(session) for session in sessions] == [(2, 200, 20), (1, 20, 7), (1, 40, 7)]
        assert [session.meta.parent_session_id for session in sessions] == [None, SESSION, FORK]
        assert store.costs().total.requests == 4
        assert len(sessions[2].context()) == 8


def test_responses_of_a_parent_that_is_gone_are_shown_once_outside_the_total(imported, store):
    parent = chat(turns=2)
    imported(forked(parent, FORK, "older", 20), forked(parent, OTHER, "named", 40))

    report = store.costs().to_json()

    assert (report["total"]["requests"], report["inherited"]["requests"]) == (2, 2)


def test_a_prompt_just_older_than_the_bookkeeping_is_no_copy(imported):
    t = chat()
    t.lines.insert(0, {"type": "queue-operation", "sessionId": SESSION, "timestamp": time(1)})

    assert not any(event.inherited for event in imported(t).events())


def test_a_file_read_at_any_length_ends_up_as_one_read_whole():
    t, sub = delegation()
    t.lines.insert(0, {"type": "queue-operation", "sessionId": SESSION})
    t.user("more")
    t.reply("m3", "long", usage(5, 199_000), stop=None, model="claude-sonnet-4-5")
    t.reply("m3", "er", usage(900, 201_000), model="claude-sonnet-4-5")
    sub.write()

    def outcome(*lengths):
        store = in_memory()
        for length in lengths:
            assert import_sessions(store, t.write(data=t.data[:length]).parent).ok
        session = store.session(SESSION)
        return session.meta.cost_by_model, session.meta.workspace, session.meta.status, texts(session.context())

    whole, cuts = outcome(None), range(70, len(t.data), 130)
    assert outcome(*cuts, None) == whole
    assert all(outcome(cut, None) == outcome(None, cut) == whole for cut in cuts)


def test_a_file_as_people_save_it_reads_like_a_clean_one(store):
    t = chat(turns=2)
    data = b"\xef\xbb\xbf" + t.data.replace(b"\n", b"\r\n\r\n").rstrip()

    assert import_sessions(store, t.write("é copy.JSONL", data)).ok

    assert [event.native for event in store.session(SESSION).context()] == t.lines


def test_odd_lines_cost_only_themselves_and_odd_values_nothing(store, caplog):
    t = Transcript()
    t.reply("m1", "held back", usage(3), stop=None)
    t.user("deep", extra=json.loads("[" * 150 + "]" * 150))
    t.add("assistant", message="not an object")
    t.reply("m2", "negative", usage(-1))
    t.user("lone \ud800 and \0", timestamp="yesterday", big=float("nan"))
    t.note("huge", size=1)

    report = import_sessions(store, t.write(data=t.data.replace(b'"size": 1', b'"size": 1e999') + b"{oops\n"))

    assert [bad.line for bad in report.bad_lines] == [2, 3, 4, 7]
    session = store.session(SESSION)
    assert (texts(session.context()), counted(session)) == (["held back", "lone \\ud800 and \0"], (1, 100, 3))
    assert session.context()[1].native["message"]["content"] == "lone \ud800 and \0"
    assert session.events(types=Custom)[0].native["size"] == float("inf")
    assert b"Infinity" not in files_of(store, SESSION).log.read_bytes()
    assert not caplog.records


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(*path, key), *places(item, (*path, key))]]


@given(st.data())
def test_whatever_a_field_holds_the_events_are_ones_that_the_models_would_make(data):
    t, _ = delegation()
    t.result("c2", is_error=True, permissionDecision={"decision": "reject", "source": "user"})
    t.add("system", subtype="compact_boundary", compactMetadata={"preservedMessages": {"uuids": [t.tip]}})
    t.reply("m4", "x", usage(service_tier="batch", iterations=[usage(type="advisor_message", model=HAIKU)]))
    t.note("cost-state", modelUsage={SONNET: {"inputTokens": 1, "costUSD": 0.5}})
    odd = st.sampled_from([None, True, -1, 2**70, 1.5, "", "x", "y" * 2000, [], [1], [{}], {}, {"type": "text"}])
    for _ in range(8):
        *path, key = data.draw(st.sampled_from([place for place in places(t.lines) if len(place) > 1]))
        holder = t.lines
        for step in path:
            holder = holder[step]
        holder[key] = json.loads(json.dumps(data.draw(odd)))
    shutil.rmtree("claude", ignore_errors=True)
    format, path = format_named("claude-code"), t.write().resolve()

    for draft in format.read(format.recognise(Candidate(path)), SourceReader()):
        made = to_draft(from_record(draft.fields)).fields
        assert made.items() >= draft.fields.items()
    store = in_memory()
    assert not import_sessions(store, path).failed
    assert store.session(SESSION).verify().ok


def test_the_usual_folder_is_used_and_a_homes_other_files_are_left_alone(cli, store):
    assert "usually keeps" in cli("import", "--format", "claude-code", status=1).stderr
    chat().write()
    Path("claude/history.jsonl").write_text(json.dumps({"display": "hi", "sessionId": OTHER}) + "\n")

    cli("import", "--format", "claude-code", env={"CLAUDE_CONFIG_DIR": "claude"})
    assert "1 session had nothing new" in cli("import", "claude").stdout

    assert [meta.id for meta in store.sessions()] == [SESSION]
