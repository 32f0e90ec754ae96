"""The transcript page in a real browser."""

import re
import socket
from base64 import b64encode
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import assistant, user
from playwright.sync_api import expect

import eventsink as es

GIF = "R0lGODlhAQABAIAAAP8AAAAAACH5BAAAAAAALAAAAAABAAEAAAICRAEAOw=="


@pytest.fixture
def open_page(store, browser):
    """Exports a session and opens it. Any error, or anything that the page's policy had to block, fails the test."""
    pages, complaints = [], []

    def open_(session_id="s", fragment="", edit=str, **options):
        (file,) = es.export_session(store, session_id, "html", "page.html", overwrite=True).files
        Path(file).write_text(edit(Path(file).read_text()))
        pages.append(page := browser.new_page(**options))
        page.set_default_timeout(10_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(Path(file).as_uri() + fragment)
        return page

    open_.complaints = complaints
    yield open_
    for page in pages:
        page.close()
    assert complaints == []


@pytest.fixture
def listener():
    """A loopback port of our own. Any connection to it waits there to be seen."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}/x"


def was_called(listener):
    try:
        listener.accept()[0].close()
    except BlockingIOError:
        return False
    return True


@pytest.fixture(params=["short", "long"])
def length(request, emit):
    """A long page is laid out lazily, which makes it harder to scroll to the right place."""
    if request.param == "long":
        emit("s", *(assistant("Warming up.") for _ in range(300)))


def call(call_id, name, **arguments):
    return es.ToolCall(id=call_id, name=name, arguments=arguments)


@pytest.fixture
def story(emit):
    filler = "\n\n".join(["Some words."] * 40)
    emit("s", user("Fix it"), assistant([es.Thinking(thinking="It is the **total**."), call("t", "test")]))
    emit("s", es.ToolResult(tool_call_id="t", content="line\n" * 300 + "needle: 0.30000004", is_error=True))
    emit("s", assistant([call("e", "edit", path="a.py", old="float(x)", new="Decimal(x)")]))
    emit("s", es.Interrupt(reason="approval", pending_tool_calls=[call("e", "edit")]))
    emit("s", es.Approval(tool_call_id="e", decision="approved", by="user"), es.InterruptCleared())
    emit("s", es.ToolResult(tool_call_id="e"), assistant(filler), es.Usage(model="m", input_tokens=9, cost_usd="0.1"))
    emit("s", user("Check the rest"), assistant([call("d", "delegate", task="Look around")]))
    emit("s", user("Look around", agent_id="a", agent="scout"), assistant([call("g", "grep")], agent_id="a"))
    emit("s", es.ToolResult(tool_call_id="g", content="a Needle here", agent_id="a", uuid="deep", is_error=True))
    emit("s", es.ToolResult(tool_call_id="d", content="fine"), assistant(filler))
    emit("s", es.Usage(model="m", input_tokens=20, cost_usd="0.2"), es.CompactionBoundary(compacted_count=9))
    emit("s", user([es.Text(text="Thanks"), es.Image(data=GIF)]), assistant(filler), es.Usage(model="unheard-of"))


def attacks(url):
    return {
        "tags": f"<script>window.ran=1</script><img src={url} onerror=window.ran=1><link rel=stylesheet href={url}>",
        "breakouts": f'"\'></title></pre></option></svg></style>--><iframe src={url}></iframe>" onfocus="window.ran=1',
        "markdown": f"[a](javascript:window.ran=1) ![b]({url}) <javascript:window.ran=1>"
        " [c](JaVa&#83;cript:window.ran=1)"
        f' [d](data:text/html,x) [e](/etc) ![f](data:image/svg+xml,x)\n```" onclick="window.ran=1\nx\n```',
        "terminal": f"\x1b[2J\x1b]8;;{url}\x07link\x9b31m\u202e &#27; &#x202e; {{{{ 7 * 7 }}}}",
    }


@pytest.mark.parametrize("attack", attacks(""))
def test_text_stays_text_in_every_field_even_without_the_policy(emit, open_page, listener, attack):
    url = url_of(listener)
    bad = attacks(url)[attack]
    svg = b64encode(f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{url}"/></svg>'.encode()).decode()
    images = [es.Image(url=url), es.Image(url=bad), es.Image(path=bad), es.Image(media_type=bad, data=bad)]
    images += [es.Image(media_type=kind, data=svg) for kind in ("image/svg+xml", "image/png")]
    images += [es.Image(url=f"data:image/svg+xml;base64,{svg}")]
    tool = es.ToolCall(id=bad, name=bad, arguments={bad: bad, "old": bad, "new": bad + "!"})
    details = dict.fromkeys(("name", "goal", "workspace", "model", "provider", "parent_session_id"), bad)
    blocks = [es.Text(text=bad), es.Thinking(thinking=bad), es.Extension(name=bad, data=bad), *images]
    session_id = bad[:40]
    emit(
        session_id,
        es.SessionStarted(tags={bad: bad}, **details),
        user(bad, uuid=bad),
        assistant([*blocks, tool], model=bad, agent=bad, stop_reason=bad),
        es.Message(role=bad, content=bad, agent_id=bad, agent=bad),
        es.Interrupt(reason=bad, pending_tool_calls=[tool]),
        es.Approval(tool_call_id=bad, decision="approved", by=bad, reason=bad),
        es.InterruptCleared(by=bad),
        es.ToolResult(tool_call_id=bad, content=[es.Text(text=bad), *images], audit=es.Audit(error=bad + "?")),
        es.Usage(model=bad, input_tokens=1),
        es.ContextSet(remove=[bad], reason=bad),
        es.ModelChange(to_model=bad),
        es.ThinkingLevelChange(to_level=bad),
        es.Label(text=bad),
        es.Custom(name=bad, data={bad: bad}),
        es.StateSaved(namespace=bad, key=bad, value=bad),
        es.SessionFinished(status=bad),
    )

    page = open_page(session_id, bypass_csp=True)
    page.keyboard.press("u")

    attributes = page.evaluate("[...document.querySelectorAll('body *')].flatMap(each => each.getAttributeNames())")
    assert [name for name in attributes if name.startswith("on") or name in ("src", "style")] == []
    assert page.locator("body :is(img, iframe, link, style), [href]:not([href^='#'], [href='data:,'])").count() == 0
    assert page.locator("script").count() == 1
    assert page.evaluate("window.ran") is None
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", Path("page.html").read_text())
    expect(page.locator(".output").first).to_contain_text(bad.encode("unicode_escape").decode()[:30])
    assert not was_called(listener)


def test_the_policy_stops_what_escaping_might_miss(emit, open_page, listener):
    emit("s", user())
    url = url_of(listener)
    smuggled = f"<script>window.ran=1</script><img src={url} onerror=window.ran=1><link rel=stylesheet href={url}>"

    page = open_page(edit=lambda html: html.replace("<body>", "<body>" + smuggled))

    assert page.evaluate("window.ran") is None
    assert not was_called(listener)
    assert any("Content Security Policy" in complaint for complaint in open_page.complaints)
    open_page.complaints.clear()


def test_markdown_is_rendered_and_a_web_link_is_not_fetched(emit, open_page, listener):
    emit("s", user(), assistant(f"# Plan\n[docs]({url_of(listener)})\n\n|a|b|\n|-|-:|\n|`x`|2|\n\n[kept]: here"))

    page = open_page()

    expect(page.locator(".prose h3")).to_have_text("Plan")
    expect(page.locator(".prose a")).to_have_attribute("href", url_of(listener))
    expect(page.locator(".prose td").last).to_have_css("text-align", "right")
    expect(page.locator(".prose p").last).to_have_text("[kept]: here")
    assert not was_called(listener)


def test_the_page_shows_what_happened_and_what_it_cost(story, open_page):
    page = open_page()

    expect(page.locator("#verified")).to_contain_text("records verified")
    expect(page.locator("#total")).to_have_text("$0.3000+")
    expect(page.locator("#incomplete")).to_contain_text("No full price is known for 1 response.")
    expect(page.locator(".totals data")).to_have_text(["$0.1000", "$0.2000", "unpriced"])
    assert sum(Decimal(each.get_attribute("value")) for each in page.locator(".totals data").all()) == Decimal("0.3")
    expect(page.locator(".diff > *")).to_have_text(["float(x)", "Decimal(x)"])
    expect(page.locator(".note > span")).to_contain_text(
        ["Approval asked for edit", "Call to edit approved by user", "Resumed", "compacted"]
    )
    expect(page.locator(".charts figure")).to_have_count(3)
    page.locator("main img").scroll_into_view_if_needed()
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 1)


def test_a_fork_shows_its_history_as_inherited_and_free(story, store, open_page):
    page = open_page(store.fork("s"))

    expect(page.locator(".turn > header .badge")).to_have_text(["inherited"] * 3)
    expect(page.locator("data")).to_have_count(0)


def test_it_folds_and_links_without_javascript(story, open_page):
    page = open_page(java_script_enabled=False)

    expect(page.locator(".toolbar")).to_be_hidden()
    expect(page.locator(".thinking .prose")).to_be_hidden()
    page.locator(".thinking summary").click()
    expect(page.locator(".thinking .prose")).to_be_visible()
    page.locator("nav a").last.click()
    expect(page.locator("#turn-3 h2")).to_be_in_viewport()


def test_find_reaches_into_folds_and_long_output(length, story, open_page):
    page = open_page()
    shows = """text => {
        const box = [...CSS.highlights.get("current-match")][0].getBoundingClientRect();
        return document.elementFromPoint(box.x + 2, box.y + 2)?.textContent.endsWith(text);
    }"""

    page.keyboard.type("/needle")
    expect(page.locator("#found")).to_have_text("1 of 2")
    page.wait_for_timeout(200)  # for the scrolling to settle
    assert page.evaluate(shows, "needle: 0.30000004")
    page.keyboard.press("Enter")
    expect(page.locator("#found")).to_have_text("2 of 2")
    page.wait_for_timeout(200)
    assert page.evaluate(shows, "a Needle here")
    page.fill("#find", "the total")  # across bold
    expect(page.locator("#found")).to_have_text("1 of 1")
    page.fill("#find", "(.*")
    expect(page.locator("#found")).to_have_text("No match")


def test_filters_keep_what_they_name(story, open_page):
    page = open_page()
    tools = page.locator(".call:visible > summary > b")

    for label, names in [
        ("Failures", ["test", "grep"]),
        ("Edits", ["edit"]),
        ("Subagents", ["delegate", "grep"]),
        ("delegate (1)", ["delegate"]),
        ("Conversation", []),
    ]:
        page.select_option("#filter", label=label)
        expect(tools).to_have_text(names)
    expect(page.locator("#turn-1 .prompt")).to_be_visible()
    page.select_option("#filter", "matches")
    page.fill("#find", "decimal")
    expect(tools).to_have_text(["edit"])
    page.fill("#find", "absent")
    expect(page.locator("#nothing")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#turn-3")).to_be_visible()


def test_the_keyboard_moves_folds_and_switches_theme(length, story, open_page):
    page = open_page(color_scheme="dark")
    press = page.keyboard.press
    if page.locator("#turn-0").count():
        press("j")

    for key, turn in zip("jjjk", (1, 2, 3, 2), strict=True):
        press(key)
        expect(page.locator(f"#turn-{turn} h2")).to_be_in_viewport()
    expect(page.locator("nav [aria-current]")).to_contain_text("Check the rest")
    press("f")
    expect(page.locator("[data-tool=grep] > summary")).to_be_focused()
    press("Enter")
    expect(page.locator("[data-tool=grep] .output")).to_be_hidden()
    press("F")
    expect(page.locator("[data-tool=test] > summary")).to_be_focused()
    press("u")
    expect(page.locator("main details:not([open])")).to_have_count(0)
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")
    press("t")
    expect(page.locator("body")).to_have_css("background-color", "rgb(251, 251, 250)")
    press("?")
    expect(page.locator("#keys")).to_be_visible()


def test_a_link_opens_its_record_wherever_it_is(length, story, store, open_page):
    session = store.session("s")
    page = open_page(fragment=f"#r{session.get('deep').seq}")

    expect(page.locator("[data-tool=grep] .output")).to_be_in_viewport()
    targets = "[...document.querySelectorAll('a[href]')].map(a => a.getAttribute('href').slice(1))"
    assert page.evaluate(f"{targets}.filter(id => !document.getElementById(id))") == []
    page.select_option("#filter", "edits")
    page.evaluate(f"location.hash = 'r{session.events(types=es.Usage)[-1].seq}'")  # a record that is not shown
    expect(page.locator("#turn-3 .message").last).to_be_in_viewport()
    page.locator("#costs a").first.click()
    expect(page.locator("#turn-1 h2")).to_be_in_viewport()


def test_nothing_is_wider_than_a_phone(story, emit, open_page):
    wide = "x" * 400
    emit("s", es.SessionUpdated(name=wide, tags={wide: wide}), user(wide))
    emit("s", assistant([es.Text(text=f"```\n{wide}\n```"), call(wide, wide, path=wide)], model=wide))
    page = open_page(viewport={"width": 360, "height": 700}, has_touch=True)

    page.keyboard.press("u")
    page.fill("#find", wide)

    expect(page.locator("#found")).to_contain_text("1 of")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.querySelectorAll('.message')].every(each => each.scrollWidth <= 360)")
