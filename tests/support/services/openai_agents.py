import json

import agents
from ledger_api import MODELS
from openai import AsyncOpenAI

from eventsink.runtimes.openai_agents import ABILITIES, EventSinkSession
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service

agents.set_tracing_disabled(True)

MODEL_CLASSES = {"openai-responses": agents.OpenAIResponsesModel, "openai": agents.OpenAIChatCompletionsModel}


class OpenAIAgentsService(Service):
    PROGRAM, ABILITIES, APIS = "openai-agents", ABILITIES, tuple(MODEL_CLASSES)

    async def turn(self, prompt, *, stream=False, on_text=None):
        async with self._client() as client:
            session, agent = self._session(), self._agent(client)
            if not stream:
                await session.run(agent, prompt)
                return
            async with session.run_streamed(agent, prompt) as result:
                async for event in result.stream_events():
                    data = getattr(event, "data", None)
                    if on_text and getattr(data, "type", None) == "response.output_text.delta":
                        on_text(data.delta)

    async def prepare_approval(self, *, repeat=False):
        session, client = self._session(repeat_approved=repeat), self._client()
        state = await session.load_state(agent := self._agent(client))

        async def approve():
            async with client:
                for item in state.get_interruptions():
                    state.approve(item)
                await session.run(agent, state)

        return approve

    async def last_turns(self, turns):
        return json.dumps(await self._session().get_items(turns=turns, clean_surrogates=True), ensure_ascii=False)

    def _session(self, **options):
        return EventSinkSession(self.SESSION_ID, self.store, tags=self.tags, **options)

    def _client(self):
        return AsyncOpenAI(base_url=f"{self.url}/v1", api_key="dummy", max_retries=self.retries)

    def _agent(self, client):
        @agents.function_tool(description_override=DESCRIPTION, needs_approval=self.needs_approval)
        def refund(phone: str) -> str:
            return self.tool(phone)

        return agents.Agent(
            name="clerk",
            instructions=INSTRUCTIONS,
            model=MODEL_CLASSES[self.api](MODELS[self.api], client),
            model_settings=agents.ModelSettings(temperature=TEMPERATURE, include_usage=True),
            tools=[refund],
        )
