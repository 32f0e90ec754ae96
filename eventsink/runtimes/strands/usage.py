"""This module counts what a request used. Strands' model classes each report cached tokens in their own way."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from strands.models import Model
from strands.models._provider_name import _model_key

from eventsink.errors import InvalidEventError
from eventsink.events import Usage
from eventsink.events.usage_reading import NOT_RECORDED, read_usage, usage_from
from eventsink.events.values import Json

# By a class's name: the form of the provider's usage, and the provider unless Strands knows better.
_CLASSES = {
    "AnthropicModel": ("anthropic", "anthropic"),
    "GeminiModel": ("gemini", "google"),
    "OpenAIModel": ("openai", "openai"),
    "OpenAIResponsesModel": ("openai-responses", "openai"),
}
_UNSEEN_FEES = f"Strands {NOT_RECORDED} tools that the provider runs"


class ResponseMeter:
    """A response meter follows one response. It prefers the provider's own counts, since Strands drops some."""

    def __init__(self, model: Model) -> None:
        from eventsink.rerun.hosted import hosted_tools

        config = model.get_config()
        config = dict(config) if isinstance(config, dict) else {}
        self.settings: Json = {name: value for name, value in config.items() if name not in ("model_id", "params")}
        self.settings |= config.get("params") or {}
        tools = [
            each for name in ("tools", "anthropic_tools", "gemini_tools") for each in self.settings.get(name) or ()
        ]
        as_dicts = [each if isinstance(each, dict) else vars(each) for each in tools]
        self.hosted_tools = list(hosted_tools(self.settings | {"tools": as_dicts}))
        known = (_CLASSES[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in _CLASSES)
        (api, usual), (provider, self.model) = next(known, ("", None)), _model_key(model)
        self._api: str = api
        self.model_id = self.model  # as Strands names it
        self.provider = "aws" if provider == "bedrock" else provider or usual
        if provider == "litellm" and self.model:
            prefix, _, name = self.model.partition("/")
            self.provider, self.model = (prefix, name) if name else (None, prefix)
        self._raw: Any = None
        self._counts: Json = {}
        self.is_estimated = False

    def see_raw(self, event: Any) -> None:
        """Note an event of the provider's stream, before Strands converts it."""
        match event:
            case {"type": "message_start", "message": message}:
                self._raw = message
            case {"type": "metadata", "usage": totals} if self._raw:
                self._raw = self._raw | {"usage": self._raw["usage"] | totals}
            case {"chunk_type": "metadata", "data": usage}:
                self._raw = usage

    def see(self, chunk: Any) -> None:
        """Note a chunk of Strands' own stream."""
        self._counts = chunk.get("metadata", {}).get("usage") or self._counts

    def usage(self) -> list[Usage] | None:
        """Return what has been reported so far, if anything has."""
        if self.is_estimated:
            return None
        fields: Json = {"provider": self.provider}
        if (tier := self.settings.get("service_tier")) in ("flex", "priority"):
            fields["tier"] = tier
        if self.hosted_tools:
            fields |= {"lower_bound": True, "note": _UNSEEN_FEES}
        if self._api and self._raw and getattr(self._raw, "total_tokens", None) != 0:  # LiteLLM's way to say nothing
            with suppress(InvalidEventError):  # a subclass, such as SageMaker's, may have a form of its own
                return read_usage(self._api, self._raw, **fields)
        names = "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens", "outputTokens", "totalTokens"
        sent, read, written, output, total = (self._counts.get(name) or 0 for name in names)
        if not (sent or read or written or output):
            return None
        if self.provider == "aws":
            return read_usage("bedrock", self._counts, model=self.model, **fields)
        if sent + output != total:  # the total shows whether the input includes the cache
            sent += read + written
        return [usage_from(sent=sent, read=read, written=written, output=output, reasoning=0, **fields)]
