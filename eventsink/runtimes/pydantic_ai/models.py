"""This module wraps the model that serves a run, so that each request is on record before it is sent."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable
from contextlib import asynccontextmanager
from copy import copy
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from eventsink.runtimes.pydantic_ai.requests import PendingRequest
from eventsink.runtimes.pydantic_ai.run import CapabilityRun
from eventsink.runtimes.pydantic_ai.usage import RequestOptions


class RecordedModel(WrapperModel):
    """A recorded model reports each of its requests to `run`. Their usage gets the `note`.

    The candidates of a `FallbackModel` are recorded one by one, in a copy of it.
    """

    def __init__(self, wrapped: Model, run: CapabilityRun, note: str | None = None) -> None:
        super().__init__(wrapped)
        self.run, self._note, self._chain = run, note, None
        if isinstance(wrapped, FallbackModel):
            self._chain = copy(wrapped)
            self._chain.models = list(map(self._candidate, wrapped.models))

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if self._chain:
            return await self._chain.request(messages, model_settings, model_request_parameters)
        pending = await self._start(messages, model_settings, model_request_parameters)
        model = self._answering(pending, model_request_parameters)
        return await _noted(pending, model.request(messages, model_settings, model_request_parameters))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        arguments = messages, model_settings, model_request_parameters
        if self._chain:
            async with self._chain.request_stream(*arguments, run_context) as stream:
                yield stream
            return
        pending = await self._start(*arguments)
        try:
            model = self._answering(pending, model_request_parameters)
            async with model.request_stream(*arguments, run_context) as stream:
                pending.watch(stream)
                yield stream
        except BaseException as error:
            pending.end(error=error)
            raise
        pending.end()

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        settings: Any = {**(request_context.model_settings or {}), "compaction": {"instructions": instructions}}
        pending = await self._start(request_context.messages, settings, request_context.model_request_parameters)
        model = self._answering(pending, request_context.model_request_parameters)
        return await _noted(pending, model.compact_messages(request_context, instructions=instructions))

    def _candidate(self, model: Model) -> Model:
        return RecordedModel(model, self.run, self._note)

    def _answering(self, pending: PendingRequest, parameters: ModelRequestParameters) -> Model:
        """Return the model that answers a request which is on record."""
        return self.wrapped

    async def _start(
        self, messages: list[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> PendingRequest:
        options = RequestOptions(self.wrapped, {**(self.settings or {}), **(settings or {})}, parameters)
        return await self.run.before_sending(PendingRequest(options, messages, self._note), messages)


async def _noted(pending: PendingRequest, answer: Awaitable[ModelResponse]) -> ModelResponse:
    try:
        response = await answer
    except BaseException as error:
        pending.end(error=error)
        raise
    pending.end(response)
    return response
