"""A `Translator` is the part of an importer that knows what a program's entries mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.formats.common.builder import EventBatch, SessionBuilder
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import MALFORMED, SourceLine, SourceReader, describe


class Translator:
    """A translator turns one session into events, entry by entry. An entry is a line, a row or a message, as a dict.

    A subclass implements `translate`, and may keep what later entries need on `self`. If `translate` raises for an
    entry, as a missing key does, that entry is reported as a bad line and the others are still imported.

    Args:
        source: The session's files.
        reader: What reads those files, and collects the bad lines.

    Attributes:
        out: The builder that takes the events.
        reads_on: Set it to true if `entries` and `end` may be called again when the files have gained lines. Then
            `--watch` reads only those lines, which are all that `reader.lines` yields.
    """

    reads_on = False

    def __init__(self, source: Source, reader: SourceReader) -> None:
        self.source, self.reader = source, reader
        self._batch = EventBatch(source)
        self.out = SessionBuilder(self._batch, reader)
        self.begin()

    @classmethod
    def read(cls, source: Source, reader: SourceReader) -> Iterator[Draft]:
        """Yield all the events of `source`, whose files `reader` reads. This is an `Importer`'s `read`."""
        drafts = cls(source, reader)._drafts()  # noqa: SLF001 - this class's own
        return unless_only_bookkeeping(drafts, _is_said_or_spent)

    def begin(self) -> None:
        """Set up what the translator remembers between entries."""

    def entries(self) -> Iterable[SourceLine | dict[str, Any]]:
        """Yield the session's entries in order. By default they are the lines of its main file."""
        return self.reader.lines(self.source.files[0])

    def translate(self, entry: dict[str, Any]) -> None:
        """Tell `out` what `entry` says. The entry itself is kept as `native`, even if it says nothing."""
        raise NotImplementedError

    def end(self) -> None:
        """Tell `out` what follows from there being no more entries, such as how the session has finished."""

    def _drafts(self) -> Iterator[Draft]:
        batch, reader = self._batch, self.reader
        for number, entry in enumerate(self.entries(), 1):
            line = entry if isinstance(entry, SourceLine) else SourceLine(entry, self.source.files[0], number, 0)
            batch.begin(line.value)
            try:
                self.translate(line.value)
            except MALFORMED as error:
                reader.reject(line, describe(error))
            else:
                yield from batch.finish(reader.convert(line, lambda _: batch.events()))
        batch.begin(None)
        self.end()
        yield from batch.finish(reader.convert(SourceLine({}, self.source.files[0], 0, 0), lambda _: batch.events()))
        yield from batch.leftovers()
        if self.reads_on and batch.last_said:
            reader.read_on = self._drafts


def unless_only_bookkeeping(drafts: Iterator[Draft], is_activity: Callable[[Json], bool]) -> Iterator[Draft]:
    """Yield all the drafts, or none if no event `is_activity`, so that such a file makes no session yet."""
    held = []
    for draft in drafts:
        held.append(draft)
        if is_activity(draft.fields):
            yield from held
            yield from drafts


def _is_said_or_spent(fields: Json) -> bool:
    return fields["type"] in ("message", "tool_result", "usage", "running_total") and not fields.get("synthetic")
