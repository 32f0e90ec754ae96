"""This module follows one request to a model, and keeps how it ended until the run's next step stores that."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, replace
from typing import Any

from pydantic_ai.exceptions import FallbackExceptionGroup, RunCancelled, UnsupportedSettingWarning, UserError
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelRequestAttempt, ModelResponse
from pydantic_ai.models import StreamedResponse

from eventsink.events import Usage
from eventsink.events.values import Json
from eventsink.recording.request_fields import Sent
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.pydantic_ai.usage import RequestOptions, attempts_usage, response_usage, without_earlier_usage
from eventsink.runtimes.pydantic_ai.view import new_request_uuid

_NEVER_SENT = (UserError, UnsupportedSettingWarning, NotImplementedError, UnicodeEncodeError)
_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 0.1, 0.5  # between looks at a stream, before its first text and after


class PendingRequest:
    """A pending request is one whose end is not stored yet. The polls of a background job are all one request.

    Attributes:
        response: What has come back, if anything has.
        has_ended: Whether the model has returned or raised.
    """

    request: RunningRequest

    def __init__(self, options: RequestOptions, messages: Sequence[ModelMessage], note: str | None) -> None:
        self._options, self._note = options, note
        last = messages[-1] if messages else None
        self._continued = last if isinstance(last, ModelResponse) and last.state == "suspended" else None
        self.response: ModelResponse | None = None
        self._uncounted: ModelResponse | None = None
        self.was_sent = self.has_ended = False
        self._error: BaseException | str | None = None
        self._was_cancelled = False
        self._usage: list[Usage] = []
        self._attempts: Sequence[ModelRequestAttempt] = ()
        self._stream: StreamedResponse | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._text_length = 0

    @property
    def is_answered(self) -> bool:
        return self.response is not None and self._error is None

    @property
    def awaits_job(self) -> bool:
        """This is true if the provider is still working on the response, which the run will ask for again."""
        response = self.response if self.has_ended and self.is_answered else None
        if response is None or response.state != "suspended":
            return False
        return self._options.model.continuation_delay(response) is not None

    def start(self, step: Step, run_id: str | None, sent: list[Sent] | None) -> None:
        model, settings, parameters = self._options
        output = parameters.output_object if parameters.output_mode != "tool" else None
        self.request = step.start_request(
            model.model_name,
            provider=model.system if model.provider else None,
            settings=settings | {"output": output and {"schema": output.json_schema}},
            instructions=InstructionPart.join(parameters.instruction_parts or ()),
            tools=[
                *parameters.declared_function_tools,
                *parameters.output_tools,
                *map(_native, parameters.native_tools),
            ],
            sent=sent,
            uuid=new_request_uuid(run_id),
        )

    def watch(self, stream: StreamedResponse) -> None:
        """Look at a stream from time to time. That costs nothing for each event, and leaves the stream as it is."""
        self._stream, self._attempts = stream, list(stream.failed_attempts or ())  # any later ones are on record
        self._look_later()

    def end(self, response: ModelResponse | None = None, error: BaseException | None = None) -> None:
        """Note the model's `response`, or the `error` that it raised, or that its stream was closed."""
        if self.has_ended and not (error and self.awaits_job):
            return
        if stream := self._stream:
            assert self._timer
            self._timer.cancel()
            self._stream, self._was_cancelled = None, stream.cancelled
            response = self._look(stream)
            if response.state == "complete":
                error = None
            elif error is None and response.state != "suspended":
                self._error = "the stream ended before the response did"
        elif response:
            self._attempts = list(response.failed_attempts or ())
        elif isinstance(error, FallbackExceptionGroup):
            self._attempts = error.attempts
            self._uncounted = ModelResponse([], failed_attempts=list(error.attempts))
        self._error, self.has_ended = error or self._error, True
        if response := response or self.response:
            self._read(response, broke_off=self._error is not None)

    def take_billed(self) -> ModelResponse | None:
        """Return, only once, what the request has added to its run's total."""
        billed, self._uncounted = self._uncounted, None
        return billed

    def store_end(self, step: Step, reply_uuid: str | None) -> None:
        error, request = self._error, self.request
        usage = [*self._usage, *attempts_usage(self._attempts, f"{request.uuid}:attempt")]
        if error is None:
            step.finish_request(request, usage, [reply_uuid] if reply_uuid else ())
        elif not self.was_sent or (self.response is None and isinstance(error, _NEVER_SENT)):
            step.fail_request(request, error, status="refused")
        else:
            is_known = self._attempts or (self.response and self.response.usage.has_values())
            usage = [each.replace(message_uuid=reply_uuid) for each in usage]
            status: Any = "interrupted" if self._was_cancelled or isinstance(error, RunCancelled) else None
            step.fail_request(request, error, usage=usage if is_known else None, status=status)

    def _read(self, response: ModelResponse, *, broke_off: bool) -> None:
        earlier, billed = self._continued, response
        if earlier and earlier.provider_response_id and earlier.provider_response_id == response.provider_response_id:
            billed = without_earlier_usage(response, earlier)  # a job reports all that it has used so far
        self.response, self._uncounted = response, replace(billed, failed_attempts=list(self._attempts))
        self._usage = response_usage(billed, self._options, broke_off=broke_off, note=self._note)
        if response.state == "suspended" or (broke_off and billed.usage.has_values()):
            self.request.progress(usage=self._usage[0])

    def _look_later(self) -> None:
        delay = _LOOK_SECONDS if self._text_length else _FIRST_LOOK_SECONDS
        self._timer = asyncio.get_running_loop().call_later(delay, self._look_again)

    def _look_again(self) -> None:
        assert self._stream
        response = self._look(self._stream)
        if self.response is None or response.usage != self.response.usage:
            self._read(replace(response, usage=copy(response.usage)), broke_off=True)
        self._look_later()

    def _look(self, stream: StreamedResponse) -> ModelResponse:
        response = stream.get()
        text = (response.text or "")[self._text_length :]
        self._text_length += len(text)
        self.request.progress(text)
        return response


def _native(tool: Any) -> Json:
    return {"type": tool.kind} | {name: value for name, value in asdict(tool).items() if value is not None}
