"""This module converts items, which are what the model saw and wrote, into messages."""

from __future__ import annotations

import re
from typing import Any

from eventsink.events import Extension, Image, Message, Text, Thinking
from eventsink.events.values import Json
from eventsink.formats.codex.entries import NAME, dig
from eventsink.formats.common.codex_markup import INJECTED, as_typed

SUMMARIES = ("compaction", "compaction_summary", "context_compaction")
FROM_OTHER_AGENTS = ("agent_message", "inter_agent_communication")
MESSAGES = frozenset({"message", "reasoning", "additional_tools", *SUMMARIES, *FROM_OTHER_AGENTS})

_DATA_URL = re.compile(r"data:([^;,]+);base64,")


def message(item: Json, model: str | None, fields: Json) -> Message:
    """Return the message for an item that is neither a tool call nor a tool result."""
    kind = item.get("type")
    if kind == "reasoning":
        parts = (*(item.get("summary") or ()), *(item.get("content") or ()))
        thought = Thinking(
            thinking="\n\n".join(part["text"] for part in parts), signature=item.get("encrypted_content")
        )
        return Message(role="assistant", content=[thought], model=model, **fields)
    if kind == "message" and item["role"] == "assistant":
        return Message(role="assistant", content=content(item["content"]), model=model, **fields)
    if not is_prompt(item):
        fields = fields | {"synthetic": True}
    body = content(item["content"]) if kind == "message" or kind in FROM_OTHER_AGENTS else [_extension(item)]
    if kind == "message" and item["role"] == "user":
        stored = body if isinstance(body, str) else [block.model_dump(exclude_none=True) for block in body]
        body = as_typed(stored, is_prompt=is_prompt(item))
    return Message(role=item.get("role") or "user", content=body, **fields)


def content(parts: Any) -> Any:
    """Convert an item's content into blocks, or into a string if it is a single piece of text."""
    if isinstance(parts, str):
        return parts
    blocks = [_block(part) for part in parts]
    return blocks[0].text if len(blocks) == 1 and isinstance(blocks[0], Text) else blocks


def is_prompt(item: Json) -> bool:
    """Return whether a person wrote an item.

    Codex sends its own context in the user's role too. Recent releases label it, and otherwise its opening words give
    it away.
    """
    if item.get("type") != "message" or item["role"] != "user":
        return False
    kinds = dig(item, "internal_chat_message_metadata_passthrough", "content_item_kinds")
    if kinds and "unknown" not in kinds:
        return any(kind.startswith("user.") for kind in kinds)
    parts = [{"text": item["content"]}] if isinstance(item["content"], str) else item["content"]
    return not all(INJECTED.match(part.get("text") or "") for part in parts)


def _block(part: Json) -> Text | Image | Extension:
    if part["type"] in ("input_text", "output_text", "text"):
        return Text(text=part["text"])
    if part["type"] == "input_image" and (url := part.get("image_url")):
        inline = _DATA_URL.match(url)
        return Image(media_type=inline[1], data=url[inline.end() :]) if inline else Image(url=url)
    return _extension(part)


def _extension(value: Json) -> Extension:
    return Extension(name=f"{NAME}.{value['type']}", data=value)
