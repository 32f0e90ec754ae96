import json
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
    parts = [f"#{name} tbody" for name in ("models", "sessions", "ranking-1", "ranking-2")]
    parts += ["#time tbody td:nth-child(2)", "#time tbody td:nth-child(n+3)", "#time tfoot td:nth-child(n+3)"]
    with localcontext(prec=100):
        assert [sum(amounts(tab, part)) for part in parts] == [total] * len(parts)


@pytest.mark.parametrize(
    ("days", "by", "period"), [(91, (), "day"), (92, (), "week"), (700, (), "month"), (9, "month", "month")]
)
def test_the_period_suits_the_span_and_is_that_of_the_table(store, emit, show, tab, days, by, period):
    emit("s", *(spend(day + 1, day) for day in (0, 1, 2, 7, days)))
    show(by, tz="Asia/Tokyo")

    rows = store.costs(period, tz="Asia/Tokyo").rows
    assert texts(tab, "#time h2") == [f"Spend by {period}"]
    assert texts(tab, "#time tbody th") == [row.keys[period] for row in rows]
    assert amounts(tab, "#time tbody td:nth-child(2)") == [row.cost.cost_usd for row in rows]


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
    assert len(caveats) == 6
    assert texts(tab, "#caveats li") == caveats == done.stdout.splitlines()[1:7]
    assert texts(tab, "#total") == ["$3.0000+"]
    assert texts(tab, "#models tbody data") == ["$2.0000+", "$1.0000", "unpriced"]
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


def test_hundreds_of_models_make_a_small_page(emit, show, tab, tmp_path):
    emit("s", *(spend(1 + i % 300, i % 92, f"model-{i % 300}") for i in range(3000)))
    show()

    assert texts(tab, ".legend li")[-1].startswith("295 other models")
    assert (tmp_path / "cost.html").stat().st_size < 150_000


def test_it_works_by_keyboard_on_a_phone_and_in_the_dark(emit, show, tab):
    for i in range(8):
        emit("s" * 90, es.SessionUpdated(workspace="/w" * 80), spend(123456, i * 3, "long" * 30 + str(i)))
    tab.set_viewport_size({"width": 320, "height": 640})
    show()

    tab.locator("nav a").last.focus()
    tab.keyboard.press("Tab")
    assert texts(tab, ".readout:visible") == ["2026-12-25: $123,456.00, 1 request"]
    tab.keyboard.press("Enter")
    tab.locator("tr:target").wait_for(state="visible")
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
        for section in (".scope", ".legend", "#caveats", "#sessions", "#ranking-1", "#ranking-2", "#ranking-3"):
            assert all(text in tab.inner_text(section) for text in attacks), section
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
