"""This format reads nanobot's session files, from version 0.1.3 to 0.3.5."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from eventsink.events.codec import Draft
from eventsink.formats.common import chat_files
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate, SourceReader


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for a nanobot file, or None for any other file."""
    source = chat_files.recognise(candidate)
    return source if source and source.format == chat_files.NANOBOT else None


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield a session's events, and then its checkpoint file as a `Custom` event.

    The checkpoint holds an unfinished turn, whose messages reach the main file when the turn ends.
    """
    yield from chat_files.read(source, reader)
    if checkpoint := reader.document(source.files[1]):
        yield from chat_files.note(checkpoint, "checkpoint", source, reader)


IMPORTER = Importer(
    chat_files.NANOBOT,
    recognise,
    read,
    usual_places=lambda: [Path.home() / ".nanobot"],
    rewrites_files=True,
    related_formats=(chat_files.CLAWFT,),
)
