"""This service is a hand-written loop over each provider's own client."""

import json
from contextlib import asynccontextmanager

import anthropic
import openai
from google import genai
from ledger_api import MODELS

from eventsink.runtimes.loop import ABILITIES, EventSinkRecorder
from services import DESCRIPTION, INSTRUCTIONS, TEMPERATURE, Service

SCHEMA = {"type": "object", "properties": {"phone": {"type": "string"}}, "required": ["phone"]}
TOOL = {"name": "refund", "description": DESCRIPTION}


class ChatClient:
    """Each of these classes knows how one API's client is called, and how its lists are laid out."""

    def __init__(self, url, retries):
        self.client = openai.AsyncOpenAI(api_key="none", base_url=url, max_retries=retries)

    async def close(self):
        await self.client.close()

    def with_prompt(self, messages, text):
        return [*(messages or [{"role": "system", "content": INSTRUCTIONS}]), {"role": "user", "content": text}]

    def parameters(self, messages, stream):
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        options = {"stream_options": {"include_usage": True}} if stream else {}
        return {"messages": messages, "tools": tools, "temperature": TEMPERATURE, **options}

    def create(self, stream, **parameters):
        return self.client.chat.completions.create(stream=stream, **parameters)

    def calls(self, reply):
        return [call for message in reply for call in message.get("tool_calls") or ()]

    def answers(self, replies):
        return replies


class ResponsesClient(ChatClient):
    def with_prompt(self, messages, text):
        return [*messages, {"role": "user", "content": text}]

    def parameters(self, messages, stream):
        tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
        return {"input": messages, "instructions": INSTRUCTIONS, "tools": tools, "temperature": TEMPERATURE}

    def create(self, stream, **parameters):
        return self.client.responses.create(stream=stream, **parameters)

    def calls(self, reply):
        return [item for item in reply if item["type"] == "function_call"]


class AnthropicClient(ResponsesClient):
    def __init__(self, url, retries):
        self.client = anthropic.AsyncAnthropic(api_key="none", base_url=url, max_retries=retries)

    def parameters(self, messages, stream):
        tools = [TOOL | {"input_schema": SCHEMA}]
        return {
            "messages": messages,
            "system": INSTRUCTIONS,
            "tools": tools,
            "temperature": TEMPERATURE,
            "max_tokens": 99,
        }

    def create(self, stream, temperature, **parameters):
        return self.client.messages.create(stream=stream, extra_body={"temperature": temperature}, **parameters)

    def calls(self, reply):
        return [block for message in reply for block in message["content"] if block["type"] == "tool_use"]

    def answers(self, replies):
        return [{"role": "user", "content": replies}]


class GeminiClient:
    def __init__(self, url, retries):
        options = {"base_url": url, "retry_options": {"attempts": retries + 1, "initial_delay": 0.001, "jitter": 0.001}}
        self.client = genai.Client(api_key="none", http_options=options)

    async def close(self):
        await self.client.aio.aclose()

    def with_prompt(self, messages, text):
        return [*messages, genai.types.UserContent(text)]

    def parameters(self, messages, stream):
        tools = [{"function_declarations": [TOOL | {"parameters_json_schema": SCHEMA}]}]
        config = genai.types.GenerateContentConfig(
            system_instruction=INSTRUCTIONS, tools=tools, temperature=TEMPERATURE
        )
        return {"contents": messages, "config": config}

    def create(self, stream, **parameters):
        models = self.client.aio.models
        return (models.generate_content_stream if stream else models.generate_content)(**parameters)

    def calls(self, reply):
        return [part for content in reply for part in content["parts"] if "function_call" in part]

    def answers(self, replies):
        return [{"role": "user", "parts": replies}]


CLIENTS = {
    "openai": ChatClient,
    "openai-responses": ResponsesClient,
    "anthropic": AnthropicClient,
    "gemini": GeminiClient,
}


class LoopService(Service):
    PROGRAM, ABILITIES, APIS = "loop", ABILITIES, tuple(CLIENTS)

    async def turn(self, prompt, *, stream=False, on_text=None):
        recorder = self._recorder()
        async with self._running(recorder) as client:
            messages = client.with_prompt(await recorder.messages_async(clean_surrogates=True), prompt)
            await self._converse(recorder, client, messages, stream, on_text)

    async def prepare_approval(self, *, repeat=False):
        recorder = self._recorder()
        messages, pause = recorder.messages(), recorder.reader.pending_interrupt()
        waiting = pause.pending_tool_calls

        async def approve():
            async with self._running(recorder) as client:
                calls = await recorder.resume_async(pause, approve=waiting, repeat_approved=repeat)
                messages.extend(client.answers([await self._run_tool(recorder, call) for call in calls]))
                await self._converse(recorder, client, messages)

        return approve

    async def last_turns(self, turns):
        return json.dumps(self._recorder().messages(turns=turns, clean_surrogates=True), ensure_ascii=False)

    def _recorder(self):
        return EventSinkRecorder(self.SESSION_ID, self.store, api=self.api, tags=self.tags)

    @asynccontextmanager
    async def _running(self, recorder):
        client = CLIENTS[self.api](self.url, self.retries)
        try:
            yield client
        except BaseException as error:
            await recorder.finish_async(error)
            raise
        finally:
            await client.close()

    async def _converse(self, recorder, client, messages, stream=False, on_text=None):
        while True:
            parameters = {"model": MODELS[self.api], **client.parameters(messages, stream)}
            async with recorder.request(**parameters) as request:
                if stream:
                    async for chunk in await client.create(stream, **parameters):
                        if (text := request.add(chunk)) and on_text:
                            on_text(text)
                else:
                    request.response = await client.create(stream, **parameters)
                messages += request.reply
            if not (calls := client.calls(request.reply)):
                return await recorder.finish_async()
            if self.needs_approval:
                return await recorder.pause_async(calls)
            messages += client.answers([await self._run_tool(recorder, call) for call in calls])

    async def _run_tool(self, recorder, call):
        async with recorder.tool(call) as run:
            run.result = self.tool(run.arguments["phone"])
        return run.reply
