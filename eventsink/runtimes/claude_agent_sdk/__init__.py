"""This package records and resumes runs of the Claude Agent SDK."""

from eventsink.extras import require
from eventsink.recording.abilities import Abilities

require("claude_agent_sdk", extra="claude-agent-sdk")

from eventsink.runtimes.claude_agent_sdk.store import EventSinkSessionStore  # noqa: E402

ABILITIES = Abilities(stops_requests=False)  # the CLI asks no hook before a retry, or before a tool's own requests

__all__ = ["ABILITIES", "EventSinkSessionStore"]
