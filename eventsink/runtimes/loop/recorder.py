"""This module holds `EventSinkRecorder`, for programs that call a model's API themselves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from itertools import chain, repeat
from typing import Any, ParamSpec, TypeVar, cast

from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, Message, SideEffect, ToolCall, Usage, hash_arguments, new_uuid
from eventsink.events.usage_reading import UNREPORTED
from eventsink.events.values import Json
from eventsink.recording.channel import Channel, Target
from eventsink.runtimes._conversation import Plan, PlannedConversation
from eventsink.runtimes.loop.apis import APIS, ApiName, as_call, as_message, as_sent
from eventsink.runtimes.loop.tools import ErrorTypes, LoopState, RecordedCall
from eventsink.session.history import ContextEvent, without_synthetic_calls
from eventsink.session.reader import SessionReader
from eventsink.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")


class EventSinkRecorder:
    """A recorder stores the messages, usage and tool runs of one conversation in a hand-written loop.

    Threads and tasks may share it to run tools side by side.

    Args:
        session_id: The session to record in. It is created on the first write.
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, durability, redaction and failure
            policy apply.
        api: The format of the messages: `"openai"` for chat completions, or `"anthropic"`.
        provider: Who bills for the responses, if it is another company with a compatible API.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        agent_id: The subagent lane to record in, or None for the main lane.
        agent: The agent's name, which is put on each event.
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
    ) -> None:
        if api not in APIS:
            raise InvalidArgumentError(f"api must be 'openai' or 'anthropic', not {api!r}.")
        self.session_id, self._provider = session_id, provider
        self._channel, self._api = Channel(session_id, store), APIS[api]
        side_effects = side_effects or {}
        conversation = PlannedConversation(
            self._channel, agent_id, self._api.to_item, self._api.answered_call, side_effects
        )
        self._loop = LoopState(conversation, self._api, {"agent_id": agent_id, "agent": agent})
        self._last_list: list[Json] = []

    @property
    def reader(self) -> SessionReader:
        """This reader gives access to everything that the session holds."""
        return self._channel.reader

    def messages(self) -> list[Any]:
        """Return the context as a new list of dicts, ready to send. It is empty for a new session."""
        context = self._channel.read_now(lambda session: session.context(self._loop.conversation.agent_id))
        return self._api.join(map(self._api.to_item, without_synthetic_calls(context or ())))

    async def messages_async(self) -> list[Any]:
        """Return what `messages` does, without blocking the event loop."""
        return await in_thread(self.messages)

    def record(self, messages: Iterable[Any], response: Any = None) -> None:
        """Make the context equal to a list of messages, by writing only what is new.

        Args:
            messages: The whole list, as dicts or the SDK's objects.
            response: The response that gave the list's last assistant message, or its `Usage`. It is counted once,
                however often it is passed.
        """
        self._loop.conversation.write(self._plan(messages, response))

    async def record_async(self, messages: Iterable[Any], response: Any = None) -> None:
        """Record `messages` and `response` as `record` does, without blocking the event loop."""
        await self._loop.conversation.write_async(self._plan(messages, response))

    def tool(self, call: Any, arguments: Any = None, *, catch: ErrorTypes = ()) -> RecordedCall:
        """Return a context manager that records one run of a tool.

        Args:
            call: The model's tool call or `tool_use` block, or the name of a tool.
            arguments: The tool's arguments, if `call` is a name.
            catch: The exception types to record as the tool's error without raising them.
        """
        is_name = isinstance(call, str)
        made = ToolCall(id=f"call_{new_uuid()}", name=call, arguments=arguments) if is_name else as_call(call)
        effect = made.side_effect or self._loop.conversation.side_effects.get(made.name)
        made = ToolCall(id=made.id, name=made.name, arguments=made.arguments, side_effect=effect)
        return RecordedCall(self._loop, made, not is_name, catch)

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

    def _plan(self, messages: Iterable[Any], response: Any) -> Plan:
        pairs = zip(messages, chain(self._last_list, repeat(None)), strict=False)  # comparing is quicker than copying
        self._last_list = [copy if copy and copy == each else as_message(each) for each, copy in pairs]
        return partial(self._changes, self._api.split(self._last_list), response)

    def _changes(self, items: list[Json], response: Any) -> list[Event]:
        conversation, lane = self._loop.conversation, self._loop.lane
        reply_at = next((at for at in reversed(range(len(items))) if items[at].get("role") == "assistant"), None)
        body = None if response is None or isinstance(response, Usage) else as_sent(response)

        def make(at: int, **fields: Any) -> ContextEvent:
            if at == reply_at and isinstance(body, dict):
                fields |= {"model": body.get("model"), "stop_reason": self._api.stop_reason(body)}
            return self._api.from_item(items[at], **fields, **lane)

        events = conversation.set_items(items, conversation.match(items), make)
        if response is None:
            return events
        reply = None if reply_at is None else conversation.entries[reply_at].event
        link = {"message_uuid": reply.uuid if isinstance(reply, Message) else None, **lane}
        if isinstance(response, Usage):
            return [*events, response.replace(**{k: v for k, v in link.items() if getattr(response, k) is None})]
        identity = hash_arguments([body, link])[:32]  # gateways reuse response ids, so the id is not enough
        return [*events, *(u.replace(uuid=f"usage:{identity}:{n}") for n, u in enumerate(self._usages(body, link)))]

    def _usages(self, body: Any, fields: Json) -> list[Usage]:
        if self._provider:
            fields = fields | {"provider": self._provider}
        if isinstance(body, dict) and "model" in body and body.get("usage") is None:
            return [Usage(model=body["model"], request_id=body.get("id"), **UNREPORTED | fields)]
        return self._api.usages(body, **fields)


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Json) -> Json:
    """Return a call's arguments by parameter name.

    Arguments that do not fit the signature are kept too, so that the function's own error becomes the audited result.
    """
    try:
        positional = signature.bind_partial(*args).arguments
    except TypeError:
        positional = {"args": args}
    return {name: value for name, value in positional.items() if name not in ("self", "cls")} | kwargs
