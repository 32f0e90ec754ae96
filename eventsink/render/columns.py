"""This module fits plain-text tables to a terminal. rich takes a millisecond a row, too slow for long listings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal

_GAP = "  "
_MIN_TEXT = 8
_COMFORTABLE_TEXT = 20


@dataclass
class Column:
    """A column is a title and its cells, which are printable already.

    Where room is short, cells are first passed through `abridge`. Then columns are dropped, the most `expendable`
    first and never one with 0. Last, a `text` column is folded and a `note` column is cut.
    """

    title: str
    cells: list[str]
    kind: Literal["text", "note", "label", "number"] = "number"
    expendable: int = 0
    abridge: Callable[[str], str] = str


def table_lines(columns: Sequence[Column], room: int | None, *, has_total: bool = False) -> Iterator[str]:
    """Yield a table that is at most `room` characters wide. With `has_total`, a rule sets the last row apart."""
    fitted = _fit(columns, room)
    rule = _GAP.join("-" * width for _, width in fitted)
    rows = zip(*([column.title, *column.cells] for column, _ in fitted), strict=True)
    last = len(columns[0].cells)
    for number, row in enumerate(rows):
        if number == 1 or (has_total and number == last):
            yield rule
        folded = (_lines(cell, column, width) for cell, (column, width) in zip(row, fitted, strict=True))
        for pieces in zip_longest(*folded, fillvalue=""):
            yield _GAP.join(_pad(piece, *place) for piece, place in zip(pieces, fitted, strict=True)).rstrip()


def _fit(columns: Sequence[Column], room: int | None) -> list[tuple[Column, int]]:
    kept = list(map(_measured, columns))
    if room is None:
        return kept

    def capped(text: int, note: int) -> list[tuple[Column, int]]:
        caps = {"text": text, "note": note}
        return [(column, min(width, caps.get(column.kind, width))) for column, width in kept]

    def fits(fitted: list[tuple[Column, int]]) -> bool:
        return sum(width for _, width in fitted) + len(_GAP) * (len(fitted) - 1) <= room

    if fits(kept):
        return kept
    kept = [_measured(replace(column, cells=list(map(column.abridge, column.cells)))) for column in columns]
    # Text stays whole at the price of other columns, unless it is very long.
    while not fits(capped(2 * _COMFORTABLE_TEXT, _COMFORTABLE_TEXT)):
        dropped = max(kept, key=lambda each: each[0].expendable)
        if not dropped[0].expendable:
            break
        kept.remove(dropped)
    choices = [(room, note) for note in range(room, _COMFORTABLE_TEXT, -1)]
    choices += [(text, _COMFORTABLE_TEXT) for text in range(room, _MIN_TEXT, -1)]
    return next(filter(fits, (capped(*each) for each in choices)), capped(_MIN_TEXT, _MIN_TEXT))


def _measured(column: Column) -> tuple[Column, int]:
    return column, max(map(_width, [column.title, *column.cells]))


def _lines(cell: str, column: Column, width: int) -> list[str]:
    if _width(cell) <= width:
        return [cell]
    from rich.cells import chop_cells

    return [chop_cells(cell, width - 1)[0] + "…"] if column.kind == "note" else chop_cells(cell, width)


def _pad(text: str, column: Column, width: int) -> str:
    spaces = " " * (width - _width(text))
    return spaces + text if column.kind == "number" else text + spaces


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
