"""This module finds the sessions of the pi coding agent. Each is one JSON Lines file."""

from __future__ import annotations

import os
from pathlib import Path

from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.pi_entries import PiTranslator, is_openclaws, session_id_in
from eventsink.formats.common.reading import Candidate


def _recognise(file: Candidate) -> Source | None:
    session_id = session_id_in(file)
    return Source("pi", session_id, (file.path,)) if session_id and not is_openclaws(file) else None


def _usual_places() -> list[Path]:
    folder = Path(os.environ.get("PI_CODING_AGENT_DIR") or Path.home() / ".pi" / "agent")
    return [Path(os.environ.get("PI_CODING_AGENT_SESSION_DIR") or folder / "sessions").expanduser()]


IMPORTER = Importer("pi", _recognise, PiTranslator.read, usual_places=_usual_places, suffixes=(".jsonl",))
