"""This module passes the SDK's messages on to the caller, and records what only they tell: streams and endings."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, cast

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    Message,
    ResultMessage,
    StreamEvent,
    SystemMessage,
    query,
)

from eventsink.errors import EventSinkError
from eventsink.recording.tags import current_tags, tagged
from eventsink.runtimes.claude_agent_sdk.hooks import CliHooks
from eventsink.runtimes.claude_agent_sdk.model_calls import FLUSH_SECONDS, MAX_WAITS

Prompt = str | AsyncIterable[dict[str, Any]]

_INTERRUPT_SECONDS = 2.0

_stopping: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


async def recorded_query(prompt: Prompt, options: ClaudeAgentOptions, hooks: CliHooks) -> AsyncGenerator[Message]:
    """Yield the messages of the SDK's `query`. A task reads ahead, so that a slow caller does not delay the record."""
    queue: asyncio.Queue[Message | Exception | None] = asyncio.Queue()
    with tagged(hooks.settings.tags):
        reader = asyncio.create_task(_read_ahead(prompt, options, hooks, queue))
    reader.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while message := await queue.get():
            if isinstance(message, Exception):
                raise message
            yield message
        if refusal := _take_refusal(hooks):
            raise refusal
        reader.result()
    finally:
        _stopping.add(stop := asyncio.create_task(_stop(reader, hooks)))
        stop.add_done_callback(_stopping.discard)
        await asyncio.shield(stop)


class RecordingClient(ClaudeSDKClient):
    """This is the SDK's client, with each message recorded as it is read."""

    def __init__(self, options: ClaudeAgentOptions, hooks: CliHooks) -> None:
        super().__init__(_streaming(options))
        self._cli_hooks, self._first_tags = hooks, hooks.settings.tags

    async def connect(self, prompt: Prompt | None = None) -> None:
        self._cli_hooks.is_closed = False
        self._cli_hooks.runs.clear()
        await super().connect(prompt)

    async def query(self, prompt: Prompt, session_id: str = "default") -> None:
        self._cli_hooks.settings.tags = {**self._first_tags, **current_tags()}
        await super().query(prompt, session_id)

    def receive_messages(self) -> AsyncIterator[Message]:
        return _observed(super().receive_messages(), self._cli_hooks)

    def receive_response(self) -> AsyncIterator[Message]:
        messages = super().receive_response()  # it reads `receive_messages`, unless it waits for background agents
        return _observed(messages, self._cli_hooks) if self.options.wait_for_background_agents else messages

    async def disconnect(self) -> None:
        hooks = self._cli_hooks
        hooks.is_closed = True
        try:
            if _is_in_turn(hooks):  # the SDK would let the CLI work on unrecorded for five seconds
                with suppress(Exception):
                    await asyncio.wait_for(asyncio.gather(self.interrupt(), self._skip_turn()), _INTERRUPT_SECONDS)
        finally:
            try:
                await super().disconnect()
            finally:
                await _end(hooks, asyncio.CancelledError("the client disconnected"))

    async def _skip_turn(self) -> None:
        async for message in super().receive_messages():
            await _observe(message, self._cli_hooks)
            if not _is_in_turn(self._cli_hooks):
                return


def _is_in_turn(hooks: CliHooks) -> bool:
    return any(run.is_in_turn for run in hooks.runs.values())


def _streaming(options: ClaudeAgentOptions) -> ClaudeAgentOptions:
    return replace(options, include_partial_messages=True)


async def _read_ahead(
    prompt: Prompt, options: ClaudeAgentOptions, hooks: CliHooks, queue: asyncio.Queue[Message | Exception | None]
) -> None:
    messages, error = cast("AsyncGenerator[Message]", query(prompt=prompt, options=_streaming(options))), None
    try:
        async with aclosing(messages):
            async for message in messages:
                if isinstance(message, ResultMessage):  # a prompt may be waiting behind a refused turn
                    hooks.is_closed |= any(run.refusal for run in hooks.runs.values())
                if news := await _observe(message, hooks):
                    queue.put_nowait(news)
    except BaseException as raised:
        error = raised
        raise
    finally:
        await _end(hooks, error)


async def _observed(messages: AsyncIterator[Message], hooks: CliHooks) -> AsyncIterator[Message]:
    async for message in messages:
        if isinstance(news := await _observe(message, hooks), Exception):
            raise news
        if news:
            yield news


async def _observe(message: Message, hooks: CliHooks) -> Message | Exception | None:
    """Record a message, and return what the caller gets: the message, nothing, or an error for a refused turn."""
    facts = message.data if isinstance(message, SystemMessage) else vars(message)
    if run := hooks.run_of(facts.get("session_id")):
        try:
            await run.observe(message)
        except EventSinkError as error:
            run.refusal = run.refusal or error
    if isinstance(message, ResultMessage):
        return _take_refusal(hooks) or message
    is_partial = isinstance(message, StreamEvent) or facts.get("status") == "requesting"
    return message if hooks.settings.options.include_partial_messages or not is_partial else None


def _take_refusal(hooks: CliHooks) -> Exception | None:
    for run in hooks.runs.values():
        refusal, run.refusal = run.refusal, None
        if refusal:
            return refusal
    return None


async def _end(hooks: CliHooks, error: BaseException | None) -> None:
    await asyncio.shield(asyncio.gather(*(run.end(error) for run in hooks.runs.values())))


async def _stop(reader: asyncio.Task[None], hooks: CliHooks) -> None:
    """Stop a query once the CLI has handed over its entries.

    In the middle of a turn, the SDK would let the CLI work on unrecorded for five seconds, unless cancelled again.
    """
    hooks.is_closed, waits, runs = True, 0, hooks.runs.values()
    while not reader.done():
        await asyncio.wait([reader], timeout=FLUSH_SECONDS)
        is_due = (waits := waits + 1) > MAX_WAITS or not any(run.is_behind for run in runs)
        if is_due and (not reader.cancelling() or _is_in_turn(hooks)):
            reader.cancel()
    if reader.cancelled() or reader.exception():  # its own last write may have been cut short
        await _end(hooks, asyncio.CancelledError())
    if reader.cancelling() > 1:  # the SDK has not waited for the CLI to exit
        await asyncio.sleep(FLUSH_SECONDS)
