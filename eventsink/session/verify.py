"""Checks a session: the hash chain, the sequence, parent links, and `meta.json` against the log."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from eventsink.errors import DamagedLogError, StorageError, UnsupportedFormatError
from eventsink.events.values import Json
from eventsink.log.chain import Record
from eventsink.log.filesystem import read_file
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.projections.state import SessionState
from eventsink.session.derived import empty_state, fold

Severity = Literal["damage", "loss", "note"]


@dataclass(frozen=True, slots=True)
class Finding:
    """`damage` fails a verification. A `loss` is damage that a repair has acknowledged. A `note` is harmless."""

    severity: Severity
    message: str
    file: str
    line: int | None = None
    offset: int | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}, offset {self.offset}"
        return f"{self.severity}: {place}: {self.message}"


@dataclass(slots=True)
class Verification:
    """The outcome for one session. It is true if nothing is damaged."""

    session_id: str
    records: int = 0
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "damage" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> Json:
        return {"session_id": self.session_id, "ok": self.ok} | asdict(self)

    def add(
        self, severity: Severity, message: str, file: Path, line: int | None = None, offset: int | None = None
    ) -> None:
        self.findings.append(Finding(severity, message, str(file), line, offset))


def verify(folder: SessionFolder) -> Verification:
    result = Verification(folder.session_id)
    try:
        with open_log(folder) as log:
            _Check(log, result).run()
    except DamagedLogError as error:
        result.add("damage", error.reason, error.path, error.line, error.offset)
    except (StorageError, UnsupportedFormatError) as error:
        result.add("damage", str(error), folder.log)
    return result


class _Check:
    def __init__(self, log: Log, result: Verification) -> None:
        self.log, self.result = log, result
        self.state: SessionState = empty_state(log.folder)
        self.uuids: set[str] = set()
        self.unseen_parents: dict[str, int] = {}

    def run(self) -> None:
        log, result = self.log, self.result
        stored_meta = self._read_meta()
        fold(log, self.state, self._checked(log.forward(), stored_meta))
        head = self.state.meta.head
        result.session_id = self.state.meta.id
        if loss := log.shortfall(head):
            raise loss
        if log.size > head.offset:
            self._note_at(head.offset, f"{log.size - head.offset} bytes of an unfinished write follow the last record")
        if missing := [offset for parent, offset in self.unseen_parents.items() if parent not in self.uuids]:
            self._note_at(missing[0], f"{len(missing)} parent link(s) point outside this session; this is the first")
        for name in sorted(log.folder.fs.list_dir(log.folder.path)):
            if name.startswith("unfinished-"):
                result.add("note", "an unfinished write was set aside here", log.folder.path / name)

    def _checked(self, records: Iterator[Record], stored_meta: Json | None) -> Iterator[Record]:
        uuids, meta_head = self.uuids, stored_meta and stored_meta["head"]["hash"]
        for record in records:
            fields = record.fields
            if fields["uuid"] in uuids:
                raise self.log.damage(record.offset, "an earlier record has the same uuid")
            uuids.add(fields["uuid"])
            if (parent := fields.get("parent_uuid")) and str(parent) not in uuids:
                self.unseen_parents.setdefault(str(parent), record.offset)
            yield record
            self.result.records += 1
            if fields["type"] == "repair" and not fields.get("inherited"):
                self._list_losses(fields)
            if fields["hash"] == meta_head and stored_meta:
                self._compare_meta(stored_meta)

    def _read_meta(self) -> Json | None:
        path = self.log.folder.meta
        data = read_file(self.log.folder.fs, path)
        if data is None:
            return None
        try:
            meta: Json = json.loads(data)
            meta["head"]["hash"]
        except (ValueError, KeyError, TypeError, RecursionError):
            self.result.add("note", "it is unreadable, and will be made again from the log", path)
            return None
        return meta

    def _compare_meta(self, stored: Json) -> None:
        expected = self.state.meta.to_json()
        # An older eventsink wrote fewer fields, and a newer one may write more.
        if wrong := [name for name, value in expected.items() if stored.get(name, value) != value]:
            self.result.add("damage", f"it disagrees with the log about {', '.join(wrong)}", self.log.folder.meta)

    def _list_losses(self, repair: Json) -> None:
        for gap in repair["gaps"]:
            size = f"{gap['end'] - gap['start']} bytes are stepped over" if gap["end"] > gap["start"] else "repaired"
            self.result.add("loss", f"{gap['reason']} ({size})", self.log.folder.log, gap["line"], gap["start"])

    def _note_at(self, offset: int, message: str) -> None:
        self.result.add("note", message, self.log.folder.log, self.log.damage(offset, message).line, offset)
