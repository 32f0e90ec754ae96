"""This package records LangChain and LangGraph runs, and lets LangGraph resume its own."""

from eventsink.extras import require, require_names

require("langgraph", extra="langgraph")
require_names(
    "langgraph",
    "langgraph._internal._constants:CONFIG_KEY_DURABILITY",
    "langgraph._internal._constants:CONFIG_KEY_RESUMING",
    "langgraph._internal._constants:CONFIG_KEY_RUNTIME",
    "langgraph._internal._constants:PULL",
    # `callers.py` looks for these frames and variables on the call stack.
    *(f"langgraph.pregel:Pregel.stream({name})" for name in ("input", "config", "SyncPregelLoop")),
    *(f"langgraph.pregel:Pregel.astream({name})" for name in ("input", "config", "AsyncPregelLoop")),
    "langgraph.pregel._loop:SyncPregelLoop.__enter__(get_tuple)",
    "langgraph.pregel._loop:AsyncPregelLoop.__aenter__(aget_tuple)",
)
require_names("langchain-core", "langchain_core.callbacks.manager:_ahandle_event_for_handler(getattr)")

from eventsink.recording.abilities import Abilities  # noqa: E402
from eventsink.runtimes.langgraph.handler import EventSinkCallbackHandler  # noqa: E402
from eventsink.runtimes.langgraph.rerunning import rerun  # noqa: E402
from eventsink.runtimes.langgraph.saver import EventSinkSaver  # noqa: E402
from eventsink.runtimes.langgraph.tools import ToolAlreadyStartedError  # noqa: E402

ABILITIES = Abilities()

__all__ = ["ABILITIES", "EventSinkCallbackHandler", "EventSinkSaver", "ToolAlreadyStartedError", "rerun"]
