"""This module imports OpenClaw's sessions. They are pi's entries, in a database for each agent or in older files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path

import zstandard

from eventsink.events.values import Json
from eventsink.formats.common.database import Select, is_database, read_database, table_definitions
from eventsink.formats.common.idle import idle_cutoff
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.pi_entries import PiTranslator, is_openclaws, session_id_in
from eventsink.formats.common.reading import Candidate, SourceLine, derived_uuid

_TABLES = ("transcript_events", "session_windows", "session_nodes")
_MAX_ENTRY_BYTES = 4 * 1024 * 1024  # OpenClaw's schema lets no compressed entry be larger

_SESSIONS = """
    SELECT w.session_id, w.transcript_updated_at, coalesce(n.label, w.display_name, n.display_name) AS name,
        n.fork_source_session_id AS forked_from, p.current_session_id AS spawned_by,
        (SELECT count(*) || ' ' || max(seq) FROM transcript_events e WHERE e.session_id = w.session_id) AS extent
    FROM session_windows w LEFT JOIN session_nodes n ON n.session_key = w.session_key
    LEFT JOIN session_nodes p ON p.session_key = coalesce(w.spawned_by, n.spawned_by)
"""


class _OpenClaw(PiTranslator):
    def begin(self) -> None:
        super().begin()
        self._details: Json = {}

    def entries(self) -> Iterator[SourceLine]:
        path, key = self.source.files[0], self.source.key
        if not key:
            yield from self.reader.lines(path)
            return

        def read(select: Select) -> tuple[list[Json], list[Json]]:
            rows = select("SELECT * FROM transcript_events WHERE session_id = ? ORDER BY seq", key)
            return select(f"{_SESSIONS} WHERE w.session_id = ?", key), rows

        details, rows = read_database(path, _TABLES, read)
        self._details = details[0] if details else {}
        for row in rows:
            line = SourceLine({}, path, row["seq"] + 1, 0)
            try:
                data = row["event_json"] or _decompressed(row.get("event_zstd") or b"")
                self.reader.bytes_read += len(data)
                if len(data) > _MAX_ENTRY_BYTES and not row["event_json"]:
                    self.reader.reject(line, f"in session {key}, it unpacks to more than the limit of 4 MiB")
                    continue
                line = line._replace(value={**json.loads(data)}, size=len(data))
            except (ValueError, TypeError, RecursionError, zstandard.ZstdError):
                self.reader.reject(line, f"in session {key}, it is not a JSON object, plain or compressed")
            else:
                yield line

    def parent_of(self, header: Json) -> str | None:
        return self._details.get("forked_from") or super().parent_of(header) or self._details.get("spawned_by")

    def translate(self, entry: Json) -> None:
        super().translate(entry)
        if entry["type"] == "session":
            self.out.session(name=self._details.get("name"))


def _decompressed(data: bytes) -> bytes:
    """Return at most one byte more than the limit, whatever size the frame claims."""
    with zstandard.ZstdDecompressor().stream_reader(data) as stream:
        return stream.read(_MAX_ENTRY_BYTES + 1)


def _recognise(file: Candidate) -> Source | list[Source] | None:
    if file.path.suffix == ".jsonl":
        session_id = session_id_in(file) if is_openclaws(file) else None
        return Source("openclaw", session_id, (file.path,)) if session_id else None
    if not is_database(file):
        return None
    return [
        Source("openclaw", row["session_id"], (file.path,), key=row["session_id"], revision=derived_uuid(row))
        for row in read_database(file.path, _TABLES, _sessions)
    ] or None


def _sessions(select: Select) -> list[Json]:
    tables = set(table_definitions(select))
    query = f"SELECT *, transcript_updated_at < ? AS is_idle FROM ({_SESSIONS}) WHERE extent IS NOT NULL"
    return select(query, idle_cutoff() * 1000) if tables.issuperset(_TABLES) else []


def _usual_places() -> list[Path]:
    home, profile = Path(os.environ.get("OPENCLAW_HOME") or Path.home()), os.environ.get("OPENCLAW_PROFILE")
    name = f".openclaw-{profile}" if profile and profile.lower() != "default" else ".openclaw"
    return [Path(os.environ.get("OPENCLAW_STATE_DIR") or home / name).expanduser() / "agents"]


IMPORTER = Importer("openclaw", _recognise, _OpenClaw.read, usual_places=_usual_places, suffixes=(".sqlite", ".jsonl"))
