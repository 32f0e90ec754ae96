import json
import re
import shlex
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal, localcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from helpers import log_path

import eventsink as es
from eventsink.render.pages.cost import export_cost_page
from eventsink.render.tables import cost_caveats

RATES = {"input": "3", "output": "15", "cache_read": "0.3", "cache_write": "3.75"}


def spend(dollars, day=0, model="m", **fields):
    moment = datetime(2026, 12, 25, 23, tzinfo=UTC) + timedelta(days=day)
    return es.Usage(model=model, cost_usd=dollars, ts=moment, **fields)


@pytest.fixture
def tab(browser):
    tab = browser.new_page()
    yield tab
    tab.close()


@pytest.fixture
def show(store, tab, tmp_path):
    def open_page(*by, **options):
        report = export_cost_page(store, tmp_path / "cost.html", *by, overwrite=True, **options)
        tab.goto((tmp_path / "cost.html").as_uri())
        return report

    return open_page


@pytest.fixture
def listener():
    """A server of our own, and the paths that were asked of it."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def amounts(tab, selector):
    return list(map(Decimal, tab.locator(f"{selector} data").evaluate_all("all => all.map(each => each.value)")))


def texts(tab, selector):
    return [" ".join(text.split()) for text in tab.locator(selector).all_text_contents()]


def boxes(tab, selector=".chart a rect:not(.slot)"):
    return [each.bounding_box() for each in tab.locator(selector).all()]


def fits(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--since", "2026-12-27", "--until", "2027-01-02", "--tz", "Asia/Kathmandu"],
        ["--model", "m1*", "--tag", "who=a"],
        ["--workspace", "/w1", "s1", "s2"],
    ],
)
def test_every_part_adds_up_to_the_total_of_the_json(emit, cli, tab, tmp_path, options):
    for i in range(60):
        usage = spend(Decimal(i * i + 1).scaleb(-i % 40 - 40), i % 13, f"m{i % 19}", tags={"who": "ab"[i % 2]})
        emit(f"s{i % 23}", es.SessionUpdated(workspace=f"/w{i % 23 % 20}"), usage)
    total = Decimal(json.loads(cli("cost", "--json", *options).stdout)["total"]["cost_usd"])
    assert "Wrote page.html" in cli("cost", "--html", "page.html", "--by", "tag:who", *options).stdout
    tab.goto((tmp_path / "page.html").as_uri())

    assert amounts(tab, "#total") == [total] != [0]
    parts = [f"#by-{name} > table tbody" for name in ("model", "session", "workspace", "tag-1")]
    parts += [f"#{name} .behind tbody" for name in ("time", "by-model", "by-workspace", "by-tag-1")]
    parts += [".periods tbody td:nth-child(2)", ".periods tbody td:nth-child(n+3)", ".periods tfoot td:nth-child(n+3)"]
    parts += ["#time > .legend", ".behind .legend"]
    with localcontext(prec=100):
        assert [sum(amounts(tab, part)) for part in parts] == [total] * len(parts)


@pytest.mark.parametrize(
    ("days", "by", "period"), [(91, (), "day"), (92, (), "week"), (700, (), "month"), (9, "month", "month")]
)
def test_the_period_suits_the_span_and_is_that_of_the_table(store, emit, show, tab, days, by, period):
    emit("s", *(spend(day + 1, day) for day in (0, 1, 2, 7, days)))
    show(by, tz="Asia/Tokyo")

    rows = store.costs(period, tz="Asia/Tokyo").rows
    assert texts(tab, "#time h2") == [f"Spend by {period} (Asia/Tokyo) and model"]
    assert texts(tab, ".periods thead th")[0] == f"{period} (Asia/Tokyo)"
    assert texts(tab, ".periods tbody th") == [row.keys[period] for row in rows]
    assert amounts(tab, ".periods tbody td:nth-child(2)") == [row.cost.cost_usd for row in rows]


def test_a_bar_or_a_tag_leads_to_its_sessions_and_back(emit, show, tab):
    emit("a", es.SessionUpdated(name="Fix the cart", workspace="/src/shop", program="codex"))
    emit("a", spend(200, tags={"who": "acme"}), spend("0.5", 1, tags={"who": "globex"}))
    emit("b", spend("0.001", tags={"who": "acme"}), spend(3, 1))
    show("tag:who", tz="Asia/Tokyo")
    assert texts(tab, "#time > .legend li") == ["acme $200.00", "(none) $3.00", "globex $0.50"]
    assert texts(tab, ".behind:visible") == []

    tab.locator(".chart a").last.click()
    assert texts(tab, ".behind:visible h3") == ["Sessions of 2026-12-27 (Asia/Tokyo)"]
    assert texts(tab, ":target tbody th") == ["b", "Fix the cart shop codex a"]
    assert texts(tab, ":target table data") == ["$3.0000", "$0.5000", "$3.5000"]

    tab.locator("#by-tag-1").get_by_role("link", name="acme").click()
    assert texts(tab, ".behind:visible h3") == ["Sessions of tag:who acme"]
    assert texts(tab, ":target thead th")[0] == "session (days in Asia/Tokyo)"
    assert texts(tab, ":target table data") == ["$200.00", "<$0.01", "$200.00"]

    tab.go_back()
    assert texts(tab, ".behind:visible h3") == ["Sessions of 2026-12-27 (Asia/Tokyo)"]
    tab.get_by_role("link", name="Close").click()
    assert texts(tab, ".behind:visible") == []


@pytest.mark.parametrize("key", ["program", "project", "branch"])
def test_the_first_key_splits_the_chart_and_has_the_first_table(store, emit, show, tab, key):
    for i in range(17):
        origin = {"workspace": f"/src/w{i}", "program": f"p{i}", "metadata": {"branch": f"b{i}"}}
        emit(f"s{i}", es.SessionUpdated(**origin, ts=spend(0, -1).ts), spend(i + 1))
    show(["session", "week", key, "provider"])

    names = [row.keys[key] for row in store.costs(key).largest_first().rows]
    several = {"branch": "branches"}.get(key, f"{key}s")
    assert texts(tab, "#time > .legend a") == names[:5]
    assert texts(tab, "section h2")[1:3] == [f"Dearest {several}", "Dearest providers"]
    assert texts(tab, f"#by-{key} > table tbody th") == [*names[:15], f"2 other {several}"]


def test_the_command_under_a_list_gives_the_sessions_that_were_left_out(emit, show, cli, tab):
    for i in range(24):
        tags = {"who": "it's -me"} if i % 2 else {}
        days = [spend(i + 1, day, "m[1]", tags=tags) for day in (0, 1, 2)]
        emit(f"-s{i}", es.SessionUpdated(workspace="/my shop"), *days, spend(1000, 1, "other"))
    chosen = [f"-s{i}" for i in range(24)]
    emit("unchosen", spend(1000, 1, "m[1]"))
    show("week,project,tag:who", since="2026-12-27", tz="Asia/Tokyo", models="m*", sessions=chosen)

    lists = {"period-2026-W52": {}, "by-project-1": {}, "by-model-1": {}, "by-workspace-1": {}, "by-session": {}}
    for anchor, keys in (lists | {"by-tag-2-1": {}, "by-tag-2-2": {"tag:who": None}}).items():
        _, command, *arguments = shlex.split(tab.text_content(f"#{anchor} .command"))
        rows = [row for row in json.loads(cli(command, "--json", *arguments).stdout)["rows"] if row | keys == row]
        *named, rest = amounts(tab, f"#{anchor} tbody")
        listed = [Decimal(row["cost_usd"]) for row in rows]
        assert (listed[: len(named)], sum(listed[len(named) :])) == (named, rest), anchor


def test_each_program_has_its_own_windows_which_lead_to_their_sessions(emit, show, cli, tab):
    emit("a", es.SessionUpdated(program="claude-code"), spend(100), spend(3, 1))
    for i in range(12):
        emit(f"s{i}", es.SessionUpdated(program="codex"), spend(2))
    show("window", tz="Asia/Tokyo")

    assert texts(tab, "#time h2") == ["Spend by day (Asia/Tokyo) and model"]
    assert texts(tab, "#by-window > table tr > :first-child")[:4] == [
        "window (Asia/Tokyo)",
        "2026-12-26 08:00 · claude-code",
        "2026-12-26 08:00 · codex",
        "2026-12-27 08:00 · claude-code",
    ]
    tab.get_by_role("link", name="08:00 · codex").click()
    assert amounts(tab, ":target") == [*[2] * 10, 4, 24]
    listed = cli(*shlex.split(tab.text_content(":target .command"))[1:], "--json")
    assert len([row for row in json.loads(listed.stdout)["rows"] if row["program"] == "codex"]) == 12


def test_an_age_is_shown_as_the_date_that_it_meant(emit, show, tab):
    show(since="7d", until="2999-02")
    since, until = texts(tab, ".scope .badge")
    assert re.fullmatch(r"since \d{4}-\d\d-\d\d", since)
    assert until == "until 2999-02-28"


def test_unpriced_requests_name_their_sessions(emit, show, tab):
    emit("priced", spend(9))
    emit("worst", es.SessionUpdated(name="Try ours"), spend(1), spend(None, 1, "mine"), spend(None, 2, "ours"))
    for i in range(16):
        emit(f"s{i}", spend(None, model="mine"))
    show()

    tab.click("#caveats a")
    names = texts(tab, ":target tbody th")
    assert (names[0], names[-1]) == ("Try ours 2026-12-26 to 2026-12-27 worst mine ours", "2 other sessions mine")
    assert texts(tab, ":target td") == ["2", *["1"] * 14, "2", "18"]
    assert texts(tab, ":target .command") == ["eventsink cost --by session,model --csv --tz UTC"]


def test_bars_are_to_scale_with_gaps_and_a_negative_sum_hangs_below_the_axis(emit, show, tab):
    refunded = spend(1, 5)
    emit("s", spend(4), spend(2, 1), refunded, es.UsageCorrection(usage_uuid=refunded.uuid, cost_usd=-2))
    show()

    first, second, negative = boxes(tab)
    assert negative["x"] - second["x"] == pytest.approx(4 * (second["x"] - first["x"]), abs=1)
    assert [first["height"], second["height"]] == pytest.approx([4 * negative["height"], 2 * negative["height"]], abs=1)
    assert negative["y"] == pytest.approx(first["y"] + first["height"], abs=1)
    assert texts(tab, ".level") == ["-$1", "$0", "$1", "$2", "$3", "$4"]


def test_what_is_uncertain_or_outside_the_total_is_marked_as_in_the_table(store, emit, sink, cli, tab, tmp_path):
    running = es.RunningTotal(by_model={"m": es.ModelTotal(input_tokens=50, cost_usd=9)})
    emit("s", spend(2, lower_bound=True, input_tokens=1), spend(None, 1, "mine"), spend(1, 2, "sure"), running)
    emit("fork", spend(5, uuid="response:1", inherited=True))
    emit("broken", spend(7))
    sink.close()
    store.close()
    log_path(store, "broken").write_bytes(b"not a log\n")
    done = cli("cost", "--html", "page.html", "--budget", "10", status=1)
    tab.goto((tmp_path / "page.html").as_uri())

    caveats = cost_caveats(store.costs())
    assert len(caveats) == 7
    assert texts(tab, "#caveats li:not(:has(a))") == caveats == done.stdout.splitlines()[1:8]
    assert [each.advice in caveats[1] for each in store.costs().lower_bounds] == [True]
    assert texts(tab, "#total") == ["$3.0000+"]
    assert texts(tab, "#by-model > table tbody data") == ["$2.0000+", "$1.0000", "unpriced"]
    assert tab.locator(".chart .more").count() == 2
    assert texts(tab, "#budget")[0].startswith("Budget undecided")


def test_cache_savings_are_given_by_model(emit, show, tab):
    emit("s", spend(1, model="reads", cache_read_tokens=10**6, rates=RATES))
    emit("s", spend(1, model="writes", cache_write_tokens=10**6, rates=RATES))
    emit("s", spend(1, model="reported", cache_read_tokens=1))
    show()

    assert texts(tab, "#cache td:last-child") == ["$2.7000", "-$0.7500", "unknown", "$1.9500"]


def test_little_or_nothing_still_reads_well(emit, show, tab):
    show()
    assert "No responses to add up." in tab.inner_text("main")

    emit("s", spend(None, model="mine"))
    show()
    assert (texts(tab, "#total"), texts(tab, ".level"), boxes(tab)) == (["unpriced"], ["$0"], [])

    emit("s", spend("0.00002"))
    show()
    assert boxes(tab)[0]["width"] < boxes(tab, ".chart")[0]["width"] / 7
    assert texts(tab, ".date") == ["2026-12-25"]

    show(models="other")
    assert "No responses to add up under these filters." in tab.inner_text("main")


def test_hundreds_of_models_and_many_sessions_a_day_make_a_small_page(emit, show, tab, tmp_path):
    for session in range(31):
        emit(f"s{session}", *(spend(1 + i % 300, i % 92, f"model-{i % 300}") for i in range(session, 3000, 31)))
    show()

    assert texts(tab, "#time > .legend li")[-1].startswith("295 other models")
    assert texts(tab, "#period-2026-12-25 tbody th")[5:] == ["26 other sessions"]
    assert (tmp_path / "cost.html").stat().st_size < 600_000


def test_it_works_by_keyboard_on_a_phone_and_in_the_dark(emit, show, tab):
    for i in range(8):
        emit("s" * 90, es.SessionUpdated(workspace="/w" * 80), spend(123456, i * 3, "long" * 30 + str(i)))
    tab.set_viewport_size({"width": 320, "height": 640})
    show()

    tab.locator("#time > .legend a").last.focus()
    tab.keyboard.press("Tab")
    assert texts(tab, ".readout:visible") == ["2026-12-25: $123,456.00, 1 request"]
    tab.keyboard.press("Enter")
    tab.locator(".behind:target").wait_for(state="visible")
    assert fits(tab)
    left, right = boxes(tab, ".date:visible text")[:2]
    assert left["x"] + left["width"] < right["x"]

    light = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    tab.emulate_media(color_scheme="dark")
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_names_tags_workspaces_and_models_are_inert(store, emit, browser, listener, tmp_path, bypass_csp):
    """Escaping alone is enough, without the page's policy."""
    url, asked = listener
    attacks = [
        f"</title></svg><img src={url}/img onerror=window.ran=1>",
        f"\"'><script src={url}/js></script><script>window.ran=1</script>",
        f"</style><link rel=stylesheet href={url}/css>",
        "<a href=javascript:window.ran=1>{{ 7 * 7 }}</a>",
    ]
    key = "<img src=x onerror=window.ran=1>"
    for text in [*attacks, "\x1b[2J\u202e"]:
        tags = {key: text}
        emit(text[:40].strip("\x1b\u202e"), es.SessionUpdated(name=text, workspace=text), spend(1, 0, text, tags=tags))
        emit("unpriced", spend(None, 1, text, agent=text))
    page = tmp_path / "cost.html"
    export_cost_page(store, page, ["agent", f"tag:{key}"], models=["*", *attacks])

    with browser.new_context(bypass_csp=bypass_csp) as context:
        tab, requests = context.new_page(), []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        tab.locator(".chart a").first.click()

        assert tab.evaluate("window.ran") is None
        assert tab.locator("script, img, body link, [onerror], a:not([href^='#'])").count() == 0
        for section in (".scope", "#caveats", "#by-session", "#by-workspace", "#by-agent", "#by-tag-2", ":target"):
            assert all(text in tab.inner_text(section) for text in attacks), section
        assert all(text[:50] in tab.inner_text("#time > .legend") for text in attacks)
        assert (requests, asked) == ([page.as_uri()], [])
    assert not {"\x1b", "\u202e"} & set(page.read_text())


def test_a_wrong_call_is_refused_and_a_file_is_replaced_only_on_request(emit, cli, tmp_path):
    emit("s", spend(1))
    (tmp_path / "mine.html").write_text("mine")

    assert "--force" in cli("cost", "--html", "mine.html", status=1).stderr
    assert "is a folder" in cli("cost", "--html", ".", "--force", status=2).stderr
    for wrong in (["--json"], ["--explain", "s"], ["--by", "colour"]):
        cli("cost", "--html", "mine.html", "--force", *wrong, status=2)
    assert (tmp_path / "mine.html").read_text() == "mine"
    cli("cost", "--html", "mine.html", "--force")
    assert "$1.0000" in (tmp_path / "mine.html").read_text()
