"""This scripted Pydantic AI agent sends its spans to eventsink."""

import asyncio
import json

from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai import (
    Agent,
    ModelResponse,
    RequestUsage,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.instrumented import InstrumentationSettings

from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor


def traced(target, limits=None, **options):
    provider = TracerProvider(span_limits=limits, shutdown_on_exit=False)
    provider.add_span_processor(EventSinkSpanProcessor(target, **options))
    return provider


def scripted(*steps):
    remaining = iter(steps)

    async def respond(messages, info):
        await asyncio.sleep(0)
        if isinstance(step := next(remaining), Exception):
            raise step
        usage = RequestUsage(input_tokens=1000, cache_read_tokens=300, cache_write_tokens=100, output_tokens=50)
        return ModelResponse([TextPart(step)] if isinstance(step, str) else step, usage=usage)

    return FunctionModel(respond, model_name="gpt-4o")


def agent_on(provider, model, *, settings=None, name="main", **options):
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider, **settings or {}))
    return Agent(model, name=name, capabilities=[tracing], **options)


def call(name, call_id, **arguments):
    return ToolCallPart(name, json.dumps(arguments), call_id)


def run(agent, prompt=None, after=None, **options):
    history = after and after.all_messages()
    return asyncio.run(agent.run(prompt, conversation_id="s", message_history=history, **options))
