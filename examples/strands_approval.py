"""Pause a Strands agent for an approval, resume it in a new agent, and rerun it. The model is scripted here."""

import asyncio
from tempfile import TemporaryDirectory

from strands import Agent, tool
from strands.hooks import BeforeToolCallEvent
from strands.models import OpenAIModel

from eventsink import EventStore
from eventsink.runtimes.strands import EventSinkSessionManager, rerun


class ScriptedModel(OpenAIModel):
    async def stream(self, messages, *_, **__):
        yield {"messageStart": {"role": "assistant"}}
        if has_result := "toolResult" in messages[-1]["content"][0]:
            yield {"contentBlockDelta": {"delta": {"text": "Your money is on its way."}}}
        else:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": "call_1", "name": "refund"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": '{"order": 7}'}}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if has_result else "tool_use"}}
        yield {"metadata": {"usage": {"inputTokens": 900, "outputTokens": 40, "totalTokens": 940}}}


@tool
def refund(order: int) -> str:
    """Pay an order back."""
    print("refunding order", order)
    return "refunded"


def ask_first(event: BeforeToolCallEvent) -> None:
    if event.interrupt("approval", reason=event.tool_use["input"]) != "yes":
        event.cancel_tool = "A supervisor said no."


def support_agent(manager=None):
    model = ScriptedModel(model_id="gpt-4o")
    return Agent(model, tools=[refund], hooks=[ask_first], session_manager=manager, callback_handler=None)


with TemporaryDirectory() as root, EventStore(root) as store:
    print(support_agent(EventSinkSessionManager("ticket-42", store))("Refund order 7.").stop_reason)

    manager = EventSinkSessionManager("ticket-42", store)  # this could be another process, days later
    (waiting,) = manager.pending_interrupts()
    result = support_agent(manager)([{"interruptResponse": {"interruptId": waiting.id, "response": "yes"}}])
    print(str(result).strip(), store.costs().total.cost_usd)

    print(asyncio.run(rerun(support_agent(), store.session("ticket-42"))).differences)

# Prints:
# interrupt
# refunding order 7
# Your money is on its way. 0.0053
# []
