"""The support service on Pydantic AI."""

import anthropic
import openai
import pydantic_ai
from google.genai import Client
from google.genai.types import HttpOptions, HttpRetryOptions
from ledger_api import MODELS
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from eventsink.runtimes.pydantic_ai import ABILITIES, EventSinkCapability
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service

pydantic_ai.BANNER_ENABLED = False  # and with it, the check for updates
OLD_VERSION = {"anthropic-version": "2023-06-01"}


def http_model(api, url, retries=0, name=None):
    """Return Pydantic AI's real model for an API, with a client for the mock at `url`."""
    name, options = name or MODELS[api], {"api_key": "none", "base_url": url}
    if api == "anthropic":  # later versions of the API take no temperature
        client = anthropic.AsyncAnthropic(max_retries=retries, default_headers=OLD_VERSION, **options)
        return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client))
    if api == "gemini":
        retry = HttpRetryOptions(attempts=retries + 1, initial_delay=0.001, max_delay=0.001)
        client = Client(api_key="none", vertexai=False, http_options=HttpOptions(base_url=url, retry_options=retry))
        return GoogleModel(name, provider=GoogleProvider(client=client))
    provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(max_retries=retries, **options))
    return (OpenAIChatModel if api == "openai" else OpenAIResponsesModel)(name, provider=provider)


def text_of(event):
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""


class PydanticAIService(Service):
    PROGRAM, ABILITIES, APIS = "pydantic-ai", ABILITIES, ("anthropic", "openai", "openai-responses", "gemini")

    def agent(self, **options):
        def refund(phone: str):
            return self.tool(phone)

        return Agent(
            http_model(self.api, self.url, self.retries),
            instructions=INSTRUCTIONS,
            model_settings={"temperature": TEMPERATURE},
            tools=[Tool(refund, description=DESCRIPTION, requires_approval=self.needs_approval)],
            output_type=[str, DeferredToolRequests],
            capabilities=[EventSinkCapability(self.store, tags=self.tags, **options)],
        )

    async def turn(self, prompt, *, stream=False, on_text=None):
        history = await EventSinkCapability(self.store).message_history(self.SESSION_ID)
        options = {"conversation_id": self.SESSION_ID, "message_history": history}
        if not stream:
            await self.agent().run(prompt, **options)
            return
        async with self.agent().run_stream_events(prompt, **options) as events:
            async for event in events:
                if on_text and (text := text_of(event)):
                    on_text(text)

    async def prepare_approval(self, *, repeat=False):
        recorder = EventSinkCapability(self.store)
        history = await recorder.message_history(self.SESSION_ID)
        answers = (await recorder.deferred_tool_requests(self.SESSION_ID)).build_results(approve_all=True)
        return lambda: self.agent(repeat_approved=repeat).run(message_history=history, deferred_tool_results=answers)

    async def last_turns(self, turns):
        recorder = EventSinkCapability(self.store)
        messages = await recorder.message_history(self.SESSION_ID, turns=turns, clean_surrogates=True)
        return " ".join(str(getattr(part, "content", None) or part) for each in messages for part in each.parts)
