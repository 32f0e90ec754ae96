"""This module checks a session: its hash chain, sequence and parent links, its stored meta, and any seals."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from eventsink.errors import (
    DamagedLogError,
    InvalidArgumentError,
    Location,
    SessionNotFoundError,
    StorageError,
    StorageUnavailableError,
    UnsupportedFormatError,
)
from eventsink.events.values import Json, format_time
from eventsink.projections.state import SessionState
from eventsink.session.many import chosen_sessions
from eventsink.session.seals import Seal
from eventsink.session.state import apply_each, empty_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.damage import find_damage
from eventsink.storage.reader import CONVERTED_LINE_ENDS, LogReader, is_own_repair

Severity = Literal["damage", "loss", "note"]


@dataclass(frozen=True, slots=True)
class Finding:
    """A finding is one thing that a verification noticed.

    Attributes:
        severity: `damage` fails the verification. A `loss` was acknowledged by a repair or a deletion. A `note` is
            harmless.
        message: What was found.
        file: Where it was found, with the `line` and the byte `offset` if it is inside a log.
    """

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
    """A verification is the result of checking one session. It is true if nothing is damaged.

    Attributes:
        records: How many records could be read.
        sealed_records: How many of them a seal proves.
        findings: Everything that was noticed.
    """

    session_id: str
    records: int = 0
    sealed_records: int = 0
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """This is true if no finding is damage."""
        return not any(finding.severity == "damage" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> Json:
        """Return the verification as `eventsink verify --json` prints it."""
        return {"session_id": self.session_id, "ok": self.ok} | asdict(self)

    def add(self, severity: Severity, message: str, file: Location, *place: int) -> None:
        """Add a finding with this `severity` and `message` about `file`. `place` is its line and offset, if it has
        them.
        """
        self.findings.append(Finding(severity, message, str(file), *place))


def verify(session: StoredSession, seals: Sequence[Seal] = ()) -> Verification:
    result = Verification(session.id)
    losses: list[DamagedLogError] = []
    try:
        with session.read(losses.append) as log:
            state = empty_state(session.id)
            _Check(log, result, seals, losses, state).run(lambda record: state.apply(record.fields, record.end))
        _note_conflicting_copies(session, result)
    except DamagedLogError as error:
        result.add("damage", error.reason, error.path, error.line, error.offset)
    except StorageUnavailableError:
        raise
    except (StorageError, UnsupportedFormatError) as error:
        result.add("damage", str(error), session.log_location)
    except SessionNotFoundError:
        for log_id in {each.log_id for each in seals}:
            result.add("damage", f"the session was sealed, and {_fate(session, log_id, 'is gone')}", session.location)
    return result


def verify_while_folding(
    log: LogReader, losses: list[DamagedLogError], state: SessionState, apply: Callable[[Record], object]
) -> Verification | None:
    """Verify a log in the one pass that gives `apply` its records. Return None if it is damaged; `verify` says how.

    `apply` must fold each record into `state`, which starts empty. `losses` is where `log` reports a lost tail.
    """
    result = Verification(log.session.id)
    try:
        _Check(log, result, (), losses, state).run(apply)
        _note_conflicting_copies(log.session, result)
    except (DamagedLogError, StorageError):
        return None
    return result if result.ok else None


def _note_conflicting_copies(session: StoredSession, result: Verification) -> None:
    for copy in session.conflicting_copies():
        result.add(
            "note", "another host wrote other records under this id; this root holds them", copy.backend.location
        )


def sessions_to_verify(backend: Backend, seals: Iterable[Seal]) -> dict[StoredSession, list[Seal]]:
    """Return the sessions that exist and those that a seal says should, each with its seals."""
    sessions: dict[StoredSession, list[Seal]] = {session: [] for session in chosen_sessions(backend)}
    for each in seals:
        if isinstance(each, str):
            raise InvalidArgumentError("verify takes seals. To check one session, call store.session(id).verify().")
        sessions.setdefault(backend.session(each.session_id), []).append(each)
    return sessions


class _Check:
    def __init__(
        self,
        log: LogReader,
        result: Verification,
        seals: Sequence[Seal],
        losses: list[DamagedLogError],
        state: SessionState,
    ) -> None:
        self.losses = losses  # where the reader reports a lost tail
        self.log, self.result, self.seals = log, result, [each for each in seals if each.seq]
        self.state = state
        self.uuids: set[int] = set()  # hashes of them, to save memory
        self.unseen_parents: dict[int, int] = {}
        self.sealed: dict[int, Record] = {}
        self.repairs: list[Json] = []

    def run(self, apply: Callable[[Record], object]) -> None:
        log, result = self.log, self.result
        try:
            apply_each(log, self._checked(log.forward()), apply)
        except DamagedLogError as error:
            if error.reason == CONVERTED_LINE_ENDS:
                raise
            gaps = find_damage(log).gaps
            if not gaps or gaps[0].start != error.offset:
                result.add("damage", error.reason, error.path, error.line, error.offset)
            for gap in gaps:
                result.add("damage", gap.reason, error.path, gap.line, gap.start)
            return
        finally:
            result.records = sum(self.state.meta.event_counts.values())
        self._check_the_end()
        for each in self.seals:
            self._check_seal(each)

    def _checked(self, records: Iterator[Record]) -> Iterator[Record]:
        uuids, stored_meta = self.uuids, self._read_meta()
        watched = {1, self.log.synced.seq, *(each.seq for each in self.seals)}
        for record in records:
            fields = record.fields
            if (uuid := hash(fields["uuid"])) in uuids:
                raise self.log.damage_at(record.offset, "an earlier record has the same uuid")
            uuids.add(uuid)
            if "parent_uuid" in fields and (parent := hash(str(fields["parent_uuid"]))) not in uuids:
                self.unseen_parents.setdefault(parent, record.offset)
            yield record
            if is_own_repair(fields):
                self._list_losses(fields)
            if fields["seq"] in watched:
                self.sealed[fields["seq"]] = record
                if stored_meta and record.end == self.log.synced:
                    self._compare_meta(stored_meta)

    def _check_the_end(self) -> None:
        log, head = self.log, self.state.meta.head
        for loss in self.losses:
            self.result.add("damage", loss.reason, loss.path, loss.line, loss.offset)
        if log.size > head.offset:
            self._add_at("note", f"{log.size - head.offset} bytes of an unfinished write follow", head.offset)
        if missing := [offset for parent, offset in self.unseen_parents.items() if parent not in self.uuids]:
            self._add_at("note", f"{len(missing)} parent link(s) point outside the session, first here", missing[0])
        if any(lane.awaited_summary for lane in self.state.lanes.values()):
            self.result.add("note", "a compaction names a summary that is not in the session", log.location)
        for location in log.session.set_aside_writes():
            self.result.add("note", "an unfinished write was set aside here", location)

    def _check_seal(self, seal: Seal) -> None:
        meta, record = self.state.meta, self.sealed.get(seal.seq)
        replaces = self.sealed[1].fields.get("replaces", []) if 1 in self.sealed else []
        if record and record.fields["hash"] == seal.hash:
            later = (gap for repair in self.repairs if repair["seq"] > seal.seq for gap in repair["gaps"])
            if gap := next((gap for gap in later if gap["start"] <= record.offset), None):
                self._add_at("damage", "sealed records here have been damaged since the seal", gap["start"])
            else:
                self.result.sealed_records = max(self.result.sealed_records, seal.seq)
        elif old := next((head for head in replaces if head["log_id"] == seal.log_id), None):
            if old["seq"] > seal.seq or old["hash"] == seal.hash:
                named = "the sealed head" if old["hash"] == seal.hash else "a later head than the seal"
                self._add_at("loss", f"the text was deleted and the usage kept; the log names {named}", 0)
            else:
                self._add_at("damage", "the text was deleted from a log that did not match the seal", 0)
        elif meta.head.seq and meta.log_id != seal.log_id:
            fate = _fate(self.log.session, seal.log_id, "has been rewritten or replaced")
            self._add_at("damage", f"this is not the log that was sealed, which {fate}", 0)
        elif record:
            self._add_at(
                "damage", f"the log was rewritten at or before record {seal.seq}, the sealed one", record.offset
            )
        else:
            self._add_at(
                "damage", f"the sealed record {seal.seq} is gone; the log ends at {meta.head.seq}", meta.head.offset
            )

    def _read_meta(self) -> Json | None:
        path, data = self.log.session.meta_location, self.log.session.stored_meta()
        if data is not None and not self.log.synced.seq and self.log.size:
            self.result.add("note", "it is unreadable, and will be made again from the log", path)
        try:
            meta: Json = json.loads(data or b"")
            return meta if meta["head"]["hash"] == self.log.synced.hash else None  # else a writer has moved on
        except (ValueError, KeyError, TypeError, RecursionError):
            return None

    def _compare_meta(self, stored: Json) -> None:
        expected = self.state.meta.to_json()
        # An older eventsink wrote fewer fields, and a newer one may write more.
        if wrong := [name for name, value in expected.items() if stored.get(name, value) != value]:
            message = f"it disagrees with the log about {', '.join(wrong)}; `eventsink rebuild` makes it again"
            self.result.add("damage", message, self.log.session.meta_location)

    def _list_losses(self, repair: Json) -> None:
        self.repairs.append(repair)
        for gap in repair["gaps"]:
            size = f"{gap['end'] - gap['start']} bytes are stepped over" if gap["end"] > gap["start"] else "noted"
            self.result.add("loss", f"{gap['reason']} ({size})", self.log.location, gap["line"], gap["start"])

    def _add_at(self, severity: Severity, message: str, offset: int) -> None:
        self.result.add(severity, message, self.log.location, self.log.line_number(offset), offset)


def _fate(session: StoredSession, log_id: str, otherwise: str) -> str:
    deleted = session.deleted_at(log_id)
    return f"was deleted through eventsink at {format_time(deleted)}" if deleted else otherwise
