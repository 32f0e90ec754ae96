"""This times what recording adds to a turn, early and late in a conversation. Usage: turns.py [ADAPTER]...

Each module in `adapters/` has `bare(prompts)` and `recorded(prompts, store)`. Both return a function that runs the
next turn of one conversation: a prompt, a scripted call of a tool, its result and a scripted answer. `bare` keeps the
history in the runtime's own way in memory. The two alternate, and what is added is their median difference.
"""

from __future__ import annotations

import pkgutil
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median

from common import heading, make_messages, row, scratch

from eventsink import EventStore

EARLY, LATE = range(3, 18), range(985, 1016)


def added_seconds(name: str, store: EventStore) -> list[float]:
    module, prompts = import_module(f"adapters.{name}"), [each["content"] for each in make_messages(LATE.stop)]
    turns = module.bare(prompts), module.recorded(prompts, store)
    differences = []
    for _ in range(LATE.stop):
        times = [time.perf_counter()]
        for turn in turns:
            turn()
            times.append(time.perf_counter())
        differences.append(times[2] - 2 * times[1] + times[0])
    return [median(differences[window.start : window.stop]) for window in (LATE, EARLY)]


if __name__ == "__main__":
    heading()
    for adapter in sys.argv[1:] or [each.name for each in pkgutil.iter_modules([Path(__file__).with_name("adapters")])]:
        with scratch() as folder, EventStore(folder) as events:
            late, early = added_seconds(adapter, events)
        row(f"What `{adapter}` adds to turn 1,000", late, "to turn 10", early, 2)
