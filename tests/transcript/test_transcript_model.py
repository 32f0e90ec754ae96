"""What the pages are made from: turns, calls, subagents, costs, and what damage leaves."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import SAMPLES, assistant, calling, log_path, needs_samples, rewrite, stored, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.billing.totals import CostTotals
from eventsink.render.notes import describe_item
from eventsink.render.pages import content
from eventsink.render.pages.arguments import lay_out
from eventsink.render.pages.markdown_parser import parsed_html
from eventsink.transcript.items import CallItem, DamageItem, MessageItem, NoteItem, SubagentItem, busy_time, walk
from eventsink.transcript.reading import open_transcript


def at(second):
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=second)


def transcript_of(store, session_id="s"):
    store.internals.writers.release(session_id)
    with open_transcript(store.internals.backend.session(session_id)) as transcript:
        return transcript  # a small one keeps its text in memory


def found(transcript, kind):
    return [item for turn in transcript.turns for item in walk(turn.items) if isinstance(item, kind)]


def sum_of_turns(transcript):
    total = CostTotals()
    for turn in transcript.turns:
        total.add(turn.cost)
    return total


def test_only_a_persons_prompt_in_the_main_lane_starts_a_turn(store, emit):
    emit("s", es.Message(role="system", content="Be brief."), user("one"), user("hook", synthetic=True))
    emit("s", user("task", agent_id="a"), user("two"))

    turns = transcript_of(store).turns

    assert [(turn.number, turn.prompt and turn.prompt.message.text) for turn in turns] == [
        (0, None),
        (1, "one"),
        (2, "two"),
    ]


def test_a_late_usage_and_its_correction_are_charged_to_the_turn_of_the_reply(store, emit):
    emit("s", user(), assistant(uuid="reply"), user("again"))
    emit("s", es.Usage(uuid="u", message_uuid="reply", model="m", input_tokens=70, cost_usd="0.1"))
    emit("s", es.Usage(model="nobody-knows", input_tokens=5), es.Usage(model="m", cost_usd="9", inherited=True))
    emit("s", user("last"), es.UsageCorrection(usage_uuid="u", cost_usd="0.2", input_tokens=30))

    transcript = transcript_of(store)

    costs = [(turn.cost.cost_usd, turn.cost.unpriced_requests) for turn in transcript.turns]
    assert costs == [(Decimal("0.3"), 0), (0, 1), (0, 0)]
    assert found(transcript, MessageItem)[1].cost.cost_usd == Decimal("0.3")
    assert [turn.context_sizes for turn in transcript.turns] == [[100], [5], []]
    assert sum_of_turns(transcript) == store.session("s").meta.cost


def test_calls_with_one_id_get_their_own_results(store, emit):
    emit("s", user(), calling("c"), es.ToolResult(tool_call_id="c", content="first"))
    emit("s", calling("c"), es.ToolResult(tool_call_id="c", content="second", is_error=True), calling("open"))
    emit("s", es.ToolResult(tool_call_id="never-made", content="stray"))
    emit("s", es.Interrupt(reason="approval", pending_tool_calls=[es.ToolCall(id="p", name="rm", arguments={})]))

    calls = found(transcript_of(store), CallItem)

    assert [(call.run.outcome, call.result and call.result.text) for call in calls] == [
        ("ok", "first"),
        ("error", "second"),
        ("unanswered", None),
        ("ok", "stray"),
        ("awaiting_approval", None),
    ]


def test_parallel_subagents_stand_under_the_calls_that_hold_their_prompts(store, emit):
    emit("s", user(), calling("left", "right"), user("right", agent_id="b"), user("left", agent_id="a"))
    emit("s", assistant(agent_id="a"), es.Usage(agent_id="a", model="m", input_tokens=9, cost_usd="0.5"))

    (turn,) = transcript_of(store).turns

    lanes = [[(each.agent_id, each.cost.cost_usd) for each in call.subagents] for call in turn.calls]
    assert lanes == [[("a", Decimal("0.5"))], [("b", 0)]]
    assert (turn.cost.cost_usd, turn.context_sizes) == (Decimal("0.5"), [])


def test_subagents_nested_without_end_still_export(store, emit):
    emit("s", user(), calling("lane-0"))
    emit("s", *(calling(f"lane-{n + 1}", agent_id=f"lane-{n}") for n in range(400)))

    es.export_session(store, "s", "html", "page.html")

    assert (
        len(found(transcript_of(store), SubagentItem)) == 400 == Path("page.html").read_text().count('"subagent unit"')
    )


def test_time_leaves_out_waiting_for_a_person_and_counts_parallel_calls_once(store, emit):
    emit("s", user(ts=at(0)), calling("a", "b", ts=at(3)))
    for call_id, end in (("a", 104), ("b", 105)):
        audit = es.Audit(started_at=at(100), finished_at=at(end))
        emit("s", es.ToolResult(tool_call_id=call_id, ts=at(end), audit=audit))
    emit("s", assistant(ts=at(107)), user(ts=at(900)), assistant(ts=at(901)))

    first, second = transcript_of(store).turns

    times = [busy_time(span for span in first.spans() if span.activity == each) for each in ("model", "tool")]
    assert [each.seconds for each in (*times, busy_time(first.spans()))] == [5, 5, 10]
    assert busy_time(second.spans()).seconds == 1


def test_a_rewind_marks_what_left_the_context_until_it_comes_back(store, emit):
    emit("s", user("one"), assistant(), user("two", uuid="x"), assistant(uuid="y"))
    emit("s", es.ContextSet(remove=["x", "y"], reason="rewind"), es.ContextSet(append=["x"]))

    transcript = transcript_of(store)

    assert [said.dropped for said in found(transcript, MessageItem)] == [False, False, False, True]
    assert [describe_item(note).sentence for note in found(transcript, NoteItem)] == [
        "Rewound: 2 messages left the context",
        "Context changed: 1 message came back",
    ]


def test_bookkeeping_is_counted_and_left_out(store, emit):
    emit("s", user(), es.Custom(name="ping"), es.StateSaved(key="k", native={"a": 1}, native_format="langgraph"))
    emit("s", es.StateSaved(namespace="claude-agent-sdk.subpaths", key="k", value="p"))
    emit("s", es.Custom(name="score", data=0), es.StateSaved(key="plan", value=["a"]))

    transcript = transcript_of(store)

    notes = map(describe_item, found(transcript, NoteItem))
    assert [(note.sentence, note.detail) for note in notes] == [("score", 0), ("State saved: plan", ["a"])]
    assert transcript.left_out == 4  # with the session's start


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_a_damaged_session_exports_both_sides_of_the_damage_and_fails(store, emit, cli, root, format):
    for word in ("before", "spoilt", "after"):
        emit("s", user(word))
    store.internals.writers.release("s")
    log_path(store).write_bytes(damaged := log_path(store).read_bytes().replace(b"spoilt", b"forged"))

    done = cli("export", "s", "--format", format, "-o", "out", "--json", status=1)

    page = Path("out").read_text()
    assert [word in page for word in ("before", "forged", "after", "1 record cannot be read")] == [1, 0, 1, 1]
    assert "does not match its hash" in page
    assert str(root) not in page
    assert "is damaged" in done.stderr
    assert json.loads(done.stdout)["verification"]["ok"] is False
    assert log_path(store).read_bytes() == damaged


def test_any_one_changed_byte_still_gives_a_page_that_says_so(store, emit):
    emit("s", user(), calling("c"), es.ToolResult(tool_call_id="c"), es.Usage(model="m", cost_usd="1"))
    emit("s", assistant())
    store.internals.writers.release("s")
    sound = log_path(store).read_bytes()
    for offset in range(0, len(sound), 23):
        log_path(store).write_bytes(sound[:offset] + b"\xff" + sound[offset + 1 :])

        report = es.export_session(store, "s", "html", "page.html", overwrite=True)

        assert not report.verification
        assert "This session is damaged" in Path("page.html").read_text()


@pytest.mark.parametrize(
    "misfit",
    [
        {"type": "message", "role": "user"},
        {"type": "message", "role": "user", "content": "x", "ts": "never"},
        {"type": "message", "role": "assistant", "content": [{"type": "tool_call", "id": "c"}]},
        {"type": "usage", "cost_usd": "lots"},
        {"type": "usage", "input_tokens": "many"},
        {"type": "usage_correction"},
        {"type": "tool_result", "tool_call_id": "c", "audit": {"started_at": 5, "finished_at": 6}},
        {"type": "from_the_future", "extra": [1]},
    ],
)
def test_a_record_that_does_not_fit_its_type_costs_only_itself(store, emit, misfit):
    emit("s", user("before"), user("after"))
    store.internals.writers.release("s")
    start, before, after = stored(store)
    rewrite(store, [start, before, {"uuid": "odd", "ts": before["ts"]} | misfit, after])

    es.export_session(store, "s", "html", "page.html")

    transcript = transcript_of(store)
    assert [said.message.text for said in found(transcript, MessageItem)] == ["before", "after"]
    assert [note.seq for note in found(transcript, NoteItem | DamageItem)] == [3]


def test_the_command_writes_a_private_file_and_overwrites_only_when_told(store, emit, cli):
    emit("a/b", user())
    Path("folder").mkdir()

    cli("export", "last", "--format", "html", "-o", "folder")

    assert [(path.name, path.stat().st_mode & 0o777) for path in Path("folder").iterdir()] == [("a%2Fb.html", 0o600)]
    assert "--force" in cli("export", "last", "--format", "html", "-o", "folder", status=1).stderr
    cli("export", "last", "--format", "html", "-o", "folder", "--force")
    assert "html, markdown" in cli("export", "last", "--format", "pdf", "-o", "x", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "diff", "fields"),
    [
        ({"path": "f", "old_string": "a\nb", "new_string": "a\nc"}, [" a", "-b", "+c"], ["path"]),
        ({"edits": [{"oldText": "a", "newText": ""}]}, ["@Edit 1", "-a"], []),
        ("*** Begin Patch\n@@\n-a\n+b\n c", ["@*** Begin Patch", "@@@", "-a", "+b", " c"], []),
        ({"old": 1, "new": 2, "edits": []}, [], ["old", "new", "edits"]),
    ],
)
def test_only_a_plain_edit_becomes_a_diff(arguments, diff, fields):
    laid_out = lay_out(arguments)

    assert ["".join(line) for line in laid_out.diff] == diff
    assert [name for name, _ in laid_out.fields] == fields


@given(st.lists(st.sampled_from([*'ab é1\n\n\t*_`|-=#>[]()<&"\\~:!', "\n\nword", "\nword"])).map("".join))
def test_the_quick_way_through_markdown_gives_what_the_parser_gives(text):
    assert content.markdown("So" + text) == parsed_html("So" + text)


@pytest.mark.parametrize("opening", [">", "- ", "[", "**a "])
def test_no_depth_of_markdown_loses_text(opening):
    assert [depth for depth in range(1, 45) if "deep" not in content.markdown(opening * depth + "deep")] == []


@needs_samples
def test_every_sample_exports_whole_and_adds_up(store):
    es.import_sessions(store, [SAMPLES / name for name in ("claude-code", "codex", "published", "swink", "recursive")])
    for meta in store.sessions():
        es.export_session(store, meta.id, "html", "page.html", overwrite=True)

        page, transcript = Path("page.html").read_text(), transcript_of(store, meta.id)
        messages = store.session(meta.id).events(types=(es.Message, es.ToolResult))
        assert [each.seq for each in messages if page.count(f'id="r{each.seq}"') != 1] == []
        assert sum_of_turns(transcript) == meta.cost
        assert sum(turn.number > 0 for turn in transcript.turns) == meta.turn_count
