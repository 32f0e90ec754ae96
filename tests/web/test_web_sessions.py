import re
import threading
from datetime import UTC, datetime, timedelta

import pytest
from helpers import calling, log_path, user
from playwright.sync_api import expect
from web import serving

import eventsink as es
from eventsink.web import jobs
from eventsink.web.screens import sessions

NOON = datetime(2026, 2, 1, 12, tzinfo=UTC)
HOSTILE = "<img src=x onerror=alert(1)> *as typed*"


@pytest.fixture
def history(store, emit):
    def record(name, day, dollars, *events, **details):
        ts = NOON + timedelta(days=day)
        spend = es.Usage(model="m", cost_usd=dollars)
        events = es.SessionStarted(**details), user(name), spend, *events
        emit(name[:20], *(event.replace(ts=ts) for event in events))

    failed = es.ToolResult(tool_call_id="c", content="No.", is_error=True)
    asked = es.Interrupt(reason="approval", pending_tool_calls=calling("c").tool_calls)
    record("Refund it", 0, 1, calling("c"), asked, tags={"tenant": "acme"})
    record("Fix the cart", 1, 9, calling("c"), failed, es.SessionFinished(), workspace="/src/shop", program="codex")
    record(HOSTILE, 2, 3, es.SessionFinished(), workspace="/src/blog", program="gemini")
    store.close()


def names(tab):
    return tab.locator("[data-row]")


def listed(answer):
    return re.findall(r"data-row [^>]*><bdi>(.*?)</bdi>", answer.text)


@pytest.mark.also_on_postgres
def test_the_list_is_filtered_sorted_and_paged(history, web, monkeypatch):
    hostile = "&lt;img src=x onerror=alert(1)&gt; *as typed*"
    for query, expected in {
        "": ["Refund it", hostile, "Fix the cart"],
        "sort=cost": ["Fix the cart", hostile, "Refund it"],
        "project=SH*": ["Fix the cart"],
        "program=gemini&program=codex": [hostile, "Fix the cart"],
        "tag=tenant%3Dacme": ["Refund it"],
        "status=waiting": ["Refund it"],
        "status=completed&failures=1": ["Fix the cart"],
        "since=2026-02-02&until=2026-02-02": ["Fix the cart"],
        "since=2026-02-02&until=2026-02-02&tz=Pacific/Kiritimati": ["Refund it"],
        "page=999999999999999": [],
    }.items():
        assert listed(web.get(f"/?{query}")) == expected, query
    monkeypatch.setattr(sessions, "PAGE_SIZE", 2)
    first, second = web.get("/?sort=cost"), web.get("/?sort=cost&page=2")
    assert ('href="/?sort=cost&amp;page=2"' in first.text, 'rel="next"' in second.text) == (True, False)
    assert listed(second) == ["Refund it"]


def test_a_run_that_ended_as_paused_is_waiting_too(history, web, emit):
    emit("Refund it", es.SessionFinished(status="paused"))

    assert listed(web.get("/?status=waiting")) == ["Refund it"]


@pytest.mark.parametrize("query", ["since=soon", "tz=Mars", "page=-1", "sort=name", "tag=acme"])
def test_a_bad_filter_is_explained(web, query):
    answer = web.get(f"/?{query}")

    assert (answer.status_code, query.partition("=")[2] in answer.text) == (400, True)


def test_a_person_filters_by_clicking_and_by_keys_and_goes_back(history, tab):
    tab.goto("/")
    expect(names(tab)).to_have_text(["Refund it", HOSTILE, "Fix the cart"])
    expect(tab.locator("tr.waiting")).to_contain_text("waiting for approval")
    expect(tab.locator("tbody tr").last).to_contain_text(re.compile(r"1 failed\s+\$9.0000\s+2026-02-02 21:00"))

    tab.get_by_role("link", name="shop").click()
    expect(names(tab)).to_have_text(["Fix the cart"])
    tab.get_by_label("Status").select_option("waiting")
    expect(tab).to_have_url("/?project=shop&status=waiting")
    tab.go_back()
    expect(tab.get_by_label("Status")).to_have_value("")
    tab.keyboard.press("j")
    expect(names(tab)).to_be_focused()
    tab.keyboard.press("t")
    tab.reload()
    expect(tab.locator("html")).to_have_attribute("data-theme", "dark")
    tab.set_viewport_size({"width": 320, "height": 600})
    assert tab.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.also_on_postgres
def test_the_list_follows_an_agent_from_an_empty_store_to_its_deletion(tab, emit, store):
    tab.goto("/")
    expect(tab.locator("h1")).to_have_text("No sessions yet")

    emit("chat", user("Refund it"))
    expect(tab.locator("tr.running")).to_contain_text("Refund it")
    tab.keyboard.press("j")
    emit("chat", calling("c"), es.Interrupt(reason="approval", pending_tool_calls=calling("c").tool_calls))
    expect(tab.locator("tr.waiting")).to_be_visible()
    expect(names(tab)).to_be_focused()
    store.delete("chat")
    expect(tab.locator("h1")).to_have_text("No sessions yet")


def test_a_new_browser_gives_its_zone_and_is_told_when_the_server_is_lost(history, browser, root):
    with browser.new_context(timezone_id="America/Lima") as context:
        with serving(root) as server:
            page = context.new_page()
            page.goto(server.address, wait_until="commit")
            expect(page.locator("thead")).to_contain_text("Updated (America/Lima)")
            expect(page).to_have_url(f"{server.origin}/")
        expect(page.locator("#site-notice")).to_contain_text("The server does not answer")


@pytest.mark.files
def test_a_damaged_session_is_named(history, web, store):
    path = log_path(store, "Fix the cart")
    path.write_bytes(path.read_bytes().replace(b"No.", b"So."))

    assert re.search(r"1 session could not be read.*Fix the cart", web.get("/").text, re.DOTALL)


def test_long_reading_shows_its_progress_and_then_the_screen(history, tab, server, monkeypatch):
    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", 0.3)
    may_finish = threading.Event()
    server.site.jobs.start("Reading tool calls", lambda progress: (progress(1, 4), may_finish.wait(60)))

    tab.goto("/?failures=1", wait_until="commit")
    expect(tab.locator("progress")).to_have_attribute("value", "0.250")
    may_finish.set()
    expect(names(tab)).to_have_text(["Fix the cart"])
