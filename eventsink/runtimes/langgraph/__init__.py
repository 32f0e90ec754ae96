"""Record LangChain and LangGraph runs, and resume LangGraph's."""

from eventsink.extras import require

require("langgraph", extra="langgraph")

from eventsink.runtimes.langgraph.handler import EventSinkCallbackHandler, ToolAlreadyStartedError  # noqa: E402
from eventsink.runtimes.langgraph.saver import EventSinkSaver  # noqa: E402

__all__ = ["EventSinkCallbackHandler", "EventSinkSaver", "ToolAlreadyStartedError"]
