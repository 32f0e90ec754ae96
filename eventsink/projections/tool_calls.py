"""This module has the rule that joins a result to its tool call, and tracks the calls that have no result yet."""

from __future__ import annotations

from collections.abc import Iterator, Reversible
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from eventsink.events.blocks import SideEffect
from eventsink.events.values import Json, hash_arguments


class _Answerable(Protocol):
    @property
    def agent_id(self) -> str | None: ...

    @property
    def message_uuid(self) -> str: ...


C = TypeVar("C", bound=_Answerable)


def answered_call(open_calls: Reversible[C], result: Json) -> C | None:
    """Return the call that a result answers, given the unanswered calls that have its call id, oldest first.

    Models reuse call ids, so it is the latest one in the result's lane, or in the message that the result names.
    """
    lane, message = result.get("agent_id"), result.get("call_message_uuid")
    for call in reversed(open_calls):
        if call.agent_id == lane and message in (None, call.message_uuid):
            return call
    return None


@dataclass(frozen=True, slots=True)
class OpenToolCall:
    """An open tool call has no result in the log. The tool may or may not have run.

    Attributes:
        tool_call_id: The id that the model gave the call.
        tool_name: The name of the tool.
        args_hash: A hash of the call's arguments.
        side_effect: What running the tool may change, if that was recorded.
        message_uuid: The uuid of the message that made the call.
        msg_id: That message's short id, such as `msg_007`.
        agent_id: The subagent that made the call, or None for the main agent.
        seq: That message's number in the log.
    """

    tool_call_id: str
    tool_name: str
    args_hash: str
    side_effect: SideEffect | None
    message_uuid: str
    msg_id: str | None
    agent_id: str | None
    seq: int

    @property
    def safe_to_repeat(self) -> bool:
        """It is safe to run the call again only if the tool is known to be read-only."""
        return self.side_effect == "read_only"


@dataclass(slots=True)
class OpenToolCalls:
    """This projection holds a session's unanswered calls. Models reuse call ids, so one id can have several."""

    by_id: dict[str, list[OpenToolCall]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[OpenToolCall]:
        return iter(sorted((call for calls in self.by_id.values() for call in calls), key=lambda call: call.seq))

    def answered_by(self, result: Json) -> OpenToolCall | None:
        return answered_call(self.by_id.get(result["tool_call_id"], ()), result)

    def apply(self, record: Json, seq: int) -> None:
        """Open the calls that a message makes, or close the one that a tool result answers."""
        if record["type"] == "tool_result":
            if call := self.answered_by(record):
                self.by_id[call.tool_call_id].remove(call)
                if not self.by_id[call.tool_call_id]:
                    del self.by_id[call.tool_call_id]
            return
        for block in calls_in(record):
            call = OpenToolCall(
                tool_call_id=block["id"],
                tool_name=block["name"],
                args_hash=hash_arguments(block.get("arguments")),
                side_effect=block.get("side_effect"),
                message_uuid=record["uuid"],
                msg_id=record.get("msg_id"),
                agent_id=record.get("agent_id"),
                seq=seq,
            )
            self.by_id.setdefault(call.tool_call_id, []).append(call)


def calls_in(message: Json) -> list[Json]:
    """Return the tool call blocks of a message record."""
    content = message["content"]
    return [] if isinstance(content, str) else [block for block in content if block["type"] == "tool_call"]
