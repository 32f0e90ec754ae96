"""This module tells which parts of a transcript a page's find and filters would show, before the page has them.

Text is found in the drawn HTML, by the rules of `find.js`, so that both count the same matches.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import UTC
from html import unescape

from eventsink.render.pages.turns import draw_section
from eventsink.transcript.items import CallItem, DamageItem, MessageItem, NoteItem, SubagentItem, TranscriptItem, walk

_TAG = re.compile(r"<(/?)(\w+)([^>]*)>")  # recorded text holds no angle bracket, since it is escaped
_INLINE = frozenset({"a", "code", "em", "s", "strong"})
_ASIDE = re.compile(r' class="[^"]*\baside\b')


def _drawn(items: Sequence[TranscriptItem]) -> str:
    return "".join(draw_section("", "", items, UTC))


def _having(kind: type, markup: str) -> Callable[[TranscriptItem], bool]:
    pattern = re.compile(markup)
    return lambda item: isinstance(item, kind) and bool(pattern.search(_drawn([item])))


_is_interrupt = _having(NoteItem, '<div id="r[0-9]+" class="note unit interrupt')


def _has_failed(item: TranscriptItem) -> bool:
    return isinstance(item, CallItem) and item.failed


def _may_have_gone_wrong(item: TranscriptItem) -> bool:
    if isinstance(item, CallItem):
        return item.failed or item.run.outcome == "unanswered"
    return isinstance(item, DamageItem) or _is_interrupt(item)


SHOWN_BY: dict[str, Callable[[TranscriptItem], bool]] = {
    "all": lambda item: True,
    "conversation": _having(MessageItem, '<div class="[a-z ]*said'),
    "prompts": _having(MessageItem, '<article id="r[0-9]+" class="message unit prompt'),
    "calls": lambda item: isinstance(item, CallItem),
    "failed": _has_failed,
    "failures": _may_have_gone_wrong,
    "edits": _having(CallItem, '<pre class="diff">'),
    "thinking": _having(MessageItem, '<details class="thinking'),
    "subagents": lambda item: isinstance(item, SubagentItem),
}


def passes(items: Sequence[TranscriptItem], show: str, tool: str | None = None) -> bool:
    """Return whether a filter in `SHOWN_BY`, or else the one for a `tool`, keeps any of some items."""
    if tool is not None:
        return any(isinstance(item, CallItem) and item.run.tool == tool for item in walk(items))
    return any(map(SHOWN_BY[show], walk(items)))


def count_matches(items: Sequence[TranscriptItem], query: str) -> int:
    words = query.split()
    return len(re.findall(r"\s+".join(map(re.escape, words)), _text(_drawn(items)), re.IGNORECASE)) if words else 0


def _text(html: str) -> str:
    pieces, text, aside, depth = _TAG.split(html), [], "", 0
    for closes, name, attributes, after in zip(*(pieces[first::4] for first in (1, 2, 3, 4)), strict=True):
        if depth:
            depth += (name == aside) * (-1 if closes else 1)
        elif "aside" in attributes and _ASIDE.search(attributes):
            aside, depth = name, 1
        elif not closes and name not in _INLINE:
            text.append("\n")
        if not depth:
            text.append(after)
    return unescape("".join(text))
