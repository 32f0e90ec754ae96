"""This module reads the user's own rates from `prices.toml`."""

from __future__ import annotations

import tomllib
from datetime import UTC, date
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from eventsink.billing.rates import UNITS, Rates, Request
from eventsink.errors import Location, PriceFileError
from eventsink.events.usage_reading import service_tier

Rate = Annotated[Decimal, Field(ge=0, max_digits=30, decimal_places=18)] | None

# Whoever has a rate of their own for input has other rates for the cache too, so those are not taken from elsewhere.
_GO_WITH = {"input": ("cache_read", "cache_write", "cache_write_1h", "request"), "output": ("reasoning", "request")}


class _PriceEntry(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, str_strip_whitespace=True)

    provider: str | None = None
    tier: str | None = None
    region: str | None = None
    since: date = date.min
    above_prompt_tokens: int = -1

    input: Rate = None
    cache_read: Rate = None
    cache_write: Rate = None
    cache_write_1h: Rate = None
    output: Rate = None
    reasoning: Rate = None
    web_search: Rate = None
    request: Rate = None

    def covers(self, request: Request) -> bool:
        return (
            (self.provider is None or self.provider.lower() == (request.provider and request.provider.lower()))
            and (service_tier(self.tier), self.region) == (request.tier, request.region)
            and self.since <= request.time.astimezone(UTC).date()
            and request.prompt_tokens > self.above_prompt_tokens
        )


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class PriceFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, str_strip_whitespace=True)

    models: dict[str, Annotated[list[_PriceEntry], BeforeValidator(_as_list)]] = Field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes, path: Location) -> PriceFile:
        try:
            return cls.model_validate(tomllib.loads(data.decode("utf-8-sig"), parse_float=Decimal))
        except ValidationError as error:
            cause = "; ".join(map(_describe, error.errors()))
        except UnicodeDecodeError:
            raise PriceFileError(f"Cannot use {path}: it is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            cause = str(error)
        raise PriceFileError(
            f'Cannot use {path}: {cause}. Give each model a table such as [models."gpt-4.1"], '
            f"with rates named {', '.join(UNITS)}."
        )

    def entries(self, request: Request) -> list[Rates]:
        """Return the rates of each entry that covers a request.

        The closest is first: by name (exact, then the longest pattern), provider, date and length.
        """
        model = request.model.lower()
        matches = [
            ((name.lower() == model, len(name), bool(entry.provider), entry.since, entry.above_prompt_tokens), entry)
            for name, entries in self.models.items()
            if name.lower() == model or fnmatchcase(model, name.lower())
            for entry in entries
            if entry.covers(request)
        ]
        matches.sort(key=lambda match: (match[0], not match[1].tier), reverse=True)
        return [{rate: value for rate in UNITS if (value := getattr(entry, rate)) is not None} for _, entry in matches]


def layered(closer: Rates, further: Rates) -> Rates:
    """Return the `closer` rates, with those of `further` that they lack and that cannot contradict them."""
    excluded = {rate for own, rates in _GO_WITH.items() if own in closer for rate in rates}
    return {rate: value for rate, value in further.items() if rate not in excluded} | dict(closer)


def _describe(problem: Any) -> str:
    place = ".".join(part for part in problem["loc"] if isinstance(part, str))
    return f"unknown key {place}" if problem["type"] == "extra_forbidden" else f"{place}: {problem['msg'].lower()}"
