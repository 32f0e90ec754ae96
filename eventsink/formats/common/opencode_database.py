"""This module finds and reads the sessions in a database of OpenCode or Kilo."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from eventsink.events.values import Json
from eventsink.formats.common.database import Select, is_database, read_database, table_definitions
from eventsink.formats.common.idle import is_idle
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.opencode_entries import OpenCodeTranslator, settled_entries
from eventsink.formats.common.reading import MALFORMED, Candidate, SourceLine, derived_uuid

_TABLES = ("session", "message", "part")
_DETAILS = "SELECT id, parent_id, directory, title, version, time_created FROM session"
_CHANGES = """
    SELECT session_id, count(*) AS size, total(time_updated) AS checksum, max(time_updated) AS latest FROM (
        SELECT session_id, time_updated FROM message UNION ALL SELECT session_id, time_updated FROM part
    ) GROUP BY session_id
"""


def importer_for(name: str) -> Importer:
    """Return the importer of the program called `name`. Its undo deletes rows, which then leave the context."""
    recognise, places = partial(_recognise, name), partial(_usual_places, name)
    return Importer(name, recognise, _Rows.read, usual_places=places, rewrites_files=True, suffixes=(".db",))


class _Rows(OpenCodeTranslator):
    def entries(self) -> Iterator[SourceLine | Json]:
        def read(select: Select) -> list[list[Json]]:
            rows = "SELECT rowid AS number, * FROM {} WHERE session_id = ? ORDER BY {}".format
            queries = (f"{_DETAILS} WHERE id = ?", rows("message", "time_created, id"), rows("part", "id"))
            return [select(sql, self.source.key) for sql in queries]

        sessions, message_rows, part_rows = read_database(self.source.files[0], _TABLES, read)
        if not (sessions and message_rows):  # it was deleted after it was found
            return
        self.is_idle = is_idle(max(row["time_updated"] for row in message_rows + part_rows) / 1000)
        parts = defaultdict(list)
        for row in part_rows:
            if part := self._parse(row, "type"):
                parts[row["message_id"]].append(part)
        messages = [each for row in message_rows if (each := self._parse(row, "role"))]
        yield {"session": sessions[0], "began": message_rows[0]["time_created"]}
        numbers = {row["id"]: row["number"] for row in message_rows}
        for message, entry in settled_entries(messages, parts, self.is_idle):
            size = len(json.dumps(entry))
            self.reader.bytes_read += size
            yield SourceLine(entry, self.source.files[0], numbers[message["id"]], size)

    def _parse(self, row: Json, kind: str) -> Json | None:
        try:
            value = {**json.loads(row["data"]), "id": row["id"]}
            if isinstance(value[kind], str) and all(isinstance(value.get(n, {}), dict) for n in ("time", "state")):
                return value
        except MALFORMED:
            pass
        line = SourceLine({}, self.source.files[0], row["number"], 0)
        self.reader.reject(line, f"the data of row {row['id']} is not a JSON object of the expected form")
        return None


def _recognise(name: str, file: Candidate) -> list[Source] | None:
    def read(select: Select) -> list[Source]:
        tables = table_definitions(select)
        is_kilo = file.path.name.startswith("kilo") or any(each.startswith("kilo_") for each in tables)
        if not all("time_updated" in tables.get(each, "") for each in _TABLES) or is_kilo != (name == "kilo"):
            return []
        changes = {row["session_id"]: row | {"idle": is_idle(row["latest"] / 1000)} for row in select(_CHANGES)}
        return [
            Source(name, id_, (file.path,), key=id_, revision=derived_uuid(row, changes[id_]))
            for row in select(_DETAILS)
            if (id_ := row["id"]) in changes
        ]

    return read_database(file.path, _TABLES, read) if is_database(file) else None


def _usual_places(name: str) -> list[Path]:
    """Return the databases and not their folder, which holds credentials and copies of projects too."""
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / name
    chosen = folder / (os.environ.get(f"{name.upper()}_DB") or f"{name}.db")
    return list(dict.fromkeys([chosen, folder / f"{name}.db", *sorted(folder.glob(f"{name}-*.db"))]))
