import typing
from datetime import UTC, datetime
from decimal import Decimal

import anthropic.types
import anthropic.types.beta
import openai.types
import openai.types.responses
import pytest
from google.genai import types as genai
from pydantic import BaseModel

import eventsink as es
from eventsink.events import provider_usage
from eventsink.events.provider_usage import anthropic as anthropic_reader
from eventsink.events.provider_usage import openai as openai_reader
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import BROKE_OFF, UNREPORTED, read_usage, service_tier

WHEN = datetime(2026, 12, 1, 12, tzinfo=UTC)


def counts(usage):
    return {name: getattr(usage, name) for name in COUNTS if getattr(usage, name)}


def step(kind, sent, output, model=None):
    return {"type": kind, "model": model, "input_tokens": sent, "output_tokens": output}


def claude(model, sent, output, *steps, **body):
    usage = {"input_tokens": sent, "output_tokens": output, "iterations": list(steps)}
    return {"id": "msg_1", "model": model, "usage": usage, **body}


def chat(model="gpt-4o", sent=1000, output=100, **usage):
    return {"model": model, "usage": {"prompt_tokens": sent, "completion_tokens": output, **usage}}


def responses(model="gpt-5.5", sent=1000, details=None, **body):
    usage = {"input_tokens": sent, "input_tokens_details": details or {}, "output_tokens": 0}
    return {"model": model, "usage": usage, **body}


def gemini(model, sent=1000, output=500, grounding=None, **usage):
    counted = {"promptTokenCount": sent, "candidatesTokenCount": output, **usage}
    return {"modelVersion": model, "usageMetadata": counted, "candidates": [{"groundingMetadata": grounding}]}


def declined(output, category="absent"):
    steps = (
        step("message", 100_000, output, "claude-fable-5"),
        step("fallback_message", 100_000, 1000, "claude-opus-4-8"),
    )
    block = {
        "type": "fallback",
        "from": {"model": "claude-fable-5"},
        "trigger": {"type": "refusal", "category": category},
    }
    return claude("claude-opus-4-8", 100_000, 1000, *steps, content=[] if category == "absent" else [block])


def refusal(category):
    return claude("claude-fable-5", 1000, 0, stop_details={"type": "refusal", "category": category})


def compacted(model, before):
    return claude(model, 23_000, 1000, step("compaction", before, 3500), step("message", 23_000, 1000))


SEARCH = {"type": "web_search_call", "action": {"type": "search"}}
QUERIES = {"webSearchQueries": ["a", "b", "c", "c", " "], "groundingChunks": [{"web": {"uri": "u"}}]}
TWELVE_HOURS = {"cache_write_tokens": 200_000, "cache_write_tokens_details": {"ttl_12h_tokens": 200_000}}
SONNET = {"model": "claude-sonnet-4-5", "sent": 100_000, "output": 0}
BILLS = {
    "compaction": ("anthropic", compacted("claude-opus-4-6", 180_000), "1.1275"),
    "compaction, each prompt short": ("anthropic", compacted("claude-sonnet-4-5", 180_000), "0.6765"),
    "compaction, its prompt long": ("anthropic", compacted("claude-sonnet-4-5", 210_000), "1.42275"),
    "declined midway": ("anthropic", declined(4000), "1.725"),
    "declined at once, billed": ("anthropic", declined(0, "bio"), "1.525"),
    "declined at once, free": ("anthropic", declined(0, "cyber"), "0.525"),
    "refused, billed": ("anthropic", refusal("bio"), "0.01"),
    "refused, free": ("anthropic", refusal(None), "0"),
    "12-hour cache": ("openai-responses", responses("gpt-6.2-sol", 200_000, TWELVE_HOURS), "0.8"),
    "search": ("openai-responses", responses(output=[SEARCH], tool_usage={"web_search": {"num_requests": 4}}), "0.045"),
    "ultrafast": ("openai-responses", responses("gpt-6.2-sol", service_tier="ultrafast"), "0.006"),
    "Gemini tier": ("gemini", gemini("gemini-4-neon", 100_000, 1000, serviceTier="priority"), "0.567"),
    "Vertex tier": ("gemini", gemini("gemini-4-neon", 100_000, 1000, trafficType="ON_DEMAND_PRIORITY"), "0.567"),
    "grounding by query": ("gemini", gemini("gemini-3-flash-preview", grounding=QUERIES), "0.044"),
    "grounding by prompt": ("gemini", gemini("gemini-2.5-flash", grounding=QUERIES), "0.03655"),
    "rerouted": ("gemini", gemini("gemini-2.5-pro", output=0), "0.00075"),
    "not rerouted on Vertex": ("gemini", gemini("gemini-2.5-pro", output=0, trafficType="ON_DEMAND"), "0.00125"),
    "OpenRouter": ("openai", chat("anthropic/claude-sonnet-4.5", cost=0.0245, novel=1), "0.0245"),
    "own key": ("openai", chat(cost=0.1, is_byok=True, cost_details={"upstream_inference_cost": 0.2}), "0.3"),
    "OpenRouter, free": ("openai", chat(cost=0, is_byok=False), "0"),
    "a gateway without a price": ("openai", chat(cost=0), "0.0035"),
    "Perplexity": ("openai", chat("sonar", cost={"request_cost": 0.005, "total_cost": 0.006}), "0.006"),
    "xAI": ("openai", chat("grok-4", cost_in_usd_ticks=25_000_000), "0.0025"),
    "Anthropic's name": ("openai", chat(**SONNET, cache_creation_input_tokens=100_000), "0.375"),
    "LiteLLM's name": ("openai", chat(**SONNET, prompt_tokens_details={"cache_creation_tokens": 100_000}), "0.375"),
    "an hour": ("openai", chat(**SONNET, cache_creation={"ephemeral_1h_input_tokens": 100_000}), "0.6"),
    "cache on top": ("openai", chat(**SONNET, cache_read_input_tokens=1000, total_tokens=101_000), "0.3003"),
    "Groq": ("openai", chat(queue_time=0.1, total_time=0.2) | {"service_tier": "on_demand"}, "0.0035"),
}  # fmt: skip


@pytest.mark.parametrize(("api", "response", "dollars"), BILLS.values(), ids=BILLS)
def test_a_response_costs_what_it_was_billed_whichever_way_it_is_read(store, emit, api, response, dollars):
    constructor = getattr(es.Usage, provider_usage.FORMS[api].constructor)
    others = es.Usage.from_anthropic_advisors(response, ts=WHEN) if api == "anthropic" else []
    emit("named", *read_usage(api, response, ts=WHEN))
    emit("told", *read_usage(None, response, ts=WHEN))
    emit("built", constructor(response, ts=WHEN), *others)

    totals = [row.cost for row in store.costs("session").rows]
    assert [(each.cost_usd, each.unpriced_requests, each.lower_bound_requests) for each in totals] == [
        (Decimal(dollars), 0, 0)
    ] * 3


BEDROCK = {"usage": {"inputTokens": 5, "outputTokens": 1}}


@pytest.mark.parametrize(
    ("response", "why"),
    [
        (responses(output=[{"type": "image_generation_call"}]), "image_generation_call"),
        (responses(output=[{"type": "file_search_call"}]), "file_search_call"),
        (responses(output=[{"type": "shell_call", "environment": {"type": "container_reference"}}]), "shell_call"),
        (responses(output=[{"type": "teleport_call"}]), "teleport_call"),
        (responses(tool_usage={"image_gen": {"total_tokens": 9}}), "image_generation_call"),
        (responses(tool_usage={"maps": {"num_requests": 1}}), "maps"),
        (responses(details={"cache_write_tokens_details": {"ttl_7d_tokens": 5}}), "details.ttl_7d_tokens"),
        (chat(num_sources_used=3), "num_sources_used"),
        (chat(total_tokens=1500), "total has more tokens"),
        (chat(completion_tokens_details={"audio_tokens": 3}), "audio"),
        (chat("gpt-4o-search-preview"), "web search"),
        (chat(cost=0.1, is_byok=True), "own charge"),
        (claude("m", 1, 1, step("dreaming", 5, 5)), "dreaming"),
        (claude("m", 1, 1, container={"id": "c"}), "code execution"),
        ({"input_tokens": 1, "server_tool_use": {"code_execution_requests": 1}}, "code_execution_requests"),
        (declined(0), "category"),
        (refusal("new"), "category"),
        (gemini("m", grounding={"groundingChunks": [{"maps": {"uri": "u"}}]}), "Maps"),
        (gemini("m", grounding={"retrievalQueries": ["q"]}), "retrieval"),
        (gemini("m", candidatesTokensDetails=[{"modality": "VIDEO", "tokenCount": 5}]), "priced as text"),
        (gemini("m", dreamTokenCount=4), "dreamTokenCount"),
        (BEDROCK | {"trace": {"guardrail": {"x": 1}}}, "guardrail"),
        ({"inputTokens": 1, "cacheDetails": [{"ttl": "1d", "inputTokens": 1}]}, "1d"),
    ],
)
def test_what_is_not_understood_marks_the_response(response, why):
    (usage,) = [each for each in read_usage(None, response, note="mine") if each.lower_bound]

    assert usage.note.startswith("mine; ")
    assert why in usage.note


@pytest.mark.parametrize(
    "response",
    [
        chat(total_tokens=1100, novel=0, other=None, more={"a": 0, "b": [None]}, latency_checkpoint={"ttft_ms": 4}),
        chat(prompt_cache_hit_tokens=600, prompt_cache_miss_tokens=400, prompt_tokens_details={"cached_tokens": 600}),
        chat(completion_tokens_details={"rejected_prediction_tokens": 5}, prompt_tokens_details={"image_tokens": 9}),
        responses(output=[{"type": "function_call"}, {"type": "shell_call"}, {"type": "message"}]),
        {"input_tokens": 1, "server_tool_use": {"web_fetch_requests": 2}, "fallback_credit": {"status": {"type": "x"}}},
        {"inputTokens": 1, "cacheReadInputTokens": 2, "cacheReadInputTokenCount": 2, "serverToolUsage": {}},
        gemini("m", trafficType="ON_DEMAND", promptTokensDetails=[{"modality": "IMAGE", "tokenCount": 5}]),
    ],
)
def test_harmless_fields_leave_no_mark(response):
    (usage,) = read_usage(None, response)

    assert (usage.lower_bound, usage.tier) == (None, None)


@pytest.mark.parametrize(
    ("response", "tier"),
    [
        ({"input_tokens": 1, "speed": "ludicrous", "service_tier": "standard"}, "ludicrous"),
        (chat() | {"service_tier": "scale"}, "scale"),
        (gemini("m", trafficType="PROVISIONED_THROUGHPUT"), "provisioned_throughput"),
        (gemini("m") | {"sdkHttpResponse": {"headers": {"x-gemini-service-tier": "Flex"}}}, "flex"),
        (BEDROCK | {"performanceConfig": {"latency": "optimized"}}, "optimized"),
        (BEDROCK | {"serviceTier": {"type": "reserved"}}, "reserved"),
    ],
)
def test_no_tier_passes_as_standard(response, tier):
    assert read_usage(None, response, tier=None)[0].tier == tier


def test_the_callers_identity_goes_to_the_first_part_and_the_others_derive_theirs():
    response = declined(4000)
    response["usage"]["iterations"].insert(1, step("advisor_message", 7, 8, "claude-opus-4-6"))
    response["usage"] |= {"inference_geo": "us", "speed": "fast"}

    parts = read_usage("anthropic", response, uuid="u", model="mine", agent="a", cost_usd=3)

    assert [(each.uuid, each.model, each.tier, each.cost_usd) for each in parts] == [
        ("u", "mine", "fast", 3),
        ("u:advisor1", "claude-opus-4-6", None, 0),
        ("u:declined1", "claude-fable-5", "fast", 0),
    ]
    assert {(each.agent, each.region, each.request_id) for each in parts} == {("a", "us", "msg_1")}


def test_only_another_models_iterations_are_a_declined_attempt():
    tool_loop = step("message", 10, 1, "b"), step("fallback_message", 20, 2, "b")
    first = step("compaction", 100, 5), step("message", 30, 3, "a"), step("message", 40, 0, "a")

    own, attempt = read_usage("anthropic", claude("b", 30, 3, *first, *tool_loop))
    _, unnamed = read_usage("anthropic", claude("b", 20, 2, step("message", 9, 1), tool_loop[1]))

    assert counts(own) == {"input_tokens": 30, "output_tokens": 3}
    assert (attempt.model, counts(attempt)) == ("a", {"input_tokens": 170, "output_tokens": 8})
    assert (unnamed.model, unnamed.input_tokens) == (None, 9)


def test_sdk_objects_read_as_their_json_does():
    raw = gemini("gemini-3-flash-preview", grounding=QUERIES, trafficType="ON_DEMAND_FLEX")
    response = genai.GenerateContentResponse.model_validate(raw)
    forms = (
        raw,
        response,
        response.model_dump(),
        {"usage_metadata": response.usage_metadata, "candidates": response.candidates},
    )

    read = [read_usage(None, each)[0] for each in forms]

    assert {(each.tier, each.platform, each.web_searches, each.lower_bound) for each in read} == {
        ("flex", "vertex", 3, None)
    }
    assert service_tier(genai.ServiceTier.UNSPECIFIED) is service_tier(genai.TrafficType.ON_DEMAND) is None


@pytest.mark.parametrize(
    "response", [None, {"model": "gpt-4o", "choices": []}, {"usage": None}, chat(sent=0, output=0)]
)
@pytest.mark.parametrize("api", [None, "openai"])
def test_a_response_without_usage_makes_the_report_incomplete_and_names_the_cure(store, emit, api, response):
    emit("s", *read_usage(api, response, model="gpt-4o"))

    (usage,) = store.session("s").events(last=1)
    assert (usage.cost_usd, usage.lower_bound, usage.note) == (None, True, UNREPORTED["note"])
    assert "include_usage" in usage.price_note
    assert "stream_usage" in usage.price_note
    assert not store.costs().complete


def test_a_response_that_broke_off_without_counts_says_so_instead(store, emit):
    emit("s", es.Usage(model="gpt-4o", lower_bound=True, note=BROKE_OFF))

    assert store.session("s").events(last=1)[0].price_note == "the response broke off before any usage was reported"
    assert not store.costs().complete


def test_what_is_no_usage_or_no_api_is_refused():
    with pytest.raises(es.InvalidEventError, match="API that eventsink knows"):
        read_usage(None, {"tokens": 5})
    with pytest.raises(es.InvalidArgumentError, match="openai-responses"):
        read_usage("opnai", chat())


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for inner in typing.get_args(annotation) for model in models_in(inner)]


def unclassified(model, known):
    for name, field in model.model_fields.items():
        if name not in known:
            yield f"{model.__name__}.{name}"
        elif known[name]:
            yield from (path for inner in models_in(field.annotation) for path in unclassified(inner, known[name]))


@pytest.mark.parametrize(
    ("api", "model"),
    [
        ("anthropic", anthropic.types.Usage),
        ("anthropic", anthropic.types.MessageDeltaUsage),
        ("anthropic", anthropic.types.beta.BetaUsage),
        ("anthropic", anthropic.types.beta.BetaMessageDeltaUsage),
        ("openai", openai.types.CompletionUsage),
        ("openai-responses", openai.types.responses.ResponseUsage),
        ("gemini", genai.GenerateContentResponseUsageMetadata),
        ("gemini", genai.UsageMetadata),
    ],
)
def test_every_field_of_the_installed_sdks_usage_is_classified(api, model):
    class Newer(model):
        novel_tokens: int = 0

    assert list(unclassified(Newer, provider_usage.FORMS[api].known)) == ["Newer.novel_tokens"]


def kinds_in(union):
    return {kind for model in models_in(union) for kind in typing.get_args(model.model_fields["type"].annotation)}


def test_every_kind_of_iteration_call_and_tool_usage_in_the_installed_sdks_is_classified():
    calls = {kind for kind in kinds_in(openai.types.responses.ResponseOutputItem) if kind.endswith("_call")}
    with_fees = {"web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call", "shell_call"}

    assert kinds_in(anthropic.types.beta.BetaIterationsUsage) == set(anthropic_reader.ITERATION_TYPES)
    assert calls - openai_reader.FREE_CALLS == with_fees
    assert not list(unclassified(openai.types.responses.response.ToolUsage, openai_reader.TOOL_USAGE))
