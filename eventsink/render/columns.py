"""This module fits plain-text tables to a terminal. rich takes a millisecond a row, too slow for long listings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal

_GAP = "  "
_MIN_TEXT = 8
_MOST_KEPT = {"text": 40, "note": 18}
_USUAL_PERCENT = 95


@dataclass(eq=False)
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
    """Return the columns that are kept, each with its width."""
    widths = {column: _full_width(column) for column in columns}
    if room is None or _spare(widths, room) >= 0:
        return list(widths.items())
    abridged = (replace(column, cells=list(map(column.abridge, column.cells))) for column in columns)
    widths = {column: _least_width(column) for column in abridged}
    while _spare(widths, room) < 0 and (dropped := max(widths, key=lambda column: column.expendable)).expendable:
        del widths[dropped]
    elastic = [column for kind in ("text", "note") for column in widths if column.kind == kind]
    while _spare(widths, room) < 0 and elastic and widths[widest := max(elastic, key=widths.__getitem__)] > _MIN_TEXT:
        widths[widest] -= 1
    for wanted in (_usual_width, _full_width):
        for column in elastic:
            widths[column] += max(min(wanted(column) - widths[column], _spare(widths, room)), 0)
    return list(widths.items())


def _spare(widths: dict[Column, int], room: int) -> int:
    return room - sum(widths.values()) - len(_GAP) * (len(widths) - 1)


def _full_width(column: Column) -> int:
    return max(map(_width, [column.title, *column.cells]))


def _usual_width(column: Column) -> int:
    """Return a width that nearly all cells fit, so that one long id does not push other columns out of a long table."""
    widths = sorted(map(_width, column.cells)) or [0]
    return max(widths[len(widths) * _USUAL_PERCENT // 100], _width(column.title))


def _least_width(column: Column) -> int:
    """Return the width that a column keeps at the price of more expendable ones."""
    most = _MOST_KEPT.get(column.kind)
    return min(_usual_width(column), most) if most else _full_width(column)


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
