"""This module takes Codex's wrappers off what a person typed and what a tool printed. `native` keeps them."""

from __future__ import annotations

import json
import re
import shlex
from contextlib import suppress
from typing import Any

from eventsink.events.values import Json

SHELL_PREFIX = "! "

INJECTED = re.compile(
    r"\s*(?:# AGENTS\.md instructions|Warning: apply_patch was requested via |Warning: The maximum number of unified "
    r"|<(?:environment_context|user_instructions|user_shell_command|user_action|turn_aborted|subagent_notification"
    r"|skill|hook_prompt|goal_context|codex_internal_context|recommended_plugins)[\s>])",
    re.IGNORECASE,
)
_IMAGE_TAG = re.compile(r"</?image(?: [^>]*)?>")
_REQUEST = "## My request for Codex:"


def as_typed(content: Any, *, is_prompt: bool) -> Any:
    """Return a user message's content, which is text or stored blocks, without the markup that Codex put around it."""
    if isinstance(content, str):
        return _request(content) if is_prompt else _shell_command(content)
    if not is_prompt:
        return content
    own = [block for block in content if not _is_markup(block.get("text", ""))] or content
    return [block | {"text": _request(block["text"])} if block["type"] == "text" else block for block in own]


def wrapped_output(text: str) -> tuple[str, Json] | None:
    """Return the output and the metadata of a command, if `text` is the JSON in which older releases wrote them."""
    if text.startswith("{") and '"exit_code"' in text:
        with suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"output": str(output), "metadata": {"exit_code": int()} as metadata}:
                    return output, metadata
    return None


def for_reading(record: Json) -> Json:
    """Return a stored record as views show it. Version 1 of the importer stored the wrappers too."""
    content = record.get("content")
    if record["type"] == "tool_result":
        wrapped = isinstance(content, str) and wrapped_output(content)
        return record | {"content": wrapped[0]} if wrapped else record
    if record["type"] != "message" or not content:
        return record
    if record["role"] == "user":
        return record | {"content": as_typed(content, is_prompt=not record.get("synthetic"))}
    return record if isinstance(content, str) else record | {"content": list(map(_with_command_line, content))}


def _is_markup(text: str) -> bool:
    return bool(INJECTED.match(text) or _IMAGE_TAG.fullmatch(text))


def _request(text: str) -> str:
    """Return the words after what an IDE says of its open files."""
    return (
        (text.rpartition(_REQUEST)[2].strip() or text) if text.lstrip().startswith("# ") and _REQUEST in text else text
    )


def _shell_command(text: str) -> str:
    if (inner := text.removeprefix("<user_shell_command>")) == text:
        return text
    command, _, result = inner.rstrip().removesuffix("</user_shell_command>").partition("</command>")
    result = result.strip().removeprefix("<result>").removesuffix("</result>")
    return f"{SHELL_PREFIX}{command.strip().removeprefix('<command>').strip()}\n{result}".rstrip()


def _with_command_line(block: Json) -> Json:
    match block:
        case {"arguments": {"command": [str(), "-lc" | "-c", str(line)]} as arguments, "name": "shell" | "local_shell"}:
            return block | {"arguments": arguments | {"command": line}}
        case {"arguments": {"command": list(words)} as arguments, "name": "shell" | "local_shell"}:
            return block | {"arguments": arguments | {"command": shlex.join(map(str, words))}}
    return block
