"""These tests cover Pydantic AI's realtime sessions, with its OpenAI model on a scripted WebSocket."""

import asyncio
import itertools
import json

import pytest

from eventsink import ToolAudit

pytestmark = pytest.mark.filterwarnings("error:.*which realtime sessions never call")

MODEL, TURN = "gpt-realtime", ["How is the weather?", "", "sun", "Sunny."]


async def realtime_api(socket, audio_tokens):
    """Call the tool `weather` on a prompt, and answer its result with text."""
    numbers, has_result = itertools.count(socket.id.int), False

    async def send(kind, **fields):
        await socket.send(json.dumps({"type": kind, "event_id": f"e{next(numbers)}", **fields}))

    async def respond():
        response = {"id": f"resp_{next(numbers)}", "object": "realtime.response"}
        place = {"response_id": response["id"], "item_id": f"item_{next(numbers)}", "output_index": 0}
        await send("response.created", response=response | {"status": "in_progress", "output": []})
        if has_result:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sunny."}]}
            await send("response.output_text.delta", delta="Sunny.", content_index=0, **place)
            await send("response.output_text.done", text="Sunny.", content_index=0, **place)
        else:
            call = {"call_id": f"call_{next(numbers)}", "name": "weather", "arguments": "{}"}
            item = {"type": "function_call", **call}
            await send("response.function_call_arguments.done", **call, **place)
        usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
        usage["input_token_details"] = {"text_tokens": 1000 - audio_tokens, "audio_tokens": audio_tokens}
        output = [item | {"id": place["item_id"], "status": "completed"}]
        await send("response.done", response=response | {"status": "completed", "output": output, "usage": usage})

    await send("session.created", session={"type": "realtime", "model": MODEL})
    async for frame in socket:
        match json.loads(frame):
            case {"type": "session.update"}:
                await send("session.updated", session={"type": "realtime", "model": MODEL})
            case {"type": "conversation.item.create", "item": item}:
                has_result = item["type"] == "function_call_output"
                await send("conversation.item.added", item={"id": f"item_{next(numbers)}"} | item)
            case {"type": "response.create"}:
                await respond()


async def talk(store, *, audio_tokens=0, error=None, listens=True):
    """Have two turns, and return what was stored after each. A caller who does not listen has one turn."""
    from pydantic_ai import Agent
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.realtime import RealtimeTurnCompleteEvent
    from pydantic_ai.realtime.openai import OpenAIRealtimeModel
    from websockets.asyncio.server import serve

    from eventsink.runtimes.pydantic_ai import EventSinkCapability

    def weather():
        return "sun"

    async def listen(session):
        async for event in session:
            if isinstance(event, RealtimeTurnCompleteEvent):
                stored_by_turn.append(texts(store))
                if len(stored_by_turn) == 2:
                    return
                await session.send(TURN[0])

    recorder, stored_by_turn = EventSinkCapability(store), []
    agent = Agent(tools=[weather], capabilities=[recorder])
    async with serve(lambda socket: realtime_api(socket, audio_tokens), "127.0.0.1", 0) as server, asyncio.timeout(60):
        provider = OpenAIProvider(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", api_key="none")
        model, history = OpenAIRealtimeModel(MODEL, provider=provider), await recorder.message_history("call")
        async with agent.realtime(model, conversation_id="call", message_history=history).session() as session:
            await session.send(TURN[0])
            await (listen(session) if listens else wait_for_the_answer(session))
            if error:
                raise error
    return stored_by_turn


async def wait_for_the_answer(session):
    while len(session.new_messages()) < len(TURN):
        await asyncio.sleep(0.01)


def texts(store):
    return [each.text for each in store.session("call").context()]


def billed(store):
    responses = store.session("call").explain_cost().responses
    return [
        (each.model, each.cost.input_tokens, each.cost.output_tokens, "lower_bound" in each.marks) for each in responses
    ]


@pytest.mark.parametrize("audio_tokens", [0, 400])
def test_each_turn_of_two_sessions_is_stored_as_it_ends_and_billed_once(store, audio_tokens):
    assert asyncio.run(talk(store, audio_tokens=audio_tokens)) == [TURN, TURN * 2]
    assert asyncio.run(talk(store, audio_tokens=audio_tokens)) == [TURN * 3, TURN * 4]

    assert (texts(store), billed(store)) == (TURN * 4, [(MODEL, 1000, 100, bool(audio_tokens))] * 8)
    calls = ToolAudit(store).calls()
    assert [(call.tool, call.outcome, call.duration_ms is not None) for call in calls] == [("weather", "ok", True)] * 4
    assert (store.session("call").meta.turn_count, store.session("call").meta.status) == (4, "completed")


@pytest.mark.parametrize("listens", [True, False])
def test_a_session_that_fails_keeps_its_messages_and_its_bill(store, listens):
    with pytest.raises(OSError, match="hung up"):
        asyncio.run(talk(store, error=OSError("The caller hung up."), listens=listens))

    turns = 2 if listens else 1
    assert (texts(store), billed(store)) == (TURN * turns, [(MODEL, 1000, 100, False)] * 2 * turns)
    assert store.session("call").meta.status == "crashed"
