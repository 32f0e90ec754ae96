import contextlib
import json
import os
import pty
import re
import tracemalloc
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import forking
import pytest
from helpers import assistant, calling, log_path, user
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.text import Text

import eventsink as es
from eventsink.cli.show import print_session
from eventsink.render.terminal.markdown import highlight
from eventsink.storage.chain import parse_line

NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)
STYLE = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture
def show(store, capsys):
    def run(session_id="s", **options):
        print_session(store.internals.backend.session(session_id), **options)
        return capsys.readouterr().out

    return run


@pytest.fixture
def on_terminal(root):
    def run(*arguments, **env):
        ours, theirs = pty.openpty()
        command, output = ["-m", "eventsink", "--root", root, *arguments], b""
        with forking.Forked(
            command, forking.COMMAND_LINE, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"} | env
        ) as child:
            os.close(theirs)
            with contextlib.suppress(OSError):
                while chunk := os.read(ours, 65536):
                    output += chunk
        os.close(ours)
        assert child.returncode == 0
        return output.decode().replace("\r\n", "\n")

    return run


def test_a_search_hits_heading_keeps_to_one_line_of_a_terminal(emit, on_terminal):
    emit("726c4bb7-da2c-4ef6-b2e1-669f166434f8", es.Message(role="user", content="needle " + "and more " * 9))

    heading = STYLE.sub("", on_terminal("search", "needle")).splitlines()[0]

    assert (heading.split()[0], len(heading), "needle and more" in heading) == ("726c4bb7-da2c-4ef6", 80, True)


def result(call_id, text="done", **fields):
    return es.ToolResult(tool_call_id=call_id, content=text, **fields)


def usage(cost, **fields):
    return es.Usage(model="mine", input_tokens=10, output_tokens=2, cost_usd=cost, **fields)


def test_each_result_stands_beside_its_call(show, emit):
    audit = es.Audit(started_at=NOON, finished_at=NOON + timedelta(seconds=1.5))
    emit("s", user("Look.", ts=NOON), calling("a", "b", "c", ts=NOON), usage("0.25"))
    emit("s", result("b", "broke", is_error=True, audit=audit), result("a", ts=NOON + timedelta(seconds=3)))

    assert show().splitlines() == [
        "s",
        "active · mine · 1 turn · 4 messages · $0.2500",
        "",
        "    ── turn 1 · $0.2500 ──",
        "  2 user  2026-01-05 12:00:00 UTC",
        "    Look.",
        "",
        "  3 assistant  12:00:00",
        '    → search(q="a")',
        "  6   ✓ ok · ~3.0 s",
        "      │ done",
        '    → search(q="b")',
        "  5   ✗ error · 1.5 s",
        "      │ broke",
        '    → search(q="c")',
        "      no result",
        "  4 mine · 10 in, 2 out · $0.2500 · total $0.2500",
    ]


def test_a_result_does_not_move_past_an_interrupt(show, emit):
    call = calling("a")
    emit("s", call, es.Interrupt(reason="approval", pending_tool_calls=call.tool_calls))
    assert "awaiting approval" in show()

    emit("s", es.Approval(tool_call_id="a", decision="rejected", by="ops"), es.InterruptCleared(), result("a", "no"))
    assert re.search(
        r"(?s)result at #6.*approval asked for search.*rejected by ops.*resumed.*✗ rejected · search", show()
    )


def test_subagents_are_indented_and_keep_their_own_results(show, emit):
    emit("s", calling("a"), calling("a", agent_id="x1", agent="scout"), result("a", "inner", agent_id="x1"))
    emit("s", result("a", "outer"))

    output = show()
    assert "┆ subagent · scout · x1" in output
    assert output.index("┆   │ inner") < output.index("\n      │ outer")
    assert ("inner" in show(lane="scout"), "outer" in show(lane="x")) == (True, False)
    assert "inner" not in show(lane="main")


def test_running_cost_is_exact_from_any_starting_point(show, emit):
    corrected = usage("1.5")
    emit("s", user(inherited=True), usage("7", inherited=True), user(), corrected, user(), usage(None))
    emit("s", es.UsageCorrection(usage_uuid=corrected.uuid, cost_usd=Decimal("-0.25")), user("summary", synthetic=True))

    def figures(output):
        return re.findall(r"── turn \d|total \S+|not charged", output)

    whole = figures(show())
    assert whole[:4] == ["── turn 1", "not charged", "── turn 2", "total $1.5000"]
    assert whole[4:] == ["── turn 3", "total $1.5000+", "total $1.2500+"]
    for last in range(10):
        assert figures(show(last=last)) == whole[max(0, 8 - last) :]
    assert figures(show(at=6, last=2)) == whole[3:5]


def test_last_counts_what_is_shown_and_reads_no_further(show, store, emit, monkeypatch):
    emit("s", *(user(f"prompt {n}") for n in range(500)), *(es.Custom(name="tick") for _ in range(5)))
    store.close()
    parsed = []
    monkeypatch.setattr("eventsink.storage.reader.parse_line", lambda line: parsed.append(line) or parse_line(line))

    assert re.findall(r"── turn \d+|prompt \d+", show(last=1)) == ["── turn 500", "prompt 499"]
    assert 0 < len(parsed) < 20


def test_full_opens_folds_and_bookkeeping(show, emit):
    emit("s", calling("a"), result("a", "\n".join(f"row {n}." for n in range(50)) + "x" * 1000))
    emit("s", es.StateSaved(key="cursor", internal=True), es.Custom(name="tick"), es.RunningTotal(by_model={}))
    emit("s", es.Custom(name="rating", data=5), es.StateSaved(key="plan", value="mine"))
    hidden = ["row 20.", "x" * 1000, "cursor", "tick", "running_total"]

    assert [part for part in hidden if part in show()] == []
    assert all(part in show() for part in ("row 0.", "41 more lines", "row 49.", "rating: 5", "plan"))
    assert all(part in show(full=True) for part in hidden)


def test_context_is_what_the_model_would_be_sent(cli, show, store, emit):
    summary = user("gist", synthetic=True)
    emit("s", user("old"), assistant("aside", agent_id="x"), summary, es.CompactionBoundary(summary_uuid=summary.uuid))
    emit("s", user("regret"), es.ContextSet(remove=[(6, 6)], reason="rewind"), user("new"))

    def said(**options):
        return re.findall(r"\b(?:old|aside|gist|regret|new)\b", show(as_context=True, **options))

    assert (said(), said(last=1), said(lane="x")) == (["gist", "new"], ["new"], ["aside"])
    assert (said(at=2), said(at=6)) == (["old"], ["gist", "regret"])
    assert re.search(r"(?s)5 ── compaction.*7 ── rewind · drops #6 ──", show())
    lines = log_path(store).read_text().splitlines()
    assert cli("show", "s", "--context", "--json").stdout.splitlines() == [lines[3], lines[7]]
    assert [json.loads(line)["seq"] for line in cli("show", "s", "--at", 3, "--json").stdout.splitlines()] == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--at", 9], "which is 3"), (["--lane", "z"], "main, a (twin), b (twin)"), (["--lane", "twin"], "Several")],
)
def test_a_wrong_choice_names_the_right_ones(cli, emit, arguments, message):
    emit("s", user(agent_id="a", agent="twin"), user(agent_id="b", agent="twin"))

    assert message in cli("show", "s", *arguments, status=2).stderr


PIECES = [*"*_`|#>-[]()\\<&: \t\n\n世a1", "**", "```", "```py\n", "\n|-|-|\n", "|a|b|", "&amp;", "<b>", "    "]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_markdown_keeps_every_character_on_its_line(source):
    lines = highlight(Text(source), 80)

    assert ["".join(line.plain.split()) for line in lines] == ["".join(line.split()) for line in source.split("\n")]


def test_markdown_is_styled_on_a_terminal_and_left_alone_in_a_pipe(cli, on_terminal, emit):
    emit("s", assistant("**bold** `code`\n\n|a|b|\n|-|-|\n|long|2|\n\n```python\ndef f(): pass\n```"))

    styled, piped = on_terminal("show", "s"), cli("show", "s", env={"FORCE_COLOR": "1"}).stdout
    assert all(part in styled for part in ("\x1b[1mbold", "\x1b[36mcode", "mdef\x1b"))
    assert "| a    | b |" in STYLE.sub("", styled)
    assert "\x1b" not in piped
    assert "|long|2|" in piped
    assert set(STYLE.findall(on_terminal("show", "s", NO_COLOR="1"))) <= {f"\x1b[{code}m" for code in range(5)}


@pytest.mark.parametrize("command", [["show", "s"], ["replay", "s"], ["tail", "-n", "50"]])
def test_hostile_text_stays_visible_and_inert(on_terminal, emit, command):
    text = "[a](http://x.example) <b>i</b> [link=y]z[/] 2*3*4 __init__ &lt; \x1b]8;;u\x07\x1b[2J\x9b\r\u202e"
    blocks = [es.Text(text=text), es.Thinking(thinking=text), es.ToolCall(id="c", name=text, arguments={text: text})]
    emit("s", es.SessionStarted(goal=text), assistant([*blocks, es.Image(url=text)], agent_id=text, agent=text))
    emit("s", es.Approval(tool_call_id="c", decision="approved", by=text), result("c", text, agent_id=text))
    emit("s", es.Message(role=text, content=""), es.Interrupt(reason=text), es.Custom(name=text, data=text))
    emit("s", es.Usage(model=text), es.ContextSet(ranges=[], reason=text), es.SessionFinished(status=text))

    output = STYLE.sub("", on_terminal(*command, "--full", COLUMNS="500"))
    assert output.count(text.split("\x1b")[0] + r"\x1b]8;;u\x07\x1b[2J\x9b\r\u202e") >= 14
    assert not set(output) & set("\x1b\x07\x9b\r\u202e")


def test_a_narrow_terminal_wraps_and_loses_nothing(on_terminal, emit):
    text = "- 世界" * 30 + " " + "unbroken" * 20 + "\n\tend"
    emit("s", assistant(text, agent_id="x"), calling("a"), result("a"), usage("1"), es.SessionFinished())

    output = STYLE.sub("", on_terminal("show", "s", COLUMNS="30"))
    assert max(map(cell_len, output.splitlines())) <= 30
    assert "".join(text.split()) in re.sub(r"[\s┆]", "", output)


def test_an_unanswered_call_does_not_hold_the_session_in_memory(store, emit):
    def peak(session_id, count):
        emit(session_id, calling("lost"))
        for _ in range(count):
            emit(session_id, assistant("x" * 1000))
        store.close()
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):  # noqa: PTH123
            tracemalloc.start()
            print_session(store.internals.backend.session(session_id))
            size = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return size

    assert peak("long", 4500) < 1.5 * peak("short", 1500)


def test_a_fixture_is_shown_as_its_session_was(cli, emit, store):
    emit("s", user("Where is my parcel?"))
    store.close()
    cli("export", "s", "--format", "eventsink", "-o", "case.jsonl")
    shown = cli("show", "s").stdout
    cli("rm", "s", "-y")

    assert cli("show", "case.jsonl").stdout == shown
    assert "Where is my parcel?" in shown
