"""A LangChain agent with the handler and the saver, beside one that has no checkpointer and is handed its history.

`InMemorySaver` would flatter the comparison, since it serializes the whole conversation at every step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from eventsink import EventStore
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver

USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}


class ScriptedModel(BaseChatModel):
    model: str = "gpt-4o"

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> Any:
        return self

    def _generate(self, messages: list[Any], *arguments: Any, **options: Any) -> ChatResult:
        if messages[-1].type == "tool":
            reply = AIMessage(messages[-3].content, usage_metadata=USAGE)
        else:
            call = {"id": f"call_{len(messages)}", "name": "weather", "args": {"day": len(messages)}}
            reply = AIMessage("", tool_calls=[call], usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def weather(day: int) -> str:
    """Tell the weather."""
    return f"rain on day {day}"


def bare(prompts: list[str]) -> Callable[[], None]:
    agent, waiting, history = create_agent(ScriptedModel(), [weather]), iter(prompts), []

    def turn() -> None:
        history[:] = agent.invoke({"messages": [*history, ("user", next(waiting))]})["messages"]

    return turn


def recorded(prompts: list[str], store: EventStore) -> Callable[[], object]:
    agent, waiting = create_agent(ScriptedModel(), [weather], checkpointer=EventSinkSaver(store)), iter(prompts)
    config = {"configurable": {"thread_id": "chat"}, "callbacks": [EventSinkCallbackHandler(store)]}
    return lambda: agent.invoke({"messages": [("user", next(waiting))]}, config)
