"""This times what recording adds to a turn, early and late in a conversation. Usage: turns.py [ADAPTER]...

Each module in `adapters/` has `bare(prompts)` and `recorded(prompts, store)`. Both return a function that runs the
next turn of one conversation: a prompt, a scripted call of a tool, its result and a scripted answer. `bare` keeps the
history in the runtime's own way in memory. The two alternate, and what is added is their median difference.

Where a thousand real turns would take many minutes, the function also has `skip(count)`, which adds that many turns to
the history without running them.
"""

from __future__ import annotations

import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from statistics import median

from common import heading, make_messages, row, scratch, seconds

from eventsink import EventStore

EARLY, LATE, ROUNDS = 3, 990, 21  # the turns that the two conversations have had before they are timed


def added_seconds(name: str, folder: Path) -> list[float]:
    """Return what is added to a long conversation and to a short one. They alternate, as the machine's speed varies."""
    module, prompts = import_module(f"adapters.{name}"), [each["content"] for each in make_messages(LATE + ROUNDS)]
    pairs = []
    for earlier in (LATE, EARLY):
        pairs.append(pair := (module.bare(prompts), module.recorded(prompts, EventStore(folder / str(earlier)))))
        skipped = earlier - EARLY if hasattr(pair[0], "skip") else 0
        for turn in pair if skipped else ():
            turn.skip(skipped)
        for turn in pair * (earlier - skipped):
            turn()
    rounds = [[seconds(recorded) - seconds(bare) for bare, recorded in pairs] for _ in range(ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    heading()
    for adapter in sys.argv[1:] or [each.name for each in pkgutil.iter_modules([Path(__file__).with_name("adapters")])]:
        with scratch() as folder:
            late, early = added_seconds(adapter, folder)
            for root in folder.iterdir():
                EventStore(root).close()
        row(f"What `{adapter}` adds to turn 1,000", late, "to turn 10", early, 2)
