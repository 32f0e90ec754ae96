"""How long whole processes take to begin, beside one that only imports pydantic."""

from __future__ import annotations

import sys

from common import race, scratch, show_time
from importing import Command

STARTS = {
    "`from pydantic import BaseModel`": ["-c", "from pydantic import BaseModel; type('M', (BaseModel,), {})"],
    "`import eventsink`": ["-c", "import eventsink"],
    "`from eventsink import EventStore`": ["-c", "from eventsink import EventStore"],
    "`eventsink --help`": ["-m", "eventsink", "--help"],
    "`eventsink ls --json`, with no sessions": ["-m", "eventsink", "ls", "--json"],
}

if __name__ == "__main__":
    with scratch() as home:
        times = race(*(Command(sys.executable, *each, HOME=home) for each in STARTS.values()), rounds=21)
    print("| Process | Time | Ratio |\n|---|---|---|")
    for name, time in zip(STARTS, times, strict=True):
        print(f"| {name} | {show_time(time)} | {time / times[0]:.2f} |")
