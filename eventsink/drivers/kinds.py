"""This module names the things that money can go on."""

from __future__ import annotations

import re
from typing import NamedTuple

KINDS = {
    "tool_results": "Tool results",
    "tool_calls": "Tool calls",
    "failed_calls": "Failed calls",
    "repeated_calls": "Repeated calls",
    "instructions": "Instructions",
    "tool_definitions": "Tool definitions",
    "prompts": "Prompts",
    "replies": "Replies",
    "reasoning": "Reasoning",
    "cache_misses": "Cache misses",
    "subagents": "Subagents",
    "compaction": "Compaction",
    "failed_requests": "Failed requests",
    "fees": "Fees",
    "unrecorded_input": "Input not in the log",
    "unexplained": "Not explained",
}

_BY_SERVER = ("tool_results", "tool_definitions")
_MCP_TOOL = re.compile(r"mcp__(.+?)__.")


class Purpose(NamedTuple):
    """A purpose is one of the `KINDS`, and a name within it, such as a tool's."""

    kind: str
    name: str

    @property
    def mcp_server(self) -> str | None:
        """Each MCP server's results are a driver of their own, and so are its definitions."""
        return match[1] if self.kind in _BY_SERVER and (match := _MCP_TOOL.match(self.name)) else None


SYSTEM_PROMPT = Purpose("instructions", "system prompt")
ADDED_TEXT = Purpose("instructions", "text that the program added")
PROMPT = Purpose("prompts", "user messages")
REPLY = Purpose("replies", "writing them")
REPLY_SENT = Purpose("replies", "sending them again")
REASONING = Purpose("reasoning", "thinking")
REASONING_SENT = Purpose("reasoning", "sending it again")
COMPACTING = Purpose("compaction", "writing summaries")
SUMMARY_SENT = Purpose("compaction", "sending summaries")
WEB_SEARCHES = Purpose("fees", "web searches")
REQUEST_FEES = Purpose("fees", "requests")
UNRECORDED_START = Purpose("unrecorded_input", "instructions, tools or history")
UNRECORDED_LATER = Purpose("unrecorded_input", "added along the way")
UNPRICED = Purpose("unexplained", "no price")
NO_RATES = Purpose("unexplained", "reported cost without rates")
OTHER_RATES = Purpose("unexplained", "cost that differs from its rates")
NO_MESSAGES = Purpose("unexplained", "usage without messages")
EXTRA_USAGE = Purpose("unexplained", "extra usage within a response")
SUMS = Purpose("unexplained", "sums of several requests")
UNREADABLE = Purpose("unexplained", "records that cannot be read")
