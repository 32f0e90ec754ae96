"""This module encodes the `Command` that a tool returns, so that a rerun can return it without running the tool."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import fields
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.types import Command
from pydantic_core import to_json

from eventsink.errors import RecordTooLargeError
from eventsink.events.native import encode_native
from eventsink.events.values import Converter
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import duplicate, is_message, is_same
from eventsink.runtimes.langgraph.thread import LaneCallKey
from eventsink.runtimes.langgraph.values import LenientValueCodec
from eventsink.storage.chain import MAX_RECORD_BYTES

_MAX_BYTES = MAX_RECORD_BYTES // 2  # which leaves room for the record's other fields, and for redaction's masks


def record_command(batch: ThreadWrite, call: LaneCallKey, step_id: str, output: Any) -> None:
    """Record a tool's output if it has a `Command`. One too large or deep is left out, so that the run goes on."""
    if any(isinstance(each, Command) for each in (output if isinstance(output, list) else [output])):
        with suppress(RecursionError, RecordTooLargeError):
            command = {"step_id": step_id, "output": CommandCodec(batch, call).encode(output)}
            if len(to_json(encode_native(command, Converter()))) <= _MAX_BYTES:
                batch.save("tool_command", command, agent_id=call[0])


class CommandCodec(LenientValueCodec):
    """This codec is for the output of one call.

    A handoff often passes on the whole conversation. That is stored as slices which count back from the call, so it
    takes no space, and a rerun passes on its own conversation. The call's id is likewise replaced by the rerun's.
    """

    def __init__(self, batch: ThreadWrite, call: LaneCallKey, recorded_id: str | None = None) -> None:
        super().__init__(batch.values.serde)
        self._call_id, self._recorded_id = call[1], recorded_id or call[1]
        thread = batch.thread
        context, caller = thread.lanes[call[0]].context, thread.entries.get(thread.callers.get(call, ""))
        earlier = context[: context.index(caller) + 1] if caller and caller in context else []
        self._conversation = [each.latest.message for each in earlier if each.latest and each.latest.message]

    def encode(self, value: Any) -> Any:
        if isinstance(value, Command):
            return {"@command": {each.name: self.encode(getattr(value, each.name)) for each in fields(value)}}
        if type(value) is list and any(map(is_message, value)):
            return {"@conversation": self._parts(value)}
        return super().encode(value)

    def decode(self, data: Any) -> Any:
        value = super().decode(data)
        if isinstance(value, dict | ToolMessage):
            named = value if isinstance(value, dict) else vars(value)
            if named.get("tool_call_id") == self._recorded_id:
                named["tool_call_id"] = self._call_id
        return value

    def decode_tag(self, tag: str, data: Any) -> Any:
        if tag == "@command":
            return Command(**self.decode(data))
        if tag == "@conversation":
            return [item for part in data for item in self._items(part)]
        return super().decode_tag(tag, data)

    def _parts(self, items: list[Any]) -> list[Any]:
        """Return a slice for each run of messages that the conversation holds, and any other item by itself."""
        places = {each.id: at for at, each in enumerate(self._conversation) if each.id}
        parts: list[Any] = []
        size, following = len(self._conversation), 0
        for item in items:
            at = places.get(item.id or "", following) if isinstance(item, BaseMessage) else size
            if at >= size or not is_same(item, self._conversation[at]):
                parts.append({"item": self.encode(item)})
                continue
            if not (parts and at == following and "item" not in parts[-1]):
                parts.append({"start": at - size if at else None})
            following = at + 1
            parts[-1]["stop"] = following - size or None
        return parts

    def _items(self, part: dict[str, Any]) -> list[Any]:
        if "item" in part:
            return [self.decode(part["item"])]
        return list(map(duplicate, self._conversation[part["start"] : part["stop"]]))
