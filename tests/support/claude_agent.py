"""`claude_api.Api` runs this program, which follows a plan with the real SDK and prints what it sees as JSON."""

import asyncio
import json
import os
import signal
import sys
from dataclasses import replace

import claude_agent_sdk as sdk

from eventsink import EventStore, SessionPersistenceSink
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore

plan = json.loads(sys.argv[1])
store = EventStore(plan["root"])
sink = SessionPersistenceSink(store, strict=True)
sessions = EventSinkSessionStore(sink, side_effects=plan.get("side_effects"))
tool_began = asyncio.Event()


def tell(**facts):
    print(json.dumps(facts), flush=True)


@sdk.tool("pay", "Pay a bill.", {"to": str})
async def pay(arguments):
    orphans = [call.tool_call_id for meta in store.sessions() for call in store.session(meta.id).orphaned_tool_calls()]
    tell(paid=arguments["to"], on_disk=orphans)
    if plan.get("die"):
        os.killpg(0, signal.SIGKILL)  # this process leads a group of its own, with the CLI in it
    tool_began.set()
    await asyncio.sleep(60 if plan.get("interrupt") else 0.05)
    if arguments["to"] == "nobody":
        raise LookupError("no such account")
    return {"content": [{"type": "text", "text": "paid"}]}


async def can_use_tool(name, arguments, context):
    return sdk.PermissionResultDeny(message="No.") if arguments.get("to") == "thief" else sdk.PermissionResultAllow()


async def defer(*_):
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "defer"}}


options = sdk.ClaudeAgentOptions(
    model="claude-sonnet-4-5",
    mcp_servers={"bank": sdk.create_sdk_mcp_server("bank", tools=[pay])},
    can_use_tool=can_use_tool,
    hooks={"PreToolUse": [sdk.HookMatcher(hooks=[defer])]} if plan.get("defer") else None,
    **plan.get("options", {}),
)


def show(message):
    if isinstance(message, sdk.ResultMessage):
        tell(session=message.session_id, cost=message.total_cost_usd)


async def converse(prompts):
    async with sdk.ClaudeSDKClient(sessions.attach(options)) as client:
        for prompt in prompts:
            if prompt:
                await client.query(prompt)
            if plan.get("interrupt"):
                await tool_began.wait()
                await client.interrupt()
            async for message in client.receive_response():
                await sessions.record_result(message)
                show(message)


async def ask(prompt):
    allowed = replace(options, can_use_tool=None, allowed_tools=["mcp__bank__pay"])
    async for message in sessions.query(prompt=prompt, options=allowed):
        show(message)


async def main():
    await (converse(plan["say"]) if "say" in plan else asyncio.gather(*map(ask, plan["ask"])))


asyncio.run(asyncio.wait_for(main(), 60))
