"""This module says what counts of a message, a call or a result when two are compared, and writes that as text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from blake3 import blake3

from eventsink.errors import InvalidArgumentError
from eventsink.events import Extension, Image, Message, Text, ToolResult
from eventsink.events.base import Model
from eventsink.events.values import canonical_json

Ignore = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]

_ID = re.compile(r"(?:^|_)(?:id|uuid|signature)$|^encrypted_")


def ignoring(patterns: Ignore) -> Callable[[str], str]:
    """Return a function that puts one mark in the place of whatever any of the regular expressions matches."""
    try:
        compiled = [re.compile(each) for each in ([patterns] if isinstance(patterns, str | re.Pattern) else patterns)]
    except re.error as error:
        raise InvalidArgumentError(f"Cannot ignore {error.pattern!r}: {error}. Give a regular expression.") from None

    def mask(text: str) -> str:
        for pattern in compiled:
            text = pattern.sub("<ignored>", text)
        return text

    return mask


def value_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON in which the order of keys plays no part."""
    return value if isinstance(value, str) else canonical_json(value)


def arguments_text(arguments: Any) -> str:
    """Return a call's arguments in one spelling, whether a runtime kept them as JSON text or as a mapping."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return value_text({} if arguments is None else arguments)


def content_text(event: Message | ToolResult) -> str:
    """Return what a message or a result says. Thinking is left out, and so are calls, which are compared apart."""
    content = event.content
    if isinstance(content, list) and all(isinstance(block, Model) for block in content):
        return "\n".join(filter(None, map(_block_text, content)))
    return event.text


def _block_text(block: object) -> str | None:
    match block:
        case Text():
            return block.text
        case Image():
            return f"[image {block.url or block.path or blake3((block.data or '').encode()).hexdigest(6)}]"
        case Extension():
            return f"[{block.name} {value_text(_without_ids(block.data))}]"
    return None


def _without_ids(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_ids(item) for name, item in value.items() if not _ID.search(str(name))}
    return list(map(_without_ids, value)) if isinstance(value, list) else value
