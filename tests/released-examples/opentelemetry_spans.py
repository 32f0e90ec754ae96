"""Record an instrumented agent from its spans. Pydantic AI emits them here, with its offline model."""

import os
from tempfile import TemporaryDirectory

from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai import Agent
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel

from eventsink import EventStore
from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor

os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"


def weather() -> str:
    return "rain"


with TemporaryDirectory() as root:
    store, provider = EventStore(root), TracerProvider()
    provider.add_span_processor(EventSinkSpanProcessor(store))

    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    agent = Agent(TestModel(custom_output_text="Take a coat."), tools=[weather], capabilities=[tracing])
    agent.run_sync("Do I need a coat?", conversation_id="chat-1")
    provider.shutdown()

    session = store.session("chat-1")
    print([event.text for event in session.context() if event.text])
    print(session.meta.cost.requests, session.meta.status)

# Prints:
# ['Do I need a coat?', 'rain', 'Take a coat.']
# 2 completed
