"""This module sorts the parts of a message as Gemini CLI and Qwen Code store them."""

from __future__ import annotations

from typing import Any, NamedTuple

from eventsink.events import ToolCall
from eventsink.events.values import Json
from eventsink.formats.common.gemini import block_of

_READ_ONLY = frozenset(
    {"read_file", "read_many_files", "list_directory", "glob", "grep_search", "search_file_content"}
    | {"google_web_search", "web_search", "get_internal_docs"}
)


class Parts(NamedTuple):
    """These are a message's function `calls` and `responses`, and its other parts as `blocks`."""

    blocks: list[Json]
    calls: list[Json]
    responses: list[Json]

    @classmethod
    def of(cls, content: Any) -> Parts:
        """Sort `content`, which is text, a part, or a list of either."""
        parts = cls([], [], [])
        for each in filter(None, content if isinstance(content, list) else [content]):
            part: Json = {"text": each} if isinstance(each, str) else each
            if "functionCall" in part:
                parts.calls.append(part["functionCall"])
            elif "functionResponse" in part:
                parts.responses.append(part["functionResponse"])
            elif part.get("text") != "":
                parts.blocks.append(block_of(part))
        return parts

    @property
    def text(self) -> str:
        """This is what the message says, without its thoughts."""
        return "".join(block["text"] for block in self.blocks if block["type"] == "text")

    @property
    def signature(self) -> tuple[Any, ...]:
        """This is equal for a message and for the copy that a compaction makes of it."""
        return self.text.strip(), *dict.fromkeys(each.get("id") for each in self.calls + self.responses)


def is_qwen_entry(line: Json) -> bool:
    """Return whether a line is Qwen Code's, which differs from one of Claude Code's only in what it holds."""
    match line:
        case {"sessionId": str(), "uuid": _, "message": {"parts": _}}:
            return True
    return isinstance(line.get("sessionId"), str) and "uuid" in line and "systemPayload" in line


def call_id(call: Json) -> str:
    """Return the id of a function call or response. One that has none is known by its name."""
    return str(call.get("id") or call["name"])


def tool_call(call: Json) -> ToolCall:
    """Return the block for a function call."""
    effect: Any = "read_only" if call["name"] in _READ_ONLY else None
    return ToolCall(id=call_id(call), name=call["name"], arguments=call.get("args"), side_effect=effect)
