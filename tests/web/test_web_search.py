import re
import threading

import pytest
from helpers import assistant, calling, user
from playwright.sync_api import expect

import eventsink as es
from eventsink.index.search.indexed import TantivyIndex
from eventsink.web import jobs
from eventsink.web.screens import search


def opened(answer):
    assert answer.status_code == 200, answer.text
    return re.findall(r'data-row href="/sessions/(.*?)\?at=(\d+)#', answer.text)


def editing(path):
    call = es.ToolCall(id="e", name="Write", arguments={"file_path": path, "content": "x"})
    return assistant([call]), es.ToolResult(tool_call_id="e", content="Done.")


@pytest.mark.also_on_postgres
def test_hits_are_filtered_marked_and_shown_as_text(emit, web):
    result = es.ToolResult(tool_call_id="c", tool_name="search", content="refund sent")
    emit("a", es.SessionStarted(workspace="/src/shop"), user("<b>refund</b> it"), calling("c"), result)
    emit("b", es.SessionStarted(program="codex"), assistant("Refunded."))
    for query, expected in {
        "q=refund": ["a", "a"],
        "q=refund&prefix=1": ["a", "a", "b"],
        "q=refund&prefix=1&program=codex": ["b"],
        "q=refund&prefix=1&session=b": ["b"],
        "q=refund&role=user&project=shop": ["a"],
        "q=refund&type=tool_result": ["a"],
        "q=refund&tool=SEA*": ["a"],
        "q=refund&until=2001-01-01": [],
        "q=%22%00": [],
        "": [],
    }.items():
        assert sorted(each for each, _ in opened(web.get(f"/search?{query}"))) == expected, query
    assert "&lt;b&gt;<mark>refund</mark>&lt;/b&gt; it" in web.get("/search?q=refund").text
    for query, status in {"type=x": 400, "page=41": 400, "in=x": 400, "session=gone": 404}.items():
        assert web.get(f"/search?q=refund&{query}").status_code == status, query


@pytest.mark.also_on_postgres
@pytest.mark.parametrize("prefix", ["", "1"])
def test_pages_hold_each_of_many_equal_hits_once(emit, web, monkeypatch, prefix):
    monkeypatch.setattr(search, "PAGE_SIZE", 4)
    for name in "abc":
        emit(name, *(user("the same words") for _ in range(5)))

    searches, run = [], es.EventStore.search
    monkeypatch.setattr(es.EventStore, "search", lambda *args, **named: searches.append(1) or run(*args, **named))
    monkeypatch.setattr(search, "QUICK_SECONDS", 600)

    hits = [hit for page in range(1, 5) for hit in opened(web.get(f"/search?q=same&prefix={prefix}&page={page}"))]

    assert (len(hits), len(set(hits)), len(searches)) == (15, 15, 4)


@pytest.mark.also_on_postgres
def test_a_file_is_never_looked_for_from_the_servers_folder(emit, web, tmp_path, monkeypatch):
    (tmp_path / "link.py").symlink_to("/src/shop/cart.py")
    monkeypatch.chdir(tmp_path)
    emit("a", *editing("/src/shop/cart.py"))
    for path, count in {"cart.py": 1, "./shop/cart.py": 1, "~/shop/": 1, "/src/*/*.py": 1, "/cart.py": 0}.items():
        assert len(opened(web.get("/search", params={"in": "edits", "q": path}))) == count, path
    for path in ("link.py", str(tmp_path / "link.py"), ""):
        assert opened(web.get("/search", params={"in": "edits", "q": path})) == []


def test_slow_indexing_shows_progress_and_a_later_search_needs_no_job(emit, web, monkeypatch):
    emit("a", user("refund"))
    emit("b", user("refund"))
    web.get("/")
    may_go, jobs_run, catch_up = threading.Event(), [], TantivyIndex.catch_up

    def slowly(index, progress):
        jobs_run.append(may_go.wait(30))
        return catch_up(index, progress)

    monkeypatch.setattr(TantivyIndex, "catch_up", slowly)
    with monkeypatch.context() as hurried:
        hurried.setattr(search, "QUICK_SECONDS", 0)
        hurried.setattr(jobs, "PATIENCE_SECONDS", 0.3)
        while "Indexing for search" not in (answer := web.request("GET", "/search?q=refund")).text:
            assert answer.status_code == 202
    may_go.set()
    assert len(opened(web.get("/search?q=refund"))) == 2
    emit("c", user("refund"))
    assert (len(opened(web.get("/search?q=refund"))), jobs_run) == (3, [True])


def test_no_hits_leads_to_the_beginnings_of_words(emit, tab):
    emit("a", user("It was refunded."))
    tab.set_viewport_size({"width": 320, "height": 600})
    tab.goto("/search")
    tab.get_by_label("Words", exact=True).fill("refun")
    tab.keyboard.press("Enter")
    tab.get_by_text("Match the beginnings of words").click()
    expect(tab.locator("mark")).to_have_text("refunded")
    assert tab.evaluate("document.documentElement.scrollWidth") == 320
