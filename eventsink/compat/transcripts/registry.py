"""Decoding custom messages."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from pydantic import TypeAdapter

from eventsink.diagnostics import warn
from eventsink.errors import InvalidArgumentError
from eventsink.formats.common.transcripts import CustomMessage


class CustomMessageRegistry:
    """Decoders by name. A load gives each custom message's result as its `value`, and always keeps its `data`."""

    def __init__(self) -> None:
        self._decoders: dict[str, Callable[[Any], Any]] = {}

    def register(self, name: str, decode: Callable[[Any], Any]) -> None:
        """A repeat replaces."""
        self._decoders[name] = decode

    def register_type(self, name: str, cls: type) -> None:
        """Decode into a dataclass, a pydantic model or any other type that pydantic can check."""
        self.register(name, TypeAdapter(cls).validate_python)

    def has_type_name(self, name: str) -> bool:
        return name in self._decoders

    def deserialize(self, name: str, data: Any) -> Any:
        if name not in self._decoders:
            raise InvalidArgumentError(f"No decoder is registered for custom messages named {name!r}. Register one.")
        return self._decoders[name](data)


def decoded(message: CustomMessage, registry: CustomMessageRegistry) -> CustomMessage:
    if registry.has_type_name(message.name):
        try:
            return message.with_value(registry.deserialize(message.name, deepcopy(message.data)))
        except Exception as error:  # the decoder is the caller's code, and its text may quote the message
            warn("a custom message was left undecoded", name=message.name, error=type(error).__name__)
    return message
