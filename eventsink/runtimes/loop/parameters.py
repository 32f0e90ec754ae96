"""This module sorts the keywords of a provider's client into a request's instructions, tools and settings."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json
from eventsink.runtimes.loop.sdk_values import as_sent, field_at

_INSTRUCTIONS = ("system", "instructions", "system_instruction", "systemInstruction")
_LEFT_OUT = ("NotGiven", "Omit")  # the classes of the SDKs' values for a keyword that is not passed


def request_fields(parameters: Mapping[str, Any]) -> Json:
    """Return the `instructions`, `tools` and `settings` for `Step.start_request`. Gemini's `config` is flattened."""
    given = {**parameters, "config": None, **dict(parameters.get("config") or {})}
    given = {
        name: value for name, value in given.items() if value is not None and type(value).__name__ not in _LEFT_OUT
    }
    instructions = next((given.pop(name) for name in _INSTRUCTIONS if name in given), None)
    if isinstance(tools := given.pop("tools", ()), Iterator):
        raise InvalidArgumentError("Pass tools as a list. An iterator would be empty by the time the client reads it.")
    return {
        "instructions": as_sent(instructions),
        "tools": [definition for tool in tools for definition in _definitions(tool)],
        "settings": {name: _setting(value) for name, value in given.items()},
    }


def continues_on_server(parameters: Mapping[str, Any]) -> bool:
    """Return whether the provider has the earlier messages, so that the list holds only what follows them."""
    return bool(parameters.get("previous_response_id") or parameters.get("conversation"))


def _definitions(tool: Any) -> list[Any]:
    if inspect.isroutine(tool):  # Gemini's client makes the definition from the function
        signature = str(inspect.signature(tool))
        return [{"name": tool.__name__, "description": inspect.getdoc(tool) or "", "signature": signature}]
    if not isinstance(sent := as_sent(tool), dict):
        return [sent if hasattr(sent, "name") else {"type": type(sent).__name__}]
    others = {
        name: value for name, value in sent.items() if name not in ("function_declarations", "functionDeclarations")
    }
    return [*(field_at(sent, "function_declarations") or ()), *filter(None, [others])]


def _setting(value: Any) -> Any:
    is_output_type = isinstance(value, type) and issubclass(value, BaseModel)
    return {"schema": value.model_json_schema()} if is_output_type else as_sent(value)
