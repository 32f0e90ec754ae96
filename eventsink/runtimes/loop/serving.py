"""These are a loop's stand-ins for its model and its tools. Outside a rerun they do nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from eventsink.events.base import Model
from eventsink.events.values import Json
from eventsink.runtimes.loop.request import RecordedRequest
from eventsink.runtimes.loop.sdk_values import as_sent
from eventsink.runtimes.loop.tools import RecordedCall

T = TypeVar("T")


class Sending:
    """A sending is a request that the recorder makes itself, so that a rerun can answer it in the client's place."""

    def __init__(self, request: RecordedRequest, parameters: Json) -> None:
        self.request, self._parameters = request, parameters
        request._can_be_served = True

    def following(self, stream: T) -> T:
        """Return the client's stream, and let the request see it: only a LiteLLM stream itself shows an estimate."""
        self.request._source = stream
        return stream

    def serve(self) -> str | None:
        """Give the open request its recorded reply and return that text, or return None if it is to be sent."""
        loop = self.request._loop
        if loop.rerun is None:
            return None
        assert self.request._running
        if (response := loop.rerun.response(self.request._running, _hosted_tools(self._parameters))) is None:
            return None
        if error := response.error:
            raise error
        self.request._served_reply = loop.api.join(map(loop.api.to_item, response.replies))
        return "".join(message.text for message in response.replies)


def servable(run: RecordedCall) -> RecordedCall:
    """Mark a run whose tool the recorder calls itself, so that a rerun can answer in the tool's place."""
    run._can_be_served = True
    return run


def serve_tool(run: RecordedCall) -> bool:
    """Give an open run its recorded result or error, and return False if the tool is to be run."""
    if run._loop.rerun is None or (stand_in := run._loop.rerun.answer(run._asked)) is None:
        return False
    if error := stand_in.error:
        raise error
    run.result = stand_in.result.content if stand_in.result else stand_in.value
    if stand_in.result and isinstance(run.result, list) and any(isinstance(each, Model) for each in run.result):
        item = run._loop.api.to_item(stand_in.result)
        run.result = item.get("content", item.get("output"))
    return True


def _hosted_tools(parameters: Json) -> Iterator[str]:
    """Yield the names of the tools that the provider or its client would run without the loop."""
    from eventsink.rerun.hosted import hosted_tools

    config = parameters.get("config")
    in_config: Any = config.get("tools") if isinstance(config, Mapping) else getattr(config, "tools", None)
    tools = [*(in_config or ()), *(parameters.get("tools") or ())]
    yield from (tool.__name__ for tool in tools if callable(tool))  # Gemini's client calls a function by itself
    yield from hosted_tools(parameters | {"tools": [as_sent(tool) for tool in tools if not callable(tool)]})
