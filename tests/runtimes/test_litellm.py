"""LiteLLM reports estimates as counts, and a lost connection as a refusal. Neither may pass for an exact cost."""

import asyncio
from functools import partial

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


async def ask_agents(store, name, client, stream, *, with_only_hooks=False):
    from agents import Agent, ModelSettings, RunConfig, Runner
    from agents.extensions.models.litellm_model import LitellmModel

    from eventsink.runtimes.openai_agents import EventSinkSession

    model = LitellmModel(name, client["api_base"], client["api_key"])
    settings = ModelSettings(include_usage=True, extra_args={"max_retries": 0})
    agent, session = Agent("support", model=model, model_settings=settings), EventSinkSession("s", store)
    options = {"run_config": RunConfig(tracing_disabled=True)}
    if with_only_hooks and stream:
        async for _ in Runner.run_streamed(
            agent, "Hi.", session=session, hooks=session.hooks, **options
        ).stream_events():
            pass
    elif with_only_hooks:
        await Runner.run(agent, "Hi.", session=session, hooks=session.hooks, **options)
    elif stream:
        async with session.run_streamed(agent, "Hi.", **options):
            pass
    else:
        await session.run(agent, "Hi.", **options)


async def ask_loop(store, name, client, stream, *, by_hand=False):
    from litellm import acompletion

    from eventsink.runtimes.loop import EventSinkRecorder

    recorder, parameters = EventSinkRecorder("s", store), {"model": name, **client}
    parameters |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    parameters["messages"] = [*recorder.messages(), {"role": "user", "content": "Hi."}]
    if not by_hand:
        await recorder.send_async(acompletion, **parameters)
        return
    async with recorder.request(**parameters) as request:
        response = await acompletion(**parameters)
        if stream:
            async for chunk in response:
                request.add(chunk)
        else:
            request.response = response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["openai/gpt-4o", "anthropic/claude-sonnet-4-5"])
@pytest.mark.parametrize("ask", [ask_adk, ask_strands, ask_agents, ask_loop])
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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [partial(ask_agents, with_only_hooks=True), partial(ask_loop, by_hand=True)])
def test_counts_that_no_provider_gave_are_marked_when_the_application_makes_the_call(store, api, ask, stream):
    client = {"api_base": f"{api.url}/v1", "api_key": "none", "max_retries": 0}

    asyncio.run(ask(store, "openai/gpt-4o", client, stream))
    assert_exact(store, api)

    api.script = [Reply(has_usage=False)]
    for _ in range(2):
        asyncio.run(ask(store, "openai/gpt-4o", client, stream))
    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (3, 1)
