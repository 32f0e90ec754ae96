"""These are the turns of a Pydantic AI agent, without and with the capability. Its history stays in memory."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

import pydantic_ai
from pydantic_ai import Agent, ModelMessage, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import AgentInfo, FunctionModel

from eventsink import EventStore
from eventsink.runtimes.pydantic_ai import EventSinkCapability

pydantic_ai.BANNER_ENABLED = False


def scripted_agent(texts: Sequence[str], *capabilities: AbstractCapability) -> Agent:
    """Return an agent that calls its tool once for each prompt, and then answers."""

    async def look(page: int) -> str:
        return texts[page % len(texts)]

    async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        number, is_prompt = len(messages), messages[-1].parts[-1].part_kind == "user-prompt"
        part = ToolCallPart("look", {"page": number}, f"call_{number}") if is_prompt else TextPart(await look(number))
        return ModelResponse([part], usage=RequestUsage(input_tokens=900, output_tokens=40))

    return Agent(FunctionModel(respond, model_name="gpt-4o"), name="clerk", tools=[look], capabilities=capabilities)


def bare(prompts: Sequence[str], *capabilities: AbstractCapability) -> Callable[[], None]:
    agent, loop, remaining = scripted_agent(prompts, *capabilities), asyncio.new_event_loop(), iter(prompts)
    history: list[ModelMessage] = []

    def turn() -> None:
        run = agent.run(next(remaining), conversation_id="chat", message_history=history)
        history[:] = loop.run_until_complete(run).all_messages()

    return turn


def recorded(prompts: Sequence[str], store: EventStore) -> Callable[[], None]:
    return bare(prompts, EventSinkCapability(store))
