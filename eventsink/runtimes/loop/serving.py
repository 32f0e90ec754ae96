"""These are a loop's stand-ins for its model and its tools. Outside a rerun they do nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from eventsink.events.base import Model
from eventsink.events.values import Json
from eventsink.runtimes.loop.request import RecordedRequest
from eventsink.runtimes.loop.sdk_values import as_sent, field_at
from eventsink.runtimes.loop.tools import RecordedCall

# The loop itself runs the tools whose types begin so. The provider runs any other.
_RUN_BY_THE_LOOP = ("function", "custom", "computer", "local_shell", "apply_patch", "bash", "text_editor", "memory")
_DECLARATIONS = {"function_declarations", "functionDeclarations"}
_HOSTED_PARAMETERS = ("mcp_servers", "web_search_options")


class Sending:
    """A sending is a request that the recorder makes itself, so that a rerun can answer it in the client's place."""

    def __init__(self, request: RecordedRequest, parameters: Json) -> None:
        self.request, self._parameters = request, parameters
        request._can_be_served = True

    def serve(self) -> str | None:
        """Give the open request its recorded reply and return that text, or return None if it is to be sent."""
        loop = self.request._loop
        if loop.rerun is None:
            return None
        from eventsink.rerun.errors import recorded_exception
        from eventsink.rerun.matching import free_usage

        assert self.request._running
        self.request._served = [], [], "refused"  # so that it costs nothing if the rerun stops here
        if (response := loop.rerun.response(self.request._running.internals.event.agent_id)) is None:
            loop.rerun.refuse_hosted_tools(_hosted_tools(self._parameters))
            self.request._served = None
            return None
        reply = loop.api.join(map(loop.api.to_item, response.replies))
        self.request._served = reply, free_usage(response), response.failure and response.failure.status
        if response.failure:
            raise recorded_exception(response.failure.error or response.failure.status)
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
    yield from (name for name in _HOSTED_PARAMETERS if parameters.get(name))
    config = parameters.get("config")
    in_config: Any = config.get("tools") if isinstance(config, Mapping) else getattr(config, "tools", None)
    for tool in in_config or ():  # Gemini's client calls a function by itself
        yield from [tool.__name__] if callable(tool) else {*as_sent(tool)} - _DECLARATIONS
    for tool in map(as_sent, parameters.get("tools") or ()):
        if not (kind := str(field_at(tool, "type") or "function")).startswith(_RUN_BY_THE_LOOP):
            yield field_at(tool, "name") or kind
