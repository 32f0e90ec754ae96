"""The service on the Claude Agent SDK, with its real CLI. A deferred call is this runtime's pause for approval."""

import json
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import claude_agent_sdk as sdk
from claude_api import isolated
from ledger_api import MODELS

from eventsink import EventStore
from eventsink.runtimes.claude_agent_sdk import ABILITIES, EventSinkSessionStore
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service

REFUND = "mcp__shop__refund"


async def defer(*_):
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "defer"}}


async def no_prompt():
    for prompt in ():
        yield prompt


class EarlierLoad(EventSinkSessionStore):
    """This store hands the SDK the transcript that it read before, as a slow worker would."""

    entries = None

    async def load(self, key):
        self.entries = self.entries or await super().load(key)
        return self.entries


class ClaudeAgentSdkService(Service):
    PROGRAM, ABILITIES, APIS = "claude-agent-sdk", ABILITIES, ("anthropic",)
    SESSION_ID, ALWAYS_STREAMS, STARTS_A_PROCESS = "0b9c1f0e-6f6b-4d55-9d0a-3f4f4b1f2a10", True, True

    async def turn(self, prompt, *, stream=False, on_text=None):
        sessions = EventSinkSessionStore(self.store, tags=self.tags)
        hooks = {"PreToolUse": [sdk.HookMatcher(hooks=[defer])]} if self.needs_approval else None
        options = replace(await self.options(sessions), hooks=hooks, include_partial_messages=stream)
        async with aclosing(sessions.query(prompt=prompt, options=options)) as messages:
            async for message in messages:
                if on_text and isinstance(message, sdk.StreamEvent) and "text" in message.event.get("delta", ()):
                    on_text(message.event["delta"]["text"])

    async def prepare_approval(self, *, repeat=False):
        sessions = EarlierLoad(self.store, tags=self.tags)
        options = await self.options(sessions)

        async def approve():
            async for _ in sessions.query(prompt=no_prompt(), options=options, repeat_approved=repeat):
                pass

        return approve

    async def last_turns(self, turns):
        entries = await EventSinkSessionStore(self.store).load(self.key, turns=turns, clean_surrogates=True)
        return json.dumps([entry["message"] for entry in entries if "message" in entry], ensure_ascii=False)

    @property
    def folder(self):
        store = getattr(self.store, "store", self.store)
        place = store.internals.backend.location if isinstance(store, EventStore) else store
        return place.with_name("claude") if isinstance(place, Path) else Path("claude").absolute()

    @property
    def key(self):
        return {"project_key": sdk.project_key_for_directory(self.folder / "work"), "session_id": self.SESSION_ID}

    async def options(self, sessions):
        @sdk.tool("refund", DESCRIPTION, {"phone": str})
        async def refund(arguments):
            return {"content": [{"type": "text", "text": str(self.tool(arguments["phone"]))}]}

        body, retries = json.dumps({"temperature": TEMPERATURE}), str(self.retries)
        return sdk.ClaudeAgentOptions(
            model=MODELS[self.api],
            system_prompt=INSTRUCTIONS,
            tools=[],
            mcp_servers={"shop": sdk.create_sdk_mcp_server("shop", tools=[refund])},
            allowed_tools=[REFUND],
            **isolated(self.folder, self.url, CLAUDE_CODE_EXTRA_BODY=body, CLAUDE_CODE_MAX_RETRIES=retries),
            **{"resume" if await sessions.load(self.key) else "session_id": self.SESSION_ID},
        )
