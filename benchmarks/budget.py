"""This times a budget's check in a large month beside a small one. Usage: budget.py [MANY [FEW [OPEN]]]

MANY and FEW are the sessions of each month, and OPEN is how many sessions are open in the busy process.
"""

from __future__ import annotations

import os
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from common import heading, row, scratch, seconds, show_time

from eventsink import Budget, EventStore, RunRecorder, SessionPersistenceSink, Usage, tagged
from eventsink.recording.requests import RunningRequest

RESPONSES, TENANTS, BUDGETS, ROUNDS = 10, 10, 10_000, 301
TAGS = {"tenant": "t0"}


def response(number: int, **fields: object) -> Usage:
    return Usage(model="gpt-4o", input_tokens=900, output_tokens=40, tags={"tenant": f"t{number % TENANTS}"}, **fields)


def fill(root: Path, numbers: range) -> None:
    os.fsync = os.fdatasync = lambda descriptor: None  # this process only builds the stores, and is not timed
    now = datetime.now(UTC)
    so_far = now - now.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    with SessionPersistenceSink(EventStore(root), strict=True) as sink:
        for number in numbers:
            ts = now - so_far * (number / numbers.stop)
            sink.bus.emit(f"chat-{number}", *(response(number, ts=ts) for _ in range(RESPONSES)))


def start_requests(sink: SessionPersistenceSink, name: str, count: int) -> list[RunningRequest]:
    """Open `count` sessions, each with a request under way. A tenth are the measured tenant's."""
    requests = []
    for number in range(count):
        with tagged(tenant=f"t{number % TENANTS}"), RunRecorder(f"{name}-{number}", sink).step() as step:
            requests.append(step.start_request("gpt-4o", check_budgets=False))
    sink.flush()
    return requests


def hold_open(root: Path, count: int, parent: Connection) -> None:
    with SessionPersistenceSink(EventStore(root), strict=True) as sink:
        requests = start_requests(sink, "elsewhere", count)
        parent.send(len(requests))
        parent.recv()


class Service:
    def __init__(self, root: Path) -> None:
        self.store = EventStore(root)
        self.sink = SessionPersistenceSink(self.store, strict=True)
        self.start_up = seconds(self.budget)

    def budget(self, tenant: str = "t0") -> Budget:
        return Budget(self.store, self.sink.bus, 10**9, tags={"tenant": tenant}, period="month", enforce=True)

    def check(self) -> None:
        self.sink.bus.request_signal.send("current", tags=TAGS)

    def report(self) -> object:
        return self.store.costs((), tags=TAGS, since=datetime.now(UTC).date().replace(day=1)).total

    def after_a_response(self, work: Callable[[], object] | None = None) -> float:
        """Time a check, or other `work`, that has one new response to count, as it has between two requests."""
        self.sink.bus.emit("current", response(0))
        start = time.perf_counter()
        (work or self.check)()
        return time.perf_counter() - start


def medians(*timers: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    return [median(column) for column in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)]


def memory_of_figures(root: Path) -> int:
    tracemalloc.start()
    service = Service(root)
    size = tracemalloc.get_traced_memory()[0]
    service.sink.close()
    return size


def main(many: int = 100_000, few: int = 100, open_count: int = 400) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192 if most == resource.RLIM_INFINITY else min(8192, most), most))
    with scratch() as folder:
        roots = folder / "large", folder / "small", folder / "busy"
        with ProcessPoolExecutor() as pool:
            shares = [
                (root, range(n, count, 4))
                for root, count in zip(roots, (many, few, few), strict=True)
                for n in range(4)
            ]
            list(pool.map(fill, *zip(*shares, strict=True)))
        EventStore(roots[0]).costs()
        with ProcessPoolExecutor(1) as pool:
            memory = pool.submit(memory_of_figures, roots[0]).result()
        large, small, busy = map(Service, roots)
        assert large.budget().status().cost == large.report()

        heading()
        work = f"A check, in a month of {many:,} sessions and {many * RESPONSES:,} responses"
        times = medians(large.after_a_response, small.after_a_response)
        row(work, times[0], f"the same, of {few:,} sessions", times[1], 1.5)
        times = medians(large.after_a_response, partial(large.after_a_response, large.report), rounds=11)
        row("The same check", times[0], "`store.costs` for that tenant and month", times[1], 0.1)
        times = medians(
            *(partial(each.after_a_response, lambda s=each: s.budget("new").close()) for each in (large, small))
        )
        row("Making and closing a budget, in that month", times[0], f"the same, of {few:,} sessions", times[1], 1.5)

        for number in range(BUDGETS):
            busy.budget(f"t{number}")
        times = medians(busy.after_a_response, small.after_a_response)
        row(f"A check, with budgets for {BUDGETS:,} tenants", times[0], "the same, with one", times[1], 1.5)

        requests = start_requests(busy.sink, "here", open_count)
        times = medians(busy.after_a_response, small.after_a_response)
        row(f"A check, with {len(requests)} requests under way here", times[0], "the same, with none", times[1], 4)

        ours, theirs = get_context("spawn").Pipe()
        other = get_context("spawn").Process(target=hold_open, args=(roots[1], open_count, theirs))
        other.start()
        count = ours.recv()
        times = medians(small.after_a_response, large.after_a_response)
        ours.send("done")
        other.join()
        row(
            f"A check, with {count} requests under way in another process",
            times[0],
            "the same, with none",
            times[1],
            20,
        )
        for service in (large, small, busy):
            service.sink.close()
    print(f"\nThe first budget of {many:,} sessions takes {show_time(large.start_up)} and keeps {memory / 1e6:.1f} MB.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
