import json
import random
import re
from itertools import count

import pytest
from helpers import SAMPLES, assistant, log_path, needs_samples, user

import eventsink as es
from eventsink.comparison.alignment import align

KEY = "sk-ant-api03-" + "A1b2" * 8
_names = count()


@pytest.fixture
def run(store, emit):
    """Records a support agent's two turns, with new ids and times, and with any of its parts changed."""

    def record(
        instructions="Be brief.\nBe kind.",
        description="Finds an order.",
        order=12,
        found="shipped",
        answer="It has shipped.",
        notes="nothing odd",
        decision="approved",
        backwards=False,
        temperature=0,
        context=None,
        opening=(),
        ending=None,
        has_requests=True,
    ):
        name, lane = f"run-{next(_names)}", es.new_uuid()
        calls = [
            es.ToolCall(id=es.new_uuid(), name="lookup", arguments=json.dumps({"order": order, "all": True})),
            es.ToolCall(id=lane, name="research", arguments={"about": "delays"}),
        ]
        refund = es.ToolCall(id=es.new_uuid(), name="refund", arguments={"order": 12})
        tools = [{"name": "lookup", "description": description}, {"name": "refund"}]

        def asked(reply, **fields):
            parts = {"instructions": instructions, "tools": tools, "settings": {"temperature": temperature}}
            request = es.ModelRequest(model="gpt-4o", **parts, **fields)
            usage = es.Usage(model="gpt-4o", input_tokens=1000, message_uuid=reply.uuid)
            events = request, reply, usage.replace(request_uuid=request.uuid)
            return events if has_requests else (reply, usage)

        results = [
            [es.ToolResult(tool_call_id=calls[0].id, content=found, is_error=found == "timed out")],
            [
                user("delays", agent_id=lane),
                assistant(notes, agent_id=lane),
                es.ToolResult(tool_call_id=lane, content="done"),
            ],
        ]
        emit(name, *opening, user("Where is order 12?"), *asked(assistant(calls)))
        for events in reversed(results) if backwards else results:
            emit(name, *events)
        emit(name, *asked(assistant([es.Thinking(thinking=name), es.Text(text=answer)])), user("Refund it."))
        emit(name, *asked(assistant([refund]), context=context))
        emit(name, es.Interrupt(reason="approval", pending_tool_calls=[refund]))
        emit(name, es.Approval(tool_call_id=refund.id, decision=decision, by=name), es.InterruptCleared())
        emit(name, es.ToolResult(tool_call_id=refund.id, content="paid"))
        emit(name, es.SessionFinished(status="crashed", error=ending) if ending else es.SessionFinished())
        return store.session(name)

    return record


def found_in(comparison):
    return [(each.turn, each.lane, each.kind, each.name) for each in comparison.differences]


def test_ids_times_thinking_and_the_order_of_results_play_no_part(run):
    comparison = es.compare_sessions(run(), run(backwards=True))

    assert (comparison.differences, comparison.not_compared) == ([], [])
    assert [(turn.before, turn.after, [a for a, _ in turn.calls]) for turn in comparison.turns] == [
        (1, 1, ["lookup", "research"]),
        (2, 2, ["refund"]),
    ]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"instructions": "Be brief.\nBe firm."}, (1, None, "instructions", "")),
        ({"description": "Finds a parcel."}, (1, None, "tool", "lookup")),
        ({"temperature": 1}, (1, None, "settings", "")),
        ({"order": 13}, (1, None, "call", "lookup")),
        ({"found": "timed out"}, (1, None, "result", "lookup")),
        ({"answer": "It is lost."}, (1, None, "message", "assistant")),
        ({"notes": "a strike"}, (1, "research", "message", "assistant")),
        ({"context": [[-1, 0]]}, (2, None, "context", "")),
        ({"ending": "KeyError: 12"}, (2, None, "ending", "")),
        ({"opening": [user("Hello."), assistant("Hi.")]}, (1, None, "turn", "")),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_one_change_is_one_difference_in_its_place(run, change, expected):
    assert found_in(es.compare_sessions(run(), run(**change))) == [expected]


def test_a_difference_names_its_records_and_prints_a_short_diff(run):
    before, after = run(), run(instructions="Be brief.\nBe firm.", decision="rejected")
    instructions, decision, *_ = es.compare_sessions(before, after).differences
    seq = before.events(types=es.ModelRequest)[0].seq

    assert str(instructions) == (
        f"Turn 1, main agent, records {seq} and {seq}: changed: the instructions, as in 1 later request\n"
        "    Be brief.\n  - Be kind.\n  + Be firm."
    )
    assert (decision.kind, decision.before, decision.after) == ("approval", "approved", "rejected")


def test_a_change_deep_in_a_long_text_is_shown_and_the_rest_is_not(run):
    long = "word " * 2000
    (one_line,) = es.compare_sessions(run(answer=f"{long}yes"), run(answer=f"{long}no")).differences
    (many_lines,) = es.compare_sessions(run(), run(answer="line\n" * 2000)).differences

    assert re.search(r"- ….{0,60}yes\n  \+ ….{0,60}no$", str(one_line))
    assert len(str(many_lines).splitlines()) == 14


def test_what_varies_can_be_ignored(run):
    sessions = run(instructions="It is 2026-01-01.", found="on 2026-01-01"), run(instructions="It is 2026-02-03.")

    assert found_in(es.compare_sessions(*sessions, ignore=r"\d{4}-\d\d-\d\d")) == [(1, None, "result", "lookup")]
    with pytest.raises(es.InvalidArgumentError, match="regular expression"):
        es.compare_sessions(*sessions, ignore="(")


def test_a_session_without_requests_is_compared_with_what_it_has_and_says_so(run):
    comparison = es.compare_sessions(run(has_requests=False), run(instructions="Other.", found="lost"))

    assert found_in(comparison) == [(1, None, "result", "lookup")]
    assert "instructions, tool definitions" in comparison.not_compared[0]


@pytest.mark.parametrize("seed", range(20))
def test_an_alignment_keeps_every_element_in_order_and_finds_a_single_edit(seed):
    rng = random.Random(seed)
    a, b = ([rng.choice("abc") for _ in range(rng.randrange(30))] for _ in range(2))
    pairs = list(align(a, b, str))
    distinct = rng.sample(range(100), 30)
    edited = [*distinct[:seed], -1, *distinct[seed + seed % 3 :]]

    assert ([x for x, _ in pairs if x], [y for _, y in pairs if y]) == (a, b)
    assert all(x == y for x, y in pairs if x and y)
    assert sum(x != y for x, y in align(distinct, edited, int)) == 1 + seed % 3


def test_the_command_shows_where_they_part_and_the_figures(run, cli):
    a, same, other = (each.session_id for each in (run(), run(), run(found="timed out", answer="Sorry\x1b[2J.")))

    assert "behaved alike" in cli("diff", a, same).stdout
    shown, report = cli("diff", a, other, status=1).stdout, json.loads(cli("diff", a, other, "--json", status=1).stdout)
    assert "first part in turn 1, with 2 differences" in shown
    assert "+ error: timed out" in shown
    assert "\x1b" not in shown
    assert re.search(r"Failures +0 +1 +\+1", shown)
    assert (report["same"], report["after"]["failures"], report["after"]["cost"]["cost_usd"]) == (False, 1, "0.0075")
    assert [each["kind"] for each in report["differences"]] == ["result", "message"]


def test_a_session_that_cannot_be_compared_says_why_and_is_not_taken_for_a_difference(run, cli, store):
    sound, erased, damaged = (run().session_id for _ in range(3))
    store.delete(erased, keep_usage=True)
    store.close()
    log_path(store, damaged).write_bytes(log_path(store, damaged).read_bytes().replace(b"shipped", b"skipped"))

    for other, cause in ((erased, "holds only its usage"), (damaged, "does not match its hash"), ("x", "no session")):
        assert cause in cli("diff", sound, other, status=2).stderr


@needs_samples
def test_each_sample_equals_its_own_fixture_and_differs_from_the_next(store, tmp_path):
    es.import_sessions(store, [SAMPLES / "claude-code", SAMPLES / "codex"])
    sessions = [store.session(meta.id) for meta in store.sessions() if meta.message_count]
    for session in sessions:
        (file,) = es.export_session(store, session.session_id, "eventsink", tmp_path).files
        assert es.compare_sessions(session, es.load_session(file)).differences == []

    assert len(sessions) > 5
    assert es.compare_sessions(sessions[0], sessions[-1]).differences


@pytest.fixture
def fixture(run, store, tmp_path):
    session = run(found=f"the key is {KEY} \u2028 é")
    es.export_session(store, session.session_id, "eventsink", tmp_path / "case.jsonl")
    return session, tmp_path / "case.jsonl"


@pytest.mark.parametrize(
    "save",
    [
        bytes,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\xef\xbb\xbf" + data[:-1],
        b"%b\n\n".__mod__,
    ],
    ids=["as written", "crlf", "cr", "bom and no last newline", "blank lines"],
)
def test_a_fixture_loads_byte_for_byte_however_it_was_saved(fixture, save):
    session, path = fixture
    path.write_bytes(save(path.read_bytes()))

    assert list(es.load_session(path).records()) == list(session.records())


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda data: data.replace(b"Where is", b"Where was"), es.DamagedLogError, r"case\.jsonl, line 3: .* hash"),
        (lambda data: data[: data.rindex(b"\n", 0, -1) + 1], es.DamagedLogError, "missing, changed or added"),
        (lambda data: data[:-20], es.DamagedLogError, "missing, changed or added"),
        (lambda data: data + b"stray\n", es.DamagedLogError, "missing, changed or added"),
        (lambda data: data.partition(b"\n")[2], es.InvalidArgumentError, "not a session"),
        (lambda data: data.decode().encode("utf-16"), es.InvalidArgumentError, "UTF-8"),
        (lambda data: data.replace(b'":"', b'": "'), es.DamagedLogError, "line 2: .* edited or reformatted"),
        (b"<<<<<<< HEAD\n".__add__, es.InvalidArgumentError, "begins with '<<<<<<< HEAD"),
        (lambda data: b"", es.InvalidArgumentError, "not a session"),
        (lambda data: data.replace(b'fixture": 1', b'fixture": 2'), es.InvalidArgumentError, "newer eventsink"),
    ],
)
def test_a_fixture_that_was_changed_is_refused_with_the_cause(fixture, spoil, error, cause):
    _, path = fixture
    path.write_bytes(spoil(path.read_bytes()))

    with pytest.raises(error, match=cause):
        es.load_session(path)


def test_diff_takes_a_fixture_named_json_and_says_when_there_is_none(fixture, cli):
    session, path = fixture

    assert "behaved alike" in cli("diff", path.rename("case.json"), session.session_id).stdout
    assert "There is no fixture at" in cli("diff", path, session.session_id, status=2).stderr


def test_a_redacted_fixture_is_compared_after_the_same_redaction(fixture, run, cli):
    session, path = fixture
    assert "exists already" in cli("export", session.session_id, "--format", "eventsink", "-o", path, status=1).stderr
    cli("export", session.session_id, "--format", "eventsink", "-o", path, "--redact", "--force")

    assert KEY not in path.read_text()
    assert es.load_session(path).meta.cost == session.meta.cost
    cli("diff", path, session.session_id)
    assert KEY not in cli("diff", path, run(found=f"no key is {KEY}").session_id, status=1).stdout
    assert "cannot" in cli("export", session.session_id, "-o", "page.html", "--redact", status=2).stderr


def test_a_compactions_summary_and_a_calls_pause_are_compared(store, emit):
    call = es.ToolCall(id="c", name="refund")
    for name, text, pause in (
        ("a", "It was short.", [es.Interrupt(reason="approval", pending_tool_calls=[call])]),
        ("b", "It was long.", []),
    ):
        summary = es.Message(role="user", content=text, synthetic=True)
        emit(name, user(), es.Message(role="assistant", content=[call]), *pause, es.ToolResult(tool_call_id="c"))
        emit(name, es.CompactionBoundary(summary_uuid=summary.uuid), summary)

    differences = es.compare_sessions(store.session("a"), store.session("b")).differences

    assert [(each.kind, each.after) for each in differences] == [("pause", None), ("message", "It was long.")]
