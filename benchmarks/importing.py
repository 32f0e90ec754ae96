"""Importing and reporting Claude Code's history, beside ccusage. Usage: importing.py HISTORY [SMALLER_HISTORY]

A history is a folder that holds `projects/`. `ccusage` must be on the PATH: `npm install -g ccusage@20.0.24`.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import heading, race, row, scratch, seconds


class Command:
    """A whole process. `peak` is the resident megabytes of its largest process so far."""

    def __init__(self, *arguments: object, **environment: object) -> None:
        self._arguments = [str(each) for each in arguments]
        self._environment = {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in environment.items()}
        self.peak, self.output = 0.0, b""

    def __call__(self) -> None:
        with tempfile.TemporaryFile() as output:
            _, status, usage = os.wait4(subprocess.Popen(self._arguments, env=self._environment, stdout=output).pid, 0)
            assert status == 0, self._arguments
            output.seek(0)
            self.output = output.read()
        self.peak = max(self.peak, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main(history: Path, smaller: Path | None = None) -> None:
    if not shutil.which("ccusage"):
        sys.exit(__doc__)
    with scratch() as home:
        eventsink = partial(Command, sys.executable, "-m", "eventsink", "--root", HOME=home)
        ccusage = Command("ccusage", "claude", "daily", "--offline", "--json", HOME=home, CLAUDE_CONFIG_DIR=history)
        importing = eventsink(home / "root", "import", history / "projects")
        cost = eventsink(home / "root", "cost", "--by", "day")
        ccusage()  # and the files are in the page cache
        first = seconds(importing)
        import_peak = importing.peak
        report, again, theirs = race(cost, importing, ccusage, rounds=5)
        heading()
        row("`cost --by day`", report, "`ccusage claude daily --offline`", theirs, 0.1)
        row("First import", first, "the same", theirs, 7)
        row("Import again, with nothing new", again, "the same", theirs, 0.2)
        if smaller:
            small = seconds(eventsink(home / "small", "import", smaller / "projects"))
            times = size(history) / size(smaller)
            row("First import", first, f"the same, of {times:.1f} times less", small, round(times, 1))
        (totals := eventsink(home / "root", "cost", "--json"))()
        ours, peers = json.loads(totals.output)["total"], json.loads(ccusage.output)["totals"]
        print(f"\nOutput tokens: {ours['output_tokens']:,}; by ccusage: {peers['outputTokens']:,}.")
        print(f"Peak memory: `cost` {cost.peak:.0f} MB (target 150), import {import_peak:.0f} MB a process (400),")
        print(f"ccusage {ccusage.peak:.0f} MB. The store is {size(home / 'root') / size(history):.2f}x the source (2).")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
