"""Keep a Claude Agent SDK session in eventsink, and read it back with either.

A real run is `async for message in sessions.query(prompt="...")`. Here two entries stand in for what its CLI sends.
"""

import asyncio
from tempfile import TemporaryDirectory

from claude_agent_sdk import get_session_messages_from_store, project_key_for_directory

from eventsink import EventStore
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore

SESSION = "0b9c1f0e-6f6b-4d55-9d0a-3f4f4b1f2a10"
question = {"role": "user", "content": "What is 6 x 7?"}
answer = {"role": "assistant", "content": "42", "id": "msg_1", "model": "claude-sonnet-4-5", "stop_reason": "end_turn"}
usage = {"input_tokens": 900, "output_tokens": 40}


async def main(store):
    sessions = EventSinkSessionStore(store)
    await sessions.append(
        {"project_key": project_key_for_directory(), "session_id": SESSION},
        [
            {"type": "user", "uuid": "u1", "message": question},
            {"type": "assistant", "uuid": "a1", "parentUuid": "u1", "message": answer | {"usage": usage}},
        ],
    )
    print([each.message["content"] for each in await get_session_messages_from_store(sessions, SESSION)])
    meta = store.session(SESSION).meta
    print(f"{meta.status}, {meta.message_count} messages, ${meta.cost.cost_usd}")


with TemporaryDirectory() as root:
    store = EventStore(root)
    asyncio.run(main(store))
    store.close()

# Prints:
# ['What is 6 x 7?', '42']
# completed, 2 messages, $0.0033
