import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from genai_prices.data import providers
from opentelemetry.sdk.trace import ReadableSpan

import eventsink as es
from eventsink.billing.list_prices import REROUTED_OUTSIDE_VERTEX
from eventsink.events.codec import to_draft
from eventsink.events.usage_reading import BROKE_OFF, UNREPORTED
from eventsink.runtimes.opentelemetry.usage import read as read_span

WHEN = datetime(2026, 12, 1, 12, tzinfo=UTC)
ON_BEDROCK = "anthropic.claude-sonnet-4-5-20250929-v1:0"


@pytest.fixture
def price(store):
    def fields(model, provider=None, **more):
        usage = es.Usage(model=model, provider=provider, **{"ts": WHEN, "input_tokens": 1000} | more)
        return store.internals.prices.quote(to_draft(usage).fields)

    return fields


@pytest.fixture
def prices(root):
    root.mkdir()
    return root / "prices.toml"


@pytest.mark.parametrize(
    ("model", "provider", "rate"),
    [
        (f"us.{ON_BEDROCK}", None, "3.3"),
        (f"global.{ON_BEDROCK}", "anthropic", "3"),
        (ON_BEDROCK, "langchain", "3.3"),
        (f"bedrock/us-east-1/{ON_BEDROCK}", None, "3.3"),
        (f"litellm/bedrock/converse/{ON_BEDROCK}", "openai", "3.3"),
        (f"gateway/bedrock:{ON_BEDROCK}", None, "3.3"),
        (f"arn:aws:bedrock:us-east-1:1:inference-profile/us.{ON_BEDROCK}", "anthropic", "3.3"),
        ("us.amazon.nova-pro-v1:0", "strands-agents", "0.8"),
        ("claude-fable-5@default", "anthropic", "10"),
        ("claude-fable-5[1m]", "anthropic", "10"),
        ("projects/p/locations/global/publishers/anthropic/models/claude-fable-5", None, "10"),
        ("models/gemini-3-flash-preview", "google_genai", "0.5"),
        ("gemini-3-flash-preview", "gcp.gen_ai", "0.5"),
        ("gemini-3-flash-preview", "openai", "0.5"),
        ("azure/gpt-4o", "openai", "2.5"),
        ("gpt-4o", "azure_ai", "2.5"),
        ("azure/global/gpt-4o", None, "2.5"),
        ("anthropic/claude-sonnet-4.5", "openai", "3"),
        ("openrouter/openai/gpt-oss-120b", "openai", "0.1"),
        ("gpt-4o", "openrouter", "2.5"),
        ("litellm_proxy/openai/gpt-4o", None, "2.5"),
        ("openai:gpt-4o", "pydantic-ai", "2.5"),
        ("claude-sonnet-4-6", "openai-agents", "3"),
        ("gpt-5.5gpt-5.5", "openai", "5"),
    ],
)
def test_a_model_is_found_under_another_spelling_and_the_record_says_as_what(price, model, provider, rate):
    found = price(model, provider)

    assert found["rates"]["input"] == rate
    assert "/" in found["priced_as"]
    assert price(model, found["provider"])["cost_usd"] == found["cost_usd"]  # as `reprice` asks


@pytest.mark.parametrize(
    ("model", "provider", "why"),
    [
        ("gpt-4o", "my-gateway", "the provider is in neither"),
        ("ollama/gpt-4o", None, "the model is in neither"),
        ("deepseek-chat", "openai", "who serves"),
        ("deepseek/deepseek-chat", "openai", "who serves"),
        ("llama-3.3-70b-versatile", None, "who serves"),
        ("gpt-4o", "groq", "not from this provider"),
        ("anthropic/claude-sonnet-4.5:online", "openrouter", "not from this provider"),
        ("azure/eu/gpt-4o", None, "the model is in neither"),
        ("projects/p/locations/us-east5/publishers/anthropic/models/claude-fable-5", None, "region"),
        ("claude-next", "anthropic", "the model is in neither"),
        ("unknown", None, "the model is not known"),
        ("a/" * 50_000, None, "the model is in neither"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_another_sellers_price_is_never_applied(price, model, provider, why):
    assert why in price(model, provider)["price_note"]


@pytest.mark.parametrize(
    ("fields", "rate"),
    [
        ({}, "0.75"),
        ({"provider": "google"}, "0.75"),
        ({"provider": "gcp.vertex.agent"}, "0.75"),
        ({"provider": "google", "platform": "vertex"}, "1.25"),
        ({"provider": "google-vertex"}, "1.25"),
        ({"provider": "google-cloud"}, "1.25"),
        ({"provider": "gcp.vertex_ai", "tier": "batch"}, "0.625"),
        ({"model": "vertex_ai/gemini-2.5-pro"}, "1.25"),
    ],
)
def test_vertex_keeps_the_price_of_a_model_that_the_gemini_api_reroutes(price, fields, rate):
    assert price(**{"model": "gemini-2.5-pro"} | fields)["rates"]["input"] == rate


def test_a_span_from_vertex_says_so():
    attributes = {"gen_ai.provider.name": "gcp.vertex_ai", "gen_ai.usage.input_tokens": 1}

    usage = read_span(ReadableSpan("chat", attributes=attributes, end_time=1))

    assert (usage.provider, usage.platform) == ("google", "vertex")


def test_every_rerouting_that_the_table_says_spares_vertex_is_known():
    (google,) = (each for each in providers if each.id == "google")
    comments = {model.id: model.price_comments or "" for model in google.models}

    assert {name for name, text in comments.items() if "unaffected" in text} == set(REROUTED_OUTSIDE_VERTEX)


@pytest.mark.parametrize(
    ("text", "fields", "dollars"),
    [
        ('[models."gpt-4o"]\ncache_read = 0.1', {"cache_read_tokens": 1000}, "0.0026"),
        ('[models."gpt-4o"]\noutput = 1', {"output_tokens": 1000}, "0.0035"),
        ('[models."gpt-4o"]\nweb_search = 5\n[models."gpt-*"]\ninput = 1', {"web_searches": 1}, "0.006"),
        ('[models."gpt-4o"]\ninput = 1\n[models."*"]\nweb_search = 5', {"web_searches": 1}, "0.006"),
        ('[models."gpt-4o"]\ninput = 1\n[models."*"]\nrequest = 5', {}, "0.001"),
        ('[models."gpt-4o"]\nprovider = "AZURE"\ninput = 1', {"provider": "Azure"}, "0.001"),
        ('[models."gpt-4o "]\nprovider = " azure"\ninput = 1', {"provider": "Azure"}, "0.001"),
        ('[models."gpt-4o"]\ntier = "on_demand"\ninput = 1', {"tier": "on_demand"}, "0.001"),
    ],
)
def test_each_rate_comes_from_the_closest_place_that_has_it(price, prices, text, fields, dollars):
    prices.write_text(text)

    found = price("gpt-4o", **fields)

    assert (found["cost_usd"], found["priced_by"][:11]) == (dollars, "prices.toml")


UNPRICED = {
    "unlisted_model": ({"model": "claude-next"}, "pip install -U genai-prices"),
    "unlisted_provider": ({"model": "gpt-4o", "provider": "my-gateway"}, "provider="),
    "no_provider": ({"model": "llama-3.3-70b-versatile"}, "provider="),
    "not_from_provider": ({"model": "gpt-4o", "provider": "groq"}, "Upgrade"),
    "no_model": ({}, "Name the model"),
    "tier": ({"model": "gpt-4o", "tier": "scale"}, '[models."gpt-4o"] with tier = "scale"'),
    "region": ({"model": "gpt-4o", "region": "mars"}, 'region = "mars"'),
    "rate": ({"model": "gpt-5.3-codex", "web_searches": 1}, "Add web_search"),
    "no_usage": ({"model": "gpt-4o", "input_tokens": 0, **UNREPORTED}, "include_usage"),
    "broke_off": ({"model": "gpt-4o", "input_tokens": 0, "lower_bound": True, "note": BROKE_OFF}, "provider's own"),
}


def test_each_cause_has_its_own_advice_in_the_terminal_json_and_page(store, emit, cli, tmp_path):
    for cause, (fields, _) in UNPRICED.items():
        emit("s", *(es.Usage(**{"ts": WHEN, "input_tokens": 9, "tags": {"why": cause}} | fields) for _ in range(2)))
    es.export_cost_page(store, tmp_path / "page.html")

    listed = {each["cause"]: each for each in json.loads(cli("cost", "--json").stdout)["unpriced"]}
    shown, page = " ".join(cli("cost").stdout.split()), (tmp_path / "page.html").read_text()

    assert listed.keys() == UNPRICED.keys()
    for cause, (_, words) in UNPRICED.items():
        assert (listed[cause]["requests"], words in listed[cause]["advice"], words in shown) == (2, True, True)
        assert listed[cause]["reason"] in page
        assert [each.cause for each in store.costs(tags={"why": cause}).unpriced] == [cause]
    assert {gap.advice for gap in es.reprice(store).missing_prices} == {each["advice"] for each in listed.values()}


def test_following_the_advice_completes_the_report(store, emit, prices):
    emit("s", es.Usage(model='my "own"', tier="scale", input_tokens=1000), es.Usage(uuid="void", model="gone"))
    emit("s", es.UsageCorrection(usage_uuid="void", requests=-1, unpriced_requests=-1))
    (unpriced,) = store.costs().unpriced
    table = unpriced.advice.split(" under ")[1].split(", then")[0]
    prices.write_text(table.replace(" with ", "\n") + "\ninput = oops")
    assert [each.cause for each in store.costs().unpriced] == ["price_file"]

    prices.write_text(table.replace(" with ", "\n") + "\ninput = 10")
    es.reprice(store)

    assert (store.costs().total.cost_usd, store.costs().unpriced) == (Decimal("0.01"), [])


def test_a_request_whose_process_died_has_its_cause(store, emit):
    emit("s", es.ModelRequest(model="gpt-4o"))

    assert [(each.cause, each.reason) for each in store.costs().unpriced] == [
        ("broke_off", "the process ended before the response did")
    ]
