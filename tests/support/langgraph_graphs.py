"""These functions build the graphs of the LangGraph tests. A `build` takes a checkpointer and returns a graph."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph_parts import Scripted

from eventsink import Message, ToolResult
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver

MODES = "both", "handler", "saver"
in_every_mode = pytest.mark.parametrize("mode", MODES)


def attached(store, mode, build, other_saver=None, **options):
    """Build a graph with the handler, the saver or both. The handler alone works over `other_saver`."""
    graph = build((other_saver or InMemorySaver()) if mode == "handler" else EventSinkSaver(store, **options))
    return graph if mode == "saver" else graph.with_config(callbacks=[EventSinkCallbackHandler(store, **options)])


@tool
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def agent_of(replies, tools=(add,), model=Scripted, **options):
    return lambda saver: create_agent(model(replies=replies), list(tools), checkpointer=saver, **options)


def by_hand(model, tools, state=MessagesState, key="messages", **options):
    """This is the usual loop of a model and its tools, without `create_agent`."""

    def chat(now):
        return {key: [model.invoke(now[key] if isinstance(now, dict) else getattr(now, key))]}

    builder = StateGraph(state).add_node("chat", chat).add_node("tools", ToolNode(tools, messages_key=key))
    builder.add_edge(START, "chat").add_edge("tools", "chat")
    builder.add_conditional_edges("chat", lambda now: tools_condition(now, key))
    return lambda saver: builder.compile(saver, **options)


def one_node(node, state=MessagesState):
    return lambda saver: StateGraph(state).add_node("node", node).add_edge(START, "node").compile(checkpointer=saver)


def texts(events):
    return [event.text for event in events]


def history(store, session_id="t"):
    return store.session(session_id).events(types=(Message, ToolResult))
