"""This times a turn (load, run, save) with the capability and the store, beside Pydantic AI's in-memory store."""

from __future__ import annotations

import asyncio
import time
from statistics import median

from adapters.pydantic_ai import scripted_agent
from common import heading, make_messages, row, scratch
from pydantic_ai import Agent, Conversation, UsageLimits
from pydantic_ai.conversation_store import ConversationStore, InMemoryConversationStore

from eventsink import EventStore
from eventsink.runtimes.pydantic_ai import EventSinkCapability, EventSinkConversationStore

TURNS, SPREAD = (10, 100, 300), 7  # each figure is the median of the turns within `SPREAD` of it


async def turn_seconds(agent: Agent, conversations: ConversationStore, prompt: str) -> float:
    start = time.perf_counter()
    conversation = await conversations.load("chat") or Conversation(conversation_id="chat")
    result = await agent.run(prompt, conversation=conversation, usage_limits=UsageLimits(request_limit=None))
    await conversations.save(result)
    return time.perf_counter() - start


async def main(store: EventStore) -> None:
    prompts = [each["content"] for each in make_messages(TURNS[-1] + SPREAD)]
    ours = scripted_agent(prompts, EventSinkCapability(store)), EventSinkConversationStore(store)
    theirs = scripted_agent(prompts), InMemoryConversationStore()
    times = [(await turn_seconds(*ours, prompt), await turn_seconds(*theirs, prompt)) for prompt in prompts]
    for turn in TURNS:
        recorded, in_memory = map(median, zip(*times[turn - SPREAD - 1 : turn + SPREAD], strict=True))
        row(f"Pydantic AI: load, run and save turn {turn}", recorded, "`InMemoryConversationStore`", in_memory, 1.3)


if __name__ == "__main__":
    heading()
    with scratch() as folder, EventStore(folder) as events:
        asyncio.run(main(events))
