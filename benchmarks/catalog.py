"""`ls` and `cost` as whole processes, on few and on many small sessions. Usage: catalog.py [FEW [MANY]]"""

from __future__ import annotations

import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from common import heading, race, row, scratch

from eventsink import EventStore, Message, SessionPersistenceSink, SessionStarted, Usage

START = datetime(2026, 1, 1, tzinfo=UTC)
COMMANDS = (["ls", "--limit", "20"], ["ls"], ["ls", "--json"], ["cost", "--by", "day"], ["cost", "--by", "session"])


def fill(root: Path, numbers: range) -> None:
    rng = random.Random(numbers.start)
    with SessionPersistenceSink(EventStore(root), strict=True) as sink:
        for number in numbers:
            ts = START + timedelta(seconds=rng.randrange(365 * 86_400))
            sink.bus.emit(
                f"chat-{number}",
                SessionStarted(ts=ts, workspace=f"/srv/app{number % 20}", tags={"customer": f"c{number % 500}"}),
                Message(ts=ts, role="user", content=f"Where is order {number}?"),
                Message(ts=ts, role="assistant", content="It left the warehouse this morning."),
                Usage(ts=ts, model="gpt-4o", input_tokens=rng.randrange(999), cache_read_tokens=1024, output_tokens=40),
            )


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


def main(few: int = 10_000, many: int = 100_000) -> None:
    with scratch() as folder:
        small, large = folder / "few", folder / "many"
        with ProcessPoolExecutor() as pool:
            shares = [(root, range(n, count, 8)) for root, count in ((small, few), (large, many)) for n in range(8)]
            list(pool.map(fill, *zip(*shares, strict=True)))
        trials = [(from_nothing, ["cost", "--by", "day"], ", with no catalog", 1), *((run, c, "", 3) for c in COMMANDS)]
        memory = []
        heading()
        for how, arguments, note, rounds in trials:
            peaks: list[float] = []
            times = race(partial(how, large, arguments, peaks), partial(how, small, arguments, []), rounds=rounds)
            work = f"`{' '.join(arguments)}`{note}"
            row(f"{work}, {many:,} sessions", times[0], f"the same, {few:,}", times[1], many / few)
            memory.append(f"{work} {max(peaks):.0f} MB")
    print(f"\nPeak memory at {many:,} sessions: {'; '.join(memory)}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
