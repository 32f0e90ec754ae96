"""Messages, tool results, and the events that shape a lane's context."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, Field, InstanceOf, Strict, StrictStr
from pydantic.json_schema import SkipJsonSchema

from eventsink.events.base import Count, Event, Model, Name, new_uuid
from eventsink.events.blocks import Block, Extension, Image, SideEffect, Text, ToolCall
from eventsink.events.values import canonical_json

if TYPE_CHECKING:
    Content = str | list[Block]
    ResultContent = Any
else:
    _IN_ORDER = Field(union_mode="left_to_right")
    _ResultBlocks = Annotated[list[Annotated[Text | Image | Extension, Field(discriminator="type")]], Strict()]
    # Bytes are let through so that they are stored as a marked substitute, not decoded in silence.
    Content = Annotated[StrictStr | list[Block] | SkipJsonSchema[InstanceOf[bytes]], _IN_ORDER]
    ResultContent = Annotated[StrictStr | _ResultBlocks | Any, _IN_ORDER]


def _ascending(seqs: tuple[int, int]) -> tuple[int, int]:
    if not 1 <= seqs[0] <= seqs[1]:
        raise ValueError("a range is [first seq, last seq], with 1 <= first <= last")
    return seqs


SeqRange = Annotated[tuple[int, int], AfterValidator(_ascending)]


class Message(Event):
    """What a user, a model or the system said."""

    type: Literal["message"] = "message"
    role: Name
    content: Content
    model: str | None = None
    stop_reason: str | None = None
    synthetic: bool | None = Field(default=None, description="Made by the runtime, such as a summary; never a prompt.")
    msg_id: str | None = Field(default=None, description="`msg_NNN`, assigned by the writer.")

    @property
    def text(self) -> str:
        """The text blocks, without thinking or tool calls."""
        return _text_of(self.content)

    @property
    def tool_calls(self) -> list[ToolCall]:
        blocks = self.content if isinstance(self.content, list) else []
        return [block for block in blocks if isinstance(block, ToolCall)]


class Audit(Model):
    """How a tool ran. It is never sent to a model."""

    step_id: str = Field(default_factory=new_uuid)
    started_at: AwareDatetime | None = None
    finished_at: AwareDatetime | None = None
    args_hash: str | None = Field(default=None, description="See `hash_arguments`. Taken from the call when left out.")
    side_effect: SideEffect | None = Field(
        default=None, description="Taken from the call when left out, else `external`."
    )
    exit_status: Literal["ok", "error", "interrupted", "rejected"] | None = Field(
        default=None, description="Follows `is_error` when left out."
    )
    error: str | None = None

    @property
    def duration(self) -> timedelta | None:
        return self.finished_at - self.started_at if self.started_at and self.finished_at else None


class ToolResult(Event):
    """The answer to a tool call: text, blocks or any other value."""

    type: Literal["tool_result"] = "tool_result"
    tool_call_id: Name
    content: ResultContent = None
    is_error: bool = False
    audit: Audit | None = None
    tool_name: str | None = Field(default=None, description="Taken from the call when left out.")
    call_message_uuid: Name | None = Field(
        default=None, description="The message that made the call, joined by call id."
    )
    msg_id: str | None = Field(default=None, description="`msg_NNN`, assigned by the writer.")

    @property
    def text(self) -> str:
        """The text blocks, or the JSON of any other value."""
        return _text_of(self.content)


class CompactionBoundary(Event):
    """Cuts a lane's context to the summary, the kept messages and later ones. History keeps everything."""

    type: Literal["compaction_boundary"] = "compaction_boundary"
    turn: Count | None = None
    compacted_count: Count | None = None
    summary_uuid: Name | None = Field(default=None, description="A message written before or after this record.")
    kept_uuids: list[Name] | None = None
    last_covered_uuid: Name | None = Field(default=None, description="Messages after this one stay in the context.")
    tokens_before: Count | None = None
    tokens_after: Count | None = None
    summary_seq: int | None = Field(default=None, description="Assigned by the writer, if the summary came first.")
    kept_ranges: list[SeqRange] | None = Field(default=None, description="Assigned by the writer.")
    last_covered_seq: int | None = Field(default=None, description="Assigned by the writer.")


class ContextSet(Event):
    """Chooses a lane's context: rewind, pop, clear, replace and branch are all this one record.

    The context becomes `ranges` (or stays as it is, without them), less `remove`, with `append` moved to its end.
    An entry is an inclusive `seq` range, or a uuid that the writer turns into one.
    """

    type: Literal["context_set"] = "context_set"
    ranges: list[SeqRange | Name] | None = None
    remove: list[SeqRange | Name] | None = None
    append: list[SeqRange | Name] | None = None
    reason: str | None = None


class Interrupt(Event):
    """A run stopped before its end. `pending_tool_calls` await a decision, so they are not orphans."""

    type: Literal["interrupt"] = "interrupt"
    reason: str
    pending_tool_calls: list[ToolCall] = Field(default_factory=list)
    model: str | None = None
    system_prompt: str | None = None
    context_snapshot: Any = None
    state: Any = Field(default=None, description="Whatever else the runtime needs to resume.")


class InterruptCleared(Event):
    type: Literal["interrupt_cleared"] = "interrupt_cleared"
    by: str | None = None


class Approval(Event):
    """The decision on a tool call that was waiting for one."""

    type: Literal["approval"] = "approval"
    tool_call_id: Name
    decision: Literal["approved", "rejected"]
    deferred: bool | None = Field(default=None, description="The call stays pending until the interrupt is cleared.")
    by: str | None = None
    reason: str | None = None


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, bytes):
        return content.decode(errors="backslashreplace")
    if isinstance(content, list) and content and all(isinstance(block, Model) for block in content):
        return "\n".join(block.text for block in content if isinstance(block, Text))
    return canonical_json(content)
