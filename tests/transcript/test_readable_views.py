"""Every view gives the person's words, sets noise aside, and keeps approvals and compactions in their order."""

import re
from datetime import UTC, datetime
from html import unescape
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from helpers import assistant, user

import eventsink as es
from eventsink.render.pages.turns import draw_turn
from eventsink.render.text import title_of
from eventsink.transcript.reading import open_transcript

CALL = es.ToolCall(id="c1", name="deploy")
NOISE = "<turn-context>\n<current-time>noon</current-time>\n</turn-context>"
LONG = "The user opened the file /srv/app/" + "deep/" * 50
NOON = datetime(2026, 3, 1, 20, tzinfo=UTC)


@pytest.fixture
def views(store, cli):
    def draw():
        for format in ("markdown", "html"):
            es.export_session(store, "s", format, format, overwrite=True)
        page = Path("html").read_text().partition("<main")[2].partition("</main>")[0]
        return cli("show", "s").stdout, Path("markdown").read_text(), unescape(page)

    return draw


@pytest.mark.parametrize(
    ("prompts", "title"),
    [
        (["Fix <b>this</b>"], "Fix <b>this</b>"),
        (["<my-tag>is mine</my-tag>"], "<my-tag>is mine</my-tag>"),
        (["<command-message>init is running</command-message>\n<command-name>/init</command-name>"], "/init"),
        ([f"<command-name>/review</command-name>\n<command-args>the {'x' * 300}</command-args>"], "/review the"),
        (["<bash-input>ls -l</bash-input>"], "!ls -l"),
        (["<ide_opened_file>The user opened a.py</ide_opened_file>\nWhy is it slow?"], "Why is it slow?"),
        ([f"<ide_opened_file>{LONG}</ide_opened_file>\nWhy?", "Now fix it"], "Now fix it"),
        (["# Context from my IDE setup:\n\n## Active file: a.py\n\n## My request for Codex:\nTidy up"], "Tidy up"),
        ([f"# Context from my IDE setup:\n{LONG}"], ""),
        (["<environment_context>\n<cwd>/srv</cwd>\n</environment_context>", "Hello"], "Hello"),
    ],
)
def test_a_title_has_the_persons_words_and_the_meta_keeps_its_name(store, emit, prompts, title):
    emit("s", *map(user, prompts))
    meta = store.session("s").meta

    assert (title_of(meta), meta.name) == (title, prompts[0][:60])


def test_a_documents_title_has_words_that_the_meta_cut_off(emit, views):
    emit("s", user(f"# Context from my IDE setup:\n{LONG}\n## My request for Codex:\nTidy up"))

    assert views()[1].startswith("# Tidy up\n")
    assert "<title>Tidy up</title>" in Path("html").read_text()


def test_noise_is_set_aside_and_not_lost(emit, views, cli):
    emit("s", user(), user(NOISE, synthetic=True), es.Message(role="developer", content="Rules\nBe brief"), assistant())

    terminal, markdown, page = views()

    assert "from the runtime · turn-context (--full)" in terminal
    assert "noon" not in terminal
    assert "noon" in cli("show", "s", "--full").stdout
    assert re.search(r"(?m)^> .*noon", markdown)
    assert re.search(r'(?s)noise unit"><summary><b>2 messages from the runtime.*turn-context, Rules.*noon', page)


@pytest.mark.parametrize("decision", ["approved", "rejected"])
def test_an_approval_comes_before_the_result_and_is_no_failure(emit, views, decision):
    emit("s", user(), assistant([CALL]), es.Interrupt(reason="approval", pending_tool_calls=[CALL]))
    emit("s", es.Approval(tool_call_id="c1", decision=decision, by="ops"), es.InterruptCleared())
    emit("s", es.ToolResult(tool_call_id="c1", content="the outcome"), user())

    for view in views():
        assert re.search(f"(?si)approval asked for deploy.*{decision} by ops.*resumed.*the outcome", view)
        assert re.search(f"deploy {decision} by ops|{decision} by ops · deploy", view)
        assert not re.search("(?i)failed|interrupt", view)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("text", ["The gist", "<snapshot>\nThe gist</snapshot>"])
def test_a_compaction_is_followed_by_its_summary_once(emit, views, cli, order, text):
    pair = [user(text, synthetic=True, uuid="summary"), es.CompactionBoundary(summary_uuid="summary")]
    emit("s", user(), assistant(), *pair[::order], assistant("Later"))

    for view in views():
        assert re.search("(?s)compact.*(?i:summary).*The gist.*Later", view)
        assert view.count("The gist") == 1
    assert cli("tail", "s").stdout.count("The gist") == 1


def test_an_older_claude_codes_summary_is_known_by_its_link_to_the_compaction(emit, views):
    emit("s", user(), es.CompactionBoundary(uuid="cut", native_format="claude-code"))
    emit("s", user("The gist", synthetic=True, parent_uuid="cut"))

    for view in views():
        assert re.search("(?s)compact.*(?i:summary).*The gist", view)
        assert "the runtime" not in view


def test_the_terminal_gives_each_turns_cost_with_its_late_charges(emit, cli):
    emit("s", user(), first := assistant(), es.Usage(model="m", cost_usd="0.1", message_uuid=first.uuid))
    emit("s", user(), second := assistant(), es.Usage(model="m", cost_usd="0.4", message_uuid=second.uuid))
    emit("s", es.Usage(model="m", cost_usd="0.2", message_uuid=first.uuid))

    for command in (["show", "s"], ["replay", "s", "--max-pause", "0"]):
        assert re.findall(r"── turn \d · (\S+)", cli(*command).stdout) == ["$0.3000", "$0.4000"]
    assert re.findall(r"── turn \d · (\S+)", cli("show", "s", "--last", "4").stdout) == ["$0.4000"]
    assert re.findall(r"turn (\$\S+) · total", cli("tail", "s").stdout) == ["$0.1000", "$0.4000"]


@pytest.mark.parametrize("command", ["show", "replay", "tail"])
def test_times_are_in_the_zone_that_is_asked_for(emit, cli, command):
    emit("s", user(ts=NOON))

    assert "2026-03-01 20:00:00 UTC" in cli(command, "s").stdout
    assert "2026-03-02 05:00:00 Asia/Tokyo" in cli(command, "s", "--tz", "Asia/Tokyo").stdout


def test_a_turn_is_drawn_by_itself_in_any_zone(store, emit):
    emit("s", user("one"), user("two", ts=NOON))

    with open_transcript(store.internals.backend.session("s")) as transcript:
        html = "".join(draw_turn(transcript.turns[-1], ZoneInfo("Asia/Tokyo")))

    assert re.fullmatch(r'(?s)<section [^>]*id="turn-2".*2026-03-02 05:00.*>two<.*05:00:00.*</section>\n', html)
