"""These events are about the session itself: its start, its details, its end and its repairs."""

from __future__ import annotations

from typing import Any, Literal

from eventsink.events.base import Count, Event, Model, Name

FORMAT = 1
EMPTY = "empty"  # the status of an imported session that holds only bookkeeping. Listings put it last
STATUS_SYNONYMS = {"success": "completed", "error": "failed", "incomplete": "crashed", "cancelled": "interrupted"}


class SessionDetails(Event):
    """These are the fields of `meta.json` that a caller chooses. `SessionStarted` explains each."""

    name: str | None = None
    goal: str | None = None
    workspace: str | None = None
    model: str | None = None
    provider: str | None = None
    preset: str | None = None
    program: str | None = None
    parent_session_id: str | None = None
    tags: dict[str, str | None] | None = None
    metadata: dict[str, Any] | None = None
    tool_registry_hash: str | None = None
    tool_hashes: dict[str, str] | None = None


class Head(Model):
    """A head names the last record of a log. That record's hash stands for the whole log."""

    log_id: str
    seq: Count
    hash: str


class SessionStarted(SessionDetails):
    """This event is the first record of every log, and gives the session's details.

    If it is sent to a session that exists, it is stored as a `SessionUpdated`.

    Attributes:
        name: The session's name in listings. By default it is the start of the first prompt.
        goal: What the agent was asked to achieve.
        workspace: The folder that the agent works in.
        model: The session's model. A `Usage` that names no model gets this one.
        provider: The provider of that model.
        preset: The name of the agent's configuration.
        program: What runs the session, such as `openai-agents` or `claude-code`.
        parent_session_id: The id of the session that this one was forked or started from.
        tags: Labels to filter and group by. They are merged into the session's tags, and None removes one.
        metadata: The caller's own data. It replaces what was there.
        tool_registry_hash: One hash of all the tools' definitions, which a resume checks.
        tool_hashes: The hash of each tool's definition by name, so that a change can be named.
        session_id: The session's id. The writer assigns it.
        format: The version of the log's format. The writer assigns it.
        replaces: The earlier logs of this session whose text was deleted, oldest first. A deletion assigns it.
        dropped_tags: The names of the tags that were deleted with the text. A deletion assigns it.
        masked_from: The `log_id` of each of those logs of which this one is a masked copy. Masking assigns it.
        follows: The `log_id` of each log that had this id and was deleted, oldest first. The writer assigns it.
    """

    type: Literal["session_started"] = "session_started"
    session_id: str | None = None
    format: int | None = None
    replaces: list[Head] | None = None
    dropped_tags: list[str] | None = None
    follows: list[str] | None = None
    masked_from: list[str] | None = None


class SessionUpdated(SessionDetails):
    """This event changes a session's details.

    It takes `name`, `goal`, `workspace`, `model`, `provider`, `preset`, `program`, `parent_session_id`, `tags`,
    `metadata`, `tool_registry_hash` and `tool_hashes`, which `SessionStarted` explains. One that is left out keeps its
    value.

    Attributes:
        status: The session's new status, such as `active` or `paused`.
        from_now_on: Whether `tags` apply only to later responses. By default they apply to earlier ones too.
    """

    type: Literal["session_updated"] = "session_updated"
    status: Name | None = None
    from_now_on: bool | None = None


class SessionFinished(Event):
    """This event says that a run has ended. A later message makes the session active again.

    Attributes:
        status: How it ended. `completed` and `failed` are final, while `interrupted`, `paused` and `crashed` count as
            unfinished.
        error: What went wrong, if anything did.
    """

    type: Literal["session_finished"] = "session_finished"
    status: Name = "completed"
    error: str | None = None


class Gap(Model):
    """A gap is a place in a log where records are unreadable or missing.

    Attributes:
        start: The offset of the first damaged byte.
        end: The offset after the last damaged byte. It equals `start` where records were removed.
        line: The number of the line at which the gap begins.
        reason: What is wrong there.
        next_line_hash: The BLAKE3 hash of the line at `end`, where the hash chain starts again.
    """

    start: Count
    end: Count
    line: Count
    reason: str
    next_line_hash: str | None = None


class Repair(Event):
    """A repair names damage that readers step over from now on. The damaged bytes stay where they are.

    Attributes:
        gaps: The damaged places.
    """

    type: Literal["repair"] = "repair"
    gaps: list[Gap]
