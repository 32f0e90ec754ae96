"""What a model response used, and corrections to it."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from eventsink.events import provider_usage
from eventsink.events.base import Count, Event, Model, Name, Tags, now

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


class Usage(Event):
    """One model response. The counts do not overlap, except that reasoning is part of output.

    Providers count differently: build this from their figures with the `from_` constructors. Each takes a whole
    response or only its usage, as a mapping or an SDK object, and any other field by keyword.
    """

    type: Literal["usage"] = "usage"
    model: str | None = Field(default=None, description="The session's model when left out.")
    provider: str | None = None
    request_id: str | None = None
    message_uuid: Name | None = None
    tier: str | None = Field(
        default=None, description="`batch`, `flex`, `priority` or `fast`; none is the standard tier."
    )
    region: str | None = Field(default=None, description="Where inference was pinned, if that changes its price.")
    tags: Tags | None = Field(default=None, description="Override the session's tags for this response.")
    input_tokens: Count = Field(default=0, description="Input that was neither read from nor written to a cache.")
    cache_read_tokens: Count = 0
    cache_write_tokens: Count = Field(
        default=0, description="Written at the default lifetime (five minutes at Anthropic)."
    )
    cache_write_1h_tokens: Count = 0
    output_tokens: Count = 0
    reasoning_tokens: Count = Field(default=0, description="The part of `output_tokens` spent on reasoning.")
    web_searches: Count = 0
    lower_bound: bool | None = Field(default=None, description="The true cost may be higher; `note` says why.")
    cost_usd: Annotated[Dollars, Field(ge=0)] | None = Field(default=None, description="None is unknown, never free.")
    priced_by: str | None = Field(
        default=None, description="`reported`, `prices.toml` or `genai-prices` with its version."
    )
    rates: dict[str, str] | None = Field(default=None, description="The rates applied, in the units of `prices.toml`.")
    note: str | None = Field(default=None, description="What was assumed in counting.")
    price_note: str | None = Field(default=None, description="Why there is no price.")

    @model_validator(mode="after")
    def _reasoning_is_part_of_output(self) -> Self:
        if self.reasoning_tokens > self.output_tokens:
            raise ValueError("reasoning_tokens is part of output_tokens, so it cannot be larger")
        return self

    @property
    def prompt_tokens(self) -> int:
        """All input, cached or not."""
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens + self.cache_write_1h_tokens

    @classmethod
    def from_anthropic(cls, response: Any, **fields: Any) -> Self:
        return cls(**provider_usage.anthropic(response) | fields)

    @classmethod
    def from_anthropic_advisors(cls, response: Any, **fields: Any) -> list[Self]:
        """The advisor calls inside a response. They are billed on top of it, under their own models."""
        return [cls(**advisor | fields) for advisor in provider_usage.anthropic_advisors(response)]

    @classmethod
    def from_openai_chat(cls, response: Any, **fields: Any) -> Self:
        return cls(**provider_usage.openai_chat(response) | fields)

    @classmethod
    def from_openai_responses(cls, response: Any, **fields: Any) -> Self:
        return cls(**provider_usage.openai_responses(response) | fields)

    @classmethod
    def from_gemini(cls, response: Any, **fields: Any) -> Self:
        return cls(**provider_usage.gemini(response) | fields)

    @classmethod
    def from_deepseek(cls, response: Any, **fields: Any) -> Self:
        return cls(**provider_usage.deepseek(response) | fields)

    @classmethod
    def from_bedrock(cls, response: Any, **fields: Any) -> Self:
        """From the Converse API, whose responses do not name their model: pass `model=`."""
        return cls(**provider_usage.bedrock(response) | fields)


class UsageCorrection(Event):
    """A signed difference to an earlier `Usage`, so that a plain sum stays right.

    The writer gives it that response's time, model, provider, agent and tags.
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
    cost_usd: Dollars | None = Field(default=None, description="The counts at the response's own rates, when left out.")
    priced_by: str | None = None
    rates: dict[str, str] | None = None


class ModelTotal(Model):
    """One model's share of a `RunningTotal`. `cache_write_tokens` is of any lifetime."""

    input_tokens: Count = 0
    cache_read_tokens: Count = 0
    cache_write_tokens: Count = 0
    output_tokens: Count = 0
    web_searches: Count = 0
    cost_usd: Dollars | None = None


class RunningTotal(Event):
    """The agent's own count of all that it has spent so far. It adds nothing; reports check the usage against it."""

    type: Literal["running_total"] = "running_total"
    by_model: dict[str, ModelTotal]
