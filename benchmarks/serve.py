"""The web app in Chromium. Usage: serve.py [PART ...] [--history FOLDER] [--keep FOLDER]

`screens` times each screen beside agentsview's, which must be on the PATH, on a history that holds `projects/`.
`sessions` and `records` time many beside few. `live` measures the delay, the idle CPU and the memory, on Linux.
A screen's time runs from the start of navigation to the first frame with its content, on a visit after the first.
"""

from __future__ import annotations

import argparse
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from catalog import LAST_WEEK, fill
from common import heading, row, scratch, show_time
from following import cpu_seconds
from history import PROSE, write_history
from importing import Command, eventsink
from pages import write_session
from playwright.sync_api import Browser, BrowserContext, Page, sync_playwright

from eventsink import EventStore, Message, SessionPersistenceSink

ROUNDS, TRIALS, TABS, IDLE_SECONDS = 5, 20, 20, 20
QUIET = {"DO_NOT_TRACK": "1", "AGENTSVIEW_TELEMETRY_ENABLED": "0", "AGENTSVIEW_DISABLE_UPDATE_CHECK": "1"}
FIRST_DAY, LAST_DAY = "2026-01-01", "2026-12-31"  # they take in the whole of a synthetic history
SHOWN = """([selector, text]) => new Promise((done) => {
  const isShown = (each) => new RegExp(text).test(each.textContent) && each.checkVisibility();
  const look = () => [...document.querySelectorAll(selector)].some(isShown)
    ? setTimeout(() => done(performance.now() / 1000)) : requestAnimationFrame(look);
  requestAnimationFrame(look);
  setTimeout(() => done(null), 120000);
})"""
ANY_TEXT, SOME_NUMBER, SOME_MONEY = r"\S", "[1-9]", r"\$[0.,]*[1-9]"


def shown_at(page: Page, selector: str, text: str = ANY_TEXT) -> float:
    """Wait for an element whose text has the pattern, and return the seconds since the page was asked for."""
    moment = page.evaluate(SHOWN, [selector, text])
    assert moment, f"{page.url} never showed {selector} with {text}"
    return moment


@contextmanager
def tab_of(site: BrowserContext) -> Iterator[Page]:
    """Yield the site's one tab, and then clear it. A new tab would add its start to every time, and hide a ratio."""
    page = site.pages[0] if site.pages else site.new_page()
    yield page
    page.goto("about:blank")


def opening(site: BrowserContext, path: str, selector: str, text: str = ANY_TEXT) -> Callable[[], float]:
    """Visit a screen once, which builds whatever it needs, and return a function that times another visit."""
    with tab_of(site) as page:
        page.goto(path)
        page.wait_for_selector(selector)

    def visit() -> float:
        with tab_of(site) as page:
            page.goto(path, wait_until="commit")
            return shown_at(page, selector, text)

    return visit


def take_turns(*visits: Callable[[], float]) -> list[float]:
    """The median time of each. A pause lets a server finish what the last page asked of it."""
    times = [[time.sleep(0.5) or visit() for visit in visits] for _ in range(ROUNDS)]
    return [median(column) for column in zip(*times, strict=True)]


def kept(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return the folder, and build it unless an earlier run finished doing so."""
    if not (mark := folder.with_name(f"{folder.name}.ready")).exists():
        print(f"Building {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        mark.touch()
    return folder


@contextmanager
def running(*arguments: object, **environment: object) -> Iterator[subprocess.Popen[str]]:
    variables = {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in environment.items()}
    command = list(map(str, arguments))
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def new_site(browser: Browser, origin: str) -> BrowserContext:
    site = browser.new_context(base_url=origin, timezone_id="UTC", viewport={"width": 1400, "height": 900})
    site.set_default_timeout(900_000)  # a first visit may build an index
    return site


@contextmanager
def our_site(browser: Browser, root: Path) -> Iterator[tuple[BrowserContext, int]]:
    """Yield a browser that has the token of a server on `root`, and that server's process id."""
    command = sys.executable, "-m", "eventsink", "--root", root, "serve", "--no-open", "--port", 0
    with running(*command, HOME=root.parent) as server:
        address = server.stdout.readline().strip()
        with new_site(browser, address.partition("/?")[0]) as site:
            with site.new_page() as page:
                page.goto(address)
                page.wait_for_selector("[data-row]")
            yield site, server.pid


@contextmanager
def agentsview_site(browser: Browser, home: Path, history: Path) -> Iterator[BrowserContext]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = "agentsview", "serve", "--no-browser", "--no-update-check", "--no-sync", "--port", port
    with running(*command, HOME=home, CLAUDE_PROJECTS_DIR=history / "projects", **QUIET) as server:
        assert any("listening at" in line for line in server.stdout)
        with new_site(browser, f"http://127.0.0.1:{port}") as site:
            yield site


def agentsview_search(site: BrowserContext, word: str) -> float:
    """Its search is a dialog with no address, so it is timed from the typing, on a page that has loaded already."""
    with tab_of(site) as page:
        page.goto("/usage")
        shown_at(page, ".usage-page .card-value")
        page.keyboard.press("Control+k")
        page.fill(".palette-input", word)
        typed_at = page.evaluate("performance.now() / 1000")
        return shown_at(page, ".palette-item .item-snippet") - typed_at


def screens(browser: Browser, options: argparse.Namespace) -> None:
    history = options.history or kept(options.keep / "history-100", partial(write_history, sessions=100))
    projects = history / "projects"
    syncing = partial(Command, "agentsview", "sync", CLAUDE_PROJECTS_DIR=projects, AGENTSVIEW_NO_DAEMON=1, **QUIET)
    root = kept(options.keep / f"{history.name}-root", lambda root: eventsink(root, "import", projects)())
    home = kept(options.keep / f"{history.name}-agentsview", lambda home: syncing(HOME=home)())
    by_size = sorted(projects.glob("*/*.jsonl"), key=lambda path: path.stat().st_size)
    usual, longest = (f"/sessions/{path.stem}" for path in (by_size[len(by_size) // 2], by_size[-1]))
    word = next(each for each in PROSE.split() if len(each) > 6)
    our_days, their_days = f"since={FIRST_DAY}&until={LAST_DAY}", f"from={FIRST_DAY}&to={LAST_DAY}"
    with our_site(browser, root) as (ours, _), agentsview_site(browser, home, history) as theirs:
        we, they = partial(opening, ours), partial(opening, theirs)
        pairs = {
            "The session list": (we("/", "[data-row]"), they("/", ".session-item .session-name")),
            "A session of median length": (we(usual, ".turn"), they(usual, ".message-body")),
            "The longest session": (we(longest, ".turn"), they(longest, ".message-body")),
            "Search for a word": (we(f"/search?q={word}", "[data-row] mark"), partial(agentsview_search, theirs, word)),
            "A year's cost": (
                we(f"/cost?{our_days}", "#total", SOME_MONEY),
                they(f"/usage?{their_days}", ".usage-page .card-value", SOME_MONEY),
            ),
            "A year's tools": (
                we(f"/tools?{our_days}", "#tool-report [data-row]"),
                they(f"/?{their_days}", ".tool-row .tool-count", SOME_NUMBER),
            ),
        }
        heading()
        for work, visits in pairs.items():
            our_time, their_time = take_turns(*visits)
            row(f"{work}, {len(by_size):,} sessions", our_time, "agentsview's", their_time, 1)


def small_sessions(folder: Path, count: int) -> Path:
    def build(root: Path) -> None:
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(fill, root), (range(start, count, 8) for start in range(8))))

    return kept(folder / f"sessions-{count}", build)


def sessions(browser: Browser, options: argparse.Namespace) -> None:
    roots = [small_sessions(options.keep, count) for count in (options.many, options.few)]
    views = {
        "The session list": ("/", "[data-row]"),
        "The cost screen, a week of 100 sessions": (
            f"/cost?since={LAST_WEEK:%F}&until=2027-01-07",
            "#total",
            SOME_MONEY,
        ),
        "The cost screen, a month": ("/cost?since=2026-12&until=2026-12", "#total", SOME_MONEY),
        "The cost screen, a year": (f"/cost?since={FIRST_DAY}&until={LAST_DAY}", "#total", SOME_MONEY),
    }
    with our_site(browser, roots[0]) as (large, _), our_site(browser, roots[1]) as (small, _):
        heading()
        for work, view in views.items():
            many, few = take_turns(opening(large, *view), opening(small, *view))
            row(f"{work}, in a store of {options.many:,}", many, f"the same, {options.few:,}", few, 3)


def records(browser: Browser, options: argparse.Namespace) -> None:
    counts = options.many, options.few
    roots = [kept(options.keep / f"records-{count}", partial(write_session, records=count)) for count in counts]
    with our_site(browser, roots[0]) as (large, _), our_site(browser, roots[1]) as (small, _):
        heading()
        for place, share in ("", None), (" in its middle", 0.5):
            paths = ["/sessions/s" + (f"?at={count * share:.0f}" if share else "") for count in counts]
            long, short = take_turns(opening(large, paths[0], ".turn"), opening(small, paths[1], ".turn"))
            row(f"Open a session of {options.many:,} records{place}", long, f"of {options.few:,}", short, 3)


def delays(page: Page, selector: str, emit: Callable[[Message], object]) -> list[float]:
    """Each runs from just before `emit` until the benchmark has heard that the page shows the message."""
    found = []
    for _ in range(TRIALS):
        time.sleep(random.uniform(0.3, 0.6))
        text, start = f"Message {time.time_ns()}", time.perf_counter()
        emit(Message(role="user", content=text))
        shown_at(page, selector, text)
        found.append(time.perf_counter() - start)
    return found


def figure(work: str, value: float, target: float, show: Callable[[float], str]) -> None:
    print(f"| {work} | {show(value)} | < {show(target)}{'' if value < target else ' **missed**'} |", flush=True)


def live(browser: Browser, options: argparse.Namespace) -> None:
    with scratch() as folder:
        root = Path(shutil.copytree(small_sessions(options.keep, options.few), folder / "root"))
        write_session(root, options.few)
        print(f"| Among {options.few:,} sessions | eventsink | Target |\n|---|---|---|", flush=True)
        with our_site(browser, root) as (site, pid), SessionPersistenceSink(EventStore(root), strict=True) as sink:
            watched = {
                "a session": (f"/sessions/s?turn={options.few}", ".turn", partial(sink.bus.emit, "s")),
                "the list": ("/?since=today&until=today", "[data-row]", lambda new: sink.bus.emit(new.uuid, new)),
            }
            for name, (path, selector, emit) in watched.items():
                with site.new_page() as page:
                    page.goto(path)
                    page.wait_for_selector("html[data-connected]")
                    times = delays(page, selector, emit)
                figure(f"From `emit` to {name}, median", median(times), 0.5, show_time)
                figure(f"From `emit` to {name}, longest of {TRIALS}", max(times), 0.5, show_time)
            paths = "/", "/sessions/s", "/search?q=order", f"/cost?since={FIRST_DAY}", "/tools"
            for number in range(TABS):
                (page := site.new_page()).goto(paths[number % len(paths)])
                page.wait_for_selector("#working", state="detached")
            sink.bus.emit("s", Message(role="user", content="Every tab hears of this."))
            time.sleep(10)
            before = cpu_seconds(pid)
            time.sleep(IDLE_SECONDS)
            figure(f"Idle CPU, {TABS} tabs", (cpu_seconds(pid) - before) / IDLE_SECONDS, 0.01, "{:.2%}".format)
            peak = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            figure(f"Peak memory, {TABS} tabs", peak, 200, "{:.0f} MB".format)


PARTS = {part.__name__: part for part in (screens, sessions, records, live)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}. Default: all")
    parser.add_argument("--history", type=lambda path: Path(path).resolve(), help="Default: 100 synthetic sessions")
    parser.add_argument("--keep", type=lambda path: Path(path).resolve(), help="Keep the stores here, and reuse them")
    parser.add_argument("--many", type=int, default=100_000, help="How many sessions or records the large case has")
    parser.add_argument("--few", type=int, default=1_000, help="How many the small case has")
    options = parser.parse_args()
    parts = options.parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part called {min(unknown)}")
    if not (chromium := shutil.which("chromium")) or ("screens" in parts and not shutil.which("agentsview")):
        parser.error("chromium must be on the PATH, and for `screens` agentsview too")
    with scratch() as folder, sync_playwright() as playwright:
        options.keep = options.keep or folder
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        for name in parts:
            PARTS[name](browser, options)
            print()


if __name__ == "__main__":
    main()
