"""This package records and resumes runs of the OpenAI Agents SDK."""

from eventsink.extras import require

require("agents", extra="openai-agents")

from eventsink.runtimes.openai_agents.hooks import subagent_hooks  # noqa: E402
from eventsink.runtimes.openai_agents.session import EventSinkSession  # noqa: E402

__all__ = ["EventSinkSession", "subagent_hooks"]
