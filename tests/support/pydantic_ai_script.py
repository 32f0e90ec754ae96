"""The Pydantic AI tests, and the processes that they start, share this scripted model."""

import json

import pydantic_ai
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

pydantic_ai.BANNER_ENABLED = False  # and with it, the check for updates


def call(name, id="call_1", **arguments):
    return ToolCallPart(name, json.dumps(arguments), id)


def scripted(*steps, **options):
    """Return an agent whose model gives each step in turn, at 100 tokens in and 10 out. `agent.sent` is its input."""
    remaining, sent = list(steps), []

    def next_parts(messages):
        sent.append(list(messages))
        step = remaining.pop(0)
        if isinstance(step, Exception):
            raise step
        return [TextPart(step)] if isinstance(step, str) else step

    async def respond(messages, info):
        step = next_parts(messages)
        usage = RequestUsage(input_tokens=100, output_tokens=10)
        return step if isinstance(step, ModelResponse) else ModelResponse(step, usage=usage)

    async def stream(messages, info):
        for index, part in enumerate(next_parts(messages)):
            if isinstance(part, TextPart):
                for letter in part.content:
                    yield letter
            else:
                yield {index: DeltaToolCall(part.tool_name, part.args, tool_call_id=part.tool_call_id)}

    model = FunctionModel(respond, stream_function=stream, model_name="gpt-4o")
    agent = Agent(model, **{"name": "helper"} | options)
    agent.sent = sent
    return agent
