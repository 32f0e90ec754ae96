"""This module shows untrusted Markdown and images, as far as it can without running or fetching anything."""

from __future__ import annotations

import re
from base64 import b64decode, b64encode
from html import escape

from eventsink.events import Image
from eventsink.render.pages.plain_markdown import plain_html
from eventsink.render.text import printable

_MAX_MARKDOWN = 100_000  # characters; more is pasted data, and slow to parse
_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}


def markdown(text: str) -> str:
    text = printable(text)
    html = (plain_html(text) or _parsed(text)) if len(text) <= _MAX_MARKDOWN else None
    return f"<pre>{escape(text)}</pre>" if html is None else html


def _parsed(text: str) -> str | None:
    from eventsink.render.pages.markdown_parser import parsed_html  # it is slow to load, and often not needed

    html = parsed_html(text)
    return html and printable(html)  # again, since an entity or a URL can spell a control code


def image_source(image: Image) -> str | None:
    """Return a `data:` URL if the bytes are a raster image, whatever type they claim. An SVG does not count."""
    inline = image.url.partition(";base64,")[2] if image.url and image.url.startswith("data:") else ""
    try:
        data = b64decode(image.data or inline)
    except ValueError:
        return None
    kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)
    return kind and f"data:image/{kind};base64,{b64encode(data).decode()}"
