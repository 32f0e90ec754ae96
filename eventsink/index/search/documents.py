"""This module decides what is searched in a record, and what a record can be filtered by."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from eventsink.events.values import Json
from eventsink.index.path_pattern import edit_facets
from eventsink.index.search.words import compose, spellings
from eventsink.projections.file_edits import edited_paths
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader

VERSION = f"5, Unicode {unicodedata.unidata_version}"  # an index of any other version is not used

# Stored indexes hold what these produce: raise `VERSION` when any of it changes.
_RECORD_TEXT = {
    "message": ("content",),
    "tool_result": ("content",),
    "label": ("text",),
    "custom": ("name", "data"),
    "interrupt": ("reason",),
    "request_part": ("value",),
    "request_finished": ("error", "text"),
    "session_finished": ("error",),
    "model_change": ("from_provider", "from_model", "to_provider", "to_model"),
    "thinking_level_change": ("from_level", "to_level"),
}
_BLOCK_TEXT = {
    "text": ("text",),
    "thinking": ("thinking",),
    "tool_call": ("name", "arguments"),
    "extension": ("name", "data"),
    "image": (),
}
_HEADINGS = {"label": "label", "model_change": "model change", "thinking_level_change": "thinking level change"}


class Document(NamedTuple):
    """A document is a record that has text to search."""

    fields: Json
    text: str
    ts: datetime

    @classmethod
    def of(cls, fields: Json) -> Document | None:
        kind = fields["type"]
        if kind not in _RECORD_TEXT or (kind == "custom" and fields.get("data") is None):
            return None
        if kind == "request_part" and fields.get("kind") in ("tools", "context"):  # these have only uuids
            return None
        content = fields.get("content")
        if kind in ("message", "tool_result") and isinstance(content, str):
            text = content
        elif kind in ("message", "tool_result") and _are_blocks(content, known_only=kind == "tool_result"):
            text = "\n".join(_text_of(block, _BLOCK_TEXT.get(block["type"], ())) for block in fields["content"])
        else:
            text = _text_of(fields, _RECORD_TEXT[kind])
        if isinstance(audit := fields.get("audit"), dict) and (error := audit.get("error") or "") not in text:
            text = f"{text}\n{error}"
        if kind in _HEADINGS:
            text = f"{_HEADINGS[kind]}: {text}"
        return cls(fields, compose(text), datetime.fromisoformat(fields["ts"])) if text else None

    @property
    def role(self) -> str | None:
        return self.fields.get("role") if self.fields["type"] == "message" else None

    @property
    def tools(self) -> list[str]:
        fields = self.fields
        if fields["type"] == "tool_result":
            return [str(fields["tool_name"])] if fields.get("tool_name") else []
        return [call["name"] for call in self._calls]

    @property
    def facets(self) -> set[str]:
        """The facets are everything that a query can require exactly."""
        facets = spellings(self.text)
        facets.add(f"type:{self.fields['type']}")
        if role := self.role:
            facets.add(f"role:{role}")
        for tool in self.tools:
            facets.add(f"tool:{tool.lower()}")
        for call in self._calls:
            facets.update(*map(edit_facets, edited_paths(call)))
        return facets

    @property
    def _calls(self) -> list[Json]:
        if self.fields["type"] == "message" and _are_blocks(blocks := self.fields["content"], known_only=False):
            return [block for block in blocks if block["type"] == "tool_call" and isinstance(block.get("name"), str)]
        return []


def read_document(log: LogReader, record: Record) -> Document | None:
    try:
        document = Document.of(record.fields)
        if document is None or document.ts.tzinfo:
            return document
    except (KeyError, TypeError, ValueError):
        pass
    raise log.invalid_record(record.offset)


def session_facets(workspace: str | None, tags: Mapping[str, str]) -> set[str]:
    facets = {f"tag:{json.dumps(tag)}" for tag in tags.items()}
    return facets if workspace is None else facets | {f"workspace:{workspace}"}


def _are_blocks(content: Any, *, known_only: bool) -> bool:
    """Return whether content is a list of blocks. A tool may return a list of its own that only looks like one."""
    return isinstance(content, list) and all(
        isinstance(block, dict) and isinstance(block.get("type"), str) and (not known_only or _is_result_block(block))
        for block in content
    )


def _is_result_block(block: Json) -> bool:
    names = {"text": {"text"}, "extension": {"name", "data"}}.get(block["type"])
    return block["type"] == "image" or (names is not None and block.keys() - {"type"} <= names)


def _text_of(fields: Json, names: tuple[str, ...]) -> str:
    return " ".join(part for name in names if name in fields for part in _parts(fields[name]))


def _parts(value: Any) -> Iterator[str]:
    """Yield keys and values as plain text, since JSON's escapes would join a newline's `n` to the next word."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        is_image = value.get("type") == "image"
        for key, item in value.items():
            if is_image and key in ("data", "source"):
                continue
            yield f"{key}:"
            yield from _parts(item)
    elif value is not None:
        yield json.dumps(value)
