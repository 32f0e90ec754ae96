"""What the benchmarks share: messages, timing and the result table."""

from __future__ import annotations

import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")

Message = dict[str, str]


def make_messages(count: int) -> list[Message]:
    """Messages of 1 KB."""
    rng = random.Random(1)
    vocabulary = ["".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 9))) for _ in range(3000)]
    prose = " ".join(rng.choices(vocabulary, k=100_000))
    starts = (rng.randrange(len(prose) - 1000) for _ in range(count))
    return [{"role": "assistant" if n % 2 else "user", "content": prose[at : at + 1000]} for n, at in enumerate(starts)]


@contextmanager
def scratch() -> Iterator[Path]:
    """Under the working directory: the temporary folder may be in memory, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder:
        yield Path(folder).resolve()


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(*works: Callable[[], object], rounds: int) -> list[float]:
    """The median time of each. They take turns, so that a busy moment falls on all alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def show_time(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.0f} µs"
    return f"{value * 1e3:.1f} ms" if value < 1 else f"{value:.2f} s"


def heading() -> None:
    print("| Work | eventsink | Beside | Its time | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)


def row(work: str, ours: float, peer: str, theirs: float, target: float | None = None) -> None:
    ratio = ours / theirs
    verdict = "" if target is None else f"≤ {target:g}" + ("" if ratio <= target else " **missed**")
    print(f"| {work} | {show_time(ours)} | {peer} | {show_time(theirs)} | {ratio:.3g} | {verdict} |", flush=True)
