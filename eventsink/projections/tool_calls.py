"""Tool calls, joined to their results by lane and call id."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from eventsink.events.blocks import SideEffect
from eventsink.events.values import Json, hash_arguments


@dataclass(frozen=True, slots=True)
class OpenToolCall:
    """A call without a result. The tool may or may not have run."""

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
        return self.side_effect == "read_only"


@dataclass(slots=True)
class OpenToolCalls:
    """Models reuse call ids, so an id can be open more than once. A result answers the latest."""

    by_id: dict[str, list[OpenToolCall]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[OpenToolCall]:
        return iter(sorted((call for calls in self.by_id.values() for call in calls), key=lambda call: call.seq))

    def answered_by(self, result: Json) -> OpenToolCall | None:
        lane, message = result.get("agent_id"), result.get("call_message_uuid")
        for call in reversed(self.by_id.get(result["tool_call_id"], ())):
            if call.agent_id == lane and message in (None, call.message_uuid):
                return call
        return None

    def apply(self, record: Json, seq: int) -> None:
        """Take a message or a tool result."""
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
    content = message["content"]
    return [] if isinstance(content, str) else [block for block in content if block["type"] == "tool_call"]
