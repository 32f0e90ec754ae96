"""This module styles Markdown for a terminal without removing any of it.

A renderer removes marks, and with them the stars of `2*3*4`, the underscores of `__init__`, tags and link targets.
Here every character stays: marks are only dimmed, and the columns of a table are lined up.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from rich.text import Text

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# Stored text names the language, and some rarely used lexers take exponential time.
_LANGUAGES = re.compile(r"py(thon)?|(ba|z)?sh|shell|js(on|x)?|javascript|tsx?|typescript|rust|go|sql|diff|toml|ya?ml")
_MAX_CODE = 10_000

_INLINE = re.compile(
    r"(?<!`)(?P<ticks>`{1,3})(?P<code>[^`]+)(?P=ticks)"
    r"|(?<![\w*\\])\*\*(?P<strong>[^\s*][^*]*)(?<!\s)\*\*(?![\w*])"
    r"|(?<![\w*\\])\*(?P<emphasis>[^\s*][^*]*)(?<!\s)\*(?![\w*])"
    r"|(?<![\w\\])_(?P<underscored>[^\s_][^_]*)(?<!\s)_(?!\w)"
    r"|(?<!\w)\[(?P<link>[^\[\]]+)\]\([^\s()\[]+\)"
)
_STYLES = {"code": "cyan", "strong": "bold", "emphasis": "italic", "underscored": "italic", "link": "underline"}
_LEADING_MARK = re.compile(r"^\s*(?:#{1,6}|[-*+]|\d{1,9}[.)]|>+)(?= )")
_CELL_BORDER = re.compile(r"(?<!\\)\|")


def highlight(source: Text, room: int) -> list[Text]:
    """Return one styled `Text` for each line of `source`."""
    plain = source.plain.split("\n")
    lines = [_inline(line) for line in plain]
    for token in _parser().parse(source.plain):
        first, end = token.map or (0, 0)
        if token.type in ("fence", "code_block"):
            lines[first:end] = _code(plain[first:end], token.info.strip().lower(), token.markup)
        elif token.type == "table_open":
            lines[first:end] = _table(plain[first:end], room) or lines[first:end]
        elif style := {"heading_open": "bold", "blockquote_open": "italic", "hr": "dim"}.get(token.type):
            for line in lines[first:end]:
                line.stylize(style)
    return lines


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # a pipe needs none of it

    return MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])


def _inline(source: str) -> Text:
    line = Text(source)
    if mark := _LEADING_MARK.match(source):
        line.stylize("dim", *mark.span())
    for match in _INLINE.finditer(source):
        kind = str(match.lastgroup)
        line.stylize("dim", match.start(), match.start(kind))
        line.stylize(_STYLES[kind], *match.span(kind))
        line.stylize("dim", match.end(kind), match.end())
    return line


def _code(source: Sequence[str], language: str, fence: str) -> list[Text]:
    code = "\n".join(source)
    if not fence:
        return [Text(line) for line in source]
    is_closed = len(source) > 1 and source[-1].rstrip().endswith(fence)
    body = source[1 : -1 if is_closed else None]
    lines = [Text(line) for line in body]
    if _LANGUAGES.fullmatch(language) and len(code) <= _MAX_CODE:
        from rich.syntax import Syntax

        coloured = Syntax("", language, theme="ansi_dark", tab_size=0).highlight("\n".join(body))
        for line, styled in zip(lines, coloured.split(allow_blank=True), strict=False):
            if styled.plain == line.plain:
                line.spans = styled.spans
    return [Text(source[0], "dim"), *lines, *([Text(source[-1], "dim")] if is_closed else [])]


def _table(source: Sequence[str], room: int) -> list[Text] | None:
    """Line up a table's columns. Return None if the rows are ragged, or would be too wide."""
    rows = [[_inline(cell.strip()) for cell in _CELL_BORDER.split(line)] for line in source]
    if len({len(row) for row in rows}) > 1:
        return None
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    if sum(widths) + 3 * (len(widths) - 1) > room:
        return None
    lines = []
    for number, row in enumerate(rows):
        for cell, width in zip(row, widths, strict=True):
            cell.pad_right(width - cell.cell_len)
            cell.stylize({0: "bold", 1: "dim"}.get(number, ""))
        line = Text(" | ", "").join(row)
        line.highlight_regex(_CELL_BORDER, "dim")
        line.rstrip()
        lines.append(line if widths[0] else line[1:])
    return lines
