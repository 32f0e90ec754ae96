"""A turn of Google's ADK, with the plugin and the session service, and with ADK's `InMemorySessionService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, InMemorySessionService
from google.genai.types import GenerateContentResponseUsageMetadata, ModelContent, Part, UserContent

from eventsink import EventStore
from eventsink.runtimes.google_adk import EventSinkPlugin, EventSinkSessionService

USAGE = GenerateContentResponseUsageMetadata(prompt_token_count=100, candidates_token_count=10, total_token_count=110)
OWNER = {"user_id": "ada", "session_id": "chat"}


def weather(day: int) -> str:
    """Tell the weather."""
    return f"rain on day {day}"


class Forecaster(BaseLlm):
    async def generate_content_async(self, llm_request: Any, stream: bool = False) -> AsyncIterator[LlmResponse]:
        contents = llm_request.contents
        call = Part.from_function_call(name="weather", args={"day": len(contents)})
        reply = "Take a coat." if contents[-1].parts[0].function_response else call
        yield LlmResponse(content=ModelContent(reply), usage_metadata=USAGE)


class AdkTurns:
    def __init__(self, prompts: list[str], sessions: BaseSessionService, *plugins: EventSinkPlugin) -> None:
        agent = LlmAgent(name="forecaster", model=Forecaster(model="gemini-2.5-flash"), tools=[weather])
        self._runner = Runner(app=App(name="app", root_agent=agent, plugins=[*plugins]), session_service=sessions)
        self._loop, self._prompts, self._sessions = asyncio.Runner(), iter(prompts), sessions
        self._session = self._loop.run(sessions.create_session(app_name="app", **OWNER))

    def __call__(self) -> None:
        async def turn() -> None:
            async for _ in self._runner.run_async(new_message=UserContent(next(self._prompts)), **OWNER):
                pass

        self._loop.run(turn())

    def skip(self, count: int) -> None:
        for day in range(count):
            named = {"id": f"call_{day}", "name": "weather"}
            for author, content in (
                ("user", UserContent(next(self._prompts))),
                ("forecaster", ModelContent(Part(function_call=named | {"args": {"day": day}}))),
                ("forecaster", UserContent(Part(function_response=named | {"response": {"result": weather(day)}}))),
                ("forecaster", ModelContent("Take a coat.")),
            ):
                event = Event(author=author, content=content, invocation_id=f"turn_{day}")
                self._loop.run(self._sessions.append_event(self._session, event))


def bare(prompts: list[str]) -> AdkTurns:
    return AdkTurns(prompts, InMemorySessionService())


def recorded(prompts: list[str], store: EventStore) -> AdkTurns:
    return AdkTurns(prompts, EventSinkSessionService(store), EventSinkPlugin())
