"""This format reads Codex's rollouts.

A rollout is a thread's transcript. It is `sessions/YYYY/MM/DD/rollout-<time>-<thread id>.jsonl` in Codex's home folder.
"""

from __future__ import annotations

import os
from pathlib import Path

from eventsink.formats.codex.entries import NAME
from eventsink.formats.codex.files import recognise
from eventsink.formats.codex.reader import read
from eventsink.formats.codex.restoring import restore
from eventsink.formats.common.importer import Importer


def _usual_folder() -> Path:
    return Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()


IMPORTER = Importer(
    NAME,
    recognise,
    read,
    usual_places=lambda: [_usual_folder()],
    suffixes=(".jsonl", ".jsonl.zst"),
    version=2,
    restore=restore,
)
