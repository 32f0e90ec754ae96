"""This module finds and restores the sessions of the pi coding agent. Each is one JSON Lines file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.pi_entries import PiTranslator, is_openclaws, session_id_in
from eventsink.formats.common.reading import Candidate
from eventsink.formats.common.restoring import RestorePlan, SessionToRestore, json_lines, lacks_header, safe_name


def _recognise(file: Candidate) -> Source | None:
    session_id = session_id_in(file)
    return Source("pi", session_id, (file.path,)) if session_id and not is_openclaws(file) else None


def _usual_places() -> list[Path]:
    folder = Path(os.environ.get("PI_CODING_AGENT_DIR") or Path.home() / ".pi" / "agent")
    return [Path(os.environ.get("PI_CODING_AGENT_SESSION_DIR") or folder / "sessions").expanduser()]


def _restore(session: SessionToRestore) -> RestorePlan:
    session_id, header = safe_name(session.meta.id), session.entries[0].value
    if (header.get("type"), header.get("id")) != ("session", session_id):
        raise lacks_header(session)
    name = f"{re.sub('[:.]', '-', safe_name(header['timestamp']))}_{session_id}.jsonl"
    if not os.environ.get("PI_CODING_AGENT_SESSION_DIR"):  # that folder has none for each workspace
        name = "--{}--/{}".format(re.sub(r"[/\\:]", "-", re.sub(r"^[/\\]", "", header["cwd"])), name)
    content = json_lines(entry.value for entry in session.entries)
    return RestorePlan({name: content}, ["pi", "--session", session_id])


IMPORTER = Importer(
    "pi", _recognise, PiTranslator.read, usual_places=_usual_places, suffixes=(".jsonl",), restore=_restore
)
