"""These functions check single values, for code that builds an event's fields without its pydantic model."""

from __future__ import annotations

from typing import Any

_MAX_NAME_LENGTH = 1000  # leaves room for a suffix


def text(value: Any) -> str:
    """Return `value` if it is a string, and raise `TypeError` otherwise."""
    if type(value) is not str:
        raise TypeError
    return value


def name(value: Any) -> str:
    """Return `value` if it can serve as an id or a name, and raise `TypeError` otherwise."""
    if type(value) is not str or not 0 < len(value) <= _MAX_NAME_LENGTH:
        raise TypeError
    return value


def name_or_none(value: Any) -> str | None:
    """Return `value` if it can serve as an id or a name, and None otherwise."""
    return value if type(value) is str and 0 < len(value) <= _MAX_NAME_LENGTH else None


def count_or_none(value: Any) -> int | None:
    """Return `value` if it is a non-negative integer that JSON holds exactly, and None otherwise."""
    return value if type(value) is int and 0 <= value < 2**53 else None


def texts_of(content: Any) -> list[str]:
    """Return the texts in a message's content."""
    return [content] if type(content) is str else [block["text"] for block in content if block["type"] == "text"]
