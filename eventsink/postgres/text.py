"""PostgreSQL's text cannot hold a NUL. It is stored as U+0001 U+0001, and U+0001 as U+0001 U+0002, which sort alike."""

from __future__ import annotations


def escaped(text: str) -> str:
    return text.replace("\1", "\1\2").replace("\0", "\1\1")


def unescaped(text: str) -> str:
    return "\0".join(part.replace("\1\2", "\1") for part in text.split("\1\1")) if "\1" in text else text
