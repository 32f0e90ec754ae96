"""This module shows untrusted Markdown and images, as far as it can without running or fetching anything."""

from __future__ import annotations

import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from eventsink.events import Image
from eventsink.render.text import printable

_MAX_MARKDOWN = 100_000  # characters; more is pasted data, and slow to parse
_MAX_DEPTH = 20  # levels of nesting; a run of brackets takes time in proportion
_PARAGRAPHS = re.compile(r"[^\W\d_].*(?:\n+[^\W\d_].*)*")  # lines that begin with a letter can be nothing else
_INLINE_SYNTAX = "\\`*_[<&~\n"
_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}


def markdown(text: str) -> Markup:
    text = printable(text)
    html = _blocks(text) if len(text) <= _MAX_MARKDOWN else None
    if html is None:
        return Markup("<pre>%s</pre>") % text
    return Markup(printable(html))  # again, since an entity or a URL can spell a control code


def _blocks(text: str) -> str | None:
    """Render Markdown as HTML. Return None if it is nested so deeply that the parser would drop some of it."""
    if _PARAGRAPHS.fullmatch(text):  # most messages, and the block parser is the slow one
        return "".join(f"<p>{_inline(each.strip())}</p>\n" for each in text.split("\n\n") if each)
    tokens = _PARSER.parse(text)
    if any(token.level >= _MAX_DEPTH - 1 for token in tokens):
        return None
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _inline(text: str) -> str:
    return _PARSER.renderInline(text) if any(mark in text for mark in _INLINE_SYNTAX) else escapeHtml(text)


def image_source(image: Image) -> str | None:
    """Return a `data:` URL if the bytes are a raster image, whatever type they claim. An SVG does not count."""
    inline = image.url.partition(";base64,")[2] if image.url and image.url.startswith("data:") else ""
    try:
        data = b64decode(image.data or inline)
    except ValueError:
        return None
    kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)
    return kind and f"data:image/{kind};base64,{b64encode(data).decode()}"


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
