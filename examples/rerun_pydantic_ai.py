"""Turn a Pydantic AI agent's recorded run into a test. The model is scripted here; pass your own instead."""

import asyncio
from tempfile import TemporaryDirectory

from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, Tool, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from eventsink import EventStore, export_session
from eventsink.runtimes.pydantic_ai import EventSinkCapability, rerun

refunded = []


def refund(phone: str) -> str:
    refunded.append(phone)
    return "refunded"


def support_agent(model, store, instructions="Be brief.", description="Pays an order back."):
    return Agent(
        model,
        instructions=instructions,
        tools=[Tool(refund, description=description, requires_approval=True)],
        output_type=[str, DeferredToolRequests],
        capabilities=[EventSinkCapability(store)],
    )


async def serve_a_customer(agent):
    paused = await agent.run("Please refund my order.", conversation_id="ticket-42")
    approved = paused.output.build_results(approve_all=True)
    await agent.run(message_history=paused.all_messages(), deferred_tool_results=approved)


def check(agent, fixture):
    """This is the body of the test."""
    asyncio.run(rerun(agent, fixture)).assert_same()


if __name__ == "__main__":
    steps = [ToolCallPart("refund", {"phone": "555-0100"}), TextPart("Done.")]
    model = FunctionModel(lambda messages, info: ModelResponse([steps.pop(0)]), model_name="gpt-4o")

    with TemporaryDirectory() as folder, EventStore(folder) as store:
        asyncio.run(serve_a_customer(support_agent(model, store)))
        (fixture,) = export_session(store, "ticket-42", "eventsink", folder).files

        check(support_agent(model, store), fixture)
        print(refunded)
        try:
            check(support_agent(model, store, instructions="Be thorough."), fixture)
        except AssertionError as failure:
            print(str(failure).split("\n\n")[1])

# Prints:
# ['555-0100']
# Turn 1, main agent, records 8 and 7: changed: the instructions
#   - Be brief.
#   + Be thorough.
