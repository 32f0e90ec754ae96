"""What a reader does on a long transcript page, in Chromium and in Firefox. Each browser loads it once or twice."""

import pytest
from firefox import firefox_page
from helpers import assistant, eventually, user

import eventsink as es

TYPED = "rm *.py and a*b\n  keep __init__.py\n# not a heading"
SETTLED = """async () => {
    for (let still = 0, last; still < 8; last = scrollY) {
        await new Promise(requestAnimationFrame);
        still = scrollY === last ? still + 1 : 0;
    }
}"""


def events():
    for turn in range(1, 81):
        call = es.ToolCall(
            id=f"c{turn}", name="delegate" if turn == 30 else "run", arguments={"command": f"job {turn}"}
        )
        yield user(TYPED if turn == 2 else f"Prompt {turn}")
        yield assistant("\n\n".join(["Some words."] * (turn % 7 * 6 + 1)))
        yield assistant([call])
        if turn == 30:
            yield assistant("Looking.", agent_id="a", agent="scout")
        if turn == 40:
            yield es.Interrupt(reason="approval", pending_tool_calls=[call])
            yield es.Approval(tool_call_id=call.id, decision="approved", by="user")
            yield es.InterruptCleared()
        yield es.ToolResult(tool_call_id=call.id, content="needle" if turn % 25 == 0 else "done", is_error=turn == 60)
        yield from (assistant("\n\n".join(["Finished."] * 9)) for _ in range(30 if turn == 79 else 1))
        yield es.Usage(model="m", input_tokens=9, cost_usd="0.1")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def loaded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    store = es.EventStore(folder / "root")
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", *events())
    es.export_session(store, "s", "html", folder / "page.html")
    store.close()
    is_firefox, errors = request.param == "firefox", []
    with firefox_page(folder / "profile") if is_firefox else request.getfixturevalue("browser").new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((folder / "page.html").as_uri())
        yield page
    assert errors == []


@pytest.fixture
def page(loaded):
    loaded.set_viewport_size({"width": 1200, "height": 700})
    loaded.keyboard.press("Escape")
    return loaded


def top_of(page, selector):
    page.evaluate(SETTLED)
    return page.evaluate("selector => document.querySelector(selector).getBoundingClientRect().top", selector)


def texts(page, selector):
    """Return the text of each element that is not hidden."""
    read = "s => [...document.querySelectorAll(s)].filter(e => e.checkVisibility()).map(e => e.textContent)"
    return page.evaluate(read, selector)


def find(page, query, outcome):
    page.keyboard.type(f"/{query}")
    eventually(lambda: texts(page, "#found") == [outcome])


def go_to_turn(page, number):
    page.click(f"nav [href='#turn-{number}']")
    return top_of(page, f"#turn-{number}")


def test_end_reaches_the_end_at_once(page):
    page.keyboard.press("End")

    assert top_of(page, ".layout > footer") < 700


def test_a_prompt_is_shown_and_found_as_typed(page):
    find(page, "__init__.py", "1 of 1")

    page.evaluate(SETTLED)
    assert page.evaluate("() => document.querySelector('#turn-2 .prompt .said').innerText") == TYPED


def test_n_and_enter_go_on_after_enter(page):
    find(page, "needle", "1 of 3")

    for key, position in (("Enter", 2), ("n", 3), ("Shift+N", 2), ("Enter", 3), ("Shift+Enter", 2)):
        page.keyboard.press(key)
        assert texts(page, "#found") == [f"{position} of 3"]


def test_find_says_what_the_filter_hides(page):
    page.select_option("#filter", "prompts")
    find(page, "needle", "None shown")

    assert texts(page, "#filtered-out") == ["The filter hides 3 matches. Show all"]
    page.click("#filtered-out")
    assert texts(page, "#found, #filtered-out") == ["1 of 3"]


def test_changing_the_filter_keeps_the_place(page):
    top = go_to_turn(page, 45)

    page.select_option("#filter", "prompts")
    assert top_of(page, "#turn-45") == pytest.approx(top, abs=3)
    page.select_option("#filter", "subagents")  # nothing of this turn is left
    page.evaluate(SETTLED)
    page.select_option("#filter", "all")
    assert top_of(page, "#turn-45") == pytest.approx(top, abs=3)


def test_the_subagents_filter_keeps_the_call_that_started_one(page):
    page.select_option("#filter", "subagents")

    assert texts(page, ".call > summary > b") == ["delegate"]


def test_clicking_a_turn_always_goes_there(page):
    assert 0 < go_to_turn(page, 20) < 100
    page.select_option("#filter", "failures")
    assert 0 < go_to_turn(page, 20) < 100  # the address is the same, and the filter hid the turn
    assert go_to_turn(page, 80) < 700
    assert texts(page, "nav [aria-current] .prompt") == ["Prompt 80"]


def test_the_failed_badge_leads_to_the_failures_and_an_approval_is_none(page):
    page.click(".figures a.badge")

    assert 0 < top_of(page, ".call.failed") < 700
    assert texts(page, ".turn h2") == ["Turn 60"]


def test_the_cost_bars_have_turn_numbers(page):
    assert texts(page, "#costs text") == [str(number) for number in range(10, 81, 10)]


def test_the_find_box_is_usable_at_320_px(page):
    page.set_viewport_size({"width": 320, "height": 600})
    widths = "() => [document.getElementById('find').offsetWidth, document.documentElement.scrollWidth]"

    empty = page.evaluate(widths)
    find(page, "needle", "1 of 3")

    for box, whole in (empty, page.evaluate(widths)):
        assert 180 < box < whole <= 320


def test_a_turn_that_is_added_later_is_filtered_and_found(page):
    find(page, "prompt 80", "1 of 1")
    page.select_option("#filter", "prompts")

    page.evaluate("""() => {
        const last = document.getElementById("turn-80");
        const copy = last.outerHTML.replaceAll("turn-80", "turn-81").replace(/[a-z-]*kept/g, "");
        last.insertAdjacentHTML("afterend", copy);
    }""")

    assert texts(page, "#found, #turn-81 .said") == ["1 of 2", "Prompt 80"]
    page.evaluate("() => document.getElementById('turn-81').remove()")


def test_the_theme_survives_a_reload(page):
    page.keyboard.press("t")
    page.reload()

    assert page.evaluate("() => getComputedStyle(document.body).backgroundColor") == "rgb(20, 22, 26)"
