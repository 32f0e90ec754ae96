"""This service is a LangChain agent with the handler and the saver."""

from contextlib import aclosing

import langgraph_parts
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import StructuredTool
from langgraph.types import Command

from eventsink.runtimes.langgraph import ABILITIES, EventSinkCallbackHandler, EventSinkSaver
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service


class LangGraphService(Service):
    PROGRAM, ABILITIES, APIS = "langgraph", ABILITIES, ("openai", "openai-responses", "anthropic")

    async def turn(self, prompt, *, stream=False, on_text=None):
        agent, given = self._agent(), {"messages": [("user", prompt)]}
        if not stream:
            await agent.ainvoke(given, self._config)
            return
        async with aclosing(agent.astream(given, self._config, stream_mode="messages")) as chunks:
            async for chunk, _ in chunks:
                if on_text and isinstance(chunk, AIMessageChunk) and chunk.text:
                    on_text(chunk.text)

    async def prepare_approval(self, *, repeat=False):
        agent = self._agent(repeat_approved=repeat)
        paused = await agent.aget_state(self._config)
        answer = Command(resume={"decisions": [{"type": "approve"}]})
        return lambda: agent.ainvoke(answer, paused.config if repeat else self._config)

    async def last_turns(self, turns):
        found = await EventSinkSaver(self.store).amessages(self.SESSION_ID, turns=turns, clean_surrogates=True)
        return " ".join(f"{message.text} {getattr(message, 'tool_calls', '')}" for message in found)

    @property
    def _config(self):
        return {"configurable": {"thread_id": self.SESSION_ID}}

    def _agent(self, **options):
        def refund(phone: str) -> str:
            return self.tool(phone)

        agent = create_agent(
            langgraph_parts.http_model(self.url, self.api, temperature=TEMPERATURE, max_retries=self.retries),
            [StructuredTool.from_function(refund, description=DESCRIPTION)],
            system_prompt=INSTRUCTIONS,
            middleware=[HumanInTheLoopMiddleware({"refund": True})] if self.needs_approval else [],
            checkpointer=EventSinkSaver(self.store, tags=self.tags, **options),
        )
        return agent.with_config(callbacks=[EventSinkCallbackHandler(self.store, tags=self.tags, **options)])
