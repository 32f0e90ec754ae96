"""The LangGraph tests share this scripted model and agent. Run as a program, it is killed inside a tool."""

import os
import signal
import sys
import time
from pathlib import Path

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool

from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver

CONFIG = {"configurable": {"thread_id": "t"}}
USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110, "input_token_details": {"cache_read": 40}}
METADATA = {"model_name": "gpt-4o", "model_provider": "openai"}


def reply(content="", *calls, **fields):
    made = [{"name": name, "args": args, "id": call_id} for call_id, name, args in calls]
    return AIMessage(content, tool_calls=made, **{"usage_metadata": USAGE, "response_metadata": METADATA} | fields)


class Scripted(BaseChatModel):
    replies: list
    seen: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.seen.append(messages)
        return ChatResult(generations=[ChatGeneration(message=self.replies.pop(0))])


class Streaming(Scripted):
    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        whole = self.replies.pop(0)
        for letter in whole.content:
            yield ChatGenerationChunk(message=AIMessageChunk(letter))
        last = AIMessageChunk("", tool_calls=whole.tool_calls, usage_metadata=USAGE, response_metadata=METADATA)
        yield ChatGenerationChunk(message=last)


def http_model(url, api, **options):
    """Return the real client of one of the mock's APIs. The imports are slow, and the program below needs none."""
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI
    from ledger_api import MODELS

    options = {"model": MODELS[api], "base_url": url, "api_key": "none", "max_retries": 0} | options
    options["default_headers"] = {"connection": "close"}  # LangChain shares a client, even between event loops
    if api == "anthropic":
        return ChatAnthropic(max_tokens=99, **options)
    return ChatOpenAI(use_responses_api=api == "openai-responses", stream_usage=True, **options)


def paying_agent(folder, store, replies, *, dies=False, **options):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        with (folder / "payments").open("a") as payments:
            payments.write("paid\n")
        if dies:
            time.sleep(0.3)  # for `look` to finish
            os.kill(os.getpid(), signal.SIGKILL)
        return "paid"

    @tool
    def look() -> str:
        """Look."""
        return "seen"

    model, handler = Scripted(replies=replies), EventSinkCallbackHandler(store, **options)
    agent = create_agent(model, [pay, look], checkpointer=EventSinkSaver(store))
    return agent.with_config(callbacks=[handler]), handler, model


if __name__ == "__main__":
    calls = reply("", ("c0", "look", {}), ("c1", "pay", {"amount": 5}))
    agent, _, _ = paying_agent(Path(sys.argv[1]), sys.argv[2], [calls], dies=True)
    agent.invoke({"messages": "pay"}, CONFIG, durability=sys.argv[3])
