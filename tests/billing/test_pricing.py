import decimal
import random
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data import providers
from helpers import meta_file
from openai.types.chat import ChatCompletion

import eventsink as es
from eventsink.events.codec import to_draft
from eventsink.events.usage import COUNTS

WHEN = datetime(2026, 12, 1, 12, tzinfo=UTC)


@pytest.fixture
def priced(store, emit):
    def price(**fields):
        emit("s", es.Usage(**{"ts": WHEN} | fields))
        return store.session("s").events(last=1)[0]

    return price


@pytest.fixture
def prices(root):
    root.mkdir()
    return root / "prices.toml"


def counts(usage):
    return {name: getattr(usage, name) for name in COUNTS if getattr(usage, name)}


def test_list_prices_equal_genai_prices_for_every_model(store):
    rng, compared = random.Random(0), 0
    for provider, model in [(each, model) for each in providers for model in each.models]:
        fresh, read, written, hour = (rng.choice([0, 700, 150_000]) for _ in range(4))
        if "cache_write_1h_mtok" not in vars(model.get_prices(WHEN)):
            hour = 0  # the table would price these as a short-lived cache
        usage = es.Usage(
            model=model.id, provider=provider.id, ts=WHEN, input_tokens=fresh, cache_read_tokens=read,
            cache_write_tokens=written, cache_write_1h_tokens=hour, output_tokens=900, reasoning_tokens=300,
        )  # fmt: skip
        if "cost_usd" in (ours := store.internals.prices.price(to_draft(usage).fields)):
            inclusive = genai_prices.Usage(
                input_tokens=usage.prompt_tokens, cache_read_tokens=read, cache_write_tokens=written + hour,
                cache_write_1h_tokens=hour, output_tokens=900, output_reasoning_tokens=300,
            )  # fmt: skip
            theirs = genai_prices.calc_price(inclusive, model.id, provider_id=provider.id, genai_request_timestamp=WHEN)
            assert Decimal(ours["cost_usd"]) == theirs.total_price, model.id
            compared += 1
    assert compared > 2000


@pytest.mark.parametrize(
    ("fields", "dollars"),
    [
        (
            {"model": "claude-sonnet-4-6", "input_tokens": 5000, "cache_read_tokens": 5000, "output_tokens": 200},
            "0.0195",
        ),
        ({"model": "claude-sonnet-4-6", "cache_write_tokens": 1000, "cache_write_1h_tokens": 1000}, "0.00975"),
        ({"model": "claude-sonnet-4-5", "input_tokens": 200_000, "output_tokens": 1000}, "0.615"),
        ({"model": "claude-sonnet-4-5", "input_tokens": 200_001, "output_tokens": 1000}, "1.222506"),
        ({"model": "claude-sonnet-4-6", "web_searches": 3}, "0.03"),
        ({"model": "claude-sonnet-4-6", "input_tokens": 1000, "tier": "batch"}, "0.0015"),
        ({"model": "claude-opus-4-8", "input_tokens": 1000, "tier": "fast"}, "0.01"),
        ({"model": "claude-opus-4-6", "input_tokens": 1000, "region": "us"}, "0.0055"),
        ({"model": "gpt-5.5", "input_tokens": 1000, "tier": "priority"}, "0.0125"),
        ({"model": "gpt-4o", "output_tokens": 1000, "reasoning_tokens": 900}, "0.01"),
        ({"model": "anthropic/claude-sonnet-4-6", "input_tokens": 1000}, "0.003"),
    ],
)
def test_known_prices(priced, fields, dollars):
    usage = priced(**fields)

    assert (usage.cost_usd, usage.priced_by) == (Decimal(dollars), f"genai-prices {genai_prices.__version__}")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "model is not known"),
        ({"model": "my-own-model"}, "neither prices.toml nor"),
        ({"model": "gpt-4o", "provider": "my-gateway"}, "neither prices.toml nor"),
        ({"model": "gpt-4o", "tier": "priorty"}, "tier"),
        ({"model": "gpt-5.5", "tier": "priority", "ts": "2026-10-11T00:00:00Z"}, "tier on this date"),
        ({"model": "gpt-4o", "region": "mars"}, "region"),
    ],
)
def test_an_unknown_price_is_unknown_not_zero_or_standard(priced, store, fields, reason):
    usage = priced(input_tokens=10, **fields)

    assert usage.cost_usd is None
    assert reason in usage.price_note
    assert (store.costs().total.unpriced_requests, store.costs().total.input_tokens) == (1, 10)
    assert not store.costs().complete


def test_reported_beats_the_price_file_which_beats_the_list_and_all_stay_frozen(priced, prices, store):
    listed = priced(model="gpt-4o", input_tokens=1000)
    prices.write_text('[models."gpt-4o"]\ninput = 0.1\n')
    own, reported = priced(model="gpt-4o", input_tokens=1000), priced(model="gpt-4o", input_tokens=1000, cost_usd=0.3)

    assert (own.cost_usd, own.priced_by, own.rates) == (Decimal("0.0001"), "prices.toml", {"input": "0.1"})
    assert (reported.cost_usd, reported.priced_by) == (Decimal("0.3"), "reported")
    assert store.session("s").meta.cost.cost_usd == listed.cost_usd + Decimal("0.3001")
    assert "no cache_read rate" in priced(model="gpt-4o", cache_read_tokens=1).price_note


@pytest.mark.parametrize(
    ("fields", "rate"),
    [
        ({"model": "own-b"}, 1),
        ({"model": "OWN-A"}, 3),
        ({"model": "own-a", "ts": "2026-05-31T23:59:59Z"}, 2),
        ({"model": "own-a", "input_tokens": 1001}, 4),
        ({"model": "own-a", "tier": "batch"}, 5),
        ({"model": "own-a", "provider": "azure"}, 6),
    ],
)
def test_the_closest_entry_of_the_price_file_wins(priced, prices, fields, rate):
    entries = [
        "",
        "since = 2026-06-01",
        "since = 2026-06-01\nabove_prompt_tokens = 1000",
        'tier = "batch"',
        'provider = "azure"',
    ]
    text = '[models."own-*"]\ninput = 1\n'
    text += "".join(f"[[models.own-a]]\n{entry}\ninput = {number}\n" for number, entry in enumerate(entries, 2))
    prices.write_text(text, encoding="utf-8-sig", newline="\r\n")

    assert priced(**{"input_tokens": 1000} | fields).rates == {"input": str(rate)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.m]\ninptu = 1", "unknown key models.m.inptu"),
        ("[models.m]\ninput = -1", "models.m.input"),
        ("a b", "line 1"),
    ],
)
def test_a_bad_price_file_is_named_and_costs_no_event(priced, prices, store, caplog, text, cause):
    prices.write_text(text)

    assert priced(model="gpt-4o", input_tokens=1).price_note == "prices.toml could not be used"
    assert cause in caplog.text
    with pytest.raises(es.PriceFileError, match=cause):
        store.internals.prices.check()


def test_totals_are_exact_whatever_the_hosts_decimal_context(store, sink):
    with decimal.localcontext(prec=2):
        for _ in range(1001):
            sink.bus.emit("s", es.Usage(model="gpt-4o-mini", input_tokens=1), es.Usage(model="m", cost_usd="0.1"))
        sink.flush()

    assert meta_file(store)["cost"]["cost_usd"] == "100.10015015"
    assert meta_file(store)["cost_by_model"]["gpt-4o-mini"]["cost_usd"] == "0.00015015"


def test_a_correction_keeps_the_responses_time_and_a_plain_sum_right(priced, store, emit):
    usage = priced(model="gpt-4o", output_tokens=5, tags={"team": "a"})
    emit("s", es.UsageCorrection(usage_uuid=usage.uuid, output_tokens=995), es.ContextSet(ranges=[]))

    (row,) = store.costs("day,model,tag:team").rows
    assert row.keys == {"day": "2026-12-01", "model": "gpt-4o", "tag:team": "a"}
    assert row.cost == es.CostTotals(requests=1, output_tokens=1000, cost_usd=Decimal("0.01"))
    reported = priced(model="m", cost_usd="1")
    with pytest.raises(es.InvalidEventError, match="Give its cost_usd"):
        emit("s", es.UsageCorrection(usage_uuid=reported.uuid, output_tokens=1))


def test_inherited_usage_adds_nothing(priced, store):
    priced(model="gpt-4o", input_tokens=5, cost_usd="1", inherited=True)

    assert store.session("s").meta.cost == store.costs().total == es.CostTotals()


def test_responses_are_grouped_and_filtered_by_their_own_time_and_tags(store, emit):
    emit("a", es.SessionStarted(tags={"customer": "acme"}))
    emit("a", es.Usage(model="m", cost_usd=1, ts="2026-03-31T22:30:00Z"))
    emit("a", es.Usage(model="m", cost_usd=2, ts="2026-03-31T21:30:00Z", tags={"customer": "other"}))
    emit("b", es.Usage(model="n", cost_usd=4, ts="2026-04-02T00:00:00Z", agent="scout"))

    def rows(by, **filters):
        return [(*row.keys.values(), row.cost.cost_usd) for row in store.costs(by, **filters).rows]

    assert rows("month") == [("2026-03", 3), ("2026-04", 4)]
    assert rows("day", tz="Europe/Paris", until="2026-04-01") == [("2026-03-31", 2), ("2026-04-01", 1)]
    assert rows(["week", "agent"]) == [("2026-W14", "scout", 4), ("2026-W14", None, 3)]
    assert rows("tag:customer") == [("acme", 1), ("other", 2), (None, 4)]
    assert rows("session", tags={"customer": "acme"}) == [("a", 1)]
    assert rows("model", since="2026-04-02") == rows("model", sessions=["b", "b"]) == [("n", 4)]


def test_anthropic_usage():
    split = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200}
    advisor = {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 7, "output_tokens": 8}
    raw = {
        "input_tokens": 10, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 300,
        "cache_creation": split, "output_tokens": 50,
        "server_tool_use": {"web_search_requests": 2}, "service_tier": "standard", "speed": "fast",
        "inference_geo": "not_available", "iterations": [{"type": "message", "input_tokens": 10}, advisor],
    }  # fmt: skip
    usage = es.Usage.from_anthropic({"id": "msg_1", "model": "claude-opus-4-8", "usage": raw})

    assert [getattr(usage, name) for name in COUNTS] == [10, 1000, 100, 200, 50, 0, 2]
    assert (usage.model, usage.request_id, usage.tier, usage.region) == ("claude-opus-4-8", "msg_1", "fast", None)
    assert usage.native == raw
    assert [(each.model, counts(each)) for each in es.Usage.from_anthropic_advisors(raw)] == [
        ("claude-opus-4-6", {"input_tokens": 7, "output_tokens": 8})
    ]
    assert "assumed" in es.Usage.from_anthropic({"input_tokens": 1, "cache_creation_input_tokens": 5}).note


CACHED = {"input_tokens": 200, "cache_read_tokens": 800, "output_tokens": 50, "reasoning_tokens": 20}
CHAT = {
    "prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050,
    "prompt_tokens_details": {"cached_tokens": 800}, "completion_tokens_details": {"reasoning_tokens": 20},
}  # fmt: skip
RESPONSES = {
    "input_tokens": 1100, "input_tokens_details": {"cached_tokens": 800, "cache_write_tokens": 100},
    "output_tokens": 50, "output_tokens_details": {"reasoning_tokens": 20},
}  # fmt: skip
SEARCHES = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")]
BEDROCK = {"inputTokens": 200, "cacheReadInputTokens": 800, "cacheWriteInputTokens": 30, "outputTokens": 50}


@pytest.mark.parametrize(
    ("api", "response", "expected"),
    [
        ("openai_chat", CHAT, CACHED),
        ("openai_chat", ChatCompletion.construct(model="m", usage=CHAT), CACHED),
        ("openai_chat", CHAT | {"completion_tokens": 30}, CACHED),
        ("openai_chat", {"prompt_tokens": 3, "prompt_tokens_details": None}, {"input_tokens": 3}),
        (
            "openai_responses",
            {"usage": RESPONSES, "output": SEARCHES},
            CACHED | {"cache_write_tokens": 100, "web_searches": 1},
        ),
        ("deepseek", CHAT | {"prompt_tokens_details": None, "prompt_cache_hit_tokens": 800}, CACHED),
        (
            "gemini",
            {"usageMetadata": {"promptTokenCount": 950, "cachedContentTokenCount": 800, "toolUsePromptTokenCount": 50,
                               "candidatesTokenCount": 30, "thoughtsTokenCount": 20}},
            CACHED,
        ),
        ("gemini", {"prompt_token_count": 9, "thoughts_token_count": None}, {"input_tokens": 9}),
        (
            "bedrock",
            {"usage": BEDROCK | {"totalTokens": 1080, "cacheDetails": [{"ttl": "1h", "inputTokens": 30}]}},
            {"input_tokens": 200, "cache_read_tokens": 800, "cache_write_1h_tokens": 30, "output_tokens": 50},
        ),
        (
            "bedrock",
            BEDROCK | {"inputTokens": 1030, "totalTokens": 1080},
            {"input_tokens": 200, "cache_read_tokens": 800, "cache_write_tokens": 30, "output_tokens": 50},
        ),
    ],
)  # fmt: skip
def test_each_providers_counts_become_disjoint(api, response, expected):
    assert counts(getattr(es.Usage, f"from_{api}")(response)) == expected


@pytest.mark.parametrize(
    ("api", "response"),
    [
        ("anthropic", RESPONSES),
        ("anthropic", CHAT),
        ("openai_responses", {"input_tokens": 1, "cache_read_input_tokens": 0}),
        ("gemini", None),
    ],
)
def test_another_apis_usage_is_refused(api, response):
    with pytest.raises(es.InvalidEventError, match=f"from_{api}"):
        getattr(es.Usage, f"from_{api}")(response)
