"""This times listings and cost reports on few and on many small sessions. Usage: catalog.py [FEW [MANY [FEWEST]]]

Whole processes are timed on FEW beside MANY, and an open store on FEWEST beside MANY.
"""

from __future__ import annotations

import itertools
import os
import random
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

from common import heading, race, row, scratch, seconds

from eventsink import EventStore, Message, SessionStarted, Usage
from eventsink.events.codec import to_draft

START = datetime(2026, 1, 1, tzinfo=UTC)
LAST_WEEK = START + timedelta(days=365)
RECENT_SESSIONS = 100  # every store has this many in its last week, so the queries return the same rows
COMMANDS = (["ls", "--limit", "20"], ["ls"], ["ls", "--json"], ["cost", "--by", "day"], ["cost", "--by", "session"])
QUERIES: dict[str, Callable[[EventStore], list[object]]] = {
    "The newest 20 sessions": lambda store: [*store.sessions(limit=20)],
    "Last week's cost by day": lambda store: [*store.costs("day", since=LAST_WEEK.date()).rows],
}


def write(store: EventStore, session_id: str, number: int, ts: datetime) -> None:
    events = (
        SessionStarted(ts=ts, workspace=f"/srv/app{number % 20}", tags={"customer": f"c{number % 500}"}),
        Message(ts=ts, role="user", content=f"Where is order {number}?"),
        Message(ts=ts, role="assistant", content="It left the warehouse this morning."),
        Usage(ts=ts, model="gpt-4o", input_tokens=number % 999, cache_read_tokens=1024, output_tokens=40),
    )
    with store.internals.writers.borrow(session_id) as engine:
        engine.write([to_draft(event) for event in events])
    store.internals.writers.release(session_id)


def fill(root: Path, numbers: range) -> None:
    os.fsync = os.fdatasync = lambda descriptor: None  # this process only builds the stores, and is not timed
    rng, store = random.Random(numbers.start), EventStore(root)
    for number in numbers:
        recent = LAST_WEEK + timedelta(days=number % 7, minutes=number)
        ts = recent if number < RECENT_SESSIONS else START + timedelta(seconds=rng.randrange(365 * 86_400))
        write(store, f"chat-{number}", number, ts)


def run(root: Path, arguments: list[str], peaks: list[float]) -> None:
    """Notes the process's peak resident megabytes."""
    command = [sys.executable, "-m", "eventsink", "--root", str(root), *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peaks.append(usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def from_nothing(root: Path, arguments: list[str], peaks: list[float]) -> None:
    (root / "cache" / "catalog.sqlite").unlink(missing_ok=True)
    run(root, arguments, peaks)


def time_open_stores(roots: dict[int, Path], many: int, fewest: int) -> None:
    """Time each query alone, and then straight after a turn was added to one session and another was begun."""
    stores, numbers = [EventStore(roots[count]) for count in (many, fewest)], itertools.count()

    def after_writing(store: EventStore, query: Callable[[EventStore], object]) -> float:
        for session_id in ("chat-0", f"new-{(number := next(numbers))}"):
            write(store, session_id, number, LAST_WEEK)
        return seconds(partial(query, store))

    for work, query in QUERIES.items():
        assert len({len(query(store)) for store in stores}) == 1
        idle = race(*(partial(query, store) for store in stores), rounds=31)
        rounds = [[after_writing(store, query) for store in stores] for _ in range(31)]
        for note, times in (("", idle), (", after a write", list(map(median, zip(*rounds, strict=True))))):
            row(f"{work}{note}, in an open store of {many:,}", times[0], f"the same, {fewest:,}", times[1], 3)


def main(few: int = 10_000, many: int = 100_000, fewest: int = 1_000) -> None:
    with scratch() as folder:
        roots = {count: folder / str(count) for count in (few, many, fewest)}
        with ProcessPoolExecutor() as pool:
            shares = [(root, range(n, count, 8)) for count, root in roots.items() for n in range(8)]
            list(pool.map(fill, *zip(*shares, strict=True)))
        large, small = roots[many], roots[few]
        trials = [(from_nothing, ["cost", "--by", "day"], ", with no catalog", 1), *((run, c, "", 3) for c in COMMANDS)]
        memory = []
        heading()
        for how, arguments, note, rounds in trials:
            peaks: list[float] = []
            times = race(partial(how, large, arguments, peaks), partial(how, small, arguments, []), rounds=rounds)
            work = f"`{' '.join(arguments)}`{note}"
            row(f"{work}, {many:,} sessions", times[0], f"the same, {few:,}", times[1], many / few)
            memory.append(f"{work} {max(peaks):.0f} MB")
        time_open_stores(roots, many, fewest)
    print(f"\nPeak memory at {many:,} sessions: {'; '.join(memory)}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
