"""A turn of the OpenAI Agents SDK, recorded and with the SDK's `SQLiteSession` in memory."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage, function_tool, set_tracing_disabled
from agents.testing import assistant_message, function_call

from eventsink import EventStore
from eventsink.runtimes.openai_agents import EventSinkSession

set_tracing_disabled(True)


@function_tool
async def weather(day: int) -> str:
    return f"rain on day {day}"


class Forecaster(Model):
    """The SDK's `ScriptedModel` keeps a deep copy of every input, which would hide what recording adds."""

    model, requests = "gpt-4o", 0

    async def get_response(self, *_: object, **__: object) -> ModelResponse:
        n = self.requests = self.requests + 1
        reply = function_call("weather", {"day": n}, call_id=f"call_{n}") if n % 2 else assistant_message(f"answer {n}")
        return ModelResponse([reply], Usage(requests=1, input_tokens=100, output_tokens=10), f"resp_{n}")

    stream_response = None


def _turns(prompts: list[str], run: Callable) -> Callable[[], object]:
    loop, rest, agent = asyncio.Runner(), iter(prompts), Agent(name="forecaster", model=Forecaster(), tools=[weather])
    return lambda: loop.run(run(agent, next(rest)))


def bare(prompts: list[str]) -> Callable[[], object]:
    return _turns(prompts, partial(Runner.run, session=SQLiteSession("s")))


def recorded(prompts: list[str], store: EventStore) -> Callable[[], object]:
    return _turns(prompts, EventSinkSession("s", store).run)
