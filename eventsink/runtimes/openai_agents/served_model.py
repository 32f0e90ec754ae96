"""This module answers a rerun's requests from the recording, in the place of the agent's own model."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator
from itertools import chain
from typing import Any

from agents import ComputerTool, Handoff, Model, ModelProvider, ModelResponse, MultiProvider, Usage
from openai import OpenAIError
from openai._models import construct_type
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent

from eventsink.errors import RerunStoppedError
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import to_items, tool_call
from eventsink.recording.requests import ServedBill
from eventsink.rerun.errors import RecordedError
from eventsink.rerun.hosted import hosted_tools
from eventsink.rerun.matching import Rerun
from eventsink.rerun.script import ScriptedResponse
from eventsink.runtimes.openai_agents.context import copies
from eventsink.runtimes.openai_agents.model import FAILURE_EVENTS
from eventsink.runtimes.openai_agents.recorded_runs import RecordedRun
from eventsink.runtimes.openai_agents.requests import AgentsRequest
from eventsink.runtimes.openai_agents.served_computer import COMPUTER_NAMES
from eventsink.runtimes.openai_agents.served_tools import is_hosted, is_live, is_served


class ServedRequests:
    """This answers the requests of a rerun. `recorded` is the run that is being repeated."""

    def __init__(self, rerun: Rerun) -> None:
        self._rerun, self.recorded = rerun, RecordedRun()

    def serve(self, request: AgentsRequest) -> ServedModel | None:
        """Return the model that answers a request which has just been stored, or None if the real one is to."""
        try:
            self._check_request(request)
            hosted = chain((tool.name for tool in request.tools if is_hosted(tool)), hosted_tools(request.settings))
            if (response := self._rerun.response(request.running, hosted)) is None:
                return None
            self.recorded.requests -= request.lane is None
            model = ServedModel(response, self.recorded, _request_error(error) if (error := response.error) else None)
            if not error and any(isinstance(tool, ComputerTool) for tool in request.tools):
                self._check_computer_calls(model.items())
        except (RerunStoppedError, RecordedError) as stop:
            request.running.internals.served = ServedBill([], "refused")
            return ServedModel(ScriptedResponse(), RecordedRun(), stop)
        return model

    def _check_request(self, request: AgentsRequest) -> None:
        rerun = self._rerun
        for tool in request.tools:  # the last guard, should an agent be reached that has not been copied
            if not (is_served(tool) or is_hosted(tool) or isinstance(tool, Handoff) or is_live(rerun, tool)):
                rerun.stop(f"{tool.name} of {request.agent} cannot be served, as it was added during the run.")
        if request.settings.get("conversation") and rerun.is_model_live():
            rerun.stop(
                "the live model would add to the provider's conversation. Remove that from the model's settings."
            )

    def _check_computer_calls(self, items: list[Json]) -> None:
        """Stop if a live computer would get actions that redaction has changed. Nothing else stands before it."""
        for call in (tool_call(item, {}) for item in items if item.get("type") == "computer_call"):
            for name in filter(self._rerun.is_tool_live, COMPUTER_NAMES):
                self._rerun.answer(call.model_copy(update={"name": name}))


class ServedModel(Model):
    """This model gives one recorded response, or fails as its request did. It reports no usage to the SDK."""

    def __init__(self, response: ScriptedResponse, recorded: RecordedRun, error: Exception | None) -> None:
        self._replies, self._failure, self._recorded, self._error = response.replies, response.failure, recorded, error
        self.response_id = next((each.request_id for each in response.usage if each.request_id), None)

    def items(self) -> list[Json]:
        if self._error:
            raise self._error
        return copies([item for reply in self._replies for item in to_items(reply, {})])

    async def get_response(self, *_: Any, **__: Any) -> ModelResponse:
        await self._cancel_if_interrupted()
        output: Any = construct_type(type_=list[ResponseOutputItem], value=list(map(_as_output, self.items())))
        return ModelResponse(output, Usage(), self.response_id)

    async def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        events = self._failure_events() if self._error else self._events(list(map(_as_output, self.items())))
        for number, event in enumerate(events):
            yield construct_type(type_=ResponseStreamEvent, value=event | {"sequence_number": number})
        await self._cancel_if_interrupted()
        if self._error:
            raise self._error
        if self._recorded.lost_reply and not self._recorded.requests and self._recorded.was_cancelled:
            await self._recorded.cancel_here()

    async def _cancel_if_interrupted(self) -> None:
        if self._failure and self._failure.status == "interrupted" and self._recorded.was_cancelled:
            await self._recorded.cancel_here()

    def _events(self, output: list[Json]) -> Iterator[Json]:
        yield {"type": "response.created", "response": {"id": self.response_id, "output": []}}
        for at, item in enumerate(output):
            yield {"type": "response.output_item.added", "output_index": at, "item": item}
            for index, part in enumerate(item["content"] if item["type"] == "message" else ()):
                place = {"output_index": at, "item_id": item.get("id"), "content_index": index}
                if "text" in part:
                    yield {"type": "response.output_text.delta", "delta": part["text"], **place}
            yield {"type": "response.output_item.done", "output_index": at, "item": item}
        whole = {"id": self.response_id, "output": output, "status": "completed"}
        yield {"type": "response.completed", "response": whole}

    def _failure_events(self) -> Iterator[Json]:
        """Yield the text that had come, and the event with which the provider gave up, if it sent one."""
        if not (failure := self._failure):
            return
        if failure.text:
            yield {"type": "response.output_text.delta", "delta": failure.text, "output_index": 0, "content_index": 0}
        kind, _, reason = (failure.error or "").partition(": ")
        if kind in ("response.failed", "response.incomplete"):
            details = {
                "error" if kind == "response.failed" else "incomplete_details": None if reason == "None" else reason
            }
            yield {"type": kind, "response": {"status": kind.removeprefix("response."), "output": [], **details}}
        elif kind in FAILURE_EVENTS:  # its other fields are only in the run's error
            fields = dict(re.findall(r"\b(code|param)=(.*?)(?:; |\.$)", str(self._recorded.error)))
            yield {"type": kind, "message": reason, **fields}


class KeylessProvider(ModelProvider):
    """This provider needs no key for a model that is served, since only that model's name and settings are used."""

    def __init__(self, rerun: Rerun, own: ModelProvider) -> None:
        self._rerun, self._own, self._keyless = rerun, own, MultiProvider(openai_api_key="unused")

    def get_model(self, model_name: str | None) -> Model:
        try:
            return self._own.get_model(model_name)
        except OpenAIError:
            if self._rerun.is_model_live():
                raise
            return self._keyless.get_model(model_name)


def _as_output(item: Json) -> Json:
    """Return an item as a model gives it. A message that has lost its native form has only a role and a text."""
    if not isinstance(text := item.get("content"), str):
        return item
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"id": "msg_rerun", "type": "message", "status": "completed"} | item | {"content": content}


def _request_error(error: Exception) -> Exception:
    """Return a recorded error with the attributes that the SDK's retry policies read."""
    status = re.search(r"Error code: (\d{3})", str(error))
    vars(error).update(dict.fromkeys(("request", "response", "body", "code", "request_id")))
    vars(error).update(status_code=status and int(status[1]))
    return error
