"""This package records LangChain and LangGraph runs, and lets LangGraph resume its own."""

from eventsink.extras import require

require("langgraph", extra="langgraph")

from eventsink.runtimes.langgraph.handler import EventSinkCallbackHandler, ToolAlreadyStartedError  # noqa: E402
from eventsink.runtimes.langgraph.saver import EventSinkSaver  # noqa: E402

__all__ = ["EventSinkCallbackHandler", "EventSinkSaver", "ToolAlreadyStartedError"]
