import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from helpers import calling, log_path
from playwright.sync_api import expect

import eventsink as es
from eventsink.storage.reader import LogReader
from eventsink.web.screens import tools

NOON = datetime(2026, 2, 1, 12, tzinfo=UTC)


@pytest.fixture
def history(store, emit):
    def call(session, minute, tool, seconds, *between, **result):
        at, call_id = NOON + timedelta(minutes=minute), f"c{minute}"
        answer = es.ToolResult(tool_call_id=call_id, content="x", ts=at + timedelta(seconds=seconds), **result)
        emit(session, calling(call_id, name=tool, ts=at), *between, answer)

    call("a", 1, "read", 9)
    call("b", 2, "Read", 1, es.Approval(tool_call_id="c2", decision="approved", by="config"), is_error=True)
    call("a", 3, "re*", 5)
    call("b", 4, "<i>[r]", 2, es.Approval(tool_call_id="c4", decision="rejected", by="<ops>", reason="Too risky"))
    call("a", 5, "read", 3)
    waiting = calling("c6", name="pay", ts=NOON + timedelta(minutes=6))
    emit("b", waiting, es.Interrupt(reason="approval", pending_tool_calls=waiting.tool_calls))
    store.close()


def minutes(answer):
    assert answer.status_code == 200, answer.text
    return [int(each) for each in re.findall(r"<code>c(\d)</code>", answer.text)]


def tool_links(answer):
    found = re.findall(r'data-row href="(.*?)"><bdi>(.*?)</bdi>', answer.text)
    return {html.unescape(name): html.unescape(link) for link, name in found}


@pytest.mark.also_on_postgres
def test_calls_are_filtered_ordered_and_paged(history, web, monkeypatch):
    for query, expected in {
        "view=calls": [6, 5, 4, 3, 2, 1],
        "view=calls&tool=RE*&sort=slowest": [1, 3, 5, 2],
        "view=calls&session=a": [5, 3, 1],
        "session=b&outcome=failed": [2],
        "outcome=awaiting_approval": [6],
        "decided=1": [4],
        "view=calls&since=2026-02-02": [],
        "view=calls&page=999999999999999": [],
    }.items():
        assert minutes(web.get(f"/tools?{query}")) == expected, query
    assert re.search(r"Rejected by .*&lt;ops&gt;.*Too risky", web.get("/tools?decided=1").text)
    for query, status in {"outcome=x": 400, "sort=x": 400, "session=gone": 404}.items():
        assert web.get(f"/tools?{query}").status_code == status, query
    monkeypatch.setattr(tools, "PAGE_SIZE", 4)
    assert minutes(web.get("/tools?view=calls&page=2")) == [2, 1]


@pytest.mark.also_on_postgres
def test_a_tools_link_selects_exactly_that_tool(history, web):
    links = tool_links(web.get("/tools"))

    calls = {name: minutes(web.get(link)) for name, link in links.items()}
    assert calls == {"read": [5, 1], "Read": [2], "re*": [3], "<i>[r]": [4], "pay": [6]}
    firsts = [next(iter(tool_links(web.get(f"/tools?sort={key}")))) for key in ("calls", "rate", "waiting", "name")]
    assert firsts == ["read", "Read", "pay", "<i>[r]"]


@pytest.mark.also_on_postgres
def test_a_call_that_is_still_running_has_failed_on_no_screen(emit, web):
    screens = "/", "/tools", "/tools?view=calls", "/sessions/s", "/download/s"
    emit("s", es.Message(role="user", content="Go"), calling("c1"))

    assert [path for path in screens if 'class="badge bad"' in web.get(path).text] == []
    assert "No session passes" in web.get("/?failures=1").text
    assert [minutes(web.get(f"/tools?outcome={each}")) for each in ("failed", "unanswered")] == [[], [1]]
    assert web.get("/session-scan/s?show=failures").json()["counts"]["1"] == 1

    emit("s", es.ToolResult(tool_call_id="c1", content="No.", is_error=True))

    assert [path for path in screens if 'class="badge bad"' not in web.get(path).text] == []


def test_a_page_reads_only_the_records_of_its_own_calls(history, root, monkeypatch):
    with es.EventStore(root) as store:
        audit, read, record_at = es.ToolAudit(store), [], LogReader.record_at
        audit.report()
        monkeypatch.setattr(LogReader, "record_at", lambda log, at: read.append(log.session.id) or record_at(log, at))

        assert ([call.tool_call_id for call in audit.page(1, 1)], read) == (["c5"], ["a"])
        with pytest.raises(es.InvalidArgumentError):
            audit.page(-1)


def test_a_damaged_session_is_named_and_left_out(history, store, web):
    path = log_path(store, "b")
    path.write_bytes(path.read_bytes().replace(b"risky", b"riskY"))

    answer = web.get("/tools?view=calls")

    assert (minutes(answer), "1 session could not be read" in answer.text) == ([5, 3, 1], True)


def test_a_new_failure_appears_and_leads_to_its_call(emit, tab):
    emit("a", calling("c1"), es.ToolResult(tool_call_id="c1", content="x"))
    tab.set_viewport_size({"width": 320, "height": 600})
    tab.goto("/tools")
    expect(tab.locator("[data-row]")).to_have_text("search")
    emit("a", calling("c2"), es.ToolResult(tool_call_id="c2", content="x", is_error=True))
    tab.locator(".by-tool .badge.bad").click()
    expect(tab.locator("[data-row]")).to_have_text("search c2")
    assert tab.evaluate("document.documentElement.scrollWidth") == 320


def test_clearing_the_filters_of_the_slowest_calls_still_lists_calls(history, web):
    assert minutes(web.get("/tools?sort=slowest")) == minutes(web.get("/tools?view=calls&sort=slowest")) != []
