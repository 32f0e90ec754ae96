"""These events record what a model response used, and correct that record."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from eventsink.events import provider_usage
from eventsink.events.base import Count, Event, Model, Name, Tags, now
from eventsink.events.values import Json

COUNTS = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "output_tokens",
    "reasoning_tokens",
    "web_searches",
)

Dollars = Annotated[Decimal, Field(allow_inf_nan=False, max_digits=60, decimal_places=45)]
Difference = Annotated[int, Field(gt=-(2**53), lt=2**53)]
TokenCounts = dict[
    Literal["input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens", "output_tokens"], Count
]


class Usage(Event):
    """A usage records the tokens and the cost of one model response.

    Its counts do not overlap, except that reasoning is part of output. Providers count in other ways, so build it
    from their figures with a `from_` constructor.

    Attributes:
        model: The model that answered. By default it is the session's model.
        provider: The provider that served it, such as `anthropic` or `openai`.
        request_id: The provider's id of the response.
        request_uuid: The uuid of the `ModelRequest` that it answers.
        message_uuid: The uuid of the message that the response became.
        tier: The service tier: `batch`, `flex`, `priority` or `fast`. None is the standard tier.
        region: The region that inference was pinned to, if that changes its price.
        platform: `vertex` if Vertex AI served it, whose prices can differ from the Gemini API's.
        tags: Tags that override the session's for this response.
        input_tokens: The input that was neither read from a cache nor written to one.
        cache_read_tokens: The input that was read from a cache.
        cache_write_tokens: The input that was written to a cache for the default time, which is five minutes at
            Anthropic.
        cache_write_1h_tokens: The input that was written to a cache for longer: an hour at Anthropic, and twelve at
            OpenAI.
        output_tokens: All the output, including reasoning.
        reasoning_tokens: The part of `output_tokens` that was spent on reasoning.
        web_searches: The number of web searches that the provider ran.
        compactions: The part of the token counts that each compaction by the server used. A compaction has a prompt of
            its own, so it is priced for its own length.
        is_sum: Whether the counts are those of several responses, whose prompts' lengths are not known. They are priced
            at the rates for short prompts.
        lower_bound: Whether the true cost may be higher. `note` says why.
        cost_usd: The cost in dollars. By default the writer prices the counts. In a stored record, None means unknown,
            never free.
        fallback_usd: The program's own figure for the cost, which is used only if there is no price for the response.
        priced_by: Where the cost came from: `reported`, `prices.toml`, `genai-prices` with its version, or `program`.
        priced_as: The provider and model whose list prices were applied, if the response spells them otherwise.
        rates: The rates that were applied, in the units of `prices.toml`.
        note: What was assumed in counting.
        price_note: Why there is no price.
    """

    type: Literal["usage"] = "usage"
    model: str | None = None
    provider: str | None = None
    request_id: str | None = None
    request_uuid: Name | None = None
    message_uuid: Name | None = None
    tier: str | None = None
    region: str | None = None
    platform: str | None = None
    tags: Tags | None = None
    input_tokens: Count = 0
    cache_read_tokens: Count = 0
    cache_write_tokens: Count = 0
    cache_write_1h_tokens: Count = 0
    output_tokens: Count = 0
    reasoning_tokens: Count = 0
    web_searches: Count = 0
    compactions: list[TokenCounts] | None = None
    is_sum: bool | None = None
    lower_bound: bool | None = None
    cost_usd: Annotated[Dollars, Field(ge=0)] | None = None
    fallback_usd: Annotated[Dollars, Field(ge=0)] | None = None
    priced_by: str | None = None
    priced_as: str | None = None
    rates: dict[str, str] | None = None
    note: str | None = None
    price_note: str | None = None

    @model_validator(mode="after")
    def _reasoning_is_part_of_output(self) -> Self:
        if self.reasoning_tokens > self.output_tokens:
            raise ValueError("reasoning_tokens is part of output_tokens, so it cannot be larger")
        return self

    @property
    def prompt_tokens(self) -> int:
        """This is the count of all input tokens, cached or not."""
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens + self.cache_write_1h_tokens

    @classmethod
    def from_anthropic(cls, response: Any, **fields: Any) -> Self:
        """Build a usage from Anthropic's Messages API. Other models' work is extra: see `from_anthropic_advisors`.

        Args:
            response: The whole response or only its `usage`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        return cls(**_own_part("anthropic", response, fields))

    @classmethod
    def from_anthropic_advisors(cls, response: Any, **fields: Any) -> list[Self]:
        """Build a usage for each advisor call and each declined attempt in a response of Anthropic's Messages API.

        These are billed on top of the response, under their own models.

        Args:
            response: The whole response or only its `usage`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        _, *others = provider_usage.read("anthropic", response, fields)
        return [cls(**{name: each[name] for name in each.keys() - {"part"}} | fields) for each in others]

    @classmethod
    def from_openai_chat(cls, response: Any, **fields: Any) -> Self:
        """Build a usage from OpenAI's Chat Completions API. For a compatible server, pass `provider=`.

        Args:
            response: The whole response or only its `usage`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        return cls(**_own_part("openai", response, fields))

    @classmethod
    def from_openai_responses(cls, response: Any, **fields: Any) -> Self:
        """Build a usage from OpenAI's Responses API. Only a whole response shows its web searches.

        Args:
            response: The whole response or only its `usage`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        return cls(**_own_part("openai-responses", response, fields))

    @classmethod
    def from_gemini(cls, response: Any, **fields: Any) -> Self:
        """Build a usage from the Gemini API. Thoughts count as output, and tool-use prompts as input.

        Args:
            response: The whole response or only its `usageMetadata`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        return cls(**_own_part("gemini", response, fields))

    @classmethod
    def from_deepseek(cls, response: Any, **fields: Any) -> Self:
        """Build a usage from DeepSeek's chat API.

        Args:
            response: The whole response or only its `usage`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        return cls(**_own_part("deepseek", response, fields))

    @classmethod
    def from_bedrock(cls, response: Any, **fields: Any) -> Self:
        """Build a usage from Amazon Bedrock's Converse API. Its responses name no model, so pass `model=`.

        Args:
            response: The whole response or only its `usage`, as a mapping or an SDK object.
            **fields: Any fields of `Usage`. They override what the response says.
        """
        return cls(**_own_part("bedrock", response, fields))


def _own_part(api: str, response: Any, fields: Json) -> Json:
    return provider_usage.read(api, response, fields)[0] | fields


class UsageCorrection(Event):
    """A usage correction is a signed difference to an earlier `Usage`, so that a plain sum of both is right.

    The writer gives it the time of that usage, and by default its model, provider, agent and tags too.

    Attributes:
        usage_uuid: The uuid of the usage that it corrects, which must be stored already.
        made_at: When the correction was made; now by default.
        reason: Why it was made.
        model: The model that the difference counts towards.
        provider: That model's provider.
        tags: The tags that the difference counts towards.
        requests: The change in the number of responses. -1 voids the response.
        unpriced_requests: The change in the number of responses without a price. -1 goes with giving it one.
        lower_bound_requests: The change in the number of responses that may have cost more.
        input_tokens: The change in uncached input.
        cache_read_tokens: The change in input read from a cache.
        cache_write_tokens: The change in input cached for the default time.
        cache_write_1h_tokens: The change in input cached for an hour.
        output_tokens: The change in output.
        reasoning_tokens: The change in the reasoning part of the output.
        web_searches: The change in the number of web searches.
        cost_usd: The change in dollars. By default the writer prices the counts at the response's own rates.
        priced_by: Where the new price came from.
        priced_as: The provider and model whose list prices were applied, if the response spells them otherwise.
        rates: The rates that apply from now on.
        price_note: Why the response has no price, or only part of one, from now on.
        tier: The response's service tier, if it was recorded wrongly.
        region: Its region, if that was recorded wrongly.
        platform: Its platform, if that was recorded wrongly.
        compactions: The part of its counts that compactions used, if that was recorded wrongly.
        is_sum: Whether its counts have become those of several responses.
    """

    type: Literal["usage_correction"] = "usage_correction"
    usage_uuid: Name
    made_at: AwareDatetime = Field(default_factory=now)
    reason: str | None = None
    model: str | None = None
    provider: str | None = None
    tags: Tags | None = None
    requests: Difference = 0
    unpriced_requests: Difference = 0
    lower_bound_requests: Difference = 0
    input_tokens: Difference = 0
    cache_read_tokens: Difference = 0
    cache_write_tokens: Difference = 0
    cache_write_1h_tokens: Difference = 0
    output_tokens: Difference = 0
    reasoning_tokens: Difference = 0
    web_searches: Difference = 0
    cost_usd: Dollars | None = None
    priced_by: str | None = None
    priced_as: str | None = None
    rates: dict[str, str] | None = None
    price_note: str | None = None
    tier: str | None = None
    region: str | None = None
    platform: str | None = None
    compactions: list[TokenCounts] | None = None
    is_sum: bool | None = None


class ModelTotal(Model):
    """A model total is one model's share of a `RunningTotal`.

    Attributes:
        input_tokens: The input that was neither read from a cache nor written to one.
        cache_read_tokens: The input that was read from a cache.
        cache_write_tokens: The input that was written to a cache, for any length of time.
        output_tokens: All the output.
        web_searches: The number of web searches.
        cost_usd: The cost in dollars, if the agent reports one.
    """

    input_tokens: Count = 0
    cache_read_tokens: Count = 0
    cache_write_tokens: Count = 0
    output_tokens: Count = 0
    web_searches: Count = 0
    cost_usd: Dollars | None = None


class RunningTotal(Event):
    """A running total is the agent's own count of all that it has spent so far.

    It adds to no total. Reports compare it with the recorded usage, to show spend that is missing there.

    Attributes:
        by_model: The totals, by the name of the model.
        knows_prices: Whether the agent had a price for every model, and guessed none. An import or a repricing then
            shares its dollars among the responses that have no other price.
    """

    type: Literal["running_total"] = "running_total"
    by_model: dict[str, ModelTotal]
    knows_prices: bool | None = None
