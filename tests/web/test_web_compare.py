import re

import pytest
from helpers import assistant, user
from playwright.sync_api import expect

import eventsink as es
from eventsink.web.screens import compare


@pytest.fixture
def pair(emit):
    def record(name, answer, dollars, *more, **details):
        turns = user("Hello"), assistant("Hi"), user("Total?"), assistant(answer), es.Usage(model="m", cost_usd=dollars)
        emit(name, es.SessionStarted(workspace="/src/shop", **details), *turns, *more)

    record("a", "It is <b>12</b> now", 1)
    record("b", "It is <b>97</b> now", 3, user("Thanks"), parent_session_id="a")
    record("c", "It is <b>5</b> now", 1)


@pytest.mark.also_on_postgres
def test_differences_are_marked_paged_and_can_be_ignored(pair, web, monkeypatch):
    page = web.get("/compare?a=a&b=b").text

    assert re.findall(r"&lt;b&gt;<mark>(.*?)</mark>&lt;/b&gt;", page) == ["12", "97"]
    assert [
        words for words in ("first part in turn 2", "2 differences", "+$2.00", "only in B") if words not in page
    ] == []
    assert re.findall(r'id="step-(\d)"', web.get("/compare?a=a&b=b&show=differences").text) == ["3", "4"]
    assert "behaved alike" in web.get("/compare?a=a&b=c&ignore=numbers").text
    assert "behaved alike" not in web.get("/compare?a=a&b=c&ignore=times&ignore=ids").text
    monkeypatch.setattr(compare, "PAGE_SIZE", 2)
    assert 'page=2#step-3">Go to the next difference' in web.get("/compare?a=a&b=b").text
    assert re.findall(r'id="step-(\d)"', web.get("/compare?a=a&b=b&page=2").text) == ["2", "3"]


@pytest.mark.also_on_postgres
def test_one_session_is_offered_its_relatives_and_then_its_project(pair, emit, web):
    emit("elsewhere", es.SessionStarted(workspace="/src/blog"), user())

    def offered(name):
        return re.findall(r"<h2>(.*?)</h2>.*?b=(\w+)", web.get(f"/compare?a={name}").text, re.DOTALL)

    assert offered("a") == [("Its forks and reruns", "b"), ("Recent sessions of shop", "c")]
    assert offered("b") == [("Its parent", "a"), ("Recent sessions of shop", "c")]
    assert ("elsewhere" in web.get("/compare?a=a").text, "elsewhere" in web.get("/compare").text) == (False, True)


def test_what_cannot_be_compared_is_explained(pair, emit, web):
    emit("spend", es.Usage(model="m", cost_usd=1))
    for query, status, words in [
        ("b=gone", 404, "gone"),
        ("b=spend", 400, "only its usage"),
        ("b=b&ignore=(a*)*", 400, "times"),
    ]:
        answer = web.get(f"/compare?a=a&{query}")
        assert (answer.status_code, words in answer.text) == (status, True)


def test_a_changed_instruction_is_shown_once_and_long_text_is_cut(emit, web):
    for name in "ab":
        for _ in range(3):
            request = es.ModelRequest(model="m", instructions=f"Be {name}.")
            emit(name, user(), request, assistant(f"{name * 9000}\n" * 50))

    page = web.get("/compare?a=a&b=b").text

    assert (page.count("Be <mark>"), "and 38 more lines" in page, len(page) < 60_000) == (2, True, True)


def test_the_sides_stack_on_a_phone_and_swap(pair, tab):
    tab.set_viewport_size({"width": 320, "height": 600})
    tab.goto("/compare?a=a")
    tab.get_by_label("Session id").fill("b")
    tab.keyboard.press("Enter")
    tab.get_by_text("Swap").click()
    expect(tab.locator("mark")).to_have_text(["97", "12"])
    upper, lower = (tab.locator(f"#step-3 .side-{side}").bounding_box() for side in "ab")
    assert (upper["x"], tab.evaluate("document.documentElement.scrollWidth")) == (lower["x"], 320)
