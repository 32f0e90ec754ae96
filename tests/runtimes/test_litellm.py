"""LiteLLM reports estimates as counts, and a lost connection as a refusal. Neither may pass for an exact cost."""

import asyncio

import pytest
from ledger_api import Reply
from services import assert_exact, failure_of

pytestmark = pytest.mark.filterwarnings("ignore")


async def ask_adk(store, name, client, stream):
    from google.adk.agents import LlmAgent
    from google.adk.agents.run_config import RunConfig, StreamingMode
    from google.adk.apps import App
    from google.adk.models.lite_llm import LiteLlm
    from google.adk.runners import Runner
    from google.genai.types import UserContent

    from eventsink.runtimes.google_adk import EventSinkPlugin, EventSinkSessionService

    agent = LlmAgent(name="support", model=LiteLlm(model=name, **client))
    app = App(name="support", root_agent=agent, plugins=[EventSinkPlugin()])
    runner = Runner(app=app, session_service=EventSinkSessionService(store), auto_create_session=True)
    config = RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE)
    async for _ in runner.run_async(user_id="u", session_id="s", new_message=UserContent("Hi."), run_config=config):
        pass


async def ask_strands(store, name, client, stream):
    from strands import Agent
    from strands.models.litellm import LiteLLMModel

    from eventsink.runtimes.strands import EventSinkSessionManager

    model = LiteLLMModel(client_args=client, model_id=name, params={"stream": stream})
    manager = EventSinkSessionManager("s", store)
    await Agent(model, session_manager=manager, retry_strategy=None, callback_handler=None).invoke_async("Hi.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["openai/gpt-4o", "anthropic/claude-sonnet-4-5"])
@pytest.mark.parametrize("ask", [ask_adk, ask_strands])
def test_a_model_behind_litellm_is_exact_or_marked(store, api, ask, name, stream):
    is_openai, api.script = name.startswith("openai"), [Reply(), Reply(status=403)]
    client = {"api_base": api.url + "/v1" * is_openai, "api_key": "none", "max_retries": 0}

    asyncio.run(ask(store, name, client, stream))
    assert failure_of(ask(store, name, client, stream))
    assert_exact(store, api)

    api.script = [Reply(breaks="drop"), Reply(has_usage=not is_openai)]
    assert failure_of(ask(store, name, client, stream))
    asyncio.run(ask(store, name, client, stream))
    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (3, 1 + is_openai)
