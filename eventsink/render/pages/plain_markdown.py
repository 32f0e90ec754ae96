"""This module renders the Markdown that models mostly write, many times as fast as the parser and with the same HTML.

That is paragraphs, headings, flat lists and fences, with code and bold in them. It declines any other text.
"""

from __future__ import annotations

import re

# A line that begins so can open no block.
_WORDS = r"(?:[^\W\d_]|\*\*\w|`[^`\n])[^\n]*"
_BLOCK = re.compile(
    rf"(?:(?P<hashes>#{{1,6}}) (?P<heading>(?=[^\n]*[^#\s] *$){_WORDS})"
    r"|```(?P<language>[a-z0-9]*)\n(?P<code>(?:(?! *```)[^\n]*\n)*)```"
    rf"|(?P<bullets>- {_WORDS}(?:\n- {_WORDS})*)(?=\n*\Z|\n\n+(?:[^-\n ]| [^- ]))"
    rf"|(?P<numbers>1\. {_WORDS}(?:\n\d{{1,3}}\. {_WORDS})*)(?=\n*\Z|\n\n+(?:[^\d\n ]| [^\d ]))"
    rf"|(?P<paragraph> {{0,3}}{_WORDS}(?:\n {{0,3}}{_WORDS})*)"
    r")(?:\n+|\Z)",
    re.MULTILINE,
)
_CODE = re.compile(r"(?<!`)`([^`\s](?:[^`]*[^`\s])?)`(?!`)")
_BOLD = re.compile(r"(?<![^\s(])\*\*([^\W_](?:[^*]*[^*\s])?)\*\*(?=[\s:,.;)]|\Z)")
_OTHER_MARKS = re.compile(r"[\\`*\[~]|&(?=\S)|<(?=\S)|_(?:(?![^\W_])|(?<![^\W_]_))")
_ANY_MARK = re.compile(r"[\\`*\[~&<_]")
_ODD_SPACE = re.compile(r"[^\S \n]")


class _NotPlainError(Exception):
    pass


def plain_html(text: str) -> str | None:
    """Return the HTML of printable text, or None if it needs the parser."""
    if not text.isascii() and _ODD_SPACE.search(text):
        return None
    blocks, end = [], 0
    try:
        while end < len(text):
            if (block := _BLOCK.match(text, end)) is None:
                return None
            blocks.append(_block(block))
            end = block.end()
    except _NotPlainError:
        return None
    return "".join(blocks)


def _block(block: re.Match[str]) -> str:
    if text := block["paragraph"]:
        return "<p>" + "<br>\n".join(map(_inline, text.split("\n"))) + "</p>\n"
    if text := block["heading"]:
        level = min(len(block["hashes"]) + 2, 6)
        return f"<h{level}>{_inline(text)}</h{level}>"
    if text := block["bullets"] or block["numbers"]:
        tag = "ul" if block["bullets"] else "ol"
        items = "".join(f"<li>{_inline(line.partition(' ')[2])}</li>\n" for line in text.split("\n"))
        return f"<{tag}>\n{items}</{tag}>\n"
    language = block["language"] and f' class="language-{block["language"]}"'
    return f"<pre><code{language}>{_escaped(block['code'])}</code></pre>\n"


def _inline(line: str) -> str:
    if "\t" in line:
        raise _NotPlainError
    line = line.strip(" ")
    if not _ANY_MARK.search(line):
        return _escaped(line)
    pieces = _CODE.split(line)
    # Bold is matched between code spans, so a mark that touches one has a neighbour that cannot be seen here.
    if len(pieces) > 1 and ("*`" in line or "`*" in line):
        raise _NotPlainError
    return "".join(f"<code>{_escaped(each)}</code>" if n % 2 else _prose(each) for n, each in enumerate(pieces))


def _prose(text: str) -> str:
    pieces = _BOLD.split(text) if "**" in text else [text]
    if any(map(_OTHER_MARKS.search, pieces)) or text.endswith(("<", "&")):
        raise _NotPlainError
    return "".join(f"<strong>{_escaped(each)}</strong>" if n % 2 else _escaped(each) for n, each in enumerate(pieces))


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;")
