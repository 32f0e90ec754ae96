"""This module answers a rerun's requests from the recording, in the place of the agent's own model."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

from agents import Handoff, Model, ModelProvider, ModelResponse, MultiProvider, Usage
from openai import OpenAIError
from openai._models import construct_type
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent

from eventsink.errors import RerunStoppedError
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import to_items
from eventsink.recording.requests import ServedBill
from eventsink.rerun.errors import RecordedError
from eventsink.rerun.hosted import hosted_tools
from eventsink.rerun.matching import Rerun
from eventsink.rerun.script import ScriptedResponse
from eventsink.runtimes.openai_agents.requests import AgentsRequest
from eventsink.runtimes.openai_agents.served_tools import is_hosted, is_served


def serve_request(rerun: Rerun, request: AgentsRequest) -> ServedModel | None:
    """Return the model that answers a request which has just been stored, or None if the real one is to."""
    try:
        for tool in request.tools:  # a hook may have added a handoff to an agent that has not been copied
            if not (is_served(tool) or is_hosted(tool) or isinstance(tool, Handoff) or rerun.is_tool_live(tool.name)):
                rerun.stop(f"{tool.name} of {request.agent} cannot be served, as that agent was added during the run.")
        hosted = chain((tool.name for tool in request.tools if is_hosted(tool)), hosted_tools(request.settings))
        if (response := rerun.response(request.running, hosted)) is None:
            return None
    except (RerunStoppedError, RecordedError) as error:
        request.running.internals.served = ServedBill([], "refused")
        return ServedModel(ScriptedResponse(), error)
    return ServedModel(response, _request_error(failure) if (failure := response.error) else None)


class ServedModel(Model):
    """This model gives one recorded response, or raises `error`. It reports no usage to the SDK."""

    def __init__(self, response: ScriptedResponse, error: Exception | None) -> None:
        self._replies, self._error = response.replies, error
        self.response_id = next((each.request_id for each in response.usage if each.request_id), None)

    def items(self) -> list[Json]:
        if self._error:
            raise self._error
        return [deepcopy(item) for reply in self._replies for item in to_items(reply, {})]

    async def get_response(self, *_: Any, **__: Any) -> ModelResponse:
        output: Any = construct_type(type_=list[ResponseOutputItem], value=list(map(_as_output, self.items())))
        return ModelResponse(output, Usage(), self.response_id)

    async def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        for number, event in enumerate(self._events(list(map(_as_output, self.items())))):
            yield construct_type(type_=ResponseStreamEvent, value=event | {"sequence_number": number})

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
