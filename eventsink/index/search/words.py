"""This module has the one rule that turns text into words, for records and queries alike."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator

# Stored indexes hold what these produce: raise `VERSION` in `documents.py` when any of it changes.
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_ASCII_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
# Accents, Hebrew and Arabic vowel points, and characters that cannot be seen.
_IGNORED = re.compile(
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670\u1ab0-\u1aff\u1dc0-\u1dff"
    "\u200c\u200d\u2060\u20d0-\u20ff\ufe00-\ufe0f\ufeff\U000e0100-\U000e01ef]"
)
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese, Japanese and Korean: spaces do not mark their words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7ff\uf900-\ufaff\uff66-\uffdc\U00020000-\U0003ffff]"
)
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"})
_FIRST_PICTURE = "\u2600"
_FLAG = re.compile(r"--?[A-Za-z][A-Za-z0-9]{0,63}(?![A-Za-z0-9])")
_LANGUAGE = re.compile(r"(?<![A-Za-z0-9])[A-Za-z](?:\+\+|#)")


class _Folding(dict[int, str]):
    """This table gives the text that each character is searched as. One that is a whole word gets spaces around it."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if _IGNORED.match(character):
            folded = ""
        elif category[0] not in "LNM":
            folded = f" {character} " if category == "So" and character >= _FIRST_PICTURE else " "
        elif _UNSPACED.match(character):
            folded = "".join(f" {part} " for part in unicodedata.normalize("NFKC", character))
        else:
            bare = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
            folded = _IGNORED.sub("", bare).translate(_PLAIN_LETTERS)
        self[code] = folded
        return folded


_FOLDING = _Folding()


def compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def fold(text: str) -> str:
    """Return the words of composed text, without case or accents, with one or more spaces between them."""
    if not text.isascii():
        text = _NON_ASCII.sub(lambda run: run[0].translate(_FOLDING), text)
    return text.encode().translate(_ASCII_WORDS).decode()


def padded_words(text: str) -> str:
    """Return folded text with a space added at each end, which is what a query's patterns look in."""
    return f" {fold(text)} "


def can_be_longer(word: str) -> bool:
    """Return whether a folded word can be the beginning of another. A character that is a word by itself cannot."""
    return " " not in fold(word[-1])


def unfold(text: str, offsets: Iterable[int]) -> Iterator[int]:
    """For ascending offsets into `fold(text)`, yield the offset of the character in `text` that each came from."""
    others = (at for run in _NON_ASCII.finditer("" if text.isascii() else text) for at in range(*run.span()))
    other, growth = next(others, None), 0
    for offset in offsets:
        while other is not None and offset >= other + growth + (width := len(_FOLDING[ord(text[other])])):
            other, growth = next(others, None), growth + width - 1
        yield offset - growth if other is None else min(offset - growth, other)


def spellings(text: str) -> set[str]:
    """Return the words whose punctuation is their meaning: flags such as `--force`, and names such as `C++`."""
    found = {flag.lower() for flag in _FLAG.findall(text)} if "-" in text else set()
    found |= {flag[1:] for flag in found if flag[1] == "-"}
    if "++" in text or "#" in text:
        found.update(name.lower() for name in _LANGUAGE.findall(text))
    return found


def required_spellings(query: str) -> set[str]:
    """Return the spellings that a query asks for. Only a leading dash makes a flag: `well-known` finds `well known`."""
    matches = (_FLAG.match(term) or _LANGUAGE.match(term) for term in query.split())
    return {match[0].lower() for match in matches if match}
