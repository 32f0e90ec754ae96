"""`SessionMeta` is the summary of a session that `meta.json` stores."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Annotated, Any

from pydantic import PlainSerializer, TypeAdapter

from eventsink.billing.totals import UNKNOWN_MODEL, USAGE_TYPES, CostTotals, is_charged
from eventsink.events.lifecycle import FORMAT
from eventsink.events.values import Json, format_time
from eventsink.projections.origin import program_of_format, project_of
from eventsink.storage.chain import START, Position

MESSAGE_TYPES = frozenset({"message", "tool_result"})
UNFINISHED = frozenset({"active", "interrupted", "paused", "crashed"})

_TAGGED_TYPES = USAGE_TYPES | {"session_started", "session_updated", "model_request", "request_progress"}
_PROMPT_LENGTH, _NAME_LENGTH = 200, 60
_DETAILS = (
    "name",
    "goal",
    "workspace",
    "model",
    "provider",
    "preset",
    "program",
    "parent_session_id",
    "metadata",
    "tool_registry_hash",
    "tool_hashes",
    "status",
)

Time = Annotated[datetime, PlainSerializer(format_time, return_type=str, when_used="json")]


@dataclass(slots=True)
class SessionMeta:
    """A session's meta summarises its log up to `head`. `meta.json` holds the same fields.

    Attributes:
        name: The name that was set, or else the start of the first prompt.
        status: `active`, `interrupted`, or what the session was finished with, such as `completed`.
        updated_at: The latest time of any event.
        message_count: The messages and tool results in all lanes.
        turn_count: The prompts in the main lane, those that were rewound included.
        event_counts: The number of records of each type.
        cost: What this session is charged. It leaves out what a fork inherited.
        text_deleted: Whether the text was deleted and only the usage kept, or was masked after it had been stored.
        log_id: The hash of the first record. It tells logs apart when an id is deleted and used again.
        head: The `seq`, end offset and hash of the last record.
        program: What ran the session, such as `openai-agents`.
        is_program_inferred: Whether the log names no program, so that `program` was told from its messages' format.
        default_tags: The tags that a response has unless it has its own. None means that they are the same as `tags`.
        active_at: The time of the last real activity. Unlike `updated_at`, it leaves out repairs, rewinds, corrected
            costs, tagging, and events whose UUIDv7 shows that they were dated in the future.
    """

    id: str
    format: int = FORMAT
    name: str | None = None
    goal: str | None = None
    workspace: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    provider: str | None = None
    preset: str | None = None
    status: str = "active"
    created_at: Time | None = None
    updated_at: Time | None = None
    first_prompt: str | None = None
    last_prompt: str | None = None
    message_count: int = 0
    turn_count: int = 0
    event_counts: dict[str, int] = field(default_factory=dict)
    last_uuid: str | None = None
    cost: CostTotals = field(default_factory=CostTotals)
    cost_by_model: dict[str, CostTotals] = field(default_factory=dict)
    parent_session_id: str | None = None
    tool_registry_hash: str | None = None
    tool_hashes: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    text_deleted: bool = False
    log_id: str = ""
    head: Position = START
    # An older eventsink's meta.json ends with `head`. New fields go below it, and must hold no text of the session.
    program: str | None = None
    default_tags: dict[str, str] | None = None
    active_at: Time | None = None
    is_program_inferred: bool = False

    @property
    def project(self) -> str | None:
        """The project is the workspace's short name, which is the last part of its path."""
        return project_of(self.workspace)

    def to_json(self) -> Json:
        """Return the meta as `meta.json` holds it."""
        return meta_adapter().dump_python(self, mode="json")  # type: ignore[no-any-return]

    def apply(self, record: Json, end: Position) -> None:
        """Fold in the next `record`, which ends at the position `end`."""
        kind, moment = record["type"], datetime.fromisoformat(record["ts"])
        if self.updated_at is None:
            self.created_at, self.updated_at, self.log_id = moment, moment, end.hash
        elif moment > self.updated_at:
            self.updated_at = moment
        self.head = end
        self.event_counts[kind] = self.event_counts.get(kind, 0) + 1
        if self.program is None and (program := program_of_format(record.get("native_format"))):
            self.program, self.is_program_inferred = program, True
        if kind in MESSAGE_TYPES:
            self._add_message(record)
        elif is_charged(record):
            self._add_usage(record)
        elif kind in ("session_started", "session_updated"):
            self._update(record)
        elif kind == "session_finished":
            self.status = record.get("status", "completed")
        elif "agent_id" not in record:
            self._apply_to_main_lane(kind, record)

    def _add_message(self, record: Json) -> None:
        self.message_count += 1
        self.last_uuid = record["uuid"]
        if "agent_id" in record:
            return
        role = record.get("role")
        if role == "user" or self.status != "interrupted":
            self.status = "active"
        if not starts_turn(record):
            return
        self.turn_count += 1
        if prompt := _text(record["content"]):
            self.last_prompt = prompt[:_PROMPT_LENGTH]
            if self.first_prompt is None:
                self.first_prompt = self.last_prompt
                self.name = self.name or prompt[:_NAME_LENGTH]

    def _add_usage(self, record: Json) -> None:
        amount, model = CostTotals.of(record), record.get("model")
        self.cost.add(amount)
        if (name := model or UNKNOWN_MODEL) not in self.cost_by_model:
            self.cost_by_model[name] = CostTotals()
        self.cost_by_model[name].add(amount)
        if self.model is None and "agent_id" not in record:
            self.model, self.provider = model, self.provider or record.get("provider")

    def _update(self, record: Json) -> None:
        if record["type"] == "session_started":
            self.id, self.text_deleted = record["session_id"], "replaces" in record
        if self.model and record.get("model", self.model) != self.model:
            self.provider = None
        if "program" in record:
            self.is_program_inferred = False
        if "tool_registry_hash" in record:
            self.tool_hashes = {}
        for name in _DETAILS:
            if name in record:
                setattr(self, name, record[name])
        if changes := record.get("tags"):
            defaults = default_tags(self) if record.get("from_now_on") else _merged(default_tags(self), changes)
            self.tags = _merged(self.tags, changes)
            self.default_tags = None if defaults == self.tags else defaults

    def _apply_to_main_lane(self, kind: str, record: Json) -> None:
        if kind == "interrupt":
            self.status = "interrupted"
        elif kind == "interrupt_cleared" and self.status == "interrupted":
            self.status = "active"
        elif kind == "model_change":
            self.model, self.provider = record["to_model"], record.get("to_provider")


def named_program(meta: SessionMeta) -> str | None:
    """Return the program that the log itself names."""
    return None if meta.is_program_inferred else meta.program


def default_tags(meta: SessionMeta) -> dict[str, str]:
    """Return the session's tags that apply to all its responses, the earlier ones included."""
    return meta.tags if meta.default_tags is None else meta.default_tags


def stamped_tags(meta: SessionMeta) -> dict[str, str]:
    """Return the session's tags that apply only from now on, which the writer puts on each new response."""
    defaults = meta.default_tags
    return {} if defaults is None else {key: value for key, value in meta.tags.items() if defaults.get(key) != value}


def tags_in(record: Json) -> list[tuple[str, str]]:
    """Return the names and values of the tags that a record gives to its session or to a response."""
    tagged = record.get("usage") if record["type"] == "request_progress" else record
    tags = tagged.get("tags") if tagged and record["type"] in _TAGGED_TYPES else None
    return [(name, value) for name, value in tags.items() if isinstance(value, str)] if tags else []


def was_reshaped(meta: SessionMeta) -> bool:
    """Return whether any context was compacted or rearranged. If not, each lane's context is all its messages."""
    return "context_set" in meta.event_counts or "compaction_boundary" in meta.event_counts


def starts_turn(record: Json) -> bool:
    """Return whether a record begins one of the session's turns: it is a prompt in the main lane."""
    return "agent_id" not in record and is_prompt(record)


def is_prompt(record: Json) -> bool:
    """Return whether a record is a message from the user that the runtime did not make up."""
    return record.get("role") == "user" and record["type"] == "message" and not record.get("synthetic")


@cache
def meta_adapter() -> TypeAdapter[SessionMeta]:
    return TypeAdapter(SessionMeta)


def _merged(tags: dict[str, str], changes: Json) -> dict[str, str]:
    return {key: value for key, value in (tags | changes).items() if value is not None}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")
