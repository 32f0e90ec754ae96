"""This is a hand-written loop that keeps the SDK's own objects in its list, as most do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from openai.types.chat import ChatCompletion

from eventsink import EventStore
from eventsink.runtimes.loop import EventSinkRecorder

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def answer(messages: list[Any]) -> ChatCompletion:
    call = {"id": f"call_{len(messages)}", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    reply = {"content": "Take a coat."} if messages[-1]["role"] == "tool" else {"content": None, "tool_calls": [call]}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **reply}}
    usage = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
    body = {"id": f"r{len(messages)}", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
    return ChatCompletion.model_validate(body | {"choices": [choice], "usage": usage})


def bare(prompts: list[str]) -> Callable[[], None]:
    messages: list[Any] = []
    remaining = iter(prompts)

    def turn() -> None:
        messages.append({"role": "user", "content": next(remaining)})
        messages.append(answer(messages).choices[0].message)
        messages.append({"role": "tool", "tool_call_id": messages[-1].tool_calls[0].id, "content": "rain"})
        messages.append(answer(messages).choices[0].message)

    return turn


def recorded(prompts: list[str], store: EventStore) -> Callable[[], None]:
    messages: list[Any] = []
    remaining, recorder = iter(prompts), EventSinkRecorder("loop", store)

    def ask() -> None:
        with recorder.request(messages, model="gpt-4o", tools=TOOLS) as request:
            request.response = answer(messages)
            messages.append(request.response.choices[0].message)

    def turn() -> None:
        messages.append({"role": "user", "content": next(remaining)})
        ask()
        with recorder.tool(messages[-1].tool_calls[0]) as run:
            run.result = "rain"
        messages.append(run.reply)
        ask()

    return turn
