import html
import json
import re
import shlex
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from helpers import log_path, user
from playwright.sync_api import expect
from typer.testing import CliRunner

import eventsink as es
from eventsink.cli import app
from eventsink.index.scope import Days
from eventsink.web import jobs
from eventsink.web.screens import cost, cost_drivers, cost_turns

EVENING = datetime(2026, 1, 31, 14, 50, tzinfo=UTC)  # ten minutes before February in Tokyo
HOSTILE = "=<img src=x onerror=alert(1)>"
ALL = "/cost?range=all&tz=Asia/Tokyo"


@pytest.fixture
def history(store, emit):
    def record(name, minutes, *events):
        emit(name, *(event.replace(ts=EVENING + timedelta(minutes=minutes)) for event in events))

    def spend(model, dollars, **more):
        return es.Usage(model=model, cost_usd=Decimal(dollars), input_tokens=10, **more)

    first = spend("gpt", 1, provider="p", agent="helper")
    record("long", 0, es.SessionStarted(workspace="/src/shop", tags={"tenant": "acme"}), user("Fix the cart"), first)
    record("long", 20, user(HOSTILE), spend("GPT", 2), spend("g*", 4, tags={"tenant": HOSTILE, "a=b": ""}))
    record("long", 30, es.UsageCorrection(usage_uuid=first.uuid, cost_usd=Decimal("0.5"), model="[g]pt"))
    store.fork("long", new_id="fork")
    record("fork", 40, user("Again"), spend("gpt", "8.0000000000000000001"))
    record(
        "bare/one",
        3000,
        es.SessionStarted(program="codex"),
        spend("gpt", 16),
        es.Usage(model="?", provider="q", input_tokens=1),
    )
    record("lost", 50, es.SessionStarted(workspace="/src/Shop"), user("Hello"), es.ModelRequest(model="gpt-4o"))
    store.close()


@pytest.fixture
def command(root):
    def run(line, option):
        _, name, *words = shlex.split(line)
        return CliRunner().invoke(app, ["--root", str(root), name, option, *words]).stdout_bytes

    return run


def find(pattern, text):
    return [html.unescape(each) for each in re.findall(pattern, text, re.DOTALL)]


def total_of(text):
    dollars, requests = find(r'id="total">\s*<data value="(.*?)"', text), find(r'id="requests">(.*?)<', text)
    return Decimal(*dollars), int(*requests)


def rows_of(text):
    """Return the link, which the row for other pages lacks, the dollars and the requests of each row."""
    return [
        (
            next(iter(find(r'data-row href="(.*?)"', row)), None),
            (Decimal(*find(r'<data value="(.*?)"', row)), int(find(r'wide muted">(.*?)<', row)[0])),
        )
        for body in re.findall(r"<tbody>(.*?)</tbody>", text, re.DOTALL)
        for row in body.split("</tr>")[:-1]
    ]


def follow(web, command, href, expected, depth=99):
    """Check a view against the row that led to it, its own rows and its command. Return the responses reached."""
    answer = web.get(href)
    assert answer.status_code == 200, (href, answer.text)
    text, rows = answer.text, rows_of(answer.text)
    assert total_of(text) == expected, href
    assert "<img" not in text
    if "--explain" not in (line := find(r'class="command">(.*?)<', text)[0]):
        printed = json.loads(command(line, "--json"))["total"]
        assert (Decimal(printed["cost_usd"]), printed["requests"]) == expected, line
    if "response=" in href:
        return {href.rpartition("response=")[2]}
    assert tuple(map(sum, zip(*(figures for _, figures in rows), strict=True))) == expected, href
    return {each for row in rows if row[0] and depth for each in follow(web, command, *row, depth - 1)}


WHOLE = Decimal("31.5000000000000000001"), 7


@pytest.mark.also_on_postgres
@pytest.mark.parametrize("by", ["month", "model"])
def test_every_link_down_to_a_response_keeps_the_sum(history, web, command, by):
    assert len(follow(web, command, f"{ALL}&by={by}", WHOLE)) == 7


@pytest.mark.also_on_postgres
def test_every_grouping_leads_to_its_own_responses_and_downloads_as_the_command_prints(history, web, command):
    keys = "week", "window", "provider", "agent", "workspace", "program", "branch", "tag:tenant", "tag:a%3Db"
    for by in *keys, "day,model":
        follow(web, command, f"{ALL}&by={by}", WHOLE, depth=1)
        text = web.get(f"{ALL}&by={by}").text
        [line], [csv] = find(r'class="command">(.*?)<', text), find(r'id="csv" href="(.*?)"', text)
        assert web.get(csv).content == command(line, "--csv") != b""
    assert web.get("/cost/responses.csv?session=long").content == command("eventsink cost --explain long", "--csv")


def test_the_chart_and_the_trail_keep_the_sum(history, web):
    text = web.get(ALL).text
    bars = [total_of(web.get(href).text)[0] for href in find(r'<a href="([^"]*)" aria-label="2026', text)]
    assert bars == [Decimal("1.5"), Decimal("14.0000000000000000001"), 16]
    deep = web.get(f"{ALL}&in=month=2026-02&in=project=shop&in=session=long&turn=2").text
    trail = find(r'href="(.*?)"', re.search(r'class="trail".*?</nav>', deep, re.DOTALL)[0])
    assert [round(total_of(web.get(href).text)[0], 1) for href in trail] == [Decimal("31.5"), 30, 14, 6, 6]


def test_pages_hold_every_group_once_and_each_adds_up(history, web, monkeypatch):
    monkeypatch.setattr(cost, "PAGE_SIZE", 2)
    monkeypatch.setattr(cost_turns, "PAGE_SIZE", 1)
    pages = [web.get(f"{ALL}&by=model&page={page}").text for page in (1, 2, 3)]
    assert [[round(row[1][0], 1) for row in rows_of(text) if row[0]] for text in pages] == [[25, 4], [2, 0.5], [0, 0]]
    assert ['rel="next"' in text for text in pages] == [True, True, False]
    for text in *pages, *(web.get(f"/cost?session=long&{more}").text for more in ("page=2", "turn=2")):
        assert sum(row[1][0] for row in rows_of(text)) == total_of(text)[0]


def test_the_default_ends_with_the_latest_spend_and_a_range_is_compared_with_the_one_before(history, web):
    assert "2026-01-04 to 2026-02-02" in web.get("/cost").text
    text = web.get("/cost?in=month=2026-02&tz=Asia/Tokyo").text
    assert "▲ $28.50" in text
    assert total_of(web.get(*find(r'id="before" href="(.*?)"', text)).text) == (Decimal("1.5"), 1)


@pytest.mark.parametrize(
    ("since", "until", "before"),
    [
        ("2026-03", "2026-03", ("2026-02-01", "2026-02-28")),
        ("2026-01", "2026-03", ("2025-10-01", "2025-12-31")),
        ("2026-03-08", "2026-03-14", ("2026-03-01", "2026-03-07")),
        ("2026-05", None, ("2026-04-01", "2026-04-10")),
        ("today", None, ("2026-05-09", "2026-05-09")),
        (None, "2026-03", None),
        ("0001-01-02", "0001-01-09", None),
    ],
)
def test_the_period_before(since, until, before, monkeypatch):
    monkeypatch.setattr("eventsink.index.scope.now", lambda: datetime(2026, 5, 10, tzinfo=UTC))
    days = Days(since, until, "UTC").period_before()
    assert (days and (days.since, days.until)) == (before and tuple(map(date.fromisoformat, before)))


@pytest.mark.also_on_postgres
def test_marks_are_explained_only_in_the_group_that_has_them(history, web):
    assert "without a price (?: 1)" in web.get(f"{ALL}&in=provider=q").text
    assert "? from q" in web.get(f"{ALL}&in=provider=q").text
    assert "? from q" not in (text := web.get(f"{ALL}&in=provider").text)
    assert "the process ended before the response did" in text
    assert 'id="marks"' not in web.get(f"{ALL}&in=provider=p").text


@pytest.mark.also_on_postgres
def test_the_current_window_leads_to_its_sessions(history, web, emit):
    emit("now", es.SessionStarted(program="codex"), es.Usage(model="m", cost_usd=3))
    assert "Current window of codex" in (text := web.get("/cost?model=other").text)
    assert total_of(web.get(*find(r'href="([^"]*)">Its sessions', text)).text) == (3, 1)


@pytest.mark.parametrize(
    ("query", "status"),
    [
        *((each, 400) for each in ("by=colour", "by=turn", "in=week=9", "in=window=x", "in=day", "in=a=b", "since=x")),
        *((each, 400) for each in ("in=model=a&in=model=b", "session=long&turn=9", "session=long&turn=1&response=x")),
        *((each, 404) for each in ("session=gone", "in=session=gone")),
        *((each, 200) for each in ("page=999999999999999", "in=model=%00", "since=0001-01-01&until=9999-12-30")),
    ],
)
def test_an_odd_address_is_explained(history, web, query, status):
    assert web.get(f"/cost?{query}").status_code == status


def test_a_damaged_session_is_named(history, store, web):
    path = log_path(store, "long")
    path.write_bytes(path.read_bytes().replace(b"Fix the cart", b"Fix the car"))
    for href in ALL, "/cost?session=long":
        assert "could not be read (long)" in web.get(href).text


def test_drivers_show_progress_and_never_count_a_session_deleted_meanwhile(history, store, web, monkeypatch):
    made, go_on, real = threading.Event(), threading.Event(), cost_drivers.cost_drivers

    def slowly(*arguments, **options):
        report = real(*arguments, **options)
        made.set()
        go_on.wait(30)
        return report

    href = "/cost/drivers?range=all&in=model=gpt"
    assert round(total_of(text := web.get(href).text)[0]) == 25
    assert sum(map(Decimal, find(r'<b><data value="(.*?)"', text))) == total_of(text)[0]
    monkeypatch.setattr(cost_drivers, "cost_drivers", slowly)
    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", 0.05)
    while "Finding what the money went on" not in web.request("GET", href).text:
        pass
    assert made.wait(30)
    es.EventStore(store.root).delete("bare/one")
    go_on.set()
    assert round(total_of(web.get(href).text)[0]) == 9


def test_a_person_clicks_from_a_month_to_a_response_while_an_agent_writes(history, tab, emit):
    tab.set_viewport_size({"width": 320, "height": 700})
    tab.goto("/cost?range=all&by=month")
    expect(tab.locator("#total")).to_have_text(re.compile(r"^\$31\.50*\+"))
    emit("more", es.Usage(model="m", cost_usd=100))
    expect(tab.locator("#total")).to_have_text(re.compile(r"^\$131\.50*\+"))
    for words in "2026-02", "2026-02-01", "shop", "Fix the cart", HOSTILE, "g*":
        tab.locator("[data-row]", has_text=re.compile(re.escape(words))).last.click()
        expect(tab.locator(".trail [aria-current]")).to_be_visible()
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    expect(tab.locator("#total")).to_have_text(re.compile(r"^\$4\.0+$"))
    tab.go_back()
    expect(tab.locator("#total")).to_have_text(re.compile(r"^\$6\.0+$"))


def test_the_limits_that_codex_reported_are_shown_with_the_windows(store, web, tmp_path):
    usage = {"total_token_usage": {"input_tokens": 10, "output_tokens": 1, "total_tokens": 11}}
    limits = {"primary": {"used_percent": 42.5, "window_minutes": 300}}
    lines = {
        "session_meta": {"id": "thread", "cwd": "/src/shop"},
        "turn_context": {"model": "gpt-5"},
        "event_msg": {"type": "token_count", "info": usage, "rate_limits": limits},
    }
    entries = ({"timestamp": "2026-03-01T00:00:00.000Z", "type": kind, "payload": each} for kind, each in lines.items())
    (path := tmp_path / "rollout-2026-03-01T00-00-00-thread.jsonl").write_text(
        "".join(json.dumps(each) + "\n" for each in entries)
    )
    CliRunner().invoke(app, ["--root", str(store.root), "import", str(path)])
    assert "Limit of codex for 5 hours: 42.5% used" in web.get("/cost?by=window").text


def test_a_program_that_never_pauses_has_its_current_window_among_the_windows(web, emit):
    emit("busy", *(es.Usage(model="m", ts=datetime.now(UTC) - timedelta(hours=hours)) for hours in range(60, -1, -2)))
    assert ["Current window" in web.get(href).text for href in ("/cost", "/cost?by=window")] == [False, True]
