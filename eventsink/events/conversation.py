"""These events are messages, tool results, and the changes that shape what a model sees next."""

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
    """A message is what a user, a model or the system said.

    Attributes:
        role: Who said it, such as `user`, `assistant` or `system`.
        content: Text, or a list of `Text`, `Thinking`, `ToolCall`, `Image` and `Extension` blocks.
        model: The model that wrote it.
        stop_reason: Why the model stopped, in the provider's words.
        synthetic: Whether the runtime made it, as it does a summary. Such a message never counts as a prompt.
        msg_id: The message's number in its session, such as `msg_001`. The writer assigns it.
    """

    type: Literal["message"] = "message"
    role: Name
    content: Content
    model: str | None = None
    stop_reason: str | None = None
    synthetic: bool | None = None
    msg_id: str | None = None

    @property
    def text(self) -> str:
        """This is the message's text, without its thinking or tool calls."""
        return _text_of(self.content)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """These are the message's `ToolCall` blocks, in order."""
        blocks = self.content if isinstance(self.content, list) else []
        return [block for block in blocks if isinstance(block, ToolCall)]


class Audit(Model):
    """An audit records how a tool ran. It is part of a `ToolResult`, and is never sent to a model.

    Attributes:
        step_id: An id for this run of the tool; a new uuid by default.
        started_at: When the tool started, with a time zone.
        finished_at: When the tool finished, with a time zone.
        args_hash: The `hash_arguments` of the call's arguments. By default the writer takes it from the call.
        side_effect: What the tool does: `read_only`, `mutating` or `external`. By default it is the call's, or else
            `external`.
        exit_status: How it ended: `ok`, `error`, `interrupted` or `rejected`. By default it follows the result's
            `is_error`.
        error: What went wrong, if anything did.
    """

    step_id: str = Field(default_factory=new_uuid)
    started_at: AwareDatetime | None = None
    finished_at: AwareDatetime | None = None
    args_hash: str | None = None
    side_effect: SideEffect | None = None
    exit_status: Literal["ok", "error", "interrupted", "rejected"] | None = None
    error: str | None = None

    @property
    def duration(self) -> timedelta | None:
        """This is how long the tool ran, or None unless both times are known."""
        return self.finished_at - self.started_at if self.started_at and self.finished_at else None


class ToolResult(Event):
    """A tool result is the answer to a `ToolCall`.

    Attributes:
        tool_call_id: The id of the call that it answers.
        content: Text, a list of `Text`, `Image` and `Extension` blocks, or any other value.
        is_error: Whether the tool failed.
        audit: How the tool ran.
        tool_name: The tool's name. By default the writer takes it from the call.
        call_message_uuid: The uuid of the message that made the call. By default the writer finds it by the call's id.
        msg_id: The message's number in its session, such as `msg_001`. The writer assigns it.
    """

    type: Literal["tool_result"] = "tool_result"
    tool_call_id: Name
    content: ResultContent = None
    is_error: bool = False
    audit: Audit | None = None
    tool_name: str | None = None
    call_message_uuid: Name | None = None
    msg_id: str | None = None

    @property
    def text(self) -> str:
        """This is the result's text. Content that is neither text nor blocks is given as JSON."""
        return _text_of(self.content)


class CompactionBoundary(Event):
    """A compaction boundary cuts a lane's context to a summary, the kept messages and later ones.

    The history keeps everything.

    Attributes:
        turn: The turn at which the runtime compacted, by its own count.
        compacted_count: The number of messages that the summary replaces.
        summary_uuid: The uuid of the summary, a message that may be stored before or after this event.
        kept_uuids: The uuids of earlier messages that stay in the context.
        last_covered_uuid: The uuid of the last message that the summary covers. Those after it stay in the context.
        tokens_before: The context's size in tokens before the compaction.
        tokens_after: The context's size in tokens after it.
        summary_seq: The summary's `seq`, if it was stored first. The writer assigns it.
        kept_ranges: The kept messages as inclusive `seq` ranges. The writer assigns it.
        last_covered_seq: The `seq` of the last covered message. The writer assigns it.
    """

    type: Literal["compaction_boundary"] = "compaction_boundary"
    turn: Count | None = None
    compacted_count: Count | None = None
    summary_uuid: Name | None = None
    kept_uuids: list[Name] | None = None
    last_covered_uuid: Name | None = None
    tokens_before: Count | None = None
    tokens_after: Count | None = None
    summary_seq: int | None = None
    kept_ranges: list[SeqRange] | None = None
    last_covered_seq: int | None = None


class ContextSet(Event):
    """This event changes which messages are in a lane's context. It records a rewind, pop, clear or replacement.

    Each entry of its three lists is an inclusive `seq` range, or a uuid that the writer turns into one. The lists
    apply in the order below.

    Attributes:
        ranges: What the context becomes. None leaves it as it is.
        remove: What is taken out of the context.
        append: What is moved to the end of the context.
        reason: Why the context changed.
    """

    type: Literal["context_set"] = "context_set"
    ranges: list[SeqRange | Name] | None = None
    remove: list[SeqRange | Name] | None = None
    append: list[SeqRange | Name] | None = None
    reason: str | None = None


class Interrupt(Event):
    """An interrupt says that a run stopped before its end, and holds what is needed to resume it.

    Attributes:
        reason: Why the run stopped.
        pending_tool_calls: The calls that await a decision. They do not count as orphans, which are calls that a crash
            left unanswered.
        model: The model that the run was using.
        system_prompt: The system prompt that the run was using.
        context_snapshot: The runtime's own copy of the messages at that moment.
        state: Whatever else the runtime needs to resume.
    """

    type: Literal["interrupt"] = "interrupt"
    reason: str
    pending_tool_calls: list[ToolCall] = Field(default_factory=list)
    model: str | None = None
    system_prompt: str | None = None
    context_snapshot: Any = None
    state: Any = None


class InterruptCleared(Event):
    """This event says that the open `Interrupt` is over.

    Attributes:
        by: Who or what cleared it.
    """

    type: Literal["interrupt_cleared"] = "interrupt_cleared"
    by: str | None = None


class Approval(Event):
    """An approval is the decision on a tool call that was waiting for one.

    Attributes:
        tool_call_id: The id of the call.
        decision: Either `approved` or `rejected`.
        deferred: Whether the run has yet to act on it. The call then stays pending until the interrupt is cleared.
        by: Who decided.
        reason: Why they decided so.
    """

    type: Literal["approval"] = "approval"
    tool_call_id: Name
    decision: Literal["approved", "rejected"]
    deferred: bool | None = None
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
