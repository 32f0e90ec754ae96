"""These classes put a response together from the chunks of its stream, one class for each API."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby
from typing import Any

from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.runtimes.loop.sdk_values import as_sent, field_at

# These fields come in pieces. Any other text is repeated whole, if at all.
_IN_PIECES = frozenset(
    {"content", "refusal", "reasoning", "reasoning_content", "arguments", "input"}
    | {"text", "thinking", "signature", "partial_json", "transcript"}
)


class ResponseStream(ABC):
    """A response stream takes chunks, as dicts or as the SDK's objects, and ignores those that it does not know.

    Attributes:
        head: The response's fields so far, without what the model has said. A usage in it is replaced, never changed.
        is_complete: Whether the model has finished.
    """

    def __init__(self) -> None:
        self.head: Json = {}
        self.is_complete = False

    @abstractmethod
    def add(self, chunk: Any) -> str:
        """Take the next chunk, and return the text that it adds to the answer."""

    @abstractmethod
    def response(self) -> Json:
        """Return the response as the API would have given it whole."""


class ChatStream(ResponseStream):
    def __init__(self) -> None:
        super().__init__()
        self._deltas: list[Json] = []
        self._calls: list[list[Json]] = []
        self._call_at: dict[object, list[Json]] = {}
        self._finish_reason = None

    def add(self, chunk: Any) -> str:
        if kind := field_at(chunk, "type"):  # the SDK's `stream` helper wraps each chunk, and adds events of its own
            return self.add(field_at(chunk, "chunk")) if kind == "chunk" else ""
        fields = _known(as_sent(chunk))
        choice: Json = next((each for each in fields.pop("choices", ()) if not each.get("index")), {})
        self.head |= {name: value for name, value in fields.items() if value}
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        self.is_complete = bool(self._finish_reason)
        self._deltas.append(delta := choice.get("delta") or {})
        for piece in delta.pop("tool_calls", None) or ():
            pieces = self._call_at.get(index := piece.pop("index", None))
            if not pieces or piece.get("id") not in (None, "", pieces[0].get("id")):  # some servers reuse an index
                self._calls.append(pieces := [])
                self._call_at[index] = pieces
            pieces.append(piece)
        return text if isinstance(text := delta.get("content"), str) else ""

    def response(self) -> Json:
        message = {"role": "assistant"} | _merged(self._deltas)
        if self._calls:
            message |= {"content": message.get("content") or None, "tool_calls": list(map(_merged, self._calls))}
        return self.head | {"choices": [{"index": 0, "message": message, "finish_reason": self._finish_reason}]}


class ResponsesStream(ResponseStream):
    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []

    def add(self, chunk: Any) -> str:
        match field_at(chunk, "type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return field_at(chunk, "delta") or ""
            case "response.output_item.done":
                self._items.append(as_sent(field_at(chunk, "item")))
            case "response.created":
                self.head = as_sent(field_at(chunk, "response"))
            case "response.completed" | "response.incomplete" | "response.failed":
                self.head, self.is_complete = as_sent(field_at(chunk, "response")), True
        return ""

    def response(self) -> Json:
        return self.head | {"output": self._items or self.head.get("output") or []}


class AnthropicStream(ResponseStream):
    def __init__(self) -> None:
        super().__init__()
        self._pieces: defaultdict[int, list[Json]] = defaultdict(list)

    def add(self, chunk: Any) -> str:
        index = field_at(chunk, "index")
        match field_at(chunk, "type"):
            case "message_start":
                self.head = as_sent(field_at(chunk, "message"))
            case "content_block_start":
                self._pieces[index].append(block := as_sent(field_at(chunk, "content_block")))
                if block.get("type") == "fallback":  # another model takes over
                    self.head["model"] = field_at(block, "to", "model")
            case "content_block_delta":
                delta = {name: value for name, value in as_sent(field_at(chunk, "delta")).items() if name != "type"}
                self._pieces[index].append({"citations": [delta["citation"]]} if "citation" in delta else delta)
                return delta.get("text") or ""
            case "content_block_stop" if field_at(chunk, "incomplete"):
                self._pieces.pop(index, None)
            case "message_delta":  # its counts are totals, and those that it leaves out still hold
                usage = (self.head.get("usage") or {}) | _known(as_sent(field_at(chunk, "usage")))
                self.head |= _known(as_sent(field_at(chunk, "delta"))) | {"usage": usage or None}
                self.is_complete = bool(self.head.get("stop_reason"))
        return ""

    def response(self) -> Json:
        blocks = list(map(_merged, self._pieces.values()))
        for block in blocks:
            if isinstance(arguments := parsed_arguments(block.pop("partial_json", None)), dict):
                block["input"] = arguments
        return self.head | {"content": blocks}


class GeminiStream(ResponseStream):
    def __init__(self) -> None:
        super().__init__()
        self._candidate: Json = {}
        self._parts: list[Json] = []

    def add(self, chunk: Any) -> str:
        fields = _known(as_sent(chunk))
        candidate = _known(next((each for each in fields.pop("candidates", ()) if not each.get("index")), {}))
        parts = field_at(candidate.pop("content", None), "parts") or []
        self.head |= fields
        self._candidate |= candidate
        self._parts += parts
        ending = field_at(self._candidate, "finish_reason") or field_at(self.head, "prompt_feedback", "block_reason")
        self.is_complete = bool(ending)
        return "".join(part.get("text") or "" for part in parts if not part.get("thought"))

    def response(self) -> Json:
        parts: list[Json] = []
        # A part with a signature must go back as it came, so only plain text is joined.
        for (is_plain, _), run in groupby(self._parts, lambda p: (p.keys() <= {"text", "thought"}, p.get("thought"))):
            pieces = list(run)
            parts += filter(lambda part: part.get("text"), [_merged(pieces)]) if is_plain else pieces
        return self.head | {"candidates": [self._candidate | {"content": {"role": "model", "parts": parts}}]}


def _known(fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else {}


def _merged(pieces: Iterable[Json]) -> Json:
    by_name: defaultdict[str, list[Any]] = defaultdict(list)
    for piece in pieces:
        for name, value in _known(piece).items():
            by_name[name].append(value)
    return {name: _merged_field(name, values) for name, values in by_name.items()}


def _merged_field(name: str, values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds == {str} and name in _IN_PIECES:
        return "".join(values)
    if kinds == {list}:
        return list(chain.from_iterable(values))
    if kinds == {dict} and len(values) > 1:
        return _merged(values)
    return next(filter(None, reversed(values)), values[-1])
