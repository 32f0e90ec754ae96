"""The support service on Google's ADK, which is slow to import and so is imported only when the service runs."""

from contextlib import aclosing

from ledger_api import MODELS

from eventsink import Abilities
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service

OWNER = {"app_name": "support", "user_id": "ada"}


def gemini(url, retries=0):
    """Return ADK's real Gemini model, with a client for the mock at `url`."""
    from google.adk.models import Gemini
    from google.genai import Client
    from google.genai.types import HttpOptions, HttpRetryOptions

    retry = HttpRetryOptions(attempts=retries + 1, initial_delay=0.001, max_delay=0.001)
    options = HttpOptions(base_url=url, retry_options=retry)
    return Gemini(model=MODELS["gemini"], client=Client(api_key="none", vertexai=False, http_options=options))


async def send(runner, message, *, stream=False, on_text=None, session_id=Service.SESSION_ID, **options):
    """Run one invocation, and return its whole events."""
    from google.adk.agents.run_config import RunConfig, StreamingMode
    from google.genai.types import UserContent

    options["run_config"] = RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE)
    options["new_message"] = UserContent(message) if isinstance(message, str) else message
    whole = []
    async with aclosing(runner.run_async(user_id=OWNER["user_id"], session_id=session_id, **options)) as events:
        async for event in events:
            if not event.partial:
                whole.append(event)
            elif on_text and event.content and (text := event.content.parts[0].text):
                on_text(text)
    return whole


def runner_of(agent, sessions, **options):
    from google.adk.apps import App
    from google.adk.runners import Runner

    from eventsink.runtimes.google_adk import EventSinkPlugin

    app = App(name=OWNER["app_name"], root_agent=agent, **{"plugins": [EventSinkPlugin()]} | options)
    return Runner(app=app, session_service=sessions, auto_create_session=True)


class GoogleAdkService(Service):
    PROGRAM, ABILITIES, APIS = "google-adk", Abilities(), ("gemini",)
    IS_SLOW = True

    def sessions(self, **options):
        from eventsink.runtimes.google_adk import EventSinkSessionService

        return EventSinkSessionService(self.store, tags=self.tags, **options)

    def agent(self, name="clerk", **options):
        from google.adk.agents import LlmAgent
        from google.adk.tools import FunctionTool

        def refund(phone: str):
            return self.tool(phone)

        refund.__doc__ = DESCRIPTION
        usual = {
            "model": gemini(self.url, self.retries),
            "instruction": INSTRUCTIONS,
            "generate_content_config": {"temperature": TEMPERATURE},
            "tools": [FunctionTool(refund, require_confirmation=self.needs_approval)],
        }
        return LlmAgent(name=name, **usual | options)

    async def turn(self, prompt, *, stream=False, on_text=None):
        await send(runner_of(self.agent(), self.sessions()), prompt, stream=stream, on_text=on_text)

    async def prepare_approval(self, *, repeat=False):
        from eventsink.runtimes.google_adk import confirmation, pending_confirmations

        session = await self.sessions().get_session(session_id=self.SESSION_ID, **OWNER)
        message = confirmation(dict.fromkeys(pending_confirmations(session), True))
        return lambda: send(runner_of(self.agent(), self.sessions(repeat_approved=repeat)), message)

    async def last_turns(self, turns):
        sessions = self.sessions(turns=turns, clean_surrogates=True)
        session = await sessions.get_session(session_id=self.SESSION_ID, **OWNER)
        return " ".join(event.content.model_dump_json() for event in session.events if event.content)
