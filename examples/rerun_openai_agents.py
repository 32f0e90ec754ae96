"""Turn a support agent's recorded run into a test. The model is scripted here; give the agent your own instead."""

import asyncio
from tempfile import TemporaryDirectory

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from eventsink import EventStore, export_session
from eventsink.runtimes.openai_agents import EventSinkSession, rerun

REFUNDED = []


def support_agent(model, instructions="Be brief.", description="Pays an order back."):
    @function_tool(description_override=description, needs_approval=True)
    def refund(phone: str) -> str:
        REFUNDED.append(phone)
        return "refunded"

    return Agent(name="support", instructions=instructions, model=model, tools=[refund])


async def serve_customer(agent, store):
    session = EventSinkSession("ticket-42", store)
    state = (await session.run(agent, "Please refund my order.")).to_state()
    for call in state.get_interruptions():
        await session.approve(state, call, by="supervisor")
    await session.run(agent, state)


def check(agent, fixture):
    """This is the body of the test."""
    asyncio.run(rerun(agent, fixture)).assert_same()


if __name__ == "__main__":
    set_tracing_disabled(True)
    model = ScriptedModel(
        [[function_call("refund", {"phone": "555-0100"}, call_id="c1")], [assistant_message("Done.")]]
    )
    with TemporaryDirectory() as folder, EventStore(folder) as store:
        asyncio.run(serve_customer(support_agent(model), store))
        (fixture,) = export_session(store, "ticket-42", "eventsink", folder).files

        check(support_agent(model), fixture)
        print(REFUNDED)
        try:
            check(support_agent(model, instructions="Be thorough."), fixture)
        except AssertionError as failure:
            print(str(failure).split("\n\n")[1])

# Prints:
# ['555-0100']
# Turn 1, main agent, records 8 and 7: changed: the instructions
#   - Be brief.
#   + Be thorough.
