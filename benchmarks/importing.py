"""Importing and reporting Claude Code's history, beside two peers. Usage: importing.py HISTORY [SMALLER_HISTORY]

A history is a folder that holds `projects/`. `ccusage` and `agentsview` must be on the PATH, as in `make bench`.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from common import heading, race, row, scratch, seconds
from history import new_id, transcript_lines

from eventsink import EventStore
from eventsink.transfer.importing import run_import
from eventsink.transfer.request import ImportRequest
from eventsink.transfer.watching import ImportWatch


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


def eventsink(root: Path, *arguments: object) -> Command:
    return Command(sys.executable, "-m", "eventsink", "--root", root, *arguments, HOME=root.parent)


def beside_ccusage(home: Path, history: Path) -> tuple[float, list[str]]:
    """Print the rows, and return the first import's time and the remarks that go under the table."""
    root, peer = home / "root", "`ccusage claude daily --offline`"
    ccusage = Command("ccusage", "claude", "daily", "--offline", "--json", HOME=home, CLAUDE_CONFIG_DIR=history)
    importing, cost = eventsink(root, "import", history / "projects"), eventsink(root, "cost", "--by", "day")
    ccusage()  # and the files are in the page cache
    first, import_peak = seconds(importing), importing.peak
    usage_only = seconds(eventsink(home / "usage", "import", "--usage-only", history / "projects"))
    report, again, theirs = race(cost, importing, ccusage, rounds=5)
    row("`cost --by day`", report, peer, theirs, 0.1)
    row("First import", first, "the same", theirs, 6)
    row("First import, `--usage-only`", usage_only, "the same", theirs, 3)
    row("Import again, with nothing new", again, "the same", theirs, 0.18)
    plain_size, packing = size(root / "sessions"), seconds(eventsink(root, "pack"))
    cost()  # the catalog notes that the logs were packed
    report, again, theirs = race(cost, importing, ccusage, rounds=5)
    row("`cost --by day`, packed", report, "the same", theirs, 0.06)
    row("Import again, packed", again, "the same", theirs, 0.18)
    (totals := eventsink(root, "cost", "--json"))()
    ours, peers = json.loads(totals.output)["total"], json.loads(ccusage.output)["totals"]
    return first, [
        f"Output tokens: {ours['output_tokens']:,}; by ccusage: {peers['outputTokens']:,}.",
        f"Peak memory: `cost` {cost.peak:.0f} MB (target 150), import {import_peak:.0f} MB a process (400),",
        f"ccusage {ccusage.peak:.0f} MB. The sessions are {plain_size / size(history):.2f}x the source (2),",
        f"and {size(root / 'sessions') / size(history):.2f}x (0.4) after a `pack` of {packing:.0f} s.",
    ]


def beside_agentsview(home: Path, history: Path) -> tuple[float, str]:
    """Print the rows, and return the first import's time and a remark. The peer also builds its search index."""
    quiet = {"AGENTSVIEW_NO_DAEMON": 1, "DO_NOT_TRACK": 1, "AGENTSVIEW_DISABLE_UPDATE_CHECK": 1}
    agentsview = Command("agentsview", "sync", HOME=home, CLAUDE_PROJECTS_DIR=history / "projects", **quiet)
    importing = eventsink(home / "small", "import", history / "projects")
    first, theirs = race(importing, agentsview, rounds=1)
    row(f"First import of {size(history) / 1e6:.0f} MB", first, "`agentsview sync`", theirs)
    again, theirs = race(importing, agentsview, rounds=5)
    row("Import that again", again, "the same", theirs)
    return first, f"agentsview's folder is {size(home / '.agentsview') / size(history):.2f}x its source."


def watching(home: Path, megabytes: int) -> Callable[[], object]:
    """Return a round of `--watch` in which a transcript of that size has gained one line."""
    path, store = home / f"watch-{megabytes}" / f"{new_id()}.jsonl", EventStore(home / f"watch-{megabytes}-root")
    path.parent.mkdir()
    lines = transcript_lines(path.stem, "/srv/app", datetime.now(UTC), steps=10**9)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            print(next(lines), file=file)
    importing = partial(run_import, store, ImportRequest(path), ImportWatch())
    importing()

    def one_more_line() -> None:
        with path.open("a") as file:
            print(next(lines), file=file)
        assert importing().events

    return one_more_line


def main(history: Path, smaller: Path | None = None) -> None:
    if not (shutil.which("ccusage") and shutil.which("agentsview")):
        sys.exit(__doc__)
    with scratch() as home:
        heading()
        first, remarks = beside_ccusage(home, history)
        if smaller:
            small, remark = beside_agentsview(home, smaller)
            times = size(history) / size(smaller)
            row("First import", first, f"the same, of {times:.1f} times less", small, round(times, 1))
            remarks.append(remark)
        large, small = race(watching(home, 50), watching(home, 1), rounds=21)
        row("`--watch`, a new line after 50 MB", large, "the same, after 1 MB", small)
        print("", *remarks, sep="\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
