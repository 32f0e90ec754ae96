"""This module exports a session in any format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path
from tempfile import mkstemp

from eventsink.disk.filesystem import LocalFileSystem, PathLike, make_dirs, rename
from eventsink.errors import InvalidArgumentError, storage_errors
from eventsink.events.codec import Redact
from eventsink.events.values import Json
from eventsink.index.scope import parse_zone
from eventsink.session.verify import Verification
from eventsink.storage.ids import session_key
from eventsink.store import EventStore
from eventsink.transcript.reading import VerifiedTranscript, open_transcript
from eventsink.transfer.exporting import ExportReport, export_for_program, refuse_existing, writers
from eventsink.transfer.fixtures import export_fixture
from eventsink.transfer.parquet import export_parquet

_SUFFIXES = {"html": ".html", "markdown": ".md"}


@dataclass(frozen=True, slots=True)
class TranscriptReport(ExportReport):
    """This is the report of an HTML or Markdown export.

    Attributes:
        verification: The result of checking the session. If it is false, the session is damaged and the file holds
            what could be read.
    """

    verification: Verification

    def to_json(self) -> Json:
        """Return the report as `export --json` prints it."""
        return ExportReport.to_json(self) | {"verification": self.verification.to_json()}


def export_session(
    store: EventStore,
    session_id: str,
    format: str,
    path: PathLike,
    *,
    overwrite: bool = False,
    redact: Redact | None = None,
    tz: str | tzinfo = "UTC",
) -> ExportReport:
    """Export a session as a page, as Markdown, as Parquet tables, as a fixture or in another program's format.

    Args:
        store: The store that holds the session.
        session_id: The session to export.
        format: `html`, `markdown`, `parquet`, `eventsink` for a file that `load_session` reads, or a program's name:
            `recursive`, `swink` or `clawft`.
        path: The file to write, or a folder. In a folder, files get the names that the format's program looks for.
        overwrite: Whether to replace files that exist already. Otherwise they are an error.
        redact: For `eventsink` only, a function that gets each event and returns the one to write.
        tz: The time zone of the times on an `html` page.

    Returns:
        The files that were written. For `html` and `markdown` it is a `TranscriptReport`.
    """
    if format == "eventsink":
        return export_fixture(store.internals.backend.session(session_id), path, overwrite=overwrite, redact=redact)
    if redact:
        raise InvalidArgumentError(f"Only the format eventsink can be redacted, and {format!r} cannot.")
    if format in _SUFFIXES:
        target = Path(path).expanduser().absolute()
        if target.is_dir():
            target /= session_key(session_id) + _SUFFIXES[format]
        with open_transcript(store.internals.backend.session(session_id)) as transcript:
            refuse_existing([] if overwrite else [target])
            _write_privately(target, draw_transcript(transcript, format, parse_zone(tz)))
        return TranscriptReport([str(target)], {}, transcript.verification)
    if format == "parquet":
        return export_parquet(store, path, session_id, overwrite=overwrite)
    if format not in writers():
        known = ", ".join([*_SUFFIXES, *writers(), "parquet", "eventsink"])
        raise InvalidArgumentError(f"Cannot export as {format!r}. Use one of: {known}.")
    return export_for_program(store, session_id, format, path, overwrite=overwrite)


def draw_transcript(transcript: VerifiedTranscript, format: str, zone: tzinfo) -> Iterator[str]:
    """Yield a transcript as `html` or `markdown`, in pieces. Markdown has its times in UTC."""
    # The imports are late, so that a program that only records never loads the template engine.
    if format == "markdown":
        from eventsink.render.markdown import transcript_markdown

        return transcript_markdown(transcript)
    from eventsink.render.pages.transcript import transcript_page

    return transcript_page(transcript, zone)


def _write_privately(target: Path, pieces: Iterable[str]) -> None:
    """Stream text to a file that only its owner can read. The file is replaced whole, or not at all."""
    fs = LocalFileSystem()
    with storage_errors("write", target):
        make_dirs(fs, target.parent)
        descriptor, temporary = mkstemp(".tmp", ".", target.parent)
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(descriptor)
            rename(fs, Path(temporary), target)
        finally:
            Path(temporary).unlink(missing_ok=True)
        fs.sync_dir(target.parent)
