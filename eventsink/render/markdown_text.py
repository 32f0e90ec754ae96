"""This module turns untrusted text into Markdown that cannot affect what surrounds it.

Nothing is passed through. Outside fences there is no `<` that could open a tag and no `](` that could make a link, not
even in a code span, since hosts disagree on where those end.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token

from eventsink.render.text import one_line, printable

_MAX_PARSED = 100_000
_MAX_DEPTH = 8  # parsers drop what is nested too deeply, and subagents need some of that depth
_BREAK = "  \n"
_MARKUP = re.compile(r"[\\`*\[|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(|&(?=#?\w+;)|<(?! )")
_OPENS_BLOCK = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[#>+=:-]|\*\s))")
_UNFIT_FOR_SPAN = re.compile(r"[`<]|\]\(")
_BARE_PIPE = re.compile(r"(?<!\\)\|")
_RULES = {"text-align:left": ":--", "text-align:center": ":-:", "text-align:right": "--:"}
# Only those that are merely coloured: hosts draw `mermaid` and its kind, and fetch what they name.
_LANGUAGES = re.compile(
    r"(ba|z)?sh|shell|console|powershell|py(thon)?|[jt]sx?|(java|type)script|json|ya?ml|toml|ini|xml|html|s?css|sql|diff"
    r"|c|cpp|csharp|go|java|kotlin|swift|rust|ruby|php|lua|dockerfile|makefile|markdown|text"
)


def escaped(text: str | None, width: int | None = None) -> str:
    """Escape text for the middle of a line, and cut it to `width`."""
    return _MARKUP.sub(lambda match: "&lt;" if match[0] == "<" else "\\" + match[0], one_line(text, width))


def code_span(text: str, width: int | None = None) -> str:
    line = one_line(text, width)
    return escaped(line) if _UNFIT_FOR_SPAN.search(line) or not line.strip() else f"`{line}`"


def fenced(text: str, language: str = "") -> str:
    body = printable(text).removesuffix("\n")
    fence = "`" * (max(map(len, re.findall("```+", body)), default=2) + 1)
    return f"{fence}{language if _LANGUAGES.fullmatch(language) else ''}\n{body}\n{fence}"


def quoted(markdown: str) -> str:
    return "\n".join(f"> {line}" if line else ">" for line in markdown.split("\n"))


def joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def verbatim(text: str) -> str:
    """Show every character as it was typed: in paragraphs, or in a fence if the text has code or indentation."""
    text = printable(text).strip("\n")
    if text.strip() and re.search(r"^[ \t]+\S|```|\t", text, re.MULTILINE):
        return fenced(text)
    return joined(_paragraph(map(escaped, part.split("\n"))) for part in text.split("\n\n"))


def rewritten(text: str) -> str:
    """Rewrite a model's Markdown safely.

    Emphasis, code, lists, quotes and tables are kept. Headings become bold, and links show their address.
    """
    text = printable(text)
    if len(text) > _MAX_PARSED:
        return fenced(text)
    tokens = _parser().parse(text)
    if any(token.level > _MAX_DEPTH for token in tokens) or _loses_cells(tokens, text):
        return fenced(text)
    return joined(_blocks(iter(tokens)))


@cache
def _parser() -> MarkdownIt:
    return (
        MarkdownIt("commonmark", {"html": False}).enable("table").disable(["reference", "entity", "autolink", "image"])
    )


def _loses_cells(tokens: list[Token], text: str) -> bool:
    """Return whether a table has a row with more cells than its head, since the parser drops those."""
    lines, columns = text.split("\n"), 0
    for token in tokens:
        columns = 0 if token.type == "table_open" else columns + (token.type == "th_open")
        if token.type == "tr_open" and token.map and columns:
            row = lines[token.map[0]].lstrip("> \t").rstrip().removeprefix("|")
            if any(cell.strip() for cell in _BARE_PIPE.split(row)[columns:]):
                return True
    return False


def _blocks(tokens: Iterator[Token]) -> Iterator[str]:
    """Yield the Markdown of each block, up to the token that closes the block that they are in."""
    for token in tokens:
        if token.nesting < 0:
            return
        if token.type == "inline":
            yield _inline(token.children or [])
        elif token.type in ("fence", "code_block"):
            label = token.info.strip()
            if label and not _LANGUAGES.fullmatch(label.lower()):
                yield _paragraph([code_span(label)])
            yield fenced(token.content, label.lower())
        elif token.type == "hr":
            yield "* * *"
        else:
            yield _container(token, list(_blocks(tokens)))


def _container(opening: Token, inner: list[str]) -> str:
    match opening.tag:
        case "p":
            return _paragraph(inner[0].split("\n"))
        case "blockquote":
            return quoted(joined(inner))
        case "li":
            return _list_item(f"{opening.info}. " if opening.info else "- ", inner)
        case "th":
            return f"{inner[0]}\n{_RULES.get(str(opening.attrGet('style')), '---')}"
        case "td":
            return inner[0]
        case "tr":  # a head's cells have two lines: their text and their rule
            return "\n".join(map(table_row, zip(*(cell.split("\n") for cell in inner), strict=True)))
        case "ul" | "ol" | "table" | "thead" | "tbody":
            return "\n".join(inner)
        case _:
            heading = " ".join(inner[0].split())
            return _paragraph([heading if "**" in heading or not heading else f"**{heading}**"])


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(_BARE_PIPE.sub(r"\\|", cell) for cell in cells) + " |"


def _list_item(marker: str, blocks: list[str]) -> str:
    first, *rest = list(filter(None, blocks)) or ["&nbsp;"]  # an empty item would not be read as one everywhere
    is_tight = len(rest) == 1 and rest[0].startswith("- ") and "\n" not in first
    body = ("\n" if is_tight else "\n\n").join([first, *rest])
    return marker + re.sub(r"\n(?=[^\n])", "\n" + " " * len(marker), body)


def _paragraph(lines: Iterable[str]) -> str:
    return _BREAK.join(_OPENS_BLOCK.sub(r"\1\\", line) for line in map(str.strip, lines) if line)


def _inline(tokens: list[Token]) -> str:
    pieces, address = [], ""
    for token in tokens:
        if token.type == "link_open":
            address = " ".join(map(str, token.attrs.values()))  # and its title
        elif token.type == "link_close":
            pieces.append(f" ({code_span(address)})" if address else "")
        elif token.type == "code_inline":
            pieces.append(code_span(token.content))
        elif token.type in ("softbreak", "hardbreak"):
            pieces.append("\n")
        else:
            pieces.append(token.markup if token.nesting else escaped(token.content))
    return "".join(pieces)
