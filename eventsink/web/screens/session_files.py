"""This module downloads a session as a page or as Markdown."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryFile
from typing import IO
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from eventsink.render.export import draw_transcript
from eventsink.web.screens.session_reading import open_current
from eventsink.web.visit import Visit

_FORMATS = {"html": (".html", "text/html"), "markdown": (".md", "text/markdown")}
_CHUNK_BYTES = 64 * 1024


def download(visit: Visit) -> Response:
    """Draw the whole file into a temporary one that has no name, so that a slow client holds no lock or memory."""
    suffix, media_type = _FORMATS[format := visit.choice("format", _FORMATS)]
    with open_current(visit) as current:
        file = TemporaryFile()  # noqa: SIM115 - `_chunks` closes it
        try:
            file.writelines(piece.encode() for piece in draw_transcript(current.whole(), format, visit.zone))
        except BaseException:
            file.close()
            raise
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(current.session.key + suffix, safe='')}",
        "content-length": str(file.tell()),
    }
    return StreamingResponse(_chunks(file), media_type=media_type, headers=headers)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
