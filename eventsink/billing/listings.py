"""This module finds a model in genai-prices, however a cloud, a gateway or a framework spells its name.

A host's own price is never replaced by another's. The one exception is a model whose weights are closed, when nothing
says who served it: everyone who sells it passes its maker's list price on.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from eventsink.billing import causes

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# These names stand where a provider's belongs, but say nothing of who bills.
_FRAMEWORK = re.compile(
    r"(litellm(proxy)?|anyllm|gateway|lang(chain|graph)|strands(agents)?|pydanticai|crewai|llamaindex|autogen|agno"
    r"|haystack|dspy|smolagents|semantickernel|(microsoft)?agentframework|(google)?adk|gcpvertexagent|openaiagents"
    r"|claude(code|agentsdk)|unknown)"
)
# A client of the first two APIs may be talking to any server, and OpenRouter passes prices on.
_CLIENTS = ("openai", "anthropic")
_PASS_PRICES_ON = (None, *_CLIENTS, "openrouter")
_CLOSED_MAKERS = ("anthropic", "openai", "google", "x-ai")
_CLOSED_NAME = re.compile(r"claude|gemini|grok|gpt-(?!oss)|\bo\d")
_OPEN_NAME = re.compile(r"gpt-oss|gemma")
_CLOUDS = {"bedrock": "aws", "vertex": "google", "gcp": "google", "azure": "azure"}

_ROUTE = re.compile(
    r"models|responses|chat|converse|converse_like|invoke|global(-standard)?|(us|eu|ap|ca|sa)-[a-z]+-\d"
)
_CONTEXT_SIZE = re.compile(r"\[\w+\]\Z")
_REPEATED = re.compile(r"(.{2,}?)\1+")
_BEDROCK_ARN = re.compile(r"arn:aws:bedrock:[^/]+/")
_BEDROCK_ID = re.compile(r"([a-z-]+\.)?[a-z][a-z0-9]+\.[a-z][^/]*")
_VERTEX_PATH = re.compile(r"(projects/[^/]+/locations/(?P<location>[^/]+)/)?publishers/[^/]+/models/")
_DEARER_OUTSIDE_GLOBAL = re.compile(r"claude|gemini-[4-9]")
_VERTEX = re.compile(r"vertex(?!.agent)|google.cloud|publishers/", re.IGNORECASE)
_MAX_NAME = 300


class Listing(NamedTuple):
    """A listing is a model's entry in genai-prices. It `is_respelt` if the table does not know the name as given."""

    provider: Provider
    model: ModelInfo
    is_respelt: bool


@lru_cache(maxsize=4096)
def find_listing(model: str, provider: str | None) -> Listing | str:
    """Return a model's listing, or else the cause of its having none."""
    if listing := _look_up(model, provider):
        return listing._replace(is_respelt=False)
    host = None
    if provider and not is_framework(provider) and (host := _provider_id(provider)) is None:
        return causes.UNLISTED_PROVIDER
    if len(model) > _MAX_NAME:
        return causes.UNLISTED_MODEL
    name = _CONTEXT_SIZE.sub("", model.lower().strip())
    repeated = _REPEATED.fullmatch(name)  # LangChain joins the names in a stream's chunks
    return _search(repeated[1] if repeated else name, host)


@lru_cache(maxsize=4096)
def names_vertex(model: str, provider: str | None) -> bool:
    return bool(_VERTEX.search(f"{provider} {model}"))


def _search(name: str, host: str | None) -> Listing | str:
    """Take prefixes off the name one by one, and follow those that say who served it."""
    is_host_doubtful = host in _CLIENTS
    while not (listing := _at_host(name, host, is_host_doubtful)):
        is_open = host is None or host in _CLIENTS
        prefix, rest = (*re.split(r"[/:]", name, maxsplit=1), "")[:2]
        if arn := _BEDROCK_ARN.match(name):
            host, name = "aws", name[arn.end() :]
        elif path := _VERTEX_PATH.match(name):
            host, name = "google", name[path.end() :]
            if path["location"] not in (None, "global") and _DEARER_OUTSIDE_GLOBAL.match(name):
                return causes.NO_REGION_PRICE
        elif is_open and _BEDROCK_ID.fullmatch(name) and _look_up(name, "aws"):
            host = "aws"
        elif rest and (is_framework(prefix) or _ROUTE.fullmatch(prefix)):
            name = rest
        elif rest and (named := _provider_id(prefix)):
            host, name = named if is_open else host, rest  # at another host, the prefix is the model's maker
        elif "@" in name[1:] and (is_open or host == "google"):  # only Vertex AI writes a version like this
            host, name = "google", name if host != "google" else name.rpartition("@")[0]
        else:
            return _from_maker(name, host) or _why_unlisted(name, host, is_host_doubtful)
    return listing


def _at_host(name: str, host: str | None, is_doubtful: bool) -> Listing | None:
    """Behind a client's name, `deepseek/` may be some host's way to name a maker, whose own price would be wrong."""
    listing = _look_up(name, host)
    if listing and is_doubtful:
        is_maker = listing.provider.model_match is not None or listing.provider.id == "zai"
        return listing if _is_closed(listing) or not is_maker else None
    return listing


def _from_maker(name: str, host: str | None) -> Listing | None:
    if host not in _PASS_PRICES_ON or re.search(r"[/:]", name):  # a variant such as `:online` has another price
        return None
    listing = _look_up(name, None)
    return listing if listing and _is_closed(listing) else None


def _is_closed(listing: Listing) -> bool:
    return listing.provider.id in _CLOSED_MAKERS and not _OPEN_NAME.search(listing.model.id)


def _why_unlisted(name: str, host: str | None, is_host_doubtful: bool) -> str:
    if not any(provider.find_model(name) for provider in _providers()):
        return causes.UNLISTED_MODEL
    if host is None or is_host_doubtful:
        return causes.UNLISTED_MODEL if _CLOSED_NAME.search(name) else causes.NO_PROVIDER
    return causes.NOT_FROM_PROVIDER


def _look_up(model: str, provider: str | None) -> Listing | None:
    import genai_prices  # slow to import

    if provider is None and "/" in model:
        provider = "litellm"  # genai-prices then reads the name as provider/model
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider)
    except LookupError:
        return None
    return Listing(found.provider, found.model, is_respelt=True)


def _providers() -> list[Provider]:
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def _provider_id(name: str) -> str | None:
    """Return the table's id for a provider, whose name may differ in case, punctuation or a final "ai"."""
    from genai_prices.data_snapshot import find_provider_by_id

    letters = _letters(name)
    if cloud := next((provider for word, provider in _CLOUDS.items() if word in letters), None):
        return cloud
    alike = (each for each in _providers() if _letters(each.id).removesuffix("ai") == letters.removesuffix("ai"))
    provider = find_provider_by_id(_providers(), name) or next(alike, None)
    return provider.id if provider else None


def is_framework(name: str) -> bool:
    return bool(_FRAMEWORK.fullmatch(_letters(name)))


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
