"""Checks for a format that builds its events' fields without the models."""

from __future__ import annotations

from typing import Any

_MAX_NAME_LENGTH = 1000  # leaves room for a suffix


def text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError
    return value


def name(value: Any) -> str:
    if type(value) is not str or not 0 < len(value) <= _MAX_NAME_LENGTH:
        raise TypeError
    return value


def name_or_none(value: Any) -> str | None:
    return value if type(value) is str and 0 < len(value) <= _MAX_NAME_LENGTH else None


def count_or_none(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
