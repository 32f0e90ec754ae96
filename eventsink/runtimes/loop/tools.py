"""This module records one run of a tool: first its call, and then its result with an audit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any, Self

from eventsink.errors import InvalidArgumentError
from eventsink.events import Audit, Message, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.recording.conversation import Conversation
from eventsink.recording.items import CallKey
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool, free_call
from eventsink.runtimes.loop.apis import ModelApi
from eventsink.runtimes.loop.sdk_values import as_sent
from eventsink.runtimes.loop.state import LoopState
from eventsink.session.orphans import INTERRUPTED

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]

NOT_APPROVED = "The call was not approved, so the tool did not run."


class RecordedCall:
    """A recorded call is the context manager that `EventSinkRecorder.tool` returns, for `with` or `async with`.

    The call is stored before the block runs, and the result after it. An exception is recorded and then raised, unless
    `catch` named its type.

    Attributes:
        name: The tool's name.
        arguments: The arguments that the tool was called with.
        result: The tool's return value. Set it inside the block.
    """

    def __init__(self, loop: LoopState, call: ToolCall, has_id: bool, catch: ErrorTypes, source: Any = None) -> None:
        """Use `EventSinkRecorder.tool`."""
        self.name, self.arguments = call.name, call.arguments
        self.result: Any = ""
        self._loop, self._call, self._has_id, self._catch, self._source = loop, call, has_id, catch, source
        self._reply: Json | None = None
        self._asked, self._can_be_served = call, False  # the model's own call, to which a program may add arguments

    @property
    def reply(self) -> Json:
        """This is the result to send to the model.

        It is a message or item for OpenAI's APIs, a `tool_result` block for Anthropic's, and a part for Gemini's.
        """
        if self._reply is None:
            raise InvalidArgumentError("The tool has not finished. Read reply after the with block.")
        return self._loop.api.tool_reply(self._reply)

    def __enter__(self) -> Self:
        with self._loop.run.step() as step:
            tool = self._start(step)
        return self._begin(tool)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        audit = self._tool.audit(error)
        with self._loop.run.step() as step:
            self._finish(step, audit)
        return isinstance(error, self._catch)

    async def __aenter__(self) -> Self:
        return self._begin(await self._loop.run.step_async(self._start))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        await self._loop.run.step_async(partial(self._finish, audit=self._tool.audit(error)))
        return isinstance(error, self._catch)

    def _start(self, step: Step) -> RunningTool:
        call, rerun = self._call, self._loop.rerun
        if rerun and not self._can_be_served and not (rerun.is_tool_live(call.name) and not rerun.answer(call)):
            rerun.stop(f"`with recorder.tool(...)` would run {call.name} for real. Use `recorder.run_tool` there.")
        if not self._has_id and (made := recorded_call(step.internals.conversation, call)):
            call, self._asked = call.model_copy(update={"id": made.id}), made
        return step.start_tool(call, is_listed=self._source is not None)

    def _begin(self, tool: RunningTool) -> Self:
        self._tool = tool
        return self

    def _finish(self, step: Step, audit: Audit) -> None:
        outcome = {"ok": self.result, "interrupted": INTERRUPTED}.get(str(audit.exit_status), audit.error)
        self._reply = finish_tool(step, self._loop.api, self._tool, audit, outcome, self._source)


def recorded_call(conversation: Conversation, call: ToolCall, taken: Collection[str] = ()) -> ToolCall | None:
    """Return the free call in the model's latest reply that has this one's name and arguments, and no `taken` id."""
    from_last_call = dropwhile(
        lambda entry: not entry.calls, reversed(conversation.entries if conversation.callers else ())
    )
    reply = takewhile(
        lambda entry: isinstance(entry.event, Message) and entry.event.role == "assistant", from_last_call
    )
    alike: dict[CallKey, ToolCall] = {
        (entry.event.uuid, made.id): made
        for entry in reversed(list(reply))
        for made in entry.calls
        if made.name == call.name and made.id not in taken and _has_arguments_of(call, made)
    }
    exact_first = sorted(alike, key=lambda key: alike[key].arguments != call.arguments)
    return alike[key] if (key := free_call(conversation, exact_first)) else None


def finish_tool(step: Step, api: ModelApi, tool: RunningTool, audit: Audit, outcome: Any, source: Any = None) -> Json:
    """Record what a tool returned or raised, and return the item for the model. `source` is the call as given."""
    call, is_error = tool.call, audit.exit_status != "ok"
    caller = as_sent(source) if source is not None and not isinstance(source, ToolCall) else None
    if caller is None and (entry := step.internals.conversation.callers.get(call.id)):
        caller = entry.item
    result = ToolResult(tool_call_id=call.id, tool_name=call.name, is_error=is_error)
    item = api.result_item(result.model_copy(update={"content": outcome}), caller or {})
    event: Any = api.to_event(item, is_error=is_error)
    kept = {name: getattr(event, name) for name in ("tool_name", "is_error", "native", "native_format")}
    step.finish_tool(tool, audit, event.content, **kept)
    return item


def _has_arguments_of(call: ToolCall, made: ToolCall) -> bool:
    given, asked = call.arguments or {}, made.arguments or {}
    if isinstance(given, Mapping) and isinstance(asked, Mapping):  # the program may add arguments of its own
        return all(name in given and given[name] == value for name, value in asked.items())
    return bool(given == asked)
