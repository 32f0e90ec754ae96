"""This module separates what a person typed from the tags that Claude Code wraps around it.

Transcripts use it too, so it is kept apart from the importer, which takes longer to load.
"""

from __future__ import annotations

import re

from eventsink.events.values import Json
from eventsink.formats.common.fields import texts_of

_ELEMENT = re.compile(r"\s*<(ide_[a-z_]+|[a-z]+(?:-[a-z]+)+)(?: [^<>]{0,500})?>(.*?)</\1>\s*", re.DOTALL)
_REMINDER = "<system-reminder>"
_OUTPUT = ("local-command-stdout", "local-command-stderr", "bash-stdout", "bash-stderr")


def split_markup(text: str) -> tuple[list[tuple[str, str]], str]:
    """Return the name and content of each element around a text, and the text without them."""
    before, rest = _leading_elements(text)
    words, opening, reminders = rest.partition(_REMINDER)
    after, remainder = _leading_elements(opening + reminders)
    return (before, rest) if remainder else (before + after, words.rstrip() if after else words)


def typed_command(elements: list[tuple[str, str]]) -> str | None:
    """Return the slash or shell command that some elements stand for, as it was typed."""
    parts = dict(elements)
    if "bash-input" in parts:
        return f"!{parts['bash-input']}"
    if "command-name" in parts:
        return f"/{parts['command-name'].removeprefix('/')} {parts.get('command-args', '')}".strip()
    return None


def for_reading(record: Json) -> Json:
    """Return a stored record as views show it: the person's commands as typed, and added context as attachments."""
    content = record.get("content", "") if record.get("role") == "user" else ""
    if not any("</" in text for text in texts_of(content)):
        return record
    shown, blocks = record.copy(), []
    given: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for block in given:
        elements, words = split_markup(block["text"]) if block["type"] == "text" else ([], "")
        if not elements:
            blocks.append(block)
            continue
        if command := typed_command(elements):
            shown.pop("synthetic", None)
            elements = [(name, inner) for name, inner in elements if not name.startswith(("command-", "bash-input"))]
        texts = [command, *(inner for name, inner in elements if name in _OUTPUT), words]
        added = [{"type": "extension", "name": name, "data": inner} for name, inner in elements if name not in _OUTPUT]
        blocks += [*added, *({"type": "text", "text": text} for text in texts if text)]
    return shown | {"content": blocks}


def _leading_elements(text: str) -> tuple[list[tuple[str, str]], str]:
    elements, end = [], 0
    while found := _ELEMENT.match(text, end):
        elements.append((found[1], found[2]))
        end = found.end()
    return elements, text[end:]
