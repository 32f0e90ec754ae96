"""This package records and resumes runs of the Claude Agent SDK."""

from eventsink.extras import require

require("claude_agent_sdk", extra="claude-agent-sdk")

from eventsink.runtimes.claude_agent_sdk.store import EventSinkSessionStore  # noqa: E402

__all__ = ["EventSinkSessionStore"]
