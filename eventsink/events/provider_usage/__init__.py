"""This package has one reader for each API's way of reporting usage. Each returns the fields of `Usage` events."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from eventsink.errors import InvalidArgumentError, InvalidEventError
from eventsink.events.provider_usage import anthropic, bedrock, gemini, openai
from eventsink.events.provider_usage.common import Form, get, plain
from eventsink.events.values import Json

FORMS = {
    "anthropic": anthropic.MESSAGES,
    "openai": openai.CHAT,
    "openai-responses": openai.RESPONSES,
    "deepseek": openai.DEEPSEEK,
    "gemini": gemini.GENERATE_CONTENT,
    "bedrock": bedrock.CONVERSE,
}

_ONLY_IN_A_RESPONSE = frozenset(
    {"usage", "model", "choices", "content", "output"}
    | {"usageMetadata", "usage_metadata", "candidates", "modelVersion", "model_version"}
)


def read(api: str, response: Any, asked: Json) -> list[Json]:
    """Return the fields of each billed part of a response, its own first. `asked` has the caller's own fields."""
    form = form_named(api)
    body, usage = _split(plain(response), form)
    if problem := _mismatch(usage, form):
        raise InvalidEventError(
            f"This is not usage for Usage.{form.constructor}: {problem}. Pass the response or its usage to the "
            "constructor of the API that returned it."
        )
    identity = {"provider": form.provider, **identity_of(body), "native": dict(usage)}
    identity["native_format"] = form.native_format
    return [identity | part for part in form.read(body, identity["native"], asked)]


def form_named(api: str) -> Form:
    if api not in FORMS:
        raise InvalidArgumentError(
            f"{api!r} is not an API whose usage eventsink reads. Use one of: {', '.join(FORMS)}."
        )
    return FORMS[api]


def api_of(response: Any) -> str:
    """Return the API whose form a response or a usage has."""
    usage = plain(_usage_in(response) or response)
    names = {name for name, value in usage.items() if value is not None} if isinstance(usage, Mapping) else set()
    if names & {"promptTokenCount", "prompt_token_count"}:
        return "gemini"
    if "inputTokens" in names:
        return "bedrock"
    if "input_tokens" in names:
        if "input_tokens_details" in names:
            return "openai-responses"
        is_anthropic = names & {"cache_read_input_tokens", "cache_creation_input_tokens", "iterations"}
        return "openai-responses" if get(response, "output") is not None and not is_anthropic else "anthropic"
    if "prompt_tokens" in names:
        return "deepseek" if "prompt_cache_hit_tokens" in names else "openai"
    raise InvalidEventError("This is not the usage of an API that eventsink knows. Build the Usage from its counts.")


def lacks_usage(response: Any) -> bool:
    """Return whether a response came without any usage."""
    if not response or not isinstance(response, Mapping) or _usage_in(response):
        return not response
    has_counts = any(get(response, form.input_field) is not None for form in FORMS.values())
    return not has_counts and not _ONLY_IN_A_RESPONSE.isdisjoint(response)


def identity_of(body: Any) -> Json:
    """Return the model and the id that a response gives itself."""
    return {
        "model": get(body, "model") or get(body, "modelVersion"),
        "request_id": get(body, "id") or get(body, "responseId") or get(body, "ResponseMetadata", "RequestId"),
    }


def _usage_in(response: Any) -> Any:
    return get(response, "usage") or get(response, "usageMetadata")


def _split(given: Any, form: Form) -> tuple[Json, Any]:
    """Return the response, which is empty if only the usage was given, and the usage."""
    inner = get(given, form.envelope)
    return ({}, given) if inner is None else (given, plain(inner))


def _mismatch(usage: Any, form: Form) -> str | None:
    if get(usage, form.input_field) is None:
        return f"it has no {form.input_field}"
    # These two APIs name their input alike, but only OpenAI's includes the cache.
    if get(usage, "input_tokens_details") is not None:
        return "it has input_tokens_details" if form is anthropic.MESSAGES else None
    if form is openai.RESPONSES and get(usage, "cache_read_input_tokens") is not None:
        return "it has cache_read_input_tokens"
    return None
