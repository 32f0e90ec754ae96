"""`show --last` on a long session, and how soon and how cheaply `tail -f` sees what another process writes."""

from __future__ import annotations

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from common import heading, make_messages, race, row, scratch, show_time

from eventsink import EventStore, Message, SessionPersistenceSink

SESSIONS, TRIALS, IDLE_SECONDS, TARGET_SECONDS = 5000, 20, 5, 0.2


def command(root: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "eventsink", "--root", str(root), *arguments]


def show_last(root: Path) -> None:
    with SessionPersistenceSink(EventStore(root), strict=True) as sink:
        for name, count in (("long", 100_000), ("short", 1000)):
            for message in make_messages(count):
                sink.bus.emit(name, Message(**message))
    run = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
    shows = (partial(run, command(root, "show", name, "--last", "20")) for name in ("long", "short"))
    long, short = race(*shows, rounds=31)
    heading()
    row("`show --last 20`, 100,000 messages", long, "1,000 messages", short, 1.2)


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def follow(work: str, root: Path, arguments: Sequence[str], written: Sequence[str]) -> None:
    """A delay runs from just before `emit` until the follower has printed the message."""
    rng, delays = random.Random(1), []
    with subprocess.Popen(command(root, "tail", "-f", "-n", "1", *arguments), stdout=subprocess.PIPE) as follower:
        lines = iter(follower.stdout)
        next(lines)
        time.sleep(2)
        with SessionPersistenceSink(EventStore(root), strict=True) as sink:
            for number, session_id in enumerate(written):
                time.sleep(rng.uniform(0.1, 0.3))
                text, start = f"{work} {number}.", time.perf_counter()
                sink.bus.emit(session_id, Message(role="user", content=text))
                next(line for line in lines if text.encode() in line)
                delays.append(time.perf_counter() - start)
        time.sleep(2)
        before = cpu_seconds(follower.pid)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(follower.pid) - before) / IDLE_SECONDS
        follower.terminate()
    verdict = f"≤ {show_time(TARGET_SECONDS)}" + ("" if max(delays) <= TARGET_SECONDS else " **missed**")
    print(f"| {work} | {show_time(statistics.median(delays))} | {show_time(max(delays))} | {verdict} | {idle:.1%} |")


def main() -> None:
    with scratch() as root:
        show_last(root)
    with scratch() as root:
        with SessionPersistenceSink(EventStore(root), strict=True) as sink:
            for number in range(SESSIONS):
                sink.bus.emit(f"s{number}", Message(role="user", content="hi"))
        print("\n| `tail -f` | Median delay | Longest | Target | Idle CPU |\n|---|---|---|---|---|", flush=True)
        follow("One session", root, ["s0"], ["s0"] * TRIALS)
        follow(f"All of {SESSIONS:,}, a busy one", root, [], ["s0"] * TRIALS)
        follow(f"All of {SESSIONS:,}, a dormant one waking", root, [], [f"s{100 * n + 1}" for n in range(TRIALS)])


if __name__ == "__main__":
    main()
