"""This module describes one model request of a run: what it asks for, and what it was billed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from agents import Agent, Handoff, ModelResponse, ModelSettings
from agents.models import get_default_model

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.errors import InvalidArgumentError, InvalidEventError
from eventsink.events import Usage
from eventsink.events.usage_reading import read_usage, service_tier
from eventsink.events.values import Json
from eventsink.recording.request_fields import Sent
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.openai_agents.usage import SdkTokenCounts

if TYPE_CHECKING:
    from eventsink.runtimes.openai_agents.served_model import ServedModel

_NOT_FOR_THE_MODEL = ("extra_args", "extra_body", "extra_headers", "extra_query", "retry", "preserve_raw_usage")
_ASKED_TIER = "priced at the tier that was asked for"


@dataclass(frozen=True, slots=True)
class RecordingSettings:
    """The recording settings say how to price a run's responses, and whether a pause may be resumed again."""

    model: str | Mapping[str, str] | None = None
    provider: str | None = None
    repeat_approved: bool = False
    serve: Callable[[AgentsRequest], ServedModel | None] = lambda _: None  # a rerun answers requests with it

    def model_for(self, agent: str | None) -> str | None:
        return self.model.get(agent or "") if isinstance(self.model, Mapping) else self.model


@dataclass(eq=False)
class AgentsRequest:
    """An agents request is one request to a model, from before it is sent until it is billed.

    Attributes:
        model: The model that is asked for.
        priced_as: The model that the application named, which overrides the one in the response.
        raw: The fields of the provider's own response that bear on the price, as far as they have been heard.
        error: What ended the run that was waiting for it, if no hook did.
    """

    lane: str | None
    agent: str | None
    model: str
    priced_as: str | None
    provider: str | None
    instructions: str | None = None
    settings: Json = field(default_factory=dict)
    tools: Sequence[Any] = ()
    raw: Json = field(default_factory=dict)
    has_ended: bool = False
    error: BaseException | None = None
    running: RunningRequest = field(init=False)

    def start(self, step: Step, sent: list[Sent] | None) -> None:
        self.running = step.start_request(
            self.priced_as or self.model,
            settings=self.settings,
            tools=map(_definition, self.tools),
            sent=sent,
            provider=self.provider,
            instructions=self.instructions,
            agent_id=self.lane,
            agent=self.agent,
        )

    def hear(self, raw: Json) -> None:
        """Note the provider's own response, or a chunk of it. Its counts stand if the request then breaks off."""
        self.raw |= raw
        if "usage" in raw and (so_far := self._read(self.raw)):
            self.running.progress(usage=so_far[0])

    def usage(self, response: ModelResponse) -> list[Usage]:
        """Return what a response was billed for, from the rawest form of its usage that is at hand."""
        counts, output = SdkTokenCounts.by_request(response.usage), response.to_input_items()
        if len(counts) == 1 and any(counts[0]):
            kept = response.raw_usage and {"id": response.response_id, "usage": response.raw_usage, "output": output}
            if usage := self._read(self.raw | {"output": self.raw.get("output") or output}) or self._read(kept):
                return usage
        *failed, last = counts
        given: Json = {"model": self.priced_as or self.model, "provider": self.provider}
        usage = last.to_usage(output, self.settings.get("service_tier"), request_id=response.response_id, **given)
        return [*(each for attempt in failed for each in attempt.to_usage(**given)), *self._with_tier_note(usage)]

    def usage_of_failure(self, reported: Any) -> list[Usage] | None:
        """Return what a failed request was billed for, if the SDK `reported` its final counts."""
        return None if reported is None else self.usage(ModelResponse([], reported, None))

    def _read(self, body: Json | None) -> list[Usage]:
        if not body or not body.get("usage"):
            return []
        served, model = body.get("service_tier"), self.priced_as or body.get("model") or self.model
        body = body | {"service_tier": served or self.settings.get("service_tier")}
        with suppress(InvalidArgumentError, InvalidEventError):  # the SDK's own counts are still there
            usage = read_usage(None, body, model=model, provider=self.provider)
            return usage if served else self._with_tier_note(usage)
        return []

    def _with_tier_note(self, usage: list[Usage]) -> list[Usage]:
        is_asked = service_tier(self.settings.get("service_tier"))
        return [each.replace(note=each.note or _ASKED_TIER) for each in usage] if is_asked else usage


def flat_settings(settings: ModelSettings) -> Json:
    """Return a request's parameters as its body has them. Headers and the query are left out, as they may hold keys."""
    flat = {each.name: getattr(settings, each.name) for each in fields(settings)} | (settings.extra_args or {})
    for body in (settings.extra_body, flat.get("extra_body")):
        flat |= body if isinstance(body, Mapping) else {}
    return {name: value for name, value in flat.items() if name not in _NOT_FOR_THE_MODEL}


def model_name(model: Any) -> str:
    """Return the name of a model, or of the choice in `Agent.model` or `RunConfig.model`."""
    name = get_default_model() if model is None else getattr(model, "model", model)
    if not isinstance(name, str):
        return UNKNOWN_MODEL
    return name.removeprefix("litellm/").removeprefix("any-llm/").removeprefix("openai/")


def subagent_of(tool: object) -> Agent[Any] | None:
    """Return the agent that a tool runs, if it came from `as_tool`. Only a private name of the SDK tells that."""
    return getattr(tool, "_agent_instance", None)


def _definition(tool: Any) -> Any:
    if isinstance(tool, Handoff):
        return {"name": tool.tool_name, "description": tool.tool_description, "parameters": tool.input_json_schema}
    return tool
