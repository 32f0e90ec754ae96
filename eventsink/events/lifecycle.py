"""Events about the session itself."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from eventsink.events.base import Count, Event, Model, Name

FORMAT = 1
STATUS_SYNONYMS = {"success": "completed", "error": "failed", "incomplete": "crashed", "cancelled": "interrupted"}


class SessionDetails(Event):
    """The fields of `meta.json` that a caller chooses. One that is left out keeps its value."""

    name: str | None = None
    goal: str | None = None
    workspace: str | None = None
    model: str | None = None
    provider: str | None = None
    preset: str | None = None
    parent_session_id: str | None = None
    tags: dict[str, str | None] | None = Field(
        default=None, description="Merged into the session's tags; null removes one."
    )
    metadata: dict[str, Any] | None = Field(default=None, description="The caller's own data; replaces what was there.")
    tool_registry_hash: str | None = None
    tool_hashes: dict[str, str] | None = Field(default=None, description="By tool name, so that a change can be named.")


class Head(Model):
    """The last record of a log. Its hash stands for the whole log."""

    log_id: str
    seq: Count
    hash: str


class SessionStarted(SessionDetails):
    """Record 1 of every log. Sent to a session that exists, it is stored as a `SessionUpdated`."""

    type: Literal["session_started"] = "session_started"
    session_id: str | None = Field(default=None, description="Assigned by the writer.")
    format: int | None = Field(default=None, description="Assigned by the writer.")
    replaces: list[Head] | None = Field(default=None, description="The logs whose text was deleted, oldest first.")


class SessionUpdated(SessionDetails):
    type: Literal["session_updated"] = "session_updated"
    status: Name | None = None


class SessionFinished(Event):
    type: Literal["session_finished"] = "session_finished"
    status: Name = "completed"


class Gap(Model):
    """A place in the log where records are unreadable or missing."""

    start: Count = Field(description="Offset of the first damaged byte.")
    end: Count = Field(description="Offset after the last one; equal to `start` where records were removed.")
    line: Count
    reason: str
    next_line_hash: str | None = Field(
        default=None, description="BLAKE3 of the line at `end`, where the chain starts again."
    )


class Repair(Event):
    """Names the damage that readers step over from now on. The damaged bytes stay where they are."""

    type: Literal["repair"] = "repair"
    gaps: list[Gap]
