"""This module generates JSON Schemas from the models. `python -m eventsink.schemas DIR` writes them."""

from __future__ import annotations

import json
import re
import sys
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from eventsink.events.blocks import BLOCK_TYPES
from eventsink.events.codec import EVENT_CLASSES
from eventsink.events.notes import UnknownEvent
from eventsink.events.values import Json
from eventsink.projections.meta import meta_adapter

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_LOG_PROPERTIES = {
    "seq": {"type": "integer", "minimum": 1},
    "more": {"const": True, "description": "The next record belongs to the same batch."},
    "native_encoded": {"const": True, "description": "`native` uses the reversible encoding."},
    "hash": {"type": "string", "pattern": "^[0-9a-f]{64}$"},
}


def schemas() -> dict[str, str]:
    """Return the text of each schema file, by file name."""
    event = _events(*EVENT_CLASSES.values()) | {"required": ["type"]}
    event["not"] = {"anyOf": [{"required": [name]} for name in _LOG_PROPERTIES]}
    record = _events(*EVENT_CLASSES.values(), UnknownEvent)
    record["$defs"]["UnknownEvent"]["properties"]["type"]["not"] = {"enum": list(EVENT_CLASSES)}
    record |= {"properties": _LOG_PROPERTIES, "required": ["seq", "type", "uuid", "ts", "hash"]}
    documents = {
        "event": {"title": "A new event, as `eventsink record` takes it", **event},
        "record": {"title": "A line of events.jsonl", **record},
        "meta": meta_adapter().json_schema(mode="serialization"),
    }
    for document in documents.values():
        for schema in (document, *document["$defs"].values()):
            _describe_fields(schema)
    return {f"{name}.schema.json": json.dumps(_DIALECT | body, indent=2) + "\n" for name, body in documents.items()}


def _events(*classes: Any) -> Json:
    schema = TypeAdapter(reduce(or_, classes)).json_schema()
    schema["$defs"]["UnknownBlock"]["properties"]["type"]["not"] = {"enum": BLOCK_TYPES}
    for definition in schema["$defs"].values():
        for name in ("seq", "hash"):
            definition["properties"].pop(name, None)
    return schema


def _describe_fields(schema: Json) -> None:
    """Move each line under a docstring's `Attributes:` to the property that it explains."""
    summary, _, attributes = schema.get("description", "").partition("\n\nAttributes:\n")
    for name, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", attributes, re.MULTILINE):
        schema["description"] = summary
        schema["properties"][name]["description"] = " ".join(text.split())


if __name__ == "__main__":
    for file_name, text in schemas().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
