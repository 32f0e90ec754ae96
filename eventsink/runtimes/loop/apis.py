"""These classes hold all that differs between the providers' APIs.

A message is an entry of the caller's list. It is split into items, each of which becomes one event.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from eventsink.errors import InvalidEventError
from eventsink.events import Message, ToolCall, ToolResult
from eventsink.events.values import Converter, Json
from eventsink.formats.common import anthropic, gemini, openai_chat, openai_responses
from eventsink.runtimes.loop import streams
from eventsink.runtimes.loop.sdk_values import as_sent, field_at
from eventsink.session.history import ContextEvent

ApiName = Literal["openai", "openai-responses", "anthropic", "gemini"]

_SEVERAL = "$items"  # holds the items of an event from elsewhere, which may be none or many
_BLANK_SCREEN = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)


class ModelApi(ABC):
    """A model API converts one provider's messages and responses. The defaults are what most APIs do.

    Attributes:
        name: The API's name, as `read_usage` takes it.
        provider: Who bills for it, unless the caller says otherwise.
        list_name: The client's keyword for the list of messages.
        model_name: A response's field for its model.
        usage_name: A response's field for its usage.
        stream: The class that reads its streams.
    """

    name: ClassVar[ApiName]
    provider: ClassVar[str]
    list_name: ClassVar[str] = "messages"
    model_name: ClassVar[str] = "model"
    usage_name: ClassVar[str] = "usage"
    stream: ClassVar[type[streams.ResponseStream]]

    def as_message(self, value: Any) -> Json:
        """Return a copy of an entry of the caller's list, as the client would send it."""
        message = as_sent(value)
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidEventError(
                f"A message is a dict or SDK object with a role. This {type(value).__name__} is not."
            )
        return message

    def prompt(self, text: str) -> Json:
        return {"role": "user", "content": text}

    def split(self, messages: Iterable[Json], before: Sequence[Json] = ()) -> list[Json]:
        """Return the items of messages that follow the items `before`."""
        return list(messages)

    def join(self, items: Iterable[Json]) -> list[Json]:
        return list(items)

    def is_reply(self, item: Json) -> bool:
        return item.get("role") == "assistant"

    def result_item(self, result: ToolResult, caller: Json) -> Json:
        """Return the item that tells the model of a result, whose content is whatever the tool returned.

        `caller` is the item that made the call.
        """
        return self.to_item(result.replace(content=None)) | {"content": _as_content(result.content)}

    def tool_reply(self, item: Json) -> Json:
        """Return a copy of a result's item, for the caller to put in the list."""
        return dict(as_sent(item))

    def caveat(self, response: Json) -> str | None:
        """Return why a response may have cost more than its usage says, if there is a reason."""
        return None

    @abstractmethod
    def to_event(self, item: Json, **fields: Any) -> ContextEvent: ...

    @abstractmethod
    def to_item(self, event: ContextEvent) -> Json: ...

    @abstractmethod
    def answered_call(self, item: Json) -> str | None: ...

    @abstractmethod
    def call_ids(self, item: Json) -> list[str]: ...

    @abstractmethod
    def reply_in(self, response: Any) -> list[Json]:
        """Return the messages that a response adds to the list."""

    @abstractmethod
    def stop_reason(self, response: Json) -> Any: ...


class ChatApi(ModelApi):
    name, provider, stream = "openai", "openai", streams.ChatStream

    def to_event(self, item: Json, **fields: Any) -> ContextEvent:
        match item.get("content"):
            case [*parts] if any(field_at(part, "type") in ("tool_use", "tool_result") for part in parts):
                raise InvalidEventError("These are Anthropic's messages. Make the recorder with api='anthropic'.")
        if not fields.get("is_error"):
            fields.pop("is_error", None)
        return openai_chat.from_chat(item, **fields)

    def to_item(self, event: ContextEvent) -> Json:
        return openai_chat.to_chat(event)

    def answered_call(self, item: Json) -> str | None:
        return item.get("tool_call_id") if item.get("role") == "tool" else None

    def call_ids(self, item: Json) -> list[str]:
        return [call_id for call in item.get("tool_calls") or () if (call_id := field_at(call, "id"))]

    def reply_in(self, response: Any) -> list[Json]:
        message = as_sent(field_at(response, "choices", 0, "message")) or {}
        return [message] if any(value for name, value in message.items() if name != "role") else []

    def stop_reason(self, response: Json) -> Any:
        return field_at(response, "choices", 0, "finish_reason")


class ResponsesApi(ModelApi):
    name, provider, list_name, stream = "openai-responses", "openai", "input", streams.ResponsesStream

    def as_message(self, value: Any) -> Json:
        item = as_sent(value)
        if not isinstance(item, dict) or not isinstance(item.get("role") or item.get("type") or item.get("id"), str):
            raise InvalidEventError(
                f"An input item is a dict or SDK object with a role or a type. This {type(value).__name__} is not."
            )
        return item

    def join(self, items: Iterable[Json]) -> list[Json]:
        joined: list[Json] = []
        callers: dict[str, Json] = {}
        for item in (each for given in items for each in given.get(_SEVERAL, [given])):
            callers |= dict.fromkeys(self.call_ids(item), item)
            caller = callers.get(self.answered_call(item) or "")
            if caller and item["type"] == "function_call_output" and caller["type"] != "function_call":
                closed = ToolResult(tool_call_id=item["call_id"], content=item["output"], is_error=True)
                joined.append(self.result_item(closed, caller))  # an orphan was closed without a look at its kind
            else:
                joined.append(item)
        return joined

    def is_reply(self, item: Json) -> bool:
        kind = str(item.get("type", "item_reference"))
        is_input = kind.endswith(("_output", "_response", "_reference")) or kind == "compaction"
        return super().is_reply(item) if "role" in item else not is_input

    def result_item(self, result: ToolResult, caller: Json) -> Json:
        kind, output = caller["type"] if openai_responses.is_call(caller) else "function_call", result.content
        if kind == "computer_call":  # its only valid output is a screenshot
            output = (
                output if isinstance(output, Mapping) else {"type": "computer_screenshot", "image_url": _BLANK_SCREEN}
            )
        elif not (isinstance(output, list) and (kind == "shell_call" or _are_all(output, _is_input_part))):
            return openai_responses.to_items(result.replace(content=_as_text(output)), {result.tool_call_id: kind})[0]
        return {"type": f"{kind}_output", "call_id": result.tool_call_id, "output": as_sent(output)}

    def to_event(self, item: Json, **fields: Any) -> ContextEvent:
        return openai_responses.to_event(item, {}, **fields)

    def to_item(self, event: ContextEvent) -> Json:
        items = openai_responses.to_items(event, {})
        return items[0] if len(items) == 1 else {_SEVERAL: items}

    def answered_call(self, item: Json) -> str | None:
        return openai_responses.answered_call(item)

    def call_ids(self, item: Json) -> list[str]:
        return [item["call_id"]] if openai_responses.is_call(item) else []

    def reply_in(self, response: Any) -> list[Json]:
        return list(as_sent(field_at(response, "output")) or ())

    def stop_reason(self, response: Json) -> Any:
        return field_at(response, "incomplete_details", "reason") or response.get("status")


class AnthropicApi(ModelApi):
    name, provider, stream = "anthropic", "anthropic", streams.AnthropicStream

    def split(self, messages: Iterable[Json], before: Sequence[Json] = ()) -> list[Json]:
        return anthropic.split_messages(messages, before)

    def join(self, items: Iterable[Json]) -> list[Json]:
        return anthropic.join_items(items)

    def caveat(self, response: Json) -> str | None:
        return "the response was not read to its end" if response.get("stop_reason", "") is None else None

    def to_event(self, item: Json, **fields: Any) -> ContextEvent:
        return anthropic.from_item(item, **fields)

    def to_item(self, event: ContextEvent) -> Json:
        return anthropic.to_item(event)

    def answered_call(self, item: Json) -> str | None:
        return anthropic.answered_call(item)

    def call_ids(self, item: Json) -> list[str]:
        blocks = item["content"] if isinstance(item.get("content"), list) else ()
        return [field_at(block, "id") for block in blocks if field_at(block, "type") == "tool_use"]

    def reply_in(self, response: Any) -> list[Json]:
        content = as_sent(field_at(response, "content"))
        return [{"role": "assistant", "content": content}] if content else []

    def stop_reason(self, response: Json) -> Any:
        return response.get("stop_reason")


class GeminiApi(ModelApi):
    name, provider, list_name, stream = "gemini", "google", "contents", streams.GeminiStream
    model_name, usage_name = "model_version", "usage_metadata"

    def as_message(self, value: Any) -> Json:
        match as_sent(value):
            case [*parts]:
                return {"role": "user", "parts": list(map(self.as_message, parts))}
            case str(text):
                return {"text": text}
            case {"uri": uri, "mime_type": media_type}:  # an uploaded file
                return {"file_data": {"file_uri": uri, "mime_type": media_type}}
            case dict(content):
                return content
        raise InvalidEventError(
            f"Gemini's list holds contents, parts, files and text. Make this {type(value).__name__} into a Part."
        )

    def prompt(self, text: str) -> Json:
        return {"role": "user", "parts": [{"text": text}]}

    def split(self, messages: Iterable[Json], before: Sequence[Json] = ()) -> list[Json]:
        return gemini.split_contents(messages, before)

    def join(self, items: Iterable[Json]) -> list[Json]:
        return gemini.join_items(items)

    def is_reply(self, item: Json) -> bool:
        return item.get("role") == "model"

    def result_item(self, result: ToolResult, caller: Json) -> Json:
        output = result.content if isinstance(result.content, str) else Converter().convert(result.content)
        return self.to_item(result.replace(content=output if isinstance(output, str | dict) else {"output": output}))

    def tool_reply(self, item: Json) -> Json:
        return gemini.ResponsePart(as_sent(item), str(self.answered_call(item)))

    def caveat(self, response: Json) -> str | None:
        has_looped = field_at(response, "automatic_function_calling_history")
        return "automatic function calling hides the usage of its earlier requests" if has_looped else None

    def to_event(self, item: Json, **fields: Any) -> ContextEvent:
        return gemini.from_item(item, **fields)

    def to_item(self, event: ContextEvent) -> Json:
        return gemini.to_item(event)

    def answered_call(self, item: Json) -> str | None:
        return gemini.answered_call(item)

    def call_ids(self, item: Json) -> list[str]:
        return [call["id"] for call in gemini.calls_in(item)]

    def reply_in(self, response: Any) -> list[Json]:
        content = as_sent(field_at(response, "candidates", 0, "content"))
        return [{"role": "model"} | content] if field_at(content, "parts") else []

    def stop_reason(self, response: Json) -> Any:
        return field_at(response, "candidates", 0, "finish_reason")


APIS: dict[str, ModelApi] = {api.name: api for api in (ChatApi(), ResponsesApi(), AnthropicApi(), GeminiApi())}


def as_call(value: Any) -> tuple[ToolCall, bool]:
    """Return a `ToolCall` for a model's call in any API's form, and whether the model gave it its id."""
    if isinstance(value, ToolCall):
        return value, True
    match call := as_sent(value):
        case {"type": "tool_use", "id": call_id, "name": name}:
            return ToolCall(id=call_id, name=name, arguments=call.get("input")), True
        case dict() if openai_responses.is_call(call):
            return openai_responses.tool_call(call, {}), True
        case {"function_call": {"name": str()} as inner} | {"functionCall": {"name": str()} as inner}:
            return ToolCall(**gemini.calls_in({"parts": [call]})[0]), bool(inner.get("id"))
        case {"name": str()} if "type" not in call and "arguments" not in call:
            return as_call({"function_call": call})
    event = openai_chat.plain_event({"role": "assistant", "tool_calls": [call]})
    if isinstance(event, Message) and event.tool_calls:
        return event.tool_calls[0], True
    raise InvalidEventError(f"Give a tool's name, or the model's call of it, not a {type(value).__name__}.")


def _as_content(result: Any) -> Any:
    return as_sent(result) if isinstance(result, list) and _are_all(result, _is_block) else _as_text(result)


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(Converter().convert(result))


def _are_all(values: list[Any], is_one: Any) -> bool:
    return bool(values) and all(map(is_one, values))


def _is_block(value: Any) -> bool:
    match value:
        case {"type": "text", "text": str()} | {"type": "image" | "document", "source": {"type": str()}}:
            return True
    return False


def _is_input_part(value: Any) -> bool:
    return field_at(value, "type") in ("input_text", "input_image", "input_file")
