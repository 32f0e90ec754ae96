"""In these tests, several processes record the same messages in one session at the same moment."""

import pytest

from eventsink import Message

ROUNDS = 10

# Slow redaction lies between reading the session and writing it, so each round is sure to overlap.
PRELUDE = f"""
def slowly(event):
    time.sleep(0.01)
    return event

sink = SessionPersistenceSink(store, strict=True, redact=slowly)

def rounds():
    for number in range({ROUNDS}):
        print("ready")
        input()
        yield number
"""
LANGGRAPH = """
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from eventsink.runtimes.langgraph import EventSinkSaver

saver, messages = EventSinkSaver(sink), []
for n in rounds():
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    messages.append(AIMessage(f"answer {n}", id=f"m{n}", usage_metadata=usage))
    checkpoint = empty_checkpoint() | {"channel_values": {"messages": messages}}
    saver.put({"configurable": {"thread_id": "s"}}, checkpoint, {"source": "loop"}, {"messages": n})
"""
CLAUDE = """
import asyncio
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore

sessions, key = EventSinkSessionStore(sink), {"project_key": "-work", "session_id": "s"}
for n in rounds():
    message = {"role": "assistant", "content": f"answer {n}", "id": f"m{n}", "model": "claude-sonnet-4-5"}
    message |= {"stop_reason": "end_turn", "usage": {"input_tokens": 100, "output_tokens": 10}}
    entries = [{"type": "assistant", "uuid": f"a{n}", "message": message}, {"type": "mode", "by": os.getpid()}]
    asyncio.run(sessions.append(key, entries))
print("ready")
input()
assert len(asyncio.run(sessions.load(key))) == 3 * (n + 1)
"""
OWN_LOOP = """
from eventsink.runtimes.loop import EventSinkRecorder

recorder, messages = EventSinkRecorder("s", sink), []
for n in rounds():
    messages.append({"role": "assistant", "content": f"answer {n}"})
    recorder.record(messages, {"model": "gpt-4o", "usage": {"prompt_tokens": 100, "completion_tokens": 10}})
"""


@pytest.mark.parametrize("code", [LANGGRAPH, CLAUDE, OWN_LOOP], ids=["langgraph", "claude", "own-loop"])
def test_a_message_is_stored_once_and_charged_once(spawn, store, code):
    racers = [spawn(PRELUDE + code) for _ in range(2)]

    while all([racer.stdout.readline() for racer in racers]):  # noqa: C419 - both must be read
        for racer in racers:
            print(file=racer.stdin, flush=True)

    assert [racer.wait(30) for racer in racers] == [0, 0]
    session = store.session("s")
    assert [event.text for event in session.events(types=Message)] == [f"answer {n}" for n in range(ROUNDS)]
    assert session.meta.cost.requests == ROUNDS
