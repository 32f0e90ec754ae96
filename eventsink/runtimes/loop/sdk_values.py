"""These functions read what a caller passes, whether it is a dict or an object of a provider's SDK."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel

from eventsink.events.values import MAX_DEPTH, Json, too_deep
from eventsink.formats.common import gemini


def as_sent(value: Any, depth: int = 0) -> Any:
    """Return a deep copy of `value`, with the SDKs' objects turned into the dicts that their clients would send."""
    if type(value) is str:
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, BaseModel):
        value = _dumped(value)
    if isinstance(value, Mapping):
        copy = {key: as_sent(item, depth + 1) for key, item in value.items()}
        return gemini.ResponsePart(copy, value.call_id) if isinstance(value, gemini.ResponsePart) else copy
    if isinstance(value, Enum):
        return value.value
    return [as_sent(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def field_at(value: Any, *path: str | int) -> Any:
    """Return what lies at a path of field names and list positions, or None."""
    for key in path:
        if isinstance(key, int):
            value = value[key] if isinstance(value, list | tuple) and key < len(value) else None
        else:
            value = gemini.field_of(value, key) if isinstance(value, dict) else getattr(value, key, None)
    return value


def _dumped(value: BaseModel) -> Json:
    if any(kind.__module__.startswith("google.genai") for kind in type(value).__mro__):
        return value.model_dump(exclude_none=True, warnings=False)  # this client sends defaults, and no None
    private = getattr(value, "__api_exclude__", None)
    return value.model_dump(exclude_unset=True, by_alias=True, exclude=private, warnings=False)
