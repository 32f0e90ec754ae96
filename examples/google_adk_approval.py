"""Pause a Google ADK run for approval, resume it from the log, and rerun it. The model is scripted."""

import asyncio

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai.types import ModelContent, Part, UserContent

from eventsink import EventStore
from eventsink.runtimes.google_adk import (
    EventSinkPlugin,
    EventSinkSessionService,
    confirmation,
    pending_confirmations,
    rerun,
)

steps = [Part.from_function_call(name="refund", args={"order": 7}), Part(text="Your refund is on its way.")]


class ScriptedModel(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        usage = {"prompt_token_count": 900, "candidates_token_count": 40}
        yield LlmResponse(content=ModelContent(steps.pop(0)), usage_metadata=usage)


def refund(order: int) -> str:
    print(f"Refunding order {order}.")
    return "refunded"


model = ScriptedModel(model="gemini-2.5-flash")
agent = LlmAgent(name="clerk", model=model, tools=[FunctionTool(refund, require_confirmation=True)])
store = EventStore("runs")
sessions = EventSinkSessionService(store)
runner = Runner(app=App(name="support", root_agent=agent, plugins=[EventSinkPlugin()]), session_service=sessions)
ids = {"user_id": "ada", "session_id": "ticket-7"}


async def main() -> None:
    await sessions.create_session(app_name="support", **ids)
    async for _ in runner.run_async(new_message=UserContent("Please refund order 7."), **ids):
        pass

    # Later, in any process:
    waiting = pending_confirmations(await sessions.get_session(app_name="support", **ids))
    events = [each async for each in runner.run_async(new_message=confirmation(dict.fromkeys(waiting, True)), **ids)]
    print(events[-1].content.parts[0].text, f"${store.session('ticket-7').meta.cost.cost_usd}")

    (await rerun(agent, store.session("ticket-7"))).assert_same()  # this refunds nothing


asyncio.run(main())

# Prints:
# Refunding order 7.
# Your refund is on its way. $0.00074
