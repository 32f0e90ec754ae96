"""A turn of a Strands agent that keeps its whole history, without and with the session manager."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models import Model

from eventsink import EventStore
from eventsink.runtimes.strands import EventSinkSessionManager

METADATA = {"usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}, "metrics": {"latencyMs": 1}}


@tool
async def weather(day: int) -> str:
    """Tell the weather."""
    return f"rain on day {day}"


class Forecaster(Model):
    update_config = structured_output = None

    def get_config(self) -> dict[str, str]:
        return {"model_id": "gpt-4o"}

    async def stream(self, messages: list[Any], *_: object, **__: object) -> AsyncIterator[Any]:
        is_answer, number = "toolResult" in messages[-1]["content"][0], len(messages)
        start = {} if is_answer else {"toolUse": {"toolUseId": f"call_{number}", "name": "weather"}}
        delta = {"text": "Take a coat."} if is_answer else {"toolUse": {"input": f'{{"day": {number}}}'}}
        yield {"messageStart": {"role": "assistant"}}
        yield {"contentBlockStart": {"start": start}}
        yield {"contentBlockDelta": {"delta": delta}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if is_answer else "tool_use"}}
        yield {"metadata": METADATA}


class StrandsTurns:
    def __init__(self, prompts: list[str], manager: EventSinkSessionManager | None) -> None:
        options = {"conversation_manager": NullConversationManager(), "callback_handler": None}
        self._agent = Agent(Forecaster(), tools=[weather], session_manager=manager, **options)
        self._loop, self._prompts = asyncio.Runner(), iter(prompts)

    def __call__(self) -> None:
        self._loop.run(self._agent.invoke_async(next(self._prompts)))

    def skip(self, count: int) -> None:
        for day in range(count):
            call = {"toolUseId": f"earlier_{day}", "name": "weather", "input": {"day": day}}
            result = {"toolUseId": call["toolUseId"], "status": "success", "content": [{"text": "rain"}]}
            blocks = {"text": next(self._prompts)}, {"toolUse": call}, {"toolResult": result}, {"text": "Take a coat."}
            roles = ("user", "assistant") * 2
            self._agent.messages += (
                {"role": role, "content": [each]} for role, each in zip(roles, blocks, strict=True)
            )


def bare(prompts: list[str]) -> StrandsTurns:
    return StrandsTurns(prompts, None)


def recorded(prompts: list[str], store: EventStore) -> StrandsTurns:
    return StrandsTurns(prompts, EventSinkSessionManager("chat", store))
