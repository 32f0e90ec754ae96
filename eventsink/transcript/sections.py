"""A section is a turn, or a part of a long one. A view that cannot hold a whole session loads it by sections."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from eventsink.errors import InvalidArgumentError
from eventsink.transcript.current import IndexedModel
from eventsink.transcript.items import CallItem, MessageItem, SubagentItem, TranscriptItem, TranscriptTurn, walk

ITEMS_PER_SECTION = 40


class TurnSection(NamedTuple):
    """A section's key is `7` for the start of turn 7, and `7.1` for its next part."""

    turn: TranscriptTurn
    part: int = 0

    @property
    def key(self) -> str:
        return f"{self.turn.number}.{self.part}" if self.part else str(self.turn.number)

    @property
    def items(self) -> list[TranscriptItem]:
        return self.turn.items[self.part * ITEMS_PER_SECTION : (self.part + 1) * ITEMS_PER_SECTION]


def count_sections(turn: TranscriptTurn) -> int:
    return -(-len(turn.items) // ITEMS_PER_SECTION) or int(bool(turn.cost.requests))


def section_counts(model: IndexedModel) -> dict[int, int]:
    """Return how many sections each turn has, leaving out the usual turns that have one."""
    unusual = (turn for turn in model.kept_turns if not 0 < len(turn.items) <= ITEMS_PER_SECTION)
    return {turn.number: count_sections(turn) for turn in unusual}


def sections_from(model: IndexedModel, key: str, changed_after: int = -1) -> Iterator[TurnSection]:
    """Yield the sections from `key` on, of the turns that a record later than `changed_after` has changed."""
    if not (match := re.fullmatch(r"([0-9]{1,15})(?:\.([0-9]{1,15}))?", key)):
        raise InvalidArgumentError(f"{key!r} is no part of a turn.")
    first, part, turns = int(match[1]), int(match[2] or 0), model.kept_turns
    for number in range(first, len(turns)):
        if (turn := turns[number]).changed_at > changed_after:
            yield from (TurnSection(turn, each) for each in range(part * (number == first), count_sections(turn)))


def locate(model: IndexedModel, seq: int) -> tuple[TurnSection, TranscriptItem] | None:
    """Return the item that shows a record, in whichever turn, or else the nearest earlier item of the record's turn."""
    home, offset = model.turn_at(seq), model.offset_of(seq)
    others = (turn for turn in reversed(model.kept_turns[: home.number + 2]) if turn.changed_at >= seq)
    for turn in dict.fromkeys((home, *others)):
        for section, item in _items_of(turn):
            if _shows(item, seq, offset):
                return section, item
    earlier = (each for each in _items_of(home) if each[1].seq <= seq)
    return max(earlier, key=lambda each: each[1].seq, default=None)


def _items_of(turn: TranscriptTurn) -> Iterator[tuple[TurnSection, TranscriptItem]]:
    for part in range(count_sections(turn)):
        section = TurnSection(turn, part)
        yield from ((section, item) for item in walk(section.items) if not isinstance(item, SubagentItem))


def _shows(item: TranscriptItem, seq: int, offset: int) -> bool:
    if isinstance(item, CallItem) and item.result_offset == offset:
        return True
    return item.seq == seq or (isinstance(item, MessageItem) and any(offset in each.offsets for each in item.responses))
