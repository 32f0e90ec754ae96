"""This module reads tool definitions, and makes the hashes that show when they have changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from eventsink.errors import InvalidArgumentError
from eventsink.events.base import Model, Name
from eventsink.events.blocks import SideEffect
from eventsink.events.values import Json, hash_arguments

_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "params_json_schema", "parameters_json_schema")


class ToolSpec(Model):
    """A tool spec is a tool's definition as a model sees it.

    Attributes:
        name: The tool's name.
        description: What the model is told that the tool does.
        parameters: The JSON Schema of the tool's arguments.
        side_effect: What running it does: `read_only`, `mutating` or `external`. It is no part of the tool's hash.
    """

    name: Name
    description: str = ""
    parameters: Any = None
    side_effect: SideEffect | None = None

    @classmethod
    def of(cls, tool: Any) -> Self:
        """Return the spec of `tool`, which is an OpenAI, Anthropic or MCP definition, or a runtime's tool object."""
        if isinstance(tool, cls):
            return tool

        def field(source: Any, name: str) -> Any:
            return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)

        if isinstance(nested := field(tool, "function"), Mapping):
            tool = nested
        name = field(tool, "name") or field(tool, "type")  # a hosted tool has only a type
        if not isinstance(name, str):
            raise InvalidArgumentError(f"A tool needs a name, and this {type(tool).__name__} has none. Use ToolSpec.")
        schemas = (field(tool, key) for key in _SCHEMA_FIELDS)
        return cls(
            name=name,
            description=field(tool, "description") or "",
            parameters=next((schema for schema in schemas if schema is not None), None),
            side_effect=field(tool, "side_effect"),
        )


def tool_registry(tools: Iterable[Any]) -> Json:
    """Return a session's `tool_registry_hash` and `tool_hashes`. The order of tools and of keys plays no part."""
    table: Json = {}
    for spec in map(ToolSpec.of, tools):
        definition = {"description": spec.description, "parameters": spec.parameters}
        if table.setdefault(spec.name, definition) != definition:
            raise InvalidArgumentError(f"Two different tools are named {spec.name!r}. Rename one.")
    return {
        "tool_registry_hash": hash_arguments(table),
        "tool_hashes": {name: hash_arguments(table[name]) for name in sorted(table)},
    }
