"""Every way of reading a transcript, and every view of it, gives the same answers."""

import os
import re
from collections import defaultdict
from dataclasses import astuple
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import assistant, calling, log_path, user
from random_sessions import random_events

import eventsink as es
from eventsink.billing.totals import CostTotals
from eventsink.cli.show import print_session
from eventsink.render.notes import describe_item
from eventsink.storage.tracker import Tracker
from eventsink.transcript.items import CallItem, MessageItem, SubagentItem
from eventsink.transcript.model import TranscriptModel
from eventsink.transcript.reading import open_transcript


@pytest.fixture
def session(store):
    return store.internals.backend.session("s")


@pytest.fixture
def views(store, session, capsys):
    def draw(**options):
        print_session(session, **options)
        for format in ("markdown", "html"):
            es.export_session(store, "s", format, format, overwrite=True)
        return capsys.readouterr().out, Path("markdown").read_text(), Path("html").read_text()

    return draw


def plain(item):
    """Return all that a view can learn from an item, as values that can be compared."""
    if isinstance(item, MessageItem):
        return item.message, item.cost, item.dropped, [plain(call) for call in item.calls]
    if isinstance(item, CallItem):
        return astuple(item.run), item.arguments, item.result, [plain(each) for each in item.steps + item.subagents]
    if isinstance(item, SubagentItem):
        return item.agent_id, item.name, item.cost, [plain(each) for each in item.items]
    return item.seq, describe_item(item), getattr(item, "summary", None) and plain(item.summary)


def plain_turns(turns):
    return [(t.number, t.cost, t.context_sizes, list(t.spans()), [plain(item) for item in t.items]) for t in turns]


def whole(session):
    with open_transcript(session) as transcript:
        return plain_turns(transcript.turns)


@pytest.mark.parametrize("seed", range(60))
def test_the_turns_add_up_to_the_cost_of_the_session(store, session, emit, seed):
    emit("s", *random_events(seed))
    total = CostTotals()

    for turn in whole(session):
        total.add(turn[1])
    assert total == store.session("s").meta.cost


@pytest.mark.parametrize("seed", range(12))
def test_a_transcript_that_grows_in_place_equals_one_that_is_read_at_once(session, emit, seed):
    tracker = Tracker(TranscriptModel("s"))
    for number, event in enumerate(random_events(seed)):
        emit("s", event)
        turns = tracker.refresh(session).turns()
        if number % 8 == 0:
            assert plain_turns(turns) == whole(session)
    assert plain_turns(turns) == whole(session)


@pytest.mark.parametrize("seed", range(4))
def test_text_that_is_read_again_from_the_log_gives_the_same_views(emit, views, monkeypatch, seed):
    emit("s", *random_events(seed))
    kept = views()
    monkeypatch.setattr("eventsink.transcript.reading._MAX_KEPT_RECORDS", 0)

    assert views() == kept


def terminal_costs(text):
    costs, turn = defaultdict(Decimal), 0
    for line in text.splitlines():
        if heading := re.search(r"── turn (\d+)", line):
            turn = int(heading[1])
        elif charge := re.search(r"\$([\d.]+)(?: · charged to turn (\d+))? · total", line):
            costs[int(charge[2] or turn)] += Decimal(charge[1])
    return dict(costs)


def markdown_costs(text):
    return {int(n): Decimal(cost) for n, cost in re.findall(r"(?m)^## Turn (\d+)\n\n.*\$([\d.]+)$", text)}


def page_costs(text):
    headers = re.findall(r'(?s)<section class="turn unit" id="turn-(\d+)"(.*?)</header>', text)
    return {int(n): Decimal(cost[1]) for n, header in headers if (cost := re.search(r'value="([\d.]+)"', header))}


def terminal_outcomes(text):
    """Return the outcome of each call that a message made, by its tool. `random_events` gives each its own."""
    results = dict(re.findall(r"(?m)^ *(\d+) [ ┆]*[✓✗] (\w+)", text))
    outcomes = {}
    for tool, after in re.findall(r"(?s)→ (tool\d+)(.*?)(?=→|\Z)", text):
        lack = r"result at #(\d+)|(rejected), no result|(awaiting approval)|(no result)"
        beside = re.match(rf"(?s).*?(?:[✓✗] (\w+)[^\n]*(?:\n[ ┆]*result at #(\d+))?|{lack})", after)
        seq = beside[2] or beside[3]
        outcomes[tool] = results[seq] if seq else next(filter(None, beside.groups())).replace("no result", "unanswered")
    return outcomes


@pytest.mark.parametrize("seed", range(40))
def test_the_views_agree_on_each_turns_cost_and_each_calls_outcome(store, emit, views, seed):
    emit("s", *random_events(seed))

    terminal, markdown, page = views()

    assert terminal_costs(terminal) == markdown_costs(markdown) == page_costs(page)
    headed = {int(n): Decimal(cost) for n, cost in re.findall(r"── turn (\d+) · \$([\d.]+)", terminal)}
    assert headed == {turn: cost for turn, cost in page_costs(page).items() if turn}
    assert sum(page_costs(page).values()) == store.session("s").meta.cost.cost_usd
    audited = {call.tool: call.outcome.replace("_", " ") for call in es.ToolAudit(store).calls()}
    made = {tool: outcome for tool, outcome in audited.items() if re.fullmatch(r"tool\d+", tool)}
    on_page = re.findall(
        r'data-tool="(tool\d+)"[^>]*><summary>.*?(?:label="(ok)">✓|>([a-z ]+))</span> ?</span></s', page
    )
    assert {tool: ok or other for tool, ok, other in on_page} == made
    assert dict(re.findall(r"#### Tool `(tool\d+)` · \**([a-z]+(?: approval)?)", markdown)) == made
    assert {tool: outcome for tool, outcome in terminal_outcomes(terminal).items() if tool in made} == made


@pytest.mark.parametrize("last", [None, 1])
def test_a_rejection_that_is_stored_before_its_call_counts_in_every_view(store, emit, views, cli, last):
    emit("s", user(), es.Approval(tool_call_id="c", decision="rejected"), calling("c"))
    emit("s", es.ToolResult(tool_call_id="c", content="refused"))

    terminal, markdown, page = views(last=last)

    assert ["✗ rejected" in terminal, "**rejected**" in markdown, ">rejected</span>" in page] == [True] * 3
    assert [call.outcome for call in es.ToolAudit(store).calls()] == ["rejected"]
    assert "✗ rejected" in cli(*(["tail", "-n", last] if last else ["replay", "s"])).stdout


def test_an_applications_state_is_shown_in_every_view_and_an_adapters_in_none(emit, views):
    emit("s", user(), es.StateSaved(namespace="myapp", key="basket"), es.StateDeleted(namespace="myapp", key="coupon"))
    emit("s", es.StateSaved(key="flagged", internal=True), es.StateSaved(namespace="chat", key="unflagged"))

    for view in views():
        assert [key in view for key in ("basket", "coupon", "flagged")] == [True, True, False]


def test_a_subagents_late_usage_is_charged_to_the_turn_of_its_message_in_every_view(emit, views, monkeypatch):
    emit("s", user(), calling("task"), assistant(uuid="inner", agent_id="task"), user("next"), assistant())
    emit("s", es.Usage(model="m", cost_usd="0.5", message_uuid="inner", agent_id="task"))

    terminal, markdown, page = views()

    assert terminal_costs(terminal) == markdown_costs(markdown) == page_costs(page) == {1: Decimal("0.5")}
    assert "charged to turn 1" in views(last=1)[0]
    monkeypatch.setattr("eventsink.transcript.excerpt._MAX_LEAD_IN", 2)
    assert "charged to its message's turn" in views(last=1)[0]


def test_a_usage_that_is_stored_before_the_prompt_is_charged_to_the_turn_of_its_message(emit, views):
    emit("s", user(), es.Usage(model="m", cost_usd="0.5", message_uuid="reply"), user(), assistant(uuid="reply"))

    terminal, markdown, page = views()

    assert terminal_costs(terminal) == markdown_costs(markdown) == page_costs(page) == {2: Decimal("0.5")}


@pytest.mark.parametrize("command", [["show", "s"], ["show", "s", "-n", 1], ["tail", "s"], ["replay", "s"]])
def test_a_view_warns_of_a_lost_tail_and_goes_on(store, emit, cli, command):
    emit("s", user("kept"))
    emit("s", user("lost"))
    store.close()
    log_path(store).write_bytes(b"".join(log_path(store).read_bytes().splitlines(keepends=True)[:-1]))

    done = cli(*command)

    assert "kept" in done.stdout
    assert "records may be missing" in done.stderr


def test_show_prints_what_stands_before_damage(store, emit, cli):
    for word in ("before", "spoilt", "after"):
        emit("s", user(word))
    store.close()
    stat = log_path(store).stat()
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"spoilt", b"forged"))
    os.utime(log_path(store), ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as when a disk goes bad

    done = cli("show", "s", status=1)

    assert ("before" in done.stdout, "after" in done.stdout, "line 3" in done.stderr) == (True, False, True)


def test_an_export_that_fails_halfway_leaves_the_old_file_and_no_other(store, emit, monkeypatch):
    emit("s", user("x" * 100_000), assistant())
    Path("out").mkdir()
    Path("out/s.md").write_text("old")
    monkeypatch.setattr("eventsink.render.markdown.rewritten", lambda text: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        es.export_session(store, "s", "markdown", "out", overwrite=True)

    assert [path.read_text() for path in Path("out").iterdir()] == ["old"]
