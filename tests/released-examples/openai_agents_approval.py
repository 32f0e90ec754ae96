"""An OpenAI Agents run that pauses for approval and is resumed from the log. The model is scripted."""

import asyncio

from agents import Agent, Usage, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from eventsink import EventStore
from eventsink.runtimes.openai_agents import EventSinkSession


@function_tool(needs_approval=True)
def refund(order: int) -> str:
    return f"Order {order} is refunded."


async def main() -> None:
    set_tracing_disabled(True)
    steps = [
        [function_call("refund", {"order": 7}, call_id="call_1")],
        [assistant_message("Your refund is on its way.")],
    ]
    model = ScriptedModel(steps, default_usage=Usage(requests=1, input_tokens=900, output_tokens=40))
    agent, store = Agent(name="support", model=model, tools=[refund]), EventStore("runs")

    await EventSinkSession("ticket-7", store, model="gpt-4o").run(agent, "Please refund order 7.")

    # Later, in any process:
    session = EventSinkSession("ticket-7", store, model="gpt-4o")
    state = await session.load_state(agent)
    for item in state.get_interruptions():
        await session.approve(state, item, by="support lead")
    result = await session.run(agent, state)
    print(result.final_output, f"${session.reader.meta.cost.cost_usd}")


asyncio.run(main())

# Prints:
# Your refund is on its way. $0.0053
