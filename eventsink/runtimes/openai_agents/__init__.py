"""This package records and resumes runs of the OpenAI Agents SDK."""

from eventsink.extras import require

require("agents", extra="openai-agents")

from eventsink.recording.abilities import Abilities  # noqa: E402
from eventsink.runtimes.openai_agents.hooks import subagent_hooks  # noqa: E402
from eventsink.runtimes.openai_agents.rerunning import rerun  # noqa: E402
from eventsink.runtimes.openai_agents.session import EventSinkSession  # noqa: E402

ABILITIES = Abilities()  # with `session.run` or `session.run_streamed`

__all__ = ["ABILITIES", "EventSinkSession", "rerun", "subagent_hooks"]
