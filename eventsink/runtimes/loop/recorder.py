"""This module holds `EventSinkRecorder`, for programs that call a model's API themselves."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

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
from eventsink.runtimes.loop.serving import Sending, servable, serve_tool
from eventsink.runtimes.loop.state import LoopState, current_rerun
from eventsink.runtimes.loop.tools import ErrorTypes, RecordedCall
from eventsink.session.reader import SessionReader
from eventsink.threads import in_thread

if TYPE_CHECKING:
    from eventsink.rerun.matching import Rerun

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
        self._lane = agent_id

        def open_state(session_id: str, store: Target, rerun: Rerun | None = None) -> LoopState:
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
            return LoopState(run, form, provider, MessageList(form), rerun)

        self._open_state = open_state
        self._own = self._loop if current_rerun.get() else open_state(session_id, store)

    @property
    def _loop(self) -> LoopState:
        """This is the recorder's own state, unless a rerun is under way, which takes the place of its session."""
        if (active := current_rerun.get()) is None:
            return self._own
        active.session_id = active.session_id or self.session_id
        if active.session_id != self.session_id:
            active.rerun.stop(f"the agent records in a second session, {self.session_id!r}, which the recording lacks.")
        if self._lane not in active.lanes:
            active.lanes[self._lane] = self._open_state(active.rerun.session_id, active.rerun.sink, active.rerun)
        return active.lanes[self._lane]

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
            loop = self._own = LoopState(
                loop.run.next_run(), loop.api, loop.provider, MessageList(loop.api), loop.rerun
            )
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

    def send(
        self, create: Callable[..., Any], /, *, on_text: Callable[[str], object] | None = None, **parameters: Any
    ) -> RecordedRequest:
        """Make one request inside `request`, and return it with its `reply`. A rerun can serve this from its recording.

        Args:
            create: The client's function, such as `client.chat.completions.create`. It may return a stream.
            on_text: A function that is called with each piece of a stream's text.
            parameters: The keywords for `create`.
        """
        with (sending := Sending(self.request(**parameters), parameters)).request as request:
            if (text := sending.serve()) is not None:
                _tell(on_text, text)
            elif isinstance(response := create(**parameters), Mapping | BaseModel):
                request.response = response
            else:
                for chunk in sending.following(response):
                    _tell(on_text, request.add(chunk))
        return request

    async def send_async(
        self, create: Callable[..., Any], /, *, on_text: Callable[[str], object] | None = None, **parameters: Any
    ) -> RecordedRequest:
        """Do as `send` does with `on_text` and `parameters`, for a client whose `create` is async."""
        async with (sending := Sending(self.request(**parameters), parameters)).request as request:
            if (text := await in_thread(sending.serve) if self._loop.rerun else None) is not None:
                _tell(on_text, text)
            elif isinstance(response := await create(**parameters), Mapping | BaseModel):
                request.response = response
            else:
                async for chunk in sending.following(response):
                    _tell(on_text, request.add(chunk))
        return request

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

    def run_tool(self, call: Any, function: Callable[..., Any], *, catch: ErrorTypes = ()) -> RecordedCall:
        """Run a tool inside `tool`, and return that run with its `reply`. A rerun can serve this from its recording.

        Args:
            call: The model's call of the tool, in any API's form.
            function: The tool. It gets the call's arguments as keywords.
            catch: The exception types to record as the tool's error without raising them.
        """
        with servable(self.tool(call, catch=catch)) as run:
            if not serve_tool(run):
                run.result = function(**run.arguments or {})
        return run

    async def run_tool_async(self, call: Any, function: Callable[..., Any], *, catch: ErrorTypes = ()) -> RecordedCall:
        """Do as `run_tool` does with `call` and `catch`, for a `function` that is async."""
        async with servable(self.tool(call, catch=catch)) as run:
            if not serve_tool(run):
                run.result = await function(**run.arguments or {})
        return run

    def audited(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap `function`, plain or async, so that each call is recorded as a run of the tool with its name."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidArgumentError("A generator has no one result. Read it inside `with recorder.tool(...)`.")
        signature = inspect.signature(function)

        def running(*args: Any, **kwargs: Any) -> RecordedCall:
            return servable(self.tool(function.__name__, _by_name(signature, args, kwargs)))

        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Any:
            with running(*args, **kwargs) as call:
                if serve_tool(call):
                    return _as_returned(call.result, signature)
                call.result = function(*args, **kwargs)
            return call.result

        @wraps(function)
        async def run_async(*args: P.args, **kwargs: P.kwargs) -> Any:
            async with running(*args, **kwargs) as call:
                if serve_tool(call):
                    return _as_returned(call.result, signature)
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


def _tell(on_text: Callable[[str], object] | None, text: str) -> None:
    if on_text and text:
        on_text(text)


def _as_returned(result: Any, signature: inspect.Signature) -> Any:
    """Return a recorded result as the function gave it. A dict or a list was stored as its `json.dumps`."""
    if isinstance(result, str) and result[:1] in "[{" and signature.return_annotation not in (str, "str"):
        with suppress(ValueError):
            return value if json.dumps(value := json.loads(result)) == result else result
    return result


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Json) -> Json:
    """Return a call's arguments by parameter name.

    Arguments that do not fit the signature are kept too, so that the function's own error becomes the audited result.
    """
    try:
        positional = signature.bind_partial(*args).arguments
    except TypeError:
        positional = {"args": args}
    return {name: value for name, value in positional.items() if name not in ("self", "cls")} | kwargs
