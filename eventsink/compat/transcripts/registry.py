"""This module decodes custom messages into the application's own types."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from pydantic import TypeAdapter

from eventsink.diagnostics import warn
from eventsink.errors import InvalidArgumentError
from eventsink.formats.common.transcripts import CustomMessage


class CustomMessageRegistry:
    """A registry holds a decoder for each name of custom message.

    A load that is given a registry puts each decoded result in the message's `value`, and always keeps its `data`.
    """

    def __init__(self) -> None:
        self._decoders: dict[str, Callable[[Any], Any]] = {}

    def register(self, name: str, decode: Callable[[Any], Any]) -> None:
        """Use the function `decode` on the data of custom messages called `name`. It replaces any earlier decoder."""
        self._decoders[name] = decode

    def register_type(self, name: str, cls: type) -> None:
        """Decode custom messages called `name` into `cls`: a dataclass, or any other type that pydantic can check."""
        self.register(name, TypeAdapter(cls).validate_python)

    def has_type_name(self, name: str) -> bool:
        """Return whether a decoder is registered for `name`."""
        return name in self._decoders

    def deserialize(self, name: str, data: Any) -> Any:
        """Decode `data` with the decoder for `name`. Raises `InvalidArgumentError` if there is none."""
        if name not in self._decoders:
            raise InvalidArgumentError(f"No decoder is registered for custom messages named {name!r}. Register one.")
        return self._decoders[name](data)


def decoded(message: CustomMessage, registry: CustomMessageRegistry) -> CustomMessage:
    """Return a custom message with its `value`, or unchanged if it has no decoder or the decoder raises."""
    if registry.has_type_name(message.name):
        try:
            return message.with_value(registry.deserialize(message.name, deepcopy(message.data)))
        except Exception as error:  # the decoder is the caller's code, and its text may quote the message
            warn("a custom message was left undecoded", name=message.name, error=type(error).__name__)
    return message
