"""This format reads and writes Swink's sessions: `<id>.jsonl`, and `<id>.interrupt.json` during an interrupt."""

from __future__ import annotations

from pathlib import Path

from eventsink.formats.common.importer import ExportFormat
from eventsink.formats.swink.reader import read, recognise
from eventsink.formats.swink.writer import write


def _usual_folder() -> Path:
    import platformdirs

    return platformdirs.user_config_path("swink-agent", appauthor=False, roaming=True) / "sessions"


IMPORTER = ExportFormat(
    "swink", recognise, read, write=write, usual_places=lambda: [_usual_folder()], rewrites_files=True
)
