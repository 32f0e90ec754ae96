"""A Pydantic AI run that pauses for approval and is resumed from the log. The model is scripted."""

import asyncio

from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from eventsink import EventStore
from eventsink.runtimes.pydantic_ai import EventSinkCapability

steps = [ToolCallPart("refund", {"order": 7}), TextPart("Your refund is on its way.")]
model = FunctionModel(
    lambda messages, info: ModelResponse([steps.pop(0)], usage=RequestUsage(input_tokens=900, output_tokens=40)),
    model_name="gpt-4o",
)
store = EventStore("runs")
recorder = EventSinkCapability(store)
agent = Agent(model, output_type=[str, DeferredToolRequests], capabilities=[recorder])


@agent.tool_plain(requires_approval=True)
def refund(order: int) -> str:
    return f"Order {order} is refunded."


async def main() -> None:
    await agent.run("Please refund order 7.", conversation_id="ticket-7")

    # Later, in any process:
    requests = await recorder.deferred_tool_requests("ticket-7")
    result = await agent.run(
        message_history=await recorder.message_history("ticket-7"),
        deferred_tool_results=requests.build_results(approve_all=True),
    )
    print(result.output, f"${store.session('ticket-7').meta.cost.cost_usd}")


asyncio.run(main())

# Prints:
# Your refund is on its way. $0.0053
