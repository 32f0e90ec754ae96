"""This module says what the CLI sends with a request, from its options and from its own snapshots of the prompt."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from claude_agent_sdk import ClaudeAgentOptions

from eventsink.events.values import Json

_SETTINGS = ("thinking", "max_thinking_tokens", "effort", "betas", "output_format", "task_budget", "fallback_model")


def asked_for(options: ClaudeAgentOptions, lane: str | None) -> Json:
    """Return the arguments of `Step.start_request` that the options give. A subagent has its own model and prompt."""
    environment, settings = {**os.environ, **options.env}, {}
    with suppress(KeyError, ValueError):
        settings["max_tokens"] = int(environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"])
    with suppress(KeyError, ValueError, TypeError):
        settings |= json.loads(environment["CLAUDE_CODE_EXTRA_BODY"])
    if lane is not None:
        return {"model": None, "settings": settings}
    prompt = options.system_prompt
    return {
        "model": options.model,
        "settings": {name: getattr(options, name) or None for name in _SETTINGS} | settings,
        "instructions": prompt.get("prompt") if isinstance(prompt, dict) else prompt,
    }


def uses_snapshots(options: ClaudeAgentOptions, lane: str | None) -> bool:
    """Return whether a resumed CLI sends the prompt in the transcript's snapshot, whatever its options say now."""
    prompt = options.system_prompt
    return lane is not None or not (isinstance(prompt, dict) and prompt.get("snapshot") is False)


def prompt_in(snapshot: Json) -> Json:
    """Return the `instructions` and `tools` that a `prompt_snapshot` attachment has."""
    fields: Json = {}
    if isinstance(parts := snapshot.get("systemPrompt"), list):
        fields["instructions"] = "\n\n".join(map(str, parts))
    if isinstance(tools := snapshot.get("tools"), list):
        fields["tools"] = [tool.get("schema") or tool for tool in tools if isinstance(tool, dict)]
    return fields
