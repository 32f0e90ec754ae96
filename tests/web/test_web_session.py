import html
import re
import shlex

import pytest
from helpers import assistant, calling, log_path, user
from playwright.sync_api import expect

import eventsink as es
from eventsink.render.export import export_session
from eventsink.transcript import current

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def long(emit):
    """This session has 300 turns. Turns 150 and 290 have a failure and a needle, and turn 2 an unanswered call."""
    events = []
    for turn in range(1, 301):
        is_odd = turn in (150, 290)
        reply = assistant("A **nee**dle." if is_odd else f"Reply {turn}.")
        result = es.ToolResult(tool_call_id=f"c{turn}", content=HOSTILE, is_error=is_odd)
        spend = es.Usage(model="m", cost_usd=1, message_uuid=reply.uuid)
        events += [user(f"Prompt {turn}"), calling(f"c{turn}"), *[result] * (turn != 2), reply, spend]
    emit("s", *events)


def seq_of(store, test):
    return next(event.seq for event in store.session("s") if test(event))


def sections(answer):
    return re.findall(r'<section class="turn unit" id="turn-([\d.]+)"', answer.text)


@pytest.mark.also_on_postgres
def test_a_page_holds_a_few_turns_and_exact_totals_and_a_late_record_changes_its_turn(long, store, emit, web):
    page = web.get("/sessions/s")
    assert sections(page) == ["1", "2", "3", "4"]
    assert HOSTILE not in page.text
    assert all(words in page.text for words in ("$300.00", "2 failed", "Cost per 5 turns", "Turns 101 to 200"))
    assert re.findall(r">(\d+)</text>", page.text) == ["1", "51", "101", "151", "201", "251"]
    assert sections(web.get("/sessions/s?turn=999")) == ["300"]
    found = web.get("/session-scan/s?find=NEEDLE&from=290").json()["counts"]
    assert found["290"] == 1

    position = dict(re.findall(r'"(edition|since)": "?([\w-]+)', html.unescape(page.text)))
    emit("s", es.ToolResult(tool_call_id="c2", content="Late.", is_error=True))
    changed = web.get("/session-parts/s", params=position | {"keys": "1 2 3", "overview": 1})
    assert sections(changed) == ["2"]
    assert all(words in changed.text for words in ("Late.", "3 failed"))
    assert sections(web.get(f"/sessions/s?at={store.session('s').meta.head.seq}"))[0] == "2"
    for address in ("/sessions/s?at=x", "/session-parts/s?keys=x", "/session-scan/s?show=x", "/requests/s?request=1"):
        assert web.get(address).status_code == 400


def test_one_long_turn_comes_in_parts_and_the_cache_stays_bounded(emit, web, server, monkeypatch):
    monkeypatch.setattr(current, "MAX_RECORDS", 600)
    for name in "abc":
        emit(name, user(), *(assistant(f"Step {step}.") for step in range(400)))
        page = web.get(f"/sessions/{name}")
        assert sections(page) == ["1", "1.1", "1.2", "1.3"]
    site = server.site
    assert [site.transcripts.has_read(site.backend.session(name)) for name in "abc"] == [False, False, True]
    assert "Step 399." in web.get("/sessions/a?at=402").text


def test_damage_repair_packing_and_deletion_are_shown_as_they_happen(store, emit, web):
    emit("s", user("One secret"), assistant("Two"), es.Usage(model="m", cost_usd=2))
    emit("s", user("Three"))
    store.close()
    assert "verified" in web.get("/sessions/s").text
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"Two", b"Owt"))
    page = web.get("/sessions/s").text
    assert all(words in page for words in ("This session is damaged", "cannot be read here", "Three"))
    store.repair("s")
    assert "Some of this session was lost" in web.get("/sessions/s").text
    store.pack("s")
    assert "One secret" in web.get("/sessions/s").text
    store.delete("s", keep_usage=True)
    page = web.get("/sessions/s").text
    assert "text was deleted" in page
    assert "secret" not in page
    store.delete("s")
    assert "was deleted on" in web.get("/sessions/s").text


def test_requests_downloads_relatives_and_the_command(store, emit, web, tmp_path):
    name = "it's; a/b"
    emit(name, es.SessionStarted(program="codex"), user("Hello"))
    path = "it%27s%3B%20a%2Fb"
    assert "no requests on record" in web.get(f"/requests/{path}").text
    emit(name, es.ModelRequest(model="m", instructions=HOSTILE), assistant("Afterwards"))
    sent = web.get(f"/requests/{path}?request=1").text
    assert [words in sent for words in ("Hello", html.escape(HOSTILE), HOSTILE, "Afterwards")] == [1, 1, 0, 0]
    assert "request=1" in web.get(f"/requests/{path}?turn=1").text

    command = re.search(r'class="command">(.*)</pre>', web.get(f"/sessions/{path}").text)[1]
    assert shlex.split(html.unescape(command)) == ["eventsink", "--root", str(store.root), "restore", name]
    for format in ("html", "markdown"):
        export_session(store, name, format, tmp_path / format)
        assert web.get(f"/download/{path}?format={format}").content == (tmp_path / format).read_bytes()

    emit("child", es.SessionStarted(parent_session_id=name), user("Onward"))
    assert 'href="/sessions/child"' in web.get(f"/children/{path}").text
    assert f'href="/sessions/{path}"' in web.get("/sessions/child").text


def test_find_filters_and_keys_reach_what_is_not_loaded(long, store, tab):
    tab.goto("/sessions/s")
    tab.fill("#find", "needle")
    expect(tab.locator("#found")).to_have_text("1 of 2")
    expect(tab.locator("#turn-150")).to_be_in_viewport()
    tab.click("#next")
    expect(tab.locator("#found")).to_have_text("2 of 2")
    expect(tab.locator("nav [aria-current]")).to_contain_text("Prompt 290")
    tab.keyboard.press("Escape")
    tab.keyboard.press("Home")
    expect(tab.locator("h1")).to_be_in_viewport()
    for turn in (150, 290):
        tab.keyboard.press("f")
        expect(tab.locator(f"#turn-{turn} .failed summary")).to_be_focused()
    tab.select_option("#filter", "failures")
    expect(tab.locator(".failed:visible, .unanswered:visible")).to_have_count(3)
    tab.reload()
    expect(tab.locator(".failed:visible, .unanswered:visible")).to_have_count(3)

    seq = seq_of(store, lambda event: getattr(event, "tool_call_id", "") == "c200")
    tab.goto(f"/sessions/s?at={seq}")
    expect(tab.locator("#turn-200 .marked .output")).to_be_in_viewport()
    expect(tab.locator("#turn-198")).to_be_attached()
    expect(tab.locator("#turn-200 .marked .output")).to_be_in_viewport()
    assert tab.locator(".turn").count() < 40


def test_a_running_session_grows_without_moving_the_reader(long, store, emit, tab):
    tab.goto("/sessions/s?turn=3")
    tab.wait_for_function("() => !nextAim && byId('turn-3').getBoundingClientRect().top < readingLine()")
    tab.dispatch_event("#turn-3 summary", "click")  # Playwright's own click may scroll
    top = tab.locator("#turn-3").bounding_box()["y"]
    emit("s", es.ToolResult(tool_call_id="c2", content="Late.\n" * 9, is_error=True), user("More"))
    expect(tab.locator("#turn-2")).to_contain_text("Late.")
    assert tab.locator("#turn-3").bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(tab.locator("#turn-3 .output")).to_be_visible()

    tab.keyboard.press("End")
    expect(tab.locator("#turn-301")).to_be_in_viewport()
    emit("s", user("Long\n" * 40), assistant("The newest."))
    expect(tab.get_by_text("The newest.")).to_be_in_viewport()
    store.close()
    store.delete("s")
    expect(tab.locator("#gone")).to_contain_text("was deleted")
    assert "The newest." not in tab.content()


def test_scrolling_loads_turns_and_back_returns_to_the_place(long, tab):
    tab.goto("/sessions/s")
    tab.wait_for_function("() => (scrollBy(0, 600), document.getElementById('turn-60'))")
    expect(tab.locator("#turn-1")).not_to_be_attached()
    tab.click("nav a.range >> text=to 300")
    expect(tab.locator("nav [aria-current]")).to_contain_text("Prompt 2")
    tab.click("nav >> text=Prompt 210")
    tab.wait_for_function("() => history.state?.key === '210'")
    tab.goto("/")
    tab.go_back()
    expect(tab.locator("#turn-210")).to_be_in_viewport()
    tab.click("#to-start")
    tab.click(".figures >> text=2 failed")
    expect(tab.locator(".failed:visible, .unanswered:visible")).to_have_count(3)


def test_what_is_typed_before_the_last_script_arrives_is_found(long, web, tab):
    web.get("/sessions/s")
    held = []
    tab.route("**/static/session.js*", lambda route: held.append(route))
    tab.goto("/sessions/s", wait_until="commit")
    tab.fill("#find", "needle")
    held[0].continue_()

    expect(tab.locator("#found")).to_have_text("1 of 2")


def test_what_is_typed_while_more_turns_load_is_found(long, tab):
    tab.goto("/sessions/s")
    expect(tab.locator("html[data-connected] #turn-1")).to_be_attached()

    tab.evaluate("findBox.value = 'needle'; findBox.dispatchEvent(new Event('input')); holdingStill(() => {})")

    expect(tab.locator("#found")).to_have_text("1 of 2")
