"""This module holds `EventSinkRecorder`, for programs that call a model's API themselves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast

from pydantic import BaseModel

from eventsink.errors import InvalidArgumentError
from eventsink.events import Interrupt, Message, SideEffect, ToolCall, new_uuid
from eventsink.events.values import Json
from eventsink.recording.channel import Target
from eventsink.recording.items import Codec
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.loop import pauses
from eventsink.runtimes.loop.apis import APIS, ApiName, as_call
from eventsink.runtimes.loop.message_list import MessageList
from eventsink.runtimes.loop.request import RecordedRequest
from eventsink.runtimes.loop.responses import LoopResponse
from eventsink.runtimes.loop.state import LoopState
from eventsink.runtimes.loop.tools import ErrorTypes, RecordedCall
from eventsink.session.reader import SessionReader
from eventsink.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")


class EventSinkRecorder:
    """A recorder stores the messages, requests and tool runs of one conversation in a hand-written loop.

    Threads and tasks may share it to run tools side by side.

    Args:
        session_id: The session to record in. It is created on the first write.
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, budgets, durability, redaction and
            failure policy apply.
        api: The format of the messages: `"openai"` for chat completions, `"openai-responses"`, `"anthropic"` or
            `"gemini"`.
        provider: Who bills for the responses, if it is another company with a compatible API.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        agent_id: The subagent lane to record in, or None for the main lane.
        agent: The agent's name, which is put on each event.
        tags: Tags for each response and for the session. Those of `tagged` override them.
    """

    def __init__(
        self,
        session_id: str,
        store: Target = None,
        *,
        api: ApiName = "openai",
        provider: str | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        agent_id: str | None = None,
        agent: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        if api not in APIS:
            raise InvalidArgumentError(f"api must be one of {', '.join(map(repr, APIS))}, not {api!r}.")
        self.session_id, form = session_id, APIS[api]
        run = RunRecorder(
            session_id,
            store,
            program="loop",
            codec=Codec(form.to_event, form.to_item, form.answered_call),
            tags=tags,
            side_effects=side_effects,
            agent_id=agent_id,
            agent=agent,
        )
        self._loop = LoopState(run, form, provider, MessageList(form))

    @property
    def reader(self) -> SessionReader:
        """This reader gives access to everything that the session holds."""
        return self._loop.run.reader

    def messages(self, *, turns: int | None = None, clean_surrogates: bool = False) -> list[Any]:
        """Return the context as a new list of dicts, ready for `request`. It is empty for a new session.

        If the session has been deleted, this also lets the recorder write again.

        Args:
            turns: Return only this many whole turns, from the end.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
        """
        loop = self._loop
        if loop.run.internals.is_deleted(None):
            loop = self._loop = LoopState(loop.run.next_run(), loop.api, loop.provider, MessageList(loop.api))
        return loop.api.join(loop.run.messages(turns=turns, clean_surrogates=clean_surrogates, mend=False))

    async def messages_async(self, *, turns: int | None = None, clean_surrogates: bool = False) -> list[Any]:
        """Return what `messages` does for `turns` and `clean_surrogates`, without blocking the event loop."""
        return await in_thread(self.messages, turns=turns, clean_surrogates=clean_surrogates)

    def request(self, messages: Any = None, *, model: str | None = None, **parameters: Any) -> RecordedRequest:
        """Return a context manager that records one request to the model. Send the request inside its block.

        Entering it mends the list in place so that each call has a result and each result a call, records the list, and
        raises `BudgetExceededError` if a budget refuses the request.

        Args:
            messages: The list that is sent, or the text of a prompt. It may also be passed as `input` or `contents`.
            model: The model that is asked for.
            parameters: The other keywords for the client, such as `tools`, `system`, `instructions` or `config`.
        """
        api = self._loop.api
        messages = parameters.pop(api.list_name, None) if messages is None else messages
        if isinstance(messages, str | Mapping | BaseModel):
            messages = [api.prompt(messages) if isinstance(messages, str) else messages]
        if not isinstance(messages, list):
            raise InvalidArgumentError(
                f"request needs the list of messages, which it mends in place, not a {type(messages).__name__}."
            )
        return RecordedRequest(self._loop, messages, model, parameters)

    def record(self, messages: Iterable[Any], response: Any = None) -> None:
        """Make the context equal to a list of messages, by writing only what is new.

        Args:
            messages: The whole list, as dicts or the SDK's objects.
            response: The response that gave the list's last assistant message, or its `Usage`. It is counted once,
                however often it is passed, and not again if `request` has counted it.
        """
        self._store(self._recording(messages, response))

    async def record_async(self, messages: Iterable[Any], response: Any = None) -> None:
        """Record `messages` and `response` as `record` does, without blocking the event loop."""
        await self._loop.run.step_async(self._recording(messages, response))

    def tool(self, call: Any, arguments: Any = None, *, catch: ErrorTypes = ()) -> RecordedCall:
        """Return a context manager that records one run of a tool.

        Args:
            call: The model's call of the tool, in any API's form, or the name of a tool.
            arguments: The tool's arguments, if `call` is a name.
            catch: The exception types to record as the tool's error without raising them.
        """
        if isinstance(call, str):
            return RecordedCall(
                self._loop, ToolCall(id=f"call_{new_uuid()}", name=call, arguments=arguments), False, catch
            )
        made, has_id = as_call(call)
        return RecordedCall(self._loop, made.model_copy(update={"masked": None}), has_id, catch, call)

    def audited(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap `function`, plain or async, so that each call is recorded as a run of the tool with its name."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidArgumentError("A generator has no one result. Read it inside `with recorder.tool(...)`.")
        signature = inspect.signature(function)

        def running(*args: Any, **kwargs: Any) -> RecordedCall:
            return self.tool(function.__name__, _by_name(signature, args, kwargs))

        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Any:
            with running(*args, **kwargs) as call:
                call.result = function(*args, **kwargs)
            return call.result

        @wraps(function)
        async def run_async(*args: P.args, **kwargs: P.kwargs) -> Any:
            async with running(*args, **kwargs) as call:
                call.result = await cast("Any", function(*args, **kwargs))
            return call.result

        return cast("Callable[P, T]", run_async if inspect.iscoroutinefunction(function) else run)

    def pause(self, calls: Iterable[Any] = (), reason: str = "approval", *, state: Any = None) -> None:
        """Record that the loop has stopped to wait for a decision. `reader.pending_interrupt()` returns the pause.

        Args:
            calls: The model's calls that wait. The reply that made them must be on record.
            reason: Why the loop has stopped.
            state: Whatever else the loop needs to go on.
        """
        self._store(partial(pauses.pause, calls=list(calls), reason=reason, state=state))

    async def pause_async(self, calls: Iterable[Any] = (), reason: str = "approval", *, state: Any = None) -> None:
        """Record a pause with `calls`, `reason` and `state` as `pause` does, without blocking the event loop."""
        await self._loop.run.step_async(partial(pauses.pause, calls=list(calls), reason=reason, state=state))

    def resume(
        self,
        interrupt: Interrupt | None,
        *,
        approve: Iterable[ToolCall | str],
        by: str | None = None,
        reason: str | None = None,
        repeat_approved: bool = False,
    ) -> list[ToolCall]:
        """Claim a pause, so that no other worker can, and return the approved calls. Run each of them with `tool`.

        Args:
            interrupt: The pause, from `reader.pending_interrupt()`.
            approve: Those of its `pending_tool_calls` that may run, or their ids. The others are rejected.
            by: Who decided.
            reason: Why they decided so. The model is told it for a rejected call.
            repeat_approved: Go on even if another worker has claimed the pause.

        Raises:
            AlreadyResumedError: The pause has been claimed, or the conversation has moved on.
            MaskedArgumentsError: Redaction has changed a call's arguments. Approve a copy that has the real ones.
        """
        return self._store(pauses.Resumption(self._loop.api, interrupt, list(approve), by, reason, repeat_approved))

    async def resume_async(
        self,
        interrupt: Interrupt | None,
        *,
        approve: Iterable[ToolCall | str],
        by: str | None = None,
        reason: str | None = None,
        repeat_approved: bool = False,
    ) -> list[ToolCall]:
        """Call `resume` with `interrupt`, `approve`, `by`, `reason` and `repeat_approved`, off the event loop."""
        resumption = pauses.Resumption(self._loop.api, interrupt, list(approve), by, reason, repeat_approved)
        return await self._loop.run.step_async(resumption)

    def finish(self, error: BaseException | str | None = None, *, status: str | None = None) -> None:
        """Record that the loop has ended. A later message makes the session active again.

        Args:
            error: What the loop raised, or a description of it.
            status: The session's status. By default `error` makes it `completed`, `crashed` or `interrupted`.
        """
        self._store(lambda step: step.finish(error, status=status))

    async def finish_async(self, error: BaseException | str | None = None, *, status: str | None = None) -> None:
        """Record the end with `error` and `status` as `finish` does, without blocking the event loop."""
        await self._loop.run.step_async(lambda step: step.finish(error, status=status))

    def _store(self, work: Callable[[Step], T]) -> T:
        with self._loop.run.step() as step:
            return work(step)

    def _recording(self, messages: Iterable[Any], given: Any) -> Callable[[Step], object]:
        """Copy the list and the response at once, and return the work that records them."""
        loop = self._loop
        items = loop.messages.read(messages).items
        if given is None:
            return lambda step: step.set_messages(items)
        response = LoopResponse(given, loop.api, loop.provider)
        reply_at = next((at for at in reversed(range(len(items))) if loop.api.is_reply(items[at])), None)

        def record(step: Step) -> None:
            step.set_messages(items, fields_at=None if reply_at is None else {reply_at: response.reply_fields})
            reply = None if reply_at is None else step.internals.conversation.entries[reply_at].event
            step.add(*loop.counter.for_record(step, response, reply.uuid if isinstance(reply, Message) else None))

        return record


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Json) -> Json:
    """Return a call's arguments by parameter name.

    Arguments that do not fit the signature are kept too, so that the function's own error becomes the audited result.
    """
    try:
        positional = signature.bind_partial(*args).arguments
    except TypeError:
        positional = {"args": args}
    return {name: value for name, value in positional.items() if name not in ("self", "cls")} | kwargs
