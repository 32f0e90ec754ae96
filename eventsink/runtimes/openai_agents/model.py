"""This module puts a recording model in front of every agent of a run, through the run's `RunConfig`."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator
from contextlib import aclosing, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from agents import (
    Agent,
    Model,
    ModelResponse,
    ModelSettings,
    OpenAIResponsesModel,
    RunConfig,
    Usage,
)
from agents.models.fake_id import normalize_response_id
from agents.run_config import CallModelData, ModelInputData
from agents.run_internal.turn_preparation import get_model, get_model_settings
from agents.usage import _extract_raw_usage_snapshot, _response_usage_to_usage

from eventsink.events.values import Json
from eventsink.runtimes.openai_agents.raw import billed_fields, watch_errors, with_listener
from eventsink.runtimes.openai_agents.requests import AgentsRequest, flat_settings, subagent_of
from eventsink.runtimes.openai_agents.run import AgentsRun, note_tool_error

_ARGUMENTS = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")
_SERVER_STATE = ("previous_response_id", "conversation_id", "prompt")
_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta", "response.function_call_arguments.delta")
FAILURE_EVENTS = ("response.failed", "response.incomplete", "response.error", "error")


@dataclass(slots=True)
class ModelTurn:
    """A model turn says who is about to call the model, which the SDK does not tell the model itself."""

    run: AgentsRun
    agent: Agent[Any]
    model: Model
    lane: str | None
    has_begun: bool = False


_turn: ContextVar[ModelTurn] = ContextVar("eventsink_model_turn")


def coming_turn(agent: Agent[Any]) -> ModelTurn | None:
    """Return the turn that a recording model is about to record for this agent, if there is one."""
    turn = _turn.get(None)
    return turn if turn and turn.agent is agent and not (turn.has_begun or turn.run.is_over) else None


class RecordingModel(Model):
    """A recording model passes each request on to the agent's own model, and records it with its outcome.

    The SDK calls it once for each attempt, so its own retries are separate requests.

    Attributes:
        config: A copy of the application's configuration, to give to the SDK.
    """

    def __init__(self, run: AgentsRun, config: RunConfig, lane: str | None = None) -> None:
        self._run, self._own_config, self._lane = run, config, lane
        self._models: dict[int, Model] = {}
        self.config = copy(config)
        if config.sandbox is None:  # a sandbox reads the model's name as the run starts, so the hooks install it later
            self.install()

    def install(self) -> None:
        self.config.model, self.config.call_model_input_filter = self, self._begin_turn

    def config_for(self, tool: object, call_id: str) -> RunConfig:
        """Return the configuration that a tool is given. A subagent inherits it, and so gets a lane of its own."""
        is_recorded = subagent_of(tool) and self._own_config.sandbox is None
        return RecordingModel(self._run, self._own_config, call_id).config if is_recorded else self._own_config

    async def get_response(self, *arguments: Any, **named: Any) -> ModelResponse:
        request, model, named = await self._start(arguments, named)
        try:
            response = await model.get_response(**named)
        except BaseException as error:
            await self._run.fail_request(request, error, getattr(error, "_terminal_usage", None))
            raise
        await self._run.finish_request(request, response)
        return response

    async def stream_response(self, *arguments: Any, **named: Any) -> AsyncIterator[Any]:
        request, model, named = await self._start(arguments, named)
        output: list[Any] = []
        try:
            in_order = [named.pop(name) for name in _ARGUMENTS]  # as the SDK passes them, whatever a model calls them
            stream: Any = model.stream_response(*in_order, **named)
            async with aclosing(stream) if hasattr(stream, "aclose") else nullcontext():
                async for event in stream:
                    await self._note(request, event, output, is_raw=isinstance(model, OpenAIResponsesModel))
                    yield event
        except BaseException as error:
            await self._run.fail_request(request, error, getattr(error, "_terminal_usage", None))
            raise
        await self._run.fail_request(request, "the stream ended before its response did")

    def get_retry_advice(self, request: Any) -> Any:
        return _turn.get().model.get_retry_advice(request)

    def _supports_default_prompt_cache_key(self) -> bool:
        return bool(getattr(_turn.get().model, "_supports_default_prompt_cache_key", bool)())

    async def _cleanup_on_run_end(self, owner: object) -> None:
        for model in self._models.values():
            await model._cleanup_on_run_end(owner)  # noqa: SLF001 - the SDK would have called it

    async def _begin_turn(self, data: CallModelData[Any]) -> ModelInputData:
        """Choose the agent's model. This is the SDK's input filter, which runs just before the model, in its task."""
        model = get_model(data.agent, self._own_config)
        self._models[id(model)] = model
        lane = self._run.calls.inner_lane(self._lane, data.agent.name, data.model_data.input)
        own_filter = self._own_config.call_model_input_filter
        filtered = own_filter(data) if own_filter else data.model_data
        filtered = await filtered if inspect.isawaitable(filtered) else filtered
        _turn.set(ModelTurn(self._run, data.agent, model, lane))
        return filtered

    async def _start(self, arguments: tuple[Any, ...], named: Json) -> tuple[AgentsRequest, Model, Json]:
        """Record a request, and return it with the model to call and the arguments to call it with."""
        turn, named = _turn.get(), dict(zip(_ARGUMENTS, arguments, strict=False)) | named
        turn.has_begun, tools, schema = True, [*named["tools"], *named["handoffs"]], named["output_schema"]
        settings = self._with_defaults(turn, named["model_settings"], named.get("prompt"), bool(tools))
        flat = flat_settings(settings) | {name: named.get(name) for name in _SERVER_STATE}
        flat["output_schema"] = schema.json_schema() if schema and not schema.is_plain_text() else None
        request = await self._run.start_request(
            turn.lane, turn.agent, turn.model, named["system_instructions"], named["input"], flat, tools
        )
        for tool in named["tools"]:  # a subagent may have no hooks to do this
            watch_errors(tool, note_tool_error)
        if served := self._run.settings.serve(request):
            return request, served, named
        twin = with_listener(turn.model, request.hear)
        named["model_settings"] = settings if twin else replace(settings, preserve_raw_usage=True)
        return request, twin or turn.model, named

    def _with_defaults(self, turn: ModelTurn, given: ModelSettings, prompt: Any, has_tools: bool) -> ModelSettings:
        """Put back the two settings whose defaults the SDK chooses by the model, which it could not see."""
        own = get_model_settings(turn.agent, self._own_config, turn.model, prompt=prompt, has_tools=has_tools)
        return replace(given, reasoning=own.reasoning, verbosity=own.verbosity)

    async def _note(self, request: AgentsRequest, event: Any, output: list[Any], *, is_raw: bool) -> None:
        """Record a stream's event before the SDK gets it, since the SDK may read no further."""
        kind = getattr(event, "type", None)
        if kind in _TEXT_DELTAS:
            request.running.progress(event.delta)
        elif kind == "response.output_item.done":
            output.append(event.item)
        elif kind == "response.completed" or kind in FAILURE_EVENTS:
            response: Any = getattr(event, "response", None)
            usage = _response_usage_to_usage(response.usage) if response and response.usage else None
            if is_raw and response:
                request.hear(billed_fields(response))
            if kind in FAILURE_EVENTS:
                reason = response.error or response.incomplete_details if response else getattr(event, "message", "")
                await self._run.fail_request(request, f"{kind}: {reason}", usage)
            else:
                response_id, raw_usage = normalize_response_id(response.id), _extract_raw_usage_snapshot(response)
                whole = ModelResponse(response.output or output, usage or Usage(), response_id, raw_usage=raw_usage)
                await self._run.finish_request(request, whole)
