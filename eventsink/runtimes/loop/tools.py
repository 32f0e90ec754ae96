"""This module records one run of a tool: first its call, and then its result with an audit."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from eventsink.errors import InvalidArgumentError
from eventsink.events import Audit, Event, Message, ToolCall, ToolResult, hash_arguments
from eventsink.events.values import Converter, Json
from eventsink.recording.audit import ToolTimer
from eventsink.recording.items import CallKey
from eventsink.runtimes._conversation import PlannedConversation
from eventsink.runtimes.loop.apis import ApiCodec, as_sent
from eventsink.session.orphans import INTERRUPTED

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True, slots=True)
class LoopState:
    """The loop state is what a recorder shares with its recorded calls. `running` holds the calls under way."""

    conversation: PlannedConversation
    api: ApiCodec
    lane: Json
    running: set[CallKey] = field(default_factory=set)


class RecordedCall:
    """A recorded call is the context manager that `EventSinkRecorder.tool` returns, for `with` or `async with`.

    The call is stored before the block runs, and the result after it. An exception is recorded and then raised, unless
    `catch` named its type.

    Attributes:
        name: The tool's name.
        arguments: The arguments that the tool was called with.
        result: The tool's return value. Set it inside the block.
    """

    def __init__(self, loop: LoopState, call: ToolCall, has_id: bool, catch: ErrorTypes) -> None:
        self.name, self.arguments = call.name, call.arguments
        self.result: Any = ""
        self._loop, self._call, self._has_id, self._catch = loop, call, has_id, catch
        self._key: CallKey | None = None
        self._reply: Json | None = None
        self._is_listed, self._is_over = True, False

    @property
    def reply(self) -> Json:
        """This is the result to send to the model: OpenAI's tool message, or Anthropic's `tool_result` block."""
        if self._reply is None:
            raise InvalidArgumentError("The tool has not finished. Read reply after the with block.")
        return dict(self._reply)

    def __enter__(self) -> Self:
        self._is_over = False
        try:
            self._loop.conversation.write(self._call_events)
        except BaseException:
            self._release()
            raise
        return self._start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        audit = self._timer.finish(error)
        self._loop.conversation.write(lambda: self._result_events(audit))
        return isinstance(error, self._catch)

    async def __aenter__(self) -> Self:
        self._is_over = False
        try:
            await self._loop.conversation.write_async(self._call_events)
        except BaseException:
            self._release()
            raise
        return self._start()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        audit = self._timer.finish(error)
        await self._loop.conversation.write_async(lambda: self._result_events(audit))
        return isinstance(error, self._catch)

    def _start(self) -> Self:
        self._timer = ToolTimer(self._call.side_effect, self._args_hash)
        return self

    def _call_events(self) -> list[Event]:
        loop, call = self._loop, self._call
        if self._is_over:  # cancelled while waiting for the session
            return []
        self._args_hash = hash_arguments(call.arguments)
        if key := self._recorded_call():
            self._key, self._is_listed = key, True
            loop.running.add(key)
            if self._is_over:  # cancelled meanwhile, on another thread
                self._release()
            return []
        message = Message(role="assistant", content=[call], synthetic=not self._has_id or None, **loop.lane)
        self._key, self._is_listed = (message.uuid, call.id), self._has_id
        return [loop.conversation.add(message, loop.api.to_item(message)) if self._has_id else message]

    def _recorded_call(self) -> CallKey | None:
        """Return the stored call that this run answers: an open one, or else a failed one that is being retried."""
        conversation, call = self._loop.conversation, self._call
        if self._has_id:
            entry = conversation.callers.get(call.id)
        else:
            entry = next((entry for entry in reversed(conversation.entries) if entry.calls), None)
        if entry is None:
            return None
        keys = [(entry.event.uuid, made.id) for made in entry.calls if self._matches(made)]
        free = {key: conversation.results.get(key) for key in keys if key not in self._loop.running}
        failed = (key for key, result in free.items() if result and getattr(result.event, "is_error", False))
        return next((key for key, result in free.items() if result is None), next(failed, None))

    def _matches(self, made: ToolCall) -> bool:
        if self._has_id or made.name != self.name:
            return made.id == self._call.id
        given, asked = self.arguments or {}, made.arguments or {}
        if isinstance(given, Mapping) and isinstance(asked, Mapping):  # the program may add arguments of its own
            return all(name in given and given[name] == value for name, value in asked.items())
        return bool(given == asked)

    def _result_events(self, audit: Audit) -> list[Event]:
        loop, (caller, call_id) = self._loop, self._key or (None, self._call.id)
        self._release()
        failed = audit.exit_status != "ok"
        outcome = INTERRUPTED if audit.exit_status == "interrupted" else audit.error if failed else self.result
        envelope = loop.api.to_item(ToolResult(tool_call_id=call_id, is_error=failed))
        self._reply = envelope | {"content": _as_content(outcome)}
        fields = {"audit": audit, "is_error": failed, "call_message_uuid": caller}
        result: Any = loop.api.from_item(self._reply, **fields, **loop.lane)
        return loop.conversation.add_result(result, self._reply) if self._is_listed else [result]

    def _release(self) -> None:
        self._is_over = True
        if self._key:
            self._loop.running.discard(self._key)


def _as_content(result: Any) -> Any:
    if isinstance(result, str):
        return result
    if isinstance(result, list) and result and all(map(_is_block, result)):
        return as_sent(result)
    return json.dumps(Converter().convert(result))


def _is_block(value: Any) -> bool:
    match value:
        case {"type": "text", "text": str()} | {"type": "image" | "document", "source": {"type": str()}}:
            return True
    return False
