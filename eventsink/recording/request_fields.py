"""These functions turn what a runtime is about to send into the fields of a `ModelRequest`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from eventsink.events import ToolSpec
from eventsink.events.codec import to_draft
from eventsink.events.redaction import MASK, is_secret_name
from eventsink.events.values import Converter, Json
from eventsink.session.history import ContextEvent

Sent = range | ContextEvent

_MESSAGE_FIELDS = ("type", "role", "content", "tool_call_id", "is_error")
_SCHEMA_NAMES = frozenset({"function", "parameters", "input_schema", "schema"})


def settings_field(settings: Mapping[str, Any] | None) -> Json | None:
    given = {name: value for name, value in (settings or {}).items() if value is not None}
    return _without_credentials(Converter().convert(given)) or None


def tools_field(tools: Iterable[Any]) -> list[Any] | None:
    """Return the definitions as they are sent. A runtime's tool object is reduced to what the model is told."""
    definitions = (tool if isinstance(tool, Mapping) else _definition(ToolSpec.of(tool)) for tool in tools)
    return list(map(_without_credentials, definitions)) or None


def context_field(sent: Iterable[Sent] | None) -> list[Any] | None:
    if sent is None:
        return None
    entries: list[Any] = []
    for each in sent:
        if not isinstance(each, range):
            fields = to_draft(each).fields
            entries.append({name: fields[name] for name in _MESSAGE_FIELDS if name in fields})
        elif entries and isinstance(entries[-1], list) and entries[-1][1] == each.start:
            entries[-1][1] = each.stop
        elif each:
            entries.append([each.start, each.stop])
    return entries


def _definition(spec: ToolSpec) -> Json:
    return {"name": spec.name, "description": spec.description, "parameters": spec.parameters}


def _without_credentials(value: Any, name: Any = None) -> Any:
    """Mask the keys that headers and hosted tools carry. No model is sent them, so they are never stored."""
    if isinstance(value, str):
        return MASK if is_secret_name(name) else value
    if isinstance(value, list):
        return [_without_credentials(item, name) for item in value]
    if isinstance(value, Mapping) and name not in _SCHEMA_NAMES:
        return {key: _without_credentials(item, key) for key, item in value.items()}
    return value
