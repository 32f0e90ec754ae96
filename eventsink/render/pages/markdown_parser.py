"""This module renders any Markdown as HTML, with no raw HTML, no image and only web and mail links."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import escape

_MAX_DEPTH = 20  # levels of nesting; a run of brackets takes time in proportion


def parsed_html(text: str) -> str | None:
    """Render Markdown as HTML. Return None if it is nested so deeply that the parser would drop some of it."""
    tokens = _PARSER.parse(text)
    if any(token.level >= _MAX_DEPTH - 1 for token in tokens):
        return None
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Allow only web and mail links. Others stay as text, since a relative one would lead to the reader's disk."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        return f'<a href="{escape(tokens[idx].attrs["href"])}" rel="noreferrer noopener">'

    def image(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        return str(escape(f"![{tokens[idx].content}]({tokens[idx].attrs['src']})"))

    def heading_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        """Lower a heading by two levels, since the page and its turns have the first two."""
        return f"<{'/' if tokens[idx].nesting < 0 else ''}h{min(int(tokens[idx].tag[1]) + 2, 6)}>"

    def td_open(self, tokens: Sequence[Token], idx: int, *_: Any) -> str:
        """Align a cell with a class, since the page's policy forbids the `style` attribute."""
        is_right = tokens[idx].attrs.get("style") == "text-align:right"
        return f"<{tokens[idx].tag}" + (' class="number">' if is_right else ">")

    heading_close, th_open = heading_open, td_open


# Reference definitions are left as text, because they would otherwise vanish from the transcript.
_PARSER = _Parser("js-default", {"html": False, "breaks": True, "maxNesting": _MAX_DEPTH}, renderer_cls=_Renderer)
_PARSER.disable("reference")
