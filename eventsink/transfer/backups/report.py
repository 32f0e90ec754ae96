"""These classes say what a backup did, and what it could not do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from eventsink.errors import EventSinkError
from eventsink.events.report_json import report_json
from eventsink.events.values import Json

ProblemKind = Literal["missing", "shorter", "diverged", "damaged", "damaged_copy", "failed"]


@dataclass(frozen=True, slots=True)
class BackupProblem:
    """A backup problem is something that a person should look at.

    Attributes:
        session_id: The session, or None if the problem is with another file, such as `prices.toml`.
        kind: `missing`, `shorter`, `diverged` and `damaged` describe the original in the store. `damaged_copy`
            describes its copy in the backup. `failed` is any other error, such as a full disk.
        message: What was found, and where.
    """

    session_id: str | None
    kind: ProblemKind
    message: str


@dataclass(slots=True)
class BackupReport:
    """A backup report says what one run of `backup` did.

    Attributes:
        copied: The ids of the sessions whose copies were made or changed.
        records: How many records their copies gained.
        unchanged: How many sessions had nothing new.
        deleted: The ids of the sessions whose copies were erased, because they were deleted in the store. One that kept
            its usage, or whose id was used again, is in `copied` too.
        set_aside: The files in which earlier copies were kept, when a log had to be copied afresh.
        problems: Everything that went wrong.
        waiting_spans: How many spans were left out, because `serve --otlp` had not yet filed them in a session.
    """

    copied: set[str] = field(default_factory=set)
    records: int = 0
    unchanged: int = 0
    deleted: set[str] = field(default_factory=set)
    set_aside: list[str] = field(default_factory=list)
    problems: list[BackupProblem] = field(default_factory=list)
    waiting_spans: int = 0

    @property
    def ok(self) -> bool:
        """This is true if there was no problem."""
        return not self.problems

    def to_json(self) -> Json:
        """Return the report as `eventsink backup --json` prints it."""
        return report_json(self, "ok")


class NotCopiedError(EventSinkError):
    """The original must not be copied, for the reason that `kind` names."""

    def __init__(self, kind: ProblemKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind
