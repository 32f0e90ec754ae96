"""Pause a LangChain agent for approval, and resume it from the log. Needs `langchain` and the `langgraph` extra."""

from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langgraph.types import Command

from eventsink import EventStore, SessionPersistenceSink
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver


class OfflineModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded order {order}"


def make_agent(sink, reply):
    review = HumanInTheLoopMiddleware({"refund": True})
    model = OfflineModel(responses=[reply])
    agent = create_agent(model, [refund], middleware=[review], checkpointer=EventSinkSaver(sink))
    return agent.with_config(callbacks=[EventSinkCallbackHandler(sink)])


config = {"configurable": {"thread_id": "support-1"}}
with TemporaryDirectory() as root, SessionPersistenceSink(EventStore(root), strict=True) as sink:
    call = AIMessage("", tool_calls=[{"id": "call-1", "name": "refund", "args": {"order": 7}}])
    make_agent(sink, call).invoke({"messages": "Refund order 7"}, config)
    session = sink.store.session("support-1")
    print("waiting:", [waiting.tool_name for waiting in session.calls_awaiting_approval()])

    # Later, in any process.
    make_agent(sink, AIMessage("Done.")).invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    print([event.text for event in session.context() if event.text])

# Prints:
# waiting: ['refund']
# ['Refund order 7', 'refunded order 7', 'Done.']
