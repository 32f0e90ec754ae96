"""This module converts the contents of Gemini's API into events, and back.

One content can answer several calls, so a list is first split into items, each of which becomes one event. Keys may be
spelt as the REST API spells them, or as its Python SDK does.

Calls often have no id. The model then pairs the calls and responses of one name by their order, so such a call is given
an id like `weather#0`. That id is never sent.
"""

from __future__ import annotations

import re
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from typing import Any

from pydantic.alias_generators import to_camel

from eventsink.errors import InvalidEventError
from eventsink.events import Extension, Image, Message, Text, Thinking, ToolCall, ToolResult
from eventsink.events.base import Model
from eventsink.events.values import Json
from eventsink.formats.common.fields import name, name_or_none, text
from eventsink.formats.common.openai_chat import blocks_of, restored, with_remainder

NATIVE_FORMAT, REST_FORMAT = "gemini-contents", "gemini-rest-contents"

_ANSWERS = "$answers"  # on a function response, the id of its call
_FROM = "$from"  # on a content that continues a reply, the number that its calls' ids are counted from
# Consecutive responses share a user's content, and any other item is its own content. These keys mark the exceptions.
# A loose item was a part that stood in the list by itself, which the SDK groups with its neighbours.
_OPENS, _JOINS, _LOOSE = "$opens", "$joins", "$loose"
_MARKS = (_ANSWERS, _FROM, _OPENS, _JOINS, _LOOSE)
_USER = {"role": "user"}
_GIVEN_ID = re.compile(r".*#(\d{1,9})", re.DOTALL)
_REST_KEYS = frozenset({"functionCall", "functionResponse", "inlineData"})
_OTHER_PART, _INLINE_DATA = "gemini.part", "gemini.inline_data"

_camel = cache(to_camel)


class ResponsePart(Json):
    """This dict is a function response that also knows its `call_id`, in case the responses before it are missing."""

    def __init__(self, part: Json, call_id: str) -> None:
        super().__init__((key, value) for key, value in part.items() if key not in _MARKS)
        self.call_id = call_id


def field_of(value: Any, key: str) -> Any:
    """Return a field of a dict under either spelling of its `key`, or None."""
    return value.get(key, value.get(_camel(key))) if isinstance(value, dict) else None


def split_contents(contents: Iterable[Json], before: Sequence[Json] = ()) -> list[Json]:
    """Split contents into items: one for each function response, and one for each run of other parts.

    `before` holds the items that these contents follow.
    """
    start = len(before)
    for is_models in (False, True):  # go back to the start of the model's latest reply
        while start and (before[start - 1].get("role") == "model") == is_models:
            start -= 1
    items, waiting = list(before[start:]), _WaitingCalls()
    for item in items:
        waiting.note(item)
    for content in contents:
        for item in _items_of(content, bool(items and answered_call(items[-1])), waiting):
            items.append(waiting.numbered(item))
            waiting.note(items[-1])
    return items[len(before) - start :]


def join_items(items: Iterable[Json]) -> list[Json]:
    """Return the contents that `split_contents` made these items from, with responses in the order of their calls."""
    contents: list[Json] = []
    after_result = after_loose = False
    for item, bare in _with_ordered_responses(items):
        is_result = _ANSWERS in item
        parts = [bare] if is_result else bare.get("parts") or []
        joins = _JOINS in item or (is_result and after_result and _OPENS not in item)
        if is_loose := _LOOSE in item or (joins and after_loose):
            contents += parts
        elif joins and contents and contents[-1].get("role") != "model":  # a trim may have taken what it joined
            contents[-1] = contents[-1] | {"parts": [*contents[-1].get("parts", ()), *parts]}
        else:
            contents.append(item.get(_OPENS, _USER) | {"parts": parts} if is_result else bare)
        after_result, after_loose = is_result, is_loose
    return contents


def answered_call(item: Json) -> str | None:
    """Return the id of the call that an item answers, or None if it is not a function response."""
    return item.get(_ANSWERS)


def calls_in(item: Json) -> list[Json]:
    """Return the fields of a `ToolCall` for each call that an item makes."""
    calls, seen = [], Counter[str]()
    for call in filter(None, (field_of(part, "function_call") for part in item.get("parts") or ())):
        tool = str(call.get("name"))
        call_id = name_or_none(call.get("id")) or _given_id(tool, item.get(_FROM, 0) + seen[tool])
        calls.append({"type": "tool_call", "id": call_id, "name": tool, "arguments": call.get("args")})
        seen[tool] += 1
    return calls


def from_item(item: Json, **fields: Any) -> Message | ToolResult:
    """Return the event for an item. Its `native` holds only what the other fields cannot give back."""
    event: Message | ToolResult
    try:
        if call_id := answered_call(item):
            parts, response = [item], field_of(item, "function_response")
            content, is_error = outcome_of(response.get("response"))
            fields["is_error"] = is_error or bool(fields.get("is_error"))
            event = ToolResult(tool_call_id=call_id, tool_name=name(response["name"]), content=content, **fields)
        else:
            parts, calls, role = item.get("parts") or [], iter(calls_in(item)), item.get("role") or "user"
            blocks: Any = [next(calls) if field_of(part, "function_call") else block_of(part) for part in parts]
            is_text = len(blocks) == 1 and blocks[0]["type"] == "text"
            role = "assistant" if role == "model" else role
            event = Message(role=role, content=blocks[0]["text"] if is_text else blocks, **fields)
        is_rest = any(not _REST_KEYS.isdisjoint(part) for part in parts)
    except (KeyError, TypeError, AttributeError):
        raise _invalid() from None
    form = REST_FORMAT if is_rest else NATIVE_FORMAT
    event = with_remainder(event, item, partial(_plain_item, is_rest=is_rest), form)
    return event.replace(native_format=form) if is_rest else event


def to_item(event: Message | ToolResult) -> Json:
    """Return the item that `from_item` was given, or the closest equivalent for an event from elsewhere."""
    is_rest = event.native_format == REST_FORMAT
    return restored(event, _plain_item(event, is_rest), REST_FORMAT if is_rest else NATIVE_FORMAT)


class _WaitingCalls:
    """These are the model's latest calls that have no response yet."""

    def __init__(self) -> None:
        self._ids: defaultdict[str, list[str]] = defaultdict(list)
        self._is_replying, self._count = False, 0

    def numbered(self, item: Json) -> Json:
        """Return the item so that its calls' ids differ from those that the same reply has given already."""
        is_continued = self._is_replying and self._count and item.get("role") == "model" and calls_in(item)
        return item | {_FROM: self._count} if is_continued else item

    def note(self, item: Json) -> None:
        was_replying, self._is_replying = self._is_replying, item.get("role") == "model"
        if self._is_replying and not was_replying:
            self._ids.clear()
            self._count = 0
        if call_id := answered_call(item):
            with suppress(ValueError):
                self._ids[field_of(item, "function_response").get("name")].remove(call_id)
        for call in calls_in(item):
            self._ids[call["name"]].append(call["id"])
            self._count += 1

    def answered_by(self, part: Json, rivals: int) -> str:
        """Return the id of the call that a response answers. Its content has `rivals` with its name, itself included.

        Where some are missing, their order says nothing, so a `ResponsePart` is believed.
        """
        response = field_of(part, "function_response")
        ids = self._ids[tool := response["name"]]
        if (own := name_or_none(response.get("id"))) and (own in ids or not any(map(_GIVEN_ID.fullmatch, ids))):
            return own
        if rivals < len(ids) and isinstance(part, ResponsePart) and part.call_id in ids:
            return part.call_id
        return ids[0] if ids else f"{tool[:200]}#none"


def _items_of(content: Json, after_result: bool, waiting: _WaitingCalls) -> Iterator[Json]:
    """Yield a content's items. The caller tells `waiting` of each before it takes the next."""
    is_loose = "parts" not in content and "role" not in content
    parts = [content] if is_loose else content.get("parts") or []
    envelope = {key: value for key, value in content.items() if key != "parts"}
    try:
        rivals = Counter(each["name"] for part in parts if (each := field_of(part, "function_response")))
        is_valid = isinstance(parts, list) and all(isinstance(part, dict) for part in parts)
        is_valid = is_valid and all(isinstance(field_of(part, "function_call") or {}, dict) for part in parts)
    except (KeyError, TypeError):
        is_valid = False
    if not is_valid or "content" in content or not all(map(name_or_none, rivals)):
        raise _invalid()
    if not rivals:
        role = "model" if field_of(content, "function_call") else "user"
        yield {"role": role, "parts": parts, _LOOSE: True} if is_loose else content
        return
    marks: Json = {_LOOSE: True} if is_loose else {_OPENS: envelope} if envelope != _USER or after_result else {}
    is_first = True
    for are_results, run in groupby(parts, lambda part: bool(field_of(part, "function_response"))):
        if not are_results:
            yield envelope | {"parts": list(run)} | ({} if is_first else {_JOINS: True})
            marks = {_JOINS: True}
        for part in run if are_results else ():
            tool = field_of(part, "function_response")["name"]
            yield part | marks | {_ANSWERS: waiting.answered_by(part, rivals[tool])}
            rivals[tool], marks = rivals[tool] - 1, {}
        is_first = False


def _with_ordered_responses(items: Iterable[Json]) -> Iterator[tuple[Json, Json]]:
    """Yield each item with what belongs in its place, free of marks. Tools may have finished in any order."""
    for _, group in groupby(items, lambda item: _ANSWERS in item):
        run = list(group)
        placed = list(run)
        by_tool: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for at, item in enumerate(run):
            if given := _GIVEN_ID.fullmatch(item.get(_ANSWERS, "")):
                by_tool[given[0].rpartition("#")[0]].append((int(given[1]), at))
        for found in by_tool.values():
            for (_, place), (_, source) in zip(found, sorted(found), strict=True):
                placed[place] = run[source]
        for item, part in zip(run, placed, strict=True):
            bare = {key: value for key, value in part.items() if key not in _MARKS}
            yield item, ResponsePart(bare, part[_ANSWERS]) if _ANSWERS in part else bare


def _given_id(tool: str, number: int) -> str:
    return f"{tool[:200]}#{number}"


def _invalid() -> InvalidEventError:
    return InvalidEventError(
        "A Gemini content has a role and a list of parts, and a function response has a name. Correct it."
    )


def outcome_of(response: Any) -> tuple[Any, bool]:
    """Return a response's content and whether it is an error. The API reserves the keys `output` and `error`."""
    match response:
        case {"output": str(said)} | {"error": str(said)} if len(response) == 1:
            return said, "error" in response
    return response, isinstance(response, dict) and bool(response.get("error"))


def block_of(part: Json) -> Json:
    """Return the fields of the block for a part that is neither a function call nor a response."""
    if (said := part.get("text")) is not None:
        kind = "thinking" if part.get("thought") else "text"
        return {"type": kind, kind: text(said)}
    if isinstance(data := field_of(blob := field_of(part, "inline_data"), "data"), bytes | str):
        media = {"media_type": field_of(blob, "mime_type"), "data": _base64(data)}
        is_image = str(media["media_type"]).startswith("image/")
        return {"type": "image"} | media if is_image else {"type": "extension", "name": _INLINE_DATA, "data": media}
    readable = {key: _base64(value) if isinstance(value, bytes) else value for key, value in part.items()}
    return {"type": "extension", "name": _OTHER_PART, "data": readable}


def _base64(data: bytes | str) -> str:
    return b64encode(data).decode() if isinstance(data, bytes) else data


def _plain_item(event: Message | ToolResult, is_rest: bool) -> Json:
    if isinstance(event, Message):
        blocks = blocks_of(event) if isinstance(event.content, list) else [Text(text=event.text)]
        parts = [part for block in blocks if (part := _plain_part(block, is_rest)) is not None]
        return {"role": "model" if event.role == "assistant" else "user", "parts": parts}
    said = event.text if blocks_of(event) else event.content
    response = said if isinstance(said, dict) else {"error" if event.is_error else "output": said}
    answer = _sent_id(event.tool_call_id) | {"name": event.tool_name, "response": response}
    return {"functionResponse" if is_rest else "function_response": answer, _ANSWERS: event.tool_call_id}


def _plain_part(block: Model, is_rest: bool) -> Any:
    match block:
        case Text():
            return {"text": block.text}
        case Thinking():
            return {"text": block.thinking, "thought": True}
        case ToolCall():
            call = _sent_id(block.id) | {"name": block.name}
            call |= {} if block.arguments is None else {"args": block.arguments}
            return {"functionCall" if is_rest else "function_call": call}
        case Image(data=str(data)):
            return _inline_part(block.media_type, data, is_rest)
        case Image(url=str(url)):
            return {"file_data": {"file_uri": url, "mime_type": block.media_type}}
        case Extension(data={"data": str(data)}) if block.name == _INLINE_DATA:
            return _inline_part(block.data.get("media_type"), data, is_rest)
        case Extension() if block.name == _OTHER_PART:
            return block.data
    return None


def _inline_part(media_type: str | None, data: str, is_rest: bool) -> Json:
    if is_rest:
        return {"inlineData": {"mimeType": media_type, "data": data}}
    with suppress(ValueError):
        return {"inline_data": {"mime_type": media_type, "data": b64decode(data, validate=True)}}
    return {"inline_data": {"mime_type": media_type, "data": data}}


def _sent_id(call_id: str) -> Json:
    return {} if _GIVEN_ID.fullmatch(call_id) or call_id.endswith("#none") else {"id": call_id}
