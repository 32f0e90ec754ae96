"""The support service on Strands, which is imported on first use so that other tests do not pay for it."""

import json
from contextlib import aclosing

from ledger_api import MODELS

from eventsink import Abilities
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service


def http_model(api, url, retries=0, **config):
    """Return Strands' real model for an API, with a client for the mock at `url`."""
    from strands import models

    client = {"api_key": "none", "base_url": url, "max_retries": retries}
    config = {"model_id": MODELS[api], "params": {"temperature": TEMPERATURE}} | config
    if api == "anthropic":  # later versions of the API take no temperature
        client["default_headers"] = {"anthropic-version": "2023-06-01"}
        client["default_headers"]["connection"] = "close"  # Strands keeps this client, but not its event loop
        return models.AnthropicModel(client_args=client, max_tokens=1000, **config)
    if api == "gemini":
        retry = {"attempts": retries + 1, "initial_delay": 0.001, "max_delay": 0.001}
        client = {"api_key": "none", "vertexai": False, "http_options": {"base_url": url, "retry_options": retry}}
        return models.GeminiModel(client_args=client, **config)
    return (models.OpenAIModel if api == "openai" else models.OpenAIResponsesModel)(client_args=client, **config)


def answers(interrupts, response="yes"):
    return [{"interruptResponse": {"interruptId": each.id, "response": response}} for each in interrupts]


class StrandsService(Service):
    PROGRAM, ABILITIES, APIS = "strands", Abilities(), ("anthropic", "openai", "openai-responses", "gemini")
    ALWAYS_STREAMS = True

    def manager(self, **options):
        from eventsink.runtimes.strands import EventSinkSessionManager

        return EventSinkSessionManager(self.SESSION_ID, self.store, tags=self.tags, **options)

    def agent(self, **options):
        from strands import Agent, tool
        from strands.hooks import BeforeToolCallEvent

        @tool(description=DESCRIPTION)
        def refund(phone: str):
            return self.tool(phone)

        def ask(event):
            if self.needs_approval and event.tool_use["name"] == "refund" and event.interrupt("approval") != "yes":
                event.cancel_tool = "Not approved."

        options = {"session_manager": self.manager(), "system_prompt": INSTRUCTIONS, "retry_strategy": None} | options
        tools = [refund, *options.pop("tools", ())]
        agent = Agent(http_model(self.api, self.url, self.retries), tools=tools, callback_handler=None, **options)
        agent.hooks.add_callback(BeforeToolCallEvent, ask)
        return agent

    async def turn(self, prompt, *, stream=False, on_text=None):
        async with aclosing(self.agent().stream_async(prompt)) as events:
            async for event in events:
                if on_text and "data" in event:
                    on_text(event["data"])

    async def prepare_approval(self, *, repeat=False):
        manager = self.manager(repeat_approved=repeat)
        agent, responses = self.agent(session_manager=manager), answers(manager.pending_interrupts())
        return lambda: agent.invoke_async(responses)

    async def last_turns(self, turns):
        return json.dumps(self.manager().messages(turns=turns, clean_surrogates=True), ensure_ascii=False)
