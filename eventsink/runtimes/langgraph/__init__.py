"""This package records LangChain and LangGraph runs, and lets LangGraph resume its own."""

from eventsink.extras import require, require_names

require("langgraph", extra="langgraph")
require_names(
    "langgraph",
    "langgraph._internal._constants:CONFIG_KEY_DURABILITY",
    "langgraph._internal._constants:CONFIG_KEY_RESUMING",
    "langgraph._internal._constants:CONFIG_KEY_RUNTIME",
    "langgraph._internal._constants:PULL",
)

from eventsink.recording.abilities import Abilities  # noqa: E402
from eventsink.runtimes.langgraph.handler import EventSinkCallbackHandler  # noqa: E402
from eventsink.runtimes.langgraph.rerunning import rerun  # noqa: E402
from eventsink.runtimes.langgraph.saver import EventSinkSaver  # noqa: E402
from eventsink.runtimes.langgraph.tools import ToolAlreadyStartedError  # noqa: E402

ABILITIES = Abilities()

__all__ = ["ABILITIES", "EventSinkCallbackHandler", "EventSinkSaver", "ToolAlreadyStartedError", "rerun"]
