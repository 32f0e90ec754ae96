"""Turn a support agent's recorded run into a test. The model is scripted here; pass your client's `create` instead."""

import asyncio
from tempfile import TemporaryDirectory

from eventsink import EventStore, export_session
from eventsink.runtimes.loop import EventSinkRecorder, rerun

SCHEMA = {"type": "object", "properties": {"phone": {"type": "string"}}, "required": ["phone"]}


class SupportAgent:
    def __init__(self, create, store, instructions="Be brief.", description="Pays an order back."):
        self.create, self.store, self.instructions, self.refunded = create, store, instructions, []
        self.tools = [
            {"type": "function", "function": {"name": "refund", "description": description, "parameters": SCHEMA}}
        ]

    def refund(self, phone):
        self.refunded.append(phone)
        return "refunded"

    def answer(self, prompt):
        recorder = EventSinkRecorder("ticket-42", self.store)
        history = recorder.messages() or [{"role": "system", "content": self.instructions}]
        self.converse(recorder, [*history, {"role": "user", "content": prompt}])

    def decide(self, decisions):
        recorder = EventSinkRecorder("ticket-42", self.store)
        approved = [each.tool_call_id for each in decisions if each.decision == "approved"]
        for call in recorder.resume(recorder.reader.pending_interrupt(), approve=approved):
            recorder.run_tool(call, self.refund, catch=Exception)
        self.converse(recorder, recorder.messages())

    def converse(self, recorder, messages):
        (reply,) = recorder.send(self.create, model="gpt-4o", messages=messages, tools=self.tools).reply
        if calls := reply.get("tool_calls"):
            recorder.pause(calls)
        else:
            recorder.finish()


def check(agent, fixture):
    """This is the body of the test."""
    asyncio.run(rerun(agent.answer, fixture, resume=agent.decide)).assert_same()


def scripted_model(messages, **parameters):
    call = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"phone": "555-0100"}'}}
    reply = {"content": "Done."} if messages[-1]["role"] == "tool" else {"content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    return {"model": "gpt-4o", "choices": [{"message": {"role": "assistant", **reply}}], "usage": usage}


if __name__ == "__main__":
    from eventsink import Approval

    with TemporaryDirectory() as folder, EventStore(folder) as store:
        production = SupportAgent(scripted_model, store)
        production.answer("Please refund my order.")
        production.decide([Approval(tool_call_id="c1", decision="approved")])
        (fixture,) = export_session(store, "ticket-42", "eventsink", folder).files

        check(unchanged := SupportAgent(None, store), fixture)
        print(production.refunded, unchanged.refunded)
        try:
            check(SupportAgent(None, store, instructions="Be thorough."), fixture)
        except AssertionError as failure:
            print(str(failure).split("\n\n")[1])

# Prints:
# ['555-0100'] []
# Turn 0, main agent, records 3 and 2: changed: the system message
#   - Be brief.
#   + Be thorough.
