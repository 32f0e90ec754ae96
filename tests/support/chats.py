"""These classes hold the same short chat through each API, in which only the model is scripted.

`turn(number)` asks a question, runs a tool and answers, at two requests. `history()` is the text that the API's own
way of reading gives back.
"""

import asyncio
import json
from uuid import NAMESPACE_OID, uuid5

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langgraph_parts import Scripted, reply
from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.instrumented import InstrumentationSettings

from eventsink import JsonlSessionStore, Message, SessionManager, ToolCall, ToolResult, TranscriptMeta, Usage
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver
from eventsink.runtimes.loop import EventSinkRecorder
from eventsink.runtimes.openai_agents import EventSinkSession
from eventsink.runtimes.opentelemetry import EventSinkSpanProcessor
from eventsink.runtimes.pydantic_ai import EventSinkCapability, EventSinkConversationStore

agents.set_tracing_disabled(True)


def said(*numbers):
    return [text for n in numbers for text in (f"question {n}", f"rain on day {n}", f"answer {n}")]


def weather(day: int) -> str:
    """Tell the weather."""
    return f"rain on day {day}"


class OpenAIAgents:
    id = "openai-agents"

    def __init__(self, store):
        self.session = EventSinkSession(self.id, store, model="gpt-4o")

    def turn(self, n):
        steps = [[function_call("weather", {"day": n}, call_id=f"call_{n}")], [assistant_message(f"answer {n}")]]
        model = ScriptedModel(steps, default_usage=agents.Usage(requests=1, input_tokens=100, output_tokens=10))
        agent = agents.Agent(name="forecaster", model=model, tools=[agents.function_tool(weather)])
        asyncio.run(self.session.run(agent, f"question {n}"))

    def history(self):
        contents = (item.get("content") or item.get("output") for item in asyncio.run(self.session.get_items()))
        return [each if isinstance(each, str) else each[0]["text"] for each in contents if each]


def pydantic_agent(n, capability):
    steps = [pydantic_ai.ToolCallPart("weather", {"day": n}, f"call_{n}"), pydantic_ai.TextPart(f"answer {n}")]

    def respond(messages, info):
        usage = pydantic_ai.RequestUsage(input_tokens=100, output_tokens=10)
        return pydantic_ai.ModelResponse([steps.pop(0)], usage=usage)

    model = FunctionModel(respond, model_name="gpt-4o")
    return pydantic_ai.Agent(model, name="forecaster", tools=[weather], capabilities=[capability])


def pydantic_texts(messages):
    return [part.content for message in messages for part in message.parts if hasattr(part, "content")]


class PydanticAI:
    id = "pydantic-ai"

    def __init__(self, store):
        self.capability, self.conversations = EventSinkCapability(store), EventSinkConversationStore(store)

    def turn(self, n):
        async def run():
            is_known = await self.conversations.read_record(self.id)
            earlier = {"conversation": await self.conversations.load(self.id)} if is_known else None
            agent = pydantic_agent(n, self.capability)
            result = await agent.run(f"question {n}", **earlier or {"conversation_id": self.id})
            await self.conversations.save(result.conversation)

        asyncio.run(run())

    def history(self):
        if asyncio.run(self.conversations.read_record(self.id)) is None:
            return []
        return pydantic_texts(asyncio.run(self.conversations.load(self.id)).messages)


class LangGraph:
    id = "langgraph"

    def __init__(self, store):
        self.saver, self.handler = EventSinkSaver(store), EventSinkCallbackHandler(store)
        self.config = {"configurable": {"thread_id": self.id}}

    def turn(self, n):
        model = Scripted(replies=[reply("", (f"call_{n}", "weather", {"day": n})), reply(f"answer {n}")])
        agent = create_agent(model, [weather], checkpointer=self.saver).with_config(callbacks=[self.handler])
        agent.invoke({"messages": f"question {n}"}, self.config, durability="sync")

    def history(self):
        saved = self.saver.get(self.config)
        return [each.content for each in saved["channel_values"]["messages"] if each.content] if saved else []


class ClaudeAgentSDK:
    """The entries stand in for those that the SDK's CLI sends."""

    id = "0b9c1f0e-6f6b-4d55-9d0a-3f4f4b1f2a10"

    def __init__(self, store):
        self.sessions, self.key = EventSinkSessionStore(store), {"project_key": "-project", "session_id": self.id}

    def turn(self, n):
        billed = {
            "role": "assistant",
            "model": "claude-sonnet-4-5",
            "usage": {"input_tokens": 100, "output_tokens": 10},
        }
        call = {"type": "tool_use", "id": f"call_{n}", "name": "weather", "input": {"day": n}}
        result = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": weather(n)}
        answer = {"type": "text", "text": f"answer {n}"}
        messages = [
            {"role": "user", "content": f"question {n}"},
            billed | {"id": f"msg_{n}a", "content": [call], "stop_reason": "tool_use"},
            {"role": "user", "content": [result]},
            billed | {"id": f"msg_{n}b", "content": [answer], "stop_reason": "end_turn"},
        ]
        parent = next((each["uuid"] for each in reversed(self.entries())), None)
        for index, message in enumerate(messages):
            uuid = str(uuid5(NAMESPACE_OID, f"{n}.{index}"))
            entry = {"type": message["role"], "uuid": uuid, "parentUuid": parent, "message": message}
            asyncio.run(self.sessions.append(self.key, [entry]))
            parent = uuid

    def entries(self):
        return asyncio.run(self.sessions.load(self.key)) or []

    def history(self):
        contents = (entry["message"]["content"] for entry in self.entries())
        texts = (each if isinstance(each, str) else each[0].get("text") or each[0].get("content") for each in contents)
        return list(filter(None, texts))


class OwnLoop:
    id = "own-loop"

    def __init__(self, store):
        self.recorder = EventSinkRecorder(self.id, store)

    def turn(self, n):
        def response(name):
            return {"id": f"{n}{name}", "model": "gpt-4o", "usage": {"prompt_tokens": 100, "completion_tokens": 10}}

        function = {"name": "weather", "arguments": json.dumps({"day": n})}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        messages = [*self.recorder.messages(), {"role": "user", "content": f"question {n}"}]
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        self.recorder.record(messages, response("a"))
        with self.recorder.tool(call) as run:
            run.result = weather(n)
        self.recorder.record([*messages, run.reply, {"role": "assistant", "content": f"answer {n}"}], response("b"))

    def history(self):
        return [message["content"] for message in self.recorder.messages() if message["content"]]


class OpenTelemetry:
    """Spans cannot resume a run, so the agent keeps its own messages."""

    id = "opentelemetry"

    def __init__(self, store):
        self.store, self.provider, self.messages = store, TracerProvider(shutdown_on_exit=False), []
        self.provider.add_span_processor(EventSinkSpanProcessor(store))

    def turn(self, n):
        agent = pydantic_agent(n, Instrumentation(InstrumentationSettings(tracer_provider=self.provider)))
        result = asyncio.run(agent.run(f"question {n}", conversation_id=self.id, message_history=self.messages))
        self.messages = result.all_messages()

    def history(self):
        return [event.text for event in self.store.session(self.id).context() if event.text]


class Transcripts:
    id = "transcripts"

    def __init__(self, store):
        self.transcripts = JsonlSessionStore(store)

    def turn(self, n):
        meta, messages = self.transcripts.load(self.id) if n > 1 else (TranscriptMeta(title="Weather"), [])
        messages += [
            Message(role="user", content=f"question {n}"),
            Message(role="assistant", content=[ToolCall(id=f"call_{n}", name="weather", arguments={"day": n})]),
            Usage(model="gpt-4o", input_tokens=100, output_tokens=10),
            ToolResult(tool_call_id=f"call_{n}", content=weather(n)),
            Message(role="assistant", content=f"answer {n}"),
            Usage(model="gpt-4o", input_tokens=100, output_tokens=10),
        ]
        self.transcripts.save_full(self.id, meta, messages, {"turn": n})

    def history(self):
        return [message.text for message in self.transcripts.load(self.id)[1] if message.text]


class KeyedChats:
    """One manager serves every turn, so reads go through its cache. A chat holds no usage."""

    id = "telegram:42"

    def __init__(self, store):
        self.manager = SessionManager(store)

    def turn(self, n):
        async def run():
            async with self.manager as chats:
                session = await chats.get_or_create(self.id)
                for role, text in zip(("user", "assistant", "assistant"), said(n), strict=True):
                    session.add_message(role, text)
                session.metadata["turn"] = n
                await chats.save_session(session)

        asyncio.run(run())

    def session(self):
        async def read():
            async with self.manager as chats:
                return await chats.get_or_create(self.id)

        return asyncio.run(read())

    def history(self):
        return [message["content"] for message in self.session().get_history(50)]


class Strands:
    """Strands is imported on first use, so that other tests do not pay for it."""

    id = "strands"

    def __init__(self, store, session_id=id, hooks=()):
        from strands import Agent, tool
        from strands_script import ScriptedStrandsModel

        from eventsink.runtimes.strands import EventSinkSessionManager

        self.manager = EventSinkSessionManager(session_id, store)
        options = {"tools": [tool(weather)], "session_manager": self.manager, "callback_handler": None}
        self.agent = Agent(ScriptedStrandsModel(), hooks=list(hooks), **options)

    def turn(self, n):
        self.agent.model.replies = [(f"call_{n}", "weather", {"day": n}), f"answer {n}"]
        self.agent(f"question {n}")

    def history(self):
        blocks = (block for message in self.manager.messages() for block in message["content"])
        texts = (block["toolResult"]["content"][0] if "toolResult" in block else block for block in blocks)
        return [each["text"] for each in texts if "text" in each]


class GoogleADK:
    """ADK is imported on first use too. Its tool also keeps the day in each kind of state."""

    id = "google-adk"

    def __init__(self, store, session_id=id, *, asks_first=False):
        from google.adk import Runner, agents, apps, models, tools
        from google.genai.types import ModelContent

        from eventsink.runtimes.google_adk import EventSinkPlugin, EventSinkSessionService

        self.replies = replies = []

        class Model(models.BaseLlm):
            async def generate_content_async(self, llm_request, stream=False):
                usage = {"prompt_token_count": 100, "candidates_token_count": 10}
                yield models.LlmResponse(content=ModelContent(replies.pop(0)), usage_metadata=usage)

        def weather(day: int, tool_context: tools.ToolContext) -> str:
            tool_context.state.update(dict.fromkeys(("day", "user:day", "app:day"), day))
            return f"rain on day {day}"

        tool = tools.FunctionTool(weather, require_confirmation=asks_first)
        agent = agents.LlmAgent(name="forecaster", model=Model(model="gemini-2.5-flash"), tools=[tool])
        app = apps.App(name="forecasts", root_agent=agent, plugins=[EventSinkPlugin()])
        self.runner = Runner(app=app, session_service=EventSinkSessionService(store), auto_create_session=True)
        self.ids = {"user_id": "user-1", "session_id": session_id}

    def send(self, message, *replies):
        async def run():
            return [event async for event in self.runner.run_async(new_message=message, **self.ids)]

        self.replies[:] = replies
        return asyncio.run(run())

    def turn(self, n):
        from google.genai.types import Part, UserContent

        call = Part.from_function_call(name="weather", args={"day": n})
        self.send(UserContent(f"question {n}"), call, f"answer {n}")

    def session(self):
        return asyncio.run(self.runner.session_service.get_session(app_name="forecasts", **self.ids))

    def history(self):
        parts = (part for event in self.session().events if event.content for part in event.content.parts)
        texts = (
            part.function_response.response.get("result") if part.function_response else part.text for part in parts
        )
        return list(filter(None, texts))


RESUMABLE = [OpenAIAgents, PydanticAI, LangGraph, ClaudeAgentSDK, OwnLoop]
