"""nanobot's session files, from 0.1.3 to 0.3.5."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from eventsink.events.codec import Draft
from eventsink.formats import _chat
from eventsink.formats._format import Format, Source
from eventsink.formats._reading import Candidate, Reading


def recognise(candidate: Candidate) -> Source | None:
    source = _chat.recognise(candidate)
    return source if source and source.format == _chat.NANOBOT else None


def read(source: Source, reading: Reading) -> Iterator[Draft]:
    """The checkpoint is an unfinished turn, whose messages reach the main file when it ends."""
    yield from _chat.read(source, reading)
    if checkpoint := reading.document(source.files[1]):
        yield from _chat.note(checkpoint, "checkpoint", source, reading)


FORMAT = Format(
    _chat.NANOBOT,
    recognise,
    read,
    usual_folder=lambda: Path.home() / ".nanobot",
    rewrites_files=True,
    kin=(_chat.CLAWFT,),
)
