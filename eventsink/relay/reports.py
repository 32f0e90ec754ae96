"""What shipping and collecting did, and what needs a person."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from eventsink.events.values import Json
from eventsink.session.many import SkippedSession


@dataclass(slots=True)
class ShipReport:
    """`records` counts those that the server acknowledged."""

    records: int = 0
    sessions: set[str] = field(default_factory=set)
    skipped_sessions: list[SkippedSession] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.skipped_sessions

    def to_json(self) -> Json:
        return {"ok": self.ok} | asdict(self) | {"sessions": sorted(self.sessions)}


@dataclass(frozen=True, slots=True)
class MissingRecords:
    """A gap: later records have come and are held, but not the one numbered `from_seq`."""

    session_id: str
    from_seq: int


@dataclass(frozen=True, slots=True)
class Conflict:
    """Other records under a session's id and `seq`. The whole other log is in the eventsink root at `root`."""

    session_id: str
    seq: int
    root: str


@dataclass(frozen=True, slots=True)
class SetAside:
    file: str
    reason: str


@dataclass(slots=True)
class CollectReport:
    """`withheld` sessions were deleted here, so what came for them was dropped.

    `missed_messages` left the stream, by its limits or by a purge, before this root had collected them.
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
        return not (self.gaps or self.conflicts or self.set_aside or self.skipped_sessions or self.missed_messages)

    def to_json(self) -> Json:
        return {"ok": self.ok} | asdict(self) | {"sessions": sorted(self.sessions), "withheld": sorted(self.withheld)}
