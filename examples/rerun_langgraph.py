"""Turn a LangChain agent's recorded run into a test. Needs `langchain` and the `langgraph` extra."""

import asyncio
from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.types import Command

from eventsink import EventStore, export_session
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver, rerun

refunded = []


def make_agent(model, store, instructions="Be brief.", description="Pays an order back."):
    @tool(description=description)
    def refund(phone: str) -> str:
        refunded.append(phone)
        return "refunded"

    review, saver = HumanInTheLoopMiddleware({"refund": True}), EventSinkSaver(store)
    agent = create_agent(model, [refund], system_prompt=instructions, middleware=[review], checkpointer=saver)
    return agent.with_config(callbacks=[EventSinkCallbackHandler(store)])


def serve_customer(agent):
    config = {"configurable": {"thread_id": "ticket-42"}}
    agent.invoke({"messages": "Please refund my order."}, config)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)


def check(agent, fixture):
    """This is the body of the test."""
    asyncio.run(rerun(agent, fixture)).assert_same()


class OfflineModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


if __name__ == "__main__":
    call = AIMessage("", tool_calls=[{"id": "c1", "name": "refund", "args": {"phone": "555-0100"}}])
    model = OfflineModel(responses=[call, AIMessage("Done.")])
    with TemporaryDirectory() as folder, EventStore(folder) as store:
        serve_customer(make_agent(model, store))
        (fixture,) = export_session(store, "ticket-42", "eventsink", folder).files

        check(make_agent(model, store), fixture)
        try:
            check(make_agent(model, store, instructions="Be thorough."), fixture)
        except AssertionError as failure:
            print(str(failure).split("\n\n")[1].split("\n", 1)[1])
        print(refunded)

# Prints:
#   - Be brief.
#   + Be thorough.
# ['555-0100']
