"""This module fits lines to a terminal, or writes them to a pipe."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from eventsink.render.terminal.markdown import highlight

_MIN_WIDTH = 8
_LANE = "  ┆ "
_HANGING = re.compile(r" *(?:[-*+>→✓✗] |\d{1,3}[.)] )?")


class Line(NamedTuple):
    """A line is printable text, which may hold line breaks. Each of its rows on the screen begins with `bar`."""

    text: Text
    seq: int | None = None
    in_subagent: bool = False
    bar: str = ""
    is_rule: bool = False
    is_markdown: bool = False


BLANK = Line(Text())


class Screen:
    """A screen writes to standard output. Only `seq` numbers stand in the margin, so text cannot pose as a record."""

    def __init__(self, highest_seq: int = 0) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False) if sys.stdout.isatty() else None
        self._digits = max(3, len(str(highest_seq)))

    def title(self, text: Text) -> None:
        if self._console:
            self._console.print(text, overflow="fold")
        else:
            print(text.plain)

    def write(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._digits = max(self._digits, len(str(line.seq or "")))
            first, rest = self._margin(line, line.seq), self._margin(line, None)
            if self._console:
                rows = self._rows(line, self._console, max(_MIN_WIDTH, self._console.width - len(rest)))
                drawn = (Text.assemble((rest if number else first, "dim"), row) for number, row in enumerate(rows))
                self._console.print(Text("\n").join(drawn), soft_wrap=True)
                continue
            for number, text in enumerate((f"── {line.text} ──" if line.is_rule else line.text.plain).split("\n")):
                margin = rest if number else first
                sys.stdout.write(f"{margin}{text}\n" if text else f"{margin.rstrip()}\n")

    def _margin(self, line: Line, seq: int | None) -> str:
        return f"{seq or '':>{self._digits}} {_LANE if line.in_subagent else ''}{line.bar}"

    def _rows(self, line: Line, console: Console, room: int) -> Iterator[Text]:
        if line.is_rule:
            rule = Text(f"── {line.text} ", line.text.style)
            rule.append("─" * (room - rule.cell_len), "dim not bold")
            rule.rstrip()
            yield from _wrap(rule, console, room)
            return
        for text in highlight(line.text, room) if line.is_markdown else line.text.split(allow_blank=True):
            yield from _wrap(text, console, room)


def _wrap(text: Text, console: Console, room: int) -> Iterator[Text]:
    """Wrap a line. Its later rows are indented to where its list item or its code began."""
    text.expand_tabs(4)
    if cell_len(text.plain) <= room:
        yield text
        return
    start = _HANGING.match(text.plain)
    indent = start.end() if start and start.end() <= room // 2 else 0
    lead, body = text.divide([indent])
    for number, row in enumerate(body.wrap(console, room - indent, overflow="fold")):
        yield Text.assemble(" " * indent if number else lead, row)
