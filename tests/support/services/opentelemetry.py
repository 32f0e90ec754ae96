"""This service is a Pydantic AI agent that is recorded only from its spans."""

import asyncio
import os
from typing import ClassVar

import anthropic
import openai
from google import genai
from ledger_api import MODELS
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, Tool
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider
from traced_agent import traced

from eventsink.runtimes.opentelemetry import ABILITIES
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service


class OpenTelemetryService(Service):
    PROGRAM, ABILITIES, APIS = "opentelemetry", ABILITIES, tuple(MODELS)
    HISTORIES: ClassVar[dict] = {}  # spans cannot resume a run, so the service keeps its own messages

    async def turn(self, prompt, *, stream=False, on_text=None):
        def refund(phone: str) -> str:
            return self.tool(phone)

        async def listen(context, events):
            async for event in events:
                if isinstance(event, PartStartEvent | PartDeltaEvent) and on_text:
                    piece = event.part if isinstance(event, PartStartEvent) else event.delta
                    if text := getattr(piece, "content", None) or getattr(piece, "content_delta", None):
                        on_text(text)

        key = self.url, os.environ.get("PYTEST_CURRENT_TEST")  # a later test may get the same port
        provider, (model, close) = traced(self.store, tags=self.tags), self._model()
        agent = Agent(
            model,
            instructions=INSTRUCTIONS,
            tools=[Tool(refund, description=DESCRIPTION)],
            model_settings={"temperature": TEMPERATURE},
            capabilities=[Instrumentation(InstrumentationSettings(tracer_provider=provider))],
        )
        try:
            result = await agent.run(
                prompt,
                conversation_id=self.SESSION_ID,
                message_history=self.HISTORIES.get(key),
                event_stream_handler=listen if stream else None,
            )
            self.HISTORIES[key] = result.all_messages()
        finally:
            await close()
            await asyncio.to_thread(provider.force_flush)  # on PostgreSQL, spans are stored by another thread

    def _model(self):
        name, options = MODELS[self.api], {"api_key": "none", "base_url": self.url, "max_retries": self.retries}
        if self.api == "gemini":
            retrying = {"attempts": self.retries + 1, "initial_delay": 0.001, "jitter": 0.001}
            client = genai.Client(api_key="none", http_options={"base_url": self.url, "retry_options": retrying})
            return GoogleModel(name, provider=GoogleProvider(client=client)), client.aio.aclose
        if self.api == "anthropic":  # later versions of this API take no temperature
            client = anthropic.AsyncAnthropic(**options, default_headers={"anthropic-version": "2023-06-01"})
            return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client)), client.close
        client, model = openai.AsyncOpenAI(**options), OpenAIChatModel if self.api == "openai" else OpenAIResponsesModel
        return model(name, provider=OpenAIProvider(openai_client=client)), client.close
