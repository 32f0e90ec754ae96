"""Writes the sessions in `tests/billing/misread/`. The first release wrote them, so never make them again."""

import sys
from datetime import UTC, datetime

from claude_code_files import OTHER, Transcript, usage

import eventsink as es

WHEN = datetime(2026, 12, 1, 12, tzinfo=UTC)
FAST = {"input_tokens": 100_000, "output_tokens": 1000, "speed": "fast", "inference_geo": "us"}


def step(kind, sent, output, model=None):
    return {"type": kind, "model": model, "input_tokens": sent, "output_tokens": output}


def anthropic(model, sent, output, *steps, **more):
    raw = {"model": model, "usage": {"input_tokens": sent, "output_tokens": output, "iterations": list(steps), **more}}
    return [
        es.Usage.from_anthropic(raw, ts=WHEN, uuid="u", tags={"tenant": "a"}),
        *es.Usage.from_anthropic_advisors(raw, ts=WHEN),
    ]


def chat(model, more=(), **fields):
    raw = {"prompt_tokens": 100_000, "completion_tokens": 0, **dict(more)}
    return [es.Usage.from_openai_chat(raw, model=model, ts=WHEN, uuid="u", **fields)]


COMPACTED = step("compaction", 180_000, 3500), step("message", 23_000, 1000)
DECLINED = step("message", 100_000, 4000, "claude-fable-5"), step("fallback_message", 100_000, 1000, "claude-opus-4-8")


def events():
    long_lived = {"cache_write_tokens": 200_000, "cache_write_tokens_details": {"ttl_12h_tokens": 200_000}}
    gemini = {"promptTokenCount": 100_000, "candidatesTokenCount": 1000}
    at = {"ts": WHEN, "uuid": "u"}
    return {
        "compaction": anthropic("claude-sonnet-4-5", 23_000, 1000, *COMPACTED),
        "declined": anthropic("claude-opus-4-8", 100_000, 1000, *DECLINED),
        "advisor": anthropic(
            "claude-sonnet-4-6", 1000, 0, step("advisor_message", 1000, 0, "claude-opus-4-6"), inference_geo="us"
        ),
        "twelve-hours": [
            es.Usage.from_openai_responses(
                {"input_tokens": 200_000, "input_tokens_details": long_lived}, model="gpt-6.2-sol", **at
            )
        ],
        "gemini-tier": [es.Usage.from_gemini(gemini | {"serviceTier": "priority"}, model="gemini-4-neon", **at)],
        "vertex": [es.Usage.from_gemini(gemini | {"trafficType": "ON_DEMAND"}, model="gemini-2.5-pro", **at)],
        "openrouter": chat("anthropic/claude-sonnet-4.5", {"cost": 0.0245}, provider="openrouter"),
        "gateway": chat("claude-sonnet-4-5", {"cache_creation_input_tokens": 100_000}),
        "unknown-field": chat("gpt-4o", {"num_sources_used": 2}),
        "overridden": chat("gpt-4o", input_tokens=1000),
        "corrected": [*chat("gpt-4o"), es.UsageCorrection(usage_uuid="u", input_tokens=-99_000)],
        "own-figure": chat("gpt-4o", {"cost": 5}, cost_usd=1),
        "no-usage": [es.Usage(model="gpt-4o", lower_bound=True, note="the model reported no usage", **at)],
        "no-rate": [es.Usage(model="gpt-5.3-codex", input_tokens=1_000_000, web_searches=2, **at)],
        "framework": [es.Usage(model="gpt-4o", provider="strands-agents", input_tokens=1000, **at)],
        "doubled": [es.Usage(model="gpt-5.5gpt-5.5", provider="openai", input_tokens=1000, **at)],
    }


def transcripts():
    known, unknown = Transcript(), Transcript(OTHER)
    known.user("hi")
    known.reply("m1", "thinking", usage(1, 23_000), stop=None)
    known.reply("m1", "done", usage(1000, 23_000, iterations=list(COMPACTED)))
    known.reply("m2", "again", usage(1000, 100_000, iterations=list(DECLINED)), model="claude-opus-4-8")
    known.reply("m3", "routed", usage(cost=0.25))
    unknown.user("hi")
    unknown.reply("m4", "one", usage(10, 100), model="claude-next")
    unknown.reply("m5", "two", usage(20, 200), model="claude-next")
    figures = {"claude-next": {"inputTokens": 300, "outputTokens": 30, "costUSD": 0.30000000000000004}}
    unknown.note("cost-state", modelUsage=figures, hasUnknownModelCost=False)
    return [known.write(), unknown.write()]


def record_through_runtimes(store):
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from pydantic_ai import Agent, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    from eventsink.runtimes.langgraph import EventSinkCallbackHandler
    from eventsink.runtimes.pydantic_ai import EventSinkCapability

    metadata = {
        "model_name": "claude-opus-4-8",
        "model_provider": "anthropic",
        "usage": FAST | {"server_tool_use": {"web_search_requests": 5}},
    }
    counts = {"input_tokens": 100_000, "output_tokens": 1000}
    reply = AIMessage("x", usage_metadata=counts | {"total_tokens": 101_000}, response_metadata=metadata)
    handler = EventSinkCallbackHandler(store, session_id="langchain")
    GenericFakeChatModel(messages=iter([reply])).invoke("hi", {"callbacks": [handler]})
    response = ModelResponse([TextPart("x")], usage=RequestUsage(**counts), provider_details={"speed": "fast"})
    agent = Agent(
        FunctionModel(lambda *_: response, model_name="claude-opus-4-8"), capabilities=[EventSinkCapability(store)]
    )
    agent.run_sync("hi", conversation_id="pydantic-ai")


if __name__ == "__main__":
    with es.EventStore(sys.argv[1]) as store, es.SessionPersistenceSink(store, strict=True) as sink:
        for name, batch in events().items():
            sink.bus.emit(name, *batch)
        es.import_sessions(store, transcripts())
        record_through_runtimes(store)
