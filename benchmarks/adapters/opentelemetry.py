"""This emits the spans of an agent by hand, so that no framework's own time hides the processor's."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.trace import TracerProvider

from eventsink import EventStore
from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor

REQUEST = {
    "gen_ai.request.model": "gpt-4o",
    "gen_ai.provider.name": "openai",
    "gen_ai.tool.definitions": json.dumps([{"type": "function", "name": "weather"}]),
    "gen_ai.response.finish_reasons": ["stop"],
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 50,
}


def traced_turns(prompts: list[str], provider: TracerProvider) -> Callable[[], None]:
    history: list[str] = []
    remaining, tracer = enumerate(prompts), provider.get_tracer("benchmark")

    def span(operation: str, **attributes: str) -> Any:
        named = {f"gen_ai.{name}": value for name, value in {"operation.name": operation, **attributes}.items()}
        return tracer.start_as_current_span(operation, attributes=named)

    def ask(said: dict[str, Any], replied: dict[str, Any]) -> None:
        history.append(json.dumps({"role": "user", "parts": [said]}))
        sent, reply = f"[{','.join(history)}]", json.dumps({"role": "assistant", "parts": [replied]})
        with span("chat") as chat:
            chat.set_attributes(REQUEST | {"gen_ai.input.messages": sent, "gen_ai.output.messages": f"[{reply}]"})
        history.append(reply)

    def turn() -> None:
        number, prompt = next(remaining)
        call_id = f"call_{number}"
        with span("invoke_agent", **{"conversation.id": "spans"}):
            ask({"type": "text", "content": prompt}, {"type": "tool_call", "id": call_id, "name": "weather"})
            with span("execute_tool", **{"tool.name": "weather", "tool.call.id": call_id, "tool.call.result": "rain"}):
                pass
            ask({"type": "tool_call_response", "id": call_id, "result": "rain"}, {"type": "text", "content": "A coat."})

    return turn


def bare(prompts: list[str]) -> Callable[[], None]:
    return traced_turns(prompts, TracerProvider(shutdown_on_exit=False))


def recorded(prompts: list[str], store: EventStore) -> Callable[[], None]:
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(EventSinkSpanProcessor(store))
    return traced_turns(prompts, provider)
