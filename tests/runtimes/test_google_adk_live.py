"""These tests cover ADK's `run_live`, and other runs whose usage is known only from ADK's events."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest
from services import PHONE
from services.google_adk import OWNER, GoogleAdkService, runner_of, send

from eventsink import ToolAudit, Usage

ID, MODEL = GoogleAdkService.SESSION_ID, "gemini-2.0-flash"


def counts(modality="TEXT", **more):
    details = [{"modality": modality, "token_count": 1000}]
    return {"prompt_token_count": 1000, "prompt_tokens_details": details, "total_token_count": 1100} | more


class ScriptedSocket:
    """This stands in for the Live API. It calls a tool on a prompt, and answers the tool's result."""

    session_id = None

    def __init__(self):
        self._messages = asyncio.Queue()

    async def send(self, *, input):
        self._messages.put_nowait(
            {"tool_call": {"function_calls": [{"id": "c", "name": "refund", "args": {"phone": PHONE}}]}}
        )
        self._messages.put_nowait({"server_content": {"turn_complete": True}})

    async def send_tool_response(self, **_):
        self._messages.put_nowait({"server_content": {"model_turn": {"role": "model", "parts": [{"text": "Done."}]}}})
        self._messages.put_nowait(
            {"usage_metadata": counts(response_token_count=100), "server_content": {"turn_complete": True}}
        )

    async def receive(self):
        from google.genai.types import LiveServerMessage
        from websockets.exceptions import ConnectionClosedOK

        while message := await self._messages.get():
            yield LiveServerMessage(**message)
        raise ConnectionClosedOK(None, None)

    async def close(self):
        self._messages.put_nowait(None)


@pytest.fixture
def service(store):
    return GoogleAdkService(store, "http://127.0.0.1", "gemini", tool=lambda phone: "refunded")


def usages(store):
    return [event for event in store.session(ID) if isinstance(event, Usage)]


def test_a_live_run_keeps_its_messages_and_tools_and_its_cost_is_a_lower_bound(service, store):
    from google.adk.agents import LiveRequestQueue
    from google.adk.models import Gemini
    from google.adk.models.gemini_llm_connection import GeminiLlmConnection
    from google.genai.types import UserContent

    class LiveModel(Gemini):
        @asynccontextmanager
        async def connect(self, llm_request):
            yield GeminiLlmConnection(ScriptedSocket(), model_version=MODEL)

    async def talk():
        queue, runner = LiveRequestQueue(), runner_of(service.agent(model=LiveModel(model=MODEL)), service.sessions())
        queue.send_content(UserContent("Refund me."))
        said = ""
        async with aclosing(
            runner.run_live(user_id=OWNER["user_id"], session_id=ID, live_request_queue=queue)
        ) as events:
            async for event in events:
                said += "".join(part.text or "" for part in event.content.parts) if event.content else ""
                if said and event.turn_complete:
                    queue.close()

    asyncio.run(asyncio.wait_for(talk(), 60))

    session = store.session(ID)
    assert [each.text for each in session.context() if each.text] == ["Refund me.", '{"result":"refunded"}', "Done."]
    assert [(call.tool, call.outcome) for call in ToolAudit(store).calls()] == [("refund", "ok")]
    assert [(each.model, each.input_tokens, each.output_tokens, each.lower_bound) for each in usages(store)] == [
        (MODEL, 1000, 100, True)
    ]
    assert session.meta.status == "completed"
    assert session.meta.turn_count == 1


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        (counts(), (None, False)),
        (counts("AUDIO"), (None, True)),
        (counts(traffic_type="ON_DEMAND_PRIORITY"), ("priority", False)),
    ],
    ids=["text", "audio", "a dearer tier"],
)
@pytest.mark.parametrize("options", [{}, {"plugins": []}], ids=["behind another model", "without the plugin"])
def test_geminis_own_counts_are_read_in_full_wherever_they_come_from(service, store, options, reported, expected):
    from google.adk.models import BaseLlm, LlmResponse
    from google.genai.types import ModelContent

    class Wrapper(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            usage = reported | {"candidates_token_count": 100}
            yield LlmResponse(content=ModelContent("Hello."), usage_metadata=usage, model_version=MODEL)

    asyncio.run(send(runner_of(service.agent(model=Wrapper(model=MODEL)), service.sessions(), **options), "Hi."))

    assert [(each.tier, bool(each.lower_bound)) for each in usages(store)] == [expected]
