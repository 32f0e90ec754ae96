"""Exporting a session in any format."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json
from eventsink.render.outline import Outline
from eventsink.render.outline_reading import read_outline
from eventsink.session.verify import Verification
from eventsink.storage.ids import session_key
from eventsink.store import EventStore
from eventsink.transfer.exporting import ExportReport, export_for_program, write_files, writers
from eventsink.transfer.parquet import export_parquet

_SUFFIXES = {"html": ".html", "markdown": ".md"}


@dataclass(frozen=True, slots=True)
class TranscriptReport(ExportReport):
    """If `verification` is false, the session is damaged and the file holds what could be read."""

    verification: Verification

    def to_json(self) -> Json:
        return ExportReport.to_json(self) | {"verification": self.verification.to_json()}


def export_session(
    store: EventStore, session_id: str, format: str, path: PathLike, *, overwrite: bool = False
) -> ExportReport:
    """Write to the file `path`, or into that folder under the names that the format's program looks for."""
    if format in _SUFFIXES:
        outline = read_outline(store.internals.backend.session(session_id))
        target = Path(path).expanduser().absolute()
        if target.is_dir():
            target /= session_key(session_id) + _SUFFIXES[format]
        write_files({target: _transcript(outline, format).encode()}, overwrite)
        return TranscriptReport([str(target)], {}, outline.verification)
    if format == "parquet":
        return export_parquet(store, path, session_id, overwrite=overwrite)
    if format not in writers():
        known = ", ".join([*_SUFFIXES, *writers(), "parquet"])
        raise InvalidArgumentError(f"Cannot export as {format!r}. Use one of: {known}.")
    return export_for_program(store, session_id, format, path, overwrite=overwrite)


def _transcript(outline: Outline, format: str) -> str:
    """Imports late, so that a program that only records never loads the template engine."""
    if format == "markdown":
        from eventsink.render.markdown import transcript_markdown

        return transcript_markdown(outline)
    from eventsink.render.pages.transcript import transcript_page

    return transcript_page(outline)
