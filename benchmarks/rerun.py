"""A recorded rerun of 100 turns, beside the same run on the runtime's own scripted model with nothing recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from common import heading, make_messages, race, row, scratch

from eventsink import EventStore, RerunResult

TURNS = 100
TEXTS = [message["content"] for message in make_messages(2 * TURNS)]
PROMPTS, ANSWERS = TEXTS[::2], TEXTS[1::2]

Run = Callable[[EventStore | None], Awaitable[None]]
Again = Callable[[EventStore], Awaitable[RerunResult]]


def openai_agents() -> tuple[Run, Again]:
    from agents import Agent, Runner
    from agents.testing import ScriptedModel, assistant_message

    from eventsink.runtimes.openai_agents import EventSinkSession, rerun

    def agent() -> Agent[Any]:
        return Agent(name="helper", model=ScriptedModel([[assistant_message(text)] for text in ANSWERS]))

    async def run(store: EventStore | None) -> None:
        helper, items, session = agent(), [], store and EventSinkSession("s", store)
        for prompt in PROMPTS:
            if session:
                await session.run(helper, prompt)
            else:
                items = (await Runner.run(helper, [*items, {"role": "user", "content": prompt}])).to_input_list()

    return run, lambda store: rerun(agent(), store.session("s"))


def pydantic_ai() -> tuple[Run, Again]:
    from pydantic_ai import Agent, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel

    from eventsink.runtimes.pydantic_ai import EventSinkCapability, rerun

    async def answer(messages: list[Any], info: Any) -> ModelResponse:
        return ModelResponse([TextPart(ANSWERS[len(messages) // 2])])

    async def run(store: EventStore | None) -> None:
        agent, history = Agent(FunctionModel(answer), capabilities=[EventSinkCapability(store)] if store else []), []
        for prompt in PROMPTS:
            history = (await agent.run(prompt, conversation_id="s", message_history=history)).all_messages()

    return run, lambda store: rerun(Agent(FunctionModel(answer)), store.session("s"))


def langgraph() -> tuple[Run, Again]:
    from langchain.agents import create_agent
    from langchain_core.language_models import FakeListChatModel
    from langgraph.checkpoint.memory import InMemorySaver

    from eventsink.runtimes.langgraph import EventSinkCallbackHandler, rerun

    def agent() -> Any:
        return create_agent(FakeListChatModel(responses=ANSWERS), checkpointer=InMemorySaver())

    async def run(store: EventStore | None) -> None:
        graph, callbacks = agent(), [EventSinkCallbackHandler(store)] if store else []
        for prompt in PROMPTS:
            await graph.ainvoke({"messages": [prompt]}, {"configurable": {"thread_id": "s"}, "callbacks": callbacks})

    return run, lambda store: rerun(agent(), store.session("s"))


def measure(name: str, run: Run, again: Again) -> None:
    with scratch() as folder, EventStore(folder) as store:
        asyncio.run(run(store))
        times = race(lambda: asyncio.run(again(store)).assert_same(), lambda: asyncio.run(run(None)), rounds=5)
    row(f"Rerun 100 turns, `{name}`", times[0], "its scripted model", times[1], 1.5)


def main() -> None:
    heading()
    for runtime in (openai_agents, langgraph, pydantic_ai):
        measure(runtime.__name__, *runtime())


if __name__ == "__main__":
    main()
