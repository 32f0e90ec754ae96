"""This module answers the requests of a rerun from the recording."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.messages import ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.usage import RequestUsage

from eventsink.errors import RerunStoppedError
from eventsink.events import Message
from eventsink.events.base import now
from eventsink.rerun.errors import RecordedError
from eventsink.rerun.matching import Rerun
from eventsink.rerun.script import ScriptedResponse
from eventsink.runtimes.pydantic_ai.models import RecordedModel
from eventsink.runtimes.pydantic_ai.payloads import join, payload_of
from eventsink.runtimes.pydantic_ai.recorded_parts import RecordedParts
from eventsink.runtimes.pydantic_ai.requests import PendingRequest
from eventsink.runtimes.pydantic_ai.run import CapabilityRun

_HTTP_STATUS = re.compile(r"status_code: (\d+)")


class RerunModel(RecordedModel):
    """This records each request under the real model's name, and lets the real model answer only if it is live."""

    def __init__(
        self, rerun: Rerun, parts: RecordedParts, wrapped: Model, run: CapabilityRun, note: str | None
    ) -> None:
        self._rerun, self._parts = rerun, parts
        super().__init__(wrapped, run, note)

    async def count_tokens(self, *arguments: Any, **options: Any) -> RequestUsage:
        return await super().count_tokens(*arguments, **options) if self._rerun.is_model_live() else RequestUsage()

    def _candidate(self, model: Model) -> Model:
        return RerunModel(self._rerun, self._parts, model, self.run, self._note)

    def _answering(self, pending: PendingRequest, parameters: ModelRequestParameters) -> Model:
        try:
            recorded = self._rerun.response(pending.request, (tool.kind for tool in parameters.native_tools))
            return self._answered(recorded) if recorded else self.wrapped
        except (RerunStoppedError, RecordedError) as error:
            return _AnsweredModel(self.wrapped, None, error)

    def _answered(self, recorded: ScriptedResponse) -> Model:
        if recorded.failure and (error := recorded.error):
            begun = self._parts.unfinished.get(recorded.failure.uuid)
            response = _as_response(begun) if begun else None
            return _AnsweredModel(self.wrapped, response, _model_error(error, self.model_name))
        if not recorded.replies:
            self._rerun.stop("the recording lacks the response to a request.")
        if (response := _as_response(recorded.replies[-1])).state == "suspended":
            self._rerun.stop("the provider suspended a response, and such a response cannot be served.")
        return _AnsweredModel(self.wrapped, response, None)


class _AnsweredModel(WrapperModel):
    """This model gives one response or raises one error, whatever it is asked. With both, its stream breaks off."""

    def __init__(self, wrapped: Model, response: ModelResponse | None, error: Exception | None) -> None:
        super().__init__(wrapped)
        self._response, self._error = response, error

    async def request(self, *arguments: Any, **options: Any) -> ModelResponse:
        if self._error:
            raise self._error
        assert self._response
        return self._response

    async def compact_messages(self, *arguments: Any, **options: Any) -> ModelResponse:
        return await self.request()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = self._response or await self.request()
        stream = _ServedStream(response, model_request_parameters=model_request_parameters, replay_events=True)
        stream.error = self._error
        yield stream


class _ServedStream(CompletedStreamedResponse):
    error: Exception | None = None

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for event in super()._get_event_iterator():
            yield event
        if self.error:
            raise self.error


def _as_response(reply: Message) -> ModelResponse:
    (response,) = join([reply.native or payload_of(reply)])
    assert isinstance(response, ModelResponse)
    # The new run fills these in, and a fallback adds its own attempts.
    return replace(response, timestamp=now(), run_id=None, conversation_id=None, failed_attempts=None)


def _model_error(error: Exception, model_name: str) -> Exception:
    """Return a recorded error with the attributes that Pydantic AI's fallbacks and retries read."""
    if isinstance(error, ModelAPIError):
        status = _HTTP_STATUS.match(str(error))
        alike = ModelHTTPError(int(status[1]), model_name) if status else ModelAPIError(model_name, "")
        vars(error).update(vars(alike), message=str(error))
    return error
