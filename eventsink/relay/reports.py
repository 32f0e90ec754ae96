"""These reports say what shipping and collecting did, and what needs a person's attention."""

from __future__ import annotations

from dataclasses import dataclass, field

from eventsink.events.report_json import report_json
from eventsink.events.values import Json
from eventsink.session.many import SkippedSession


@dataclass(slots=True)
class ShipReport:
    """A ship report says what `ship` sent.

    Attributes:
        records: The number of records that the server acknowledged.
        sessions: The ids of the sessions that those records belong to.
        skipped_sessions: The sessions that could not be read to their end, each with the cause.
    """

    records: int = 0
    sessions: set[str] = field(default_factory=set)
    skipped_sessions: list[SkippedSession] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """This is true if no session was skipped."""
        return not self.skipped_sessions

    def to_json(self) -> Json:
        """Return the report as `eventsink ship --json` prints it."""
        return {"ok": self.ok} | report_json(self)


@dataclass(frozen=True, slots=True)
class MissingRecords:
    """This is a gap in a session: later records have come and are pending, but an earlier one has not.

    Attributes:
        session_id: The session that has the gap.
        from_seq: The record from which its host must ship it again.
    """

    session_id: str
    from_seq: int


@dataclass(frozen=True, slots=True)
class Conflict:
    """A conflict is a second log under one session id, with different records. Both logs are kept whole.

    Attributes:
        session_id: The id that both logs have.
        seq: The number of the first record that differs.
        root: The eventsink root that holds the second log.
    """

    session_id: str
    seq: int
    root: str


@dataclass(frozen=True, slots=True)
class SetAside:
    """This names a malformed message. It is kept in `file`, and `reason` says what is wrong with it."""

    file: str
    reason: str


@dataclass(slots=True)
class CollectReport:
    """A collect report says what `collect` or `pull` received.

    Attributes:
        records: The number of records that were appended.
        duplicates: The number of records that the store had already.
        missed_messages: The number of messages that expired or were purged before this store had collected them.
        sessions: The ids of the sessions that gained records.
        withheld: The ids of the sessions whose records were dropped, because they were deleted here.
        gaps: The sessions whose pending records wait for an earlier one.
        conflicts: The new conflicts between hosts.
        set_aside: The malformed messages.
        skipped_sessions: The sessions that are locked, damaged or of a newer format here. Their records are pending.
    """

    records: int = 0
    duplicates: int = 0
    missed_messages: int = 0
    sessions: set[str] = field(default_factory=set)
    withheld: set[str] = field(default_factory=set)
    gaps: list[MissingRecords] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    set_aside: list[SetAside] = field(default_factory=list)
    skipped_sessions: list[SkippedSession] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """This is true if nothing needs attention. Duplicates and withheld sessions do not."""
        return not (self.gaps or self.conflicts or self.set_aside or self.skipped_sessions or self.missed_messages)

    def to_json(self) -> Json:
        """Return the report as `eventsink collect --json` prints it."""
        return {"ok": self.ok} | report_json(self)


@dataclass(slots=True)
class EraseReport:
    """An erase report says what `erase` did, and what it could not reach.

    Attributes:
        deleted: The ids of the sessions that are erased here, and that the other stores have been told to erase.
        spared: The ids of the sessions that were left alone, because they had stopped matching the filter.
        skipped_sessions: The sessions that could not be erased here, each with the cause.
        not_purged: The sessions whose messages are still in the stream, each with the cause.
        unconfirmed: The shippers and collectors that have not confirmed every erasure, with their hosts and roots.
    """

    deleted: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    skipped_sessions: list[SkippedSession] = field(default_factory=list)
    not_purged: list[SkippedSession] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """This is true if the erasures have reached every place that is known."""
        return not (self.skipped_sessions or self.not_purged or self.unconfirmed)

    def to_json(self) -> Json:
        """Return the report as a JSON object."""
        return {"ok": self.ok} | report_json(self)
