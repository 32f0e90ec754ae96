"""`eventsink statusline` on an imported history, beside start-up and ccusage. Usage: statusline.py HISTORY

A history is a folder that holds `projects/`, and is only read. `ccusage` must be on the PATH, as in `make bench`.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

from common import heading, race, row, scratch
from history import RANDOM, new_id, transcript_lines


def command(home: Path, *arguments: object, stdin: str = "", **more: str) -> Callable[[], str]:
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)} | more
    return lambda: subprocess.check_output(list(map(str, arguments)), input=stdin, env=environment, text=True)


def compare(home: Path, history: Path, megabytes: float) -> str:
    """Print the rows for a running session of that size, and return the last lines of both programs."""
    path = home / "running" / "projects" / "-srv-app" / f"{new_id()}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    began = datetime.now(UTC) - timedelta(hours=megabytes * 0.55 + 0.1)  # the lines then end at about the present
    lines = transcript_lines(path.stem, "/srv/app", began, steps=10**9)

    def grow() -> None:
        with path.open("a") as file:
            file.writelines(f"{line}\n" for line in islice(lines, 4))  # this always holds a new response

    grow()
    while path.stat().st_size < megabytes * 1e6:
        grow()
    given = {"session_id": path.stem, "transcript_path": str(path), "cwd": "/srv/app"}
    stdin = json.dumps(given | {"model": {"id": "claude-sonnet-4-6", "display_name": "Sonnet"}})
    eventsink = sys.executable, "-m", "eventsink", "--root"
    ours = command(home, *eventsink, home / "root", "statusline", stdin=stdin)
    empty = command(home, *eventsink, home / "empty", "ls", "--json")
    folders = f"{history},{home / 'running'}"
    # Without --no-cache, ccusage can repeat its last line for a second, whatever the transcript has gained.
    ccusage = command(home, "ccusage", "statusline", "--offline", "--no-cache", stdin=stdin, CLAUDE_CONFIG_DIR=folders)
    printed = [ours()]
    _, grown, unchanged, start_up, theirs = race(grow, lambda: printed.append(ours()), ours, empty, ccusage, rounds=11)
    assert len({line.split(" · ")[0] for line in printed}) == len(printed), printed
    assert not any("?" in line or "not up to date" in line for line in printed), printed
    session, baseline = f"`statusline`, a session of {megabytes:g} MB", "`ls --json` on an empty store"
    row(f"{session}, unchanged", unchanged, baseline, start_up, 1.5)
    row(f"{session}, grown", grown, "the same", start_up, 1.5)
    row(f"{session}, grown", grown, "`ccusage statusline`", theirs, 1)
    return printed[-1] + ccusage()


def main(history: Path) -> None:
    RANDOM.seed(2)  # or the running session would have the ids of the history's first
    with scratch() as home:
        for arguments in ("import", history / "projects"), ("ls",):
            command(home, sys.executable, "-m", "eventsink", "--root", home / "root", *arguments)()
        heading()
        print("", *[compare(home, history, megabytes) for megabytes in (0.45, 5)], sep="\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not shutil.which("ccusage"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
