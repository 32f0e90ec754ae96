"""This package records and resumes runs of the Claude Agent SDK."""

from eventsink.extras import require, require_names
from eventsink.recording.abilities import Abilities

require("claude_agent_sdk", extra="claude-agent-sdk")
require_names(
    "claude-agent-sdk",
    # `hooks.py` looks for the CLI in this folder. If it moved, tools would go on unrecorded once the hooks were gone.
    "claude_agent_sdk._internal.transport.subprocess_cli:SubprocessCLITransport._find_bundled_cli(_bundled)",
)

from eventsink.runtimes.claude_agent_sdk.store import EventSinkSessionStore  # noqa: E402

ABILITIES = Abilities(stops_requests=False)  # the CLI asks no hook before a retry, or before a tool's own requests

__all__ = ["ABILITIES", "EventSinkSessionStore"]
