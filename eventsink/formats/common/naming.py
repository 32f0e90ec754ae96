"""This module makes a session's name from what a person typed."""

from __future__ import annotations

_NAME_LENGTH, _LONGEST_NAME = 60, 200


def first_words(text: str) -> str:
    """Return the first words of a text. It cuts between words, since redaction might not know half of a secret."""
    line = " ".join(text.split(maxsplit=_NAME_LENGTH)[:_NAME_LENGTH])
    if len(line) <= _NAME_LENGTH:
        return line
    cut = line.rfind(" ", 0, _NAME_LENGTH + 1)
    return line[:cut] if cut > 0 else line.partition(" ")[0][:_LONGEST_NAME]
