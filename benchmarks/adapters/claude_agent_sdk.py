"""A turn of the Claude Agent SDK: the hooks and entries that its CLI would send, without the CLI."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from claude_agent_sdk import InMemorySessionStore

from eventsink import EventStore
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore

SESSION = "0b9c1f0e-6f6b-4d55-9d0a-3f4f4b1f2a10"
KEY: Any = {"project_key": "-work", "session_id": SESSION}
TOOL = {"name": "weather", "description": "Tell the weather.", "input_schema": {"type": "object"}}
SNAPSHOT = {"type": "prompt_snapshot", "systemPrompt": ["Be brief."], "tools": [{"name": "weather", "schema": TOOL}]}


def bare(prompts: list[str]) -> Callable[[], None]:
    async def no_hook(_event: str, **_details: Any) -> None:
        pass

    return _turns(prompts, InMemorySessionStore(), no_hook)


def recorded(prompts: list[str], store: EventStore) -> Callable[[], None]:
    sessions = EventSinkSessionStore(store)
    hooks: Any = sessions.attach().hooks

    async def hook(event: str, **details: Any) -> None:
        heard = {"hook_event_name": event, "session_id": SESSION, "transcript_path": f"projects/-work/{SESSION}.jsonl"}
        if answer := await hooks[event][0].hooks[0](heard | details, None, {}):
            raise RuntimeError(f"The hook refused: {answer}")

    return _turns(prompts, sessions, hook)


def _turns(prompts: list[str], sessions: Any, hook: Callable[..., Awaitable[None]]) -> Callable[[], None]:
    loop, turns, numbers = asyncio.new_event_loop(), enumerate(prompts), count()

    def entry(kind: str, **fields: Any) -> dict[str, Any]:
        number = next(numbers)
        return {"type": kind, "uuid": f"e{number}", "parentUuid": f"e{number - 1}" if number else None, **fields}

    def said(content: Any) -> dict[str, Any]:
        return entry("user", message={"role": "user", "content": content})

    def reply(name: str, block: dict[str, Any], stop_reason: str) -> dict[str, Any]:
        message = {"id": f"msg_{name}", "role": "assistant", "model": "claude-sonnet-4-5", "content": [block]}
        message |= {"stop_reason": stop_reason, "usage": {"input_tokens": 100, "output_tokens": 10}}
        return entry("assistant", message=message, requestId=f"req_{name}")

    async def turn() -> None:
        number, prompt = next(turns)
        call_id = f"call_{number}"
        call = {"type": "tool_use", "id": call_id, "name": "weather", "input": {}}
        await hook("UserPromptSubmit", prompt=prompt)
        await sessions.append(KEY, [said(prompt), *([] if number else [entry("attachment", attachment=SNAPSHOT)])])
        await sessions.append(KEY, [reply(f"{number}a", call, "tool_use")])
        await hook("PreToolUse", tool_use_id=call_id, tool_name="weather", tool_input={})
        await hook("PostToolUse", tool_use_id=call_id, duration_ms=1)
        await hook("PostToolBatch")
        await sessions.append(KEY, [said([{"type": "tool_result", "tool_use_id": call_id, "content": "rain"}])])
        await sessions.append(KEY, [reply(f"{number}b", {"type": "text", "text": "It rains."}, "end_turn")])

    return lambda: loop.run_until_complete(turn())
