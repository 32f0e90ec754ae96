"""This module reads a Swink session: its header, its batches of entries and its interrupt file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from eventsink.errors import UnreadableSourceError
from eventsink.events import Event, SessionStarted, SessionUpdated, StateSaved
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import Candidate, SourceLine, SourceReader, derived_uuid
from eventsink.formats.common.transcripts import (
    FIRST_VERSION,
    STATE_KEY,
    STATE_NAMESPACE,
    TranscriptMeta,
    count_changes,
    to_metadata,
)
from eventsink.formats.swink.entries import NAME, from_seconds, interrupt, line_events, native_fields

_MARKS = ("_state", "_custom", "_append", "_meta")


@dataclass
class _CommittedLines:
    """These are the committed lines of a file. The last header is the one that counts, since line 1 may be stale."""

    headers: list[SourceLine] = field(default_factory=list)
    lines: list[SourceLine] = field(default_factory=list)
    commits: int = 0


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for a Swink session file, or None for any other file."""
    path = candidate.path
    if path.suffix.lower() == ".jsonl" and any(
        _is_header(line) or _is_later_line(line) for line in candidate.first_lines
    ):
        return Source(NAME, path.stem, (path, path.with_suffix(".interrupt.json")))
    return None


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield the events of a session's committed lines and of its interrupt file."""
    file = _committed(source, reader)
    updates = (reader.convert(line, partial(_update, reader=reader)) for line in reversed(file.headers))
    header: Json = next((drafts[0].fields["native"] for drafts in updates if drafts), {})
    # The state's uuid needs a value that changes with a rewrite, which alone can change the state, but not an append.
    rewrite = header["sequence"] - file.commits if "sequence" in header else header.get("updated_at")
    drafts = list(_body(file.lines, reader, rewrite))
    if not header and not drafts:
        raise UnreadableSourceError(f"{source.files[0]} has no line that can be read. Restore it from a backup.")
    if side := reader.document(source.files[1]):
        drafts += reader.convert(side, lambda state: [interrupt(state, reader)])
    times = ({"ts": draft.fields["ts"]} for draft in drafts if draft.ts_given)
    start: Json = {"ts": _time(header["created_at"], reader)} if header else next(times, {})
    yield to_draft(
        SessionStarted(uuid=derived_uuid(NAME, source.session_id), name=header.get("title") or None, **start)
    )
    yield from drafts
    if header:
        changes = count_changes(Counter(draft.fields["type"] for draft in drafts))
        yield from map(to_draft, _update(header, reader, changes))
    reader.bad_lines.sort(key=lambda bad: (bad.file, bad.line))


def _is_header(line: Json) -> bool:
    """Return whether a line is a header. One from before version 0.4 has a system prompt and no title."""
    return {"id", "created_at", "updated_at"} <= line.keys() and ("title" in line or "system_prompt" in line)


def _is_later_line(line: Json) -> bool:
    if "entry_type" in line:
        return "data" in line
    is_message = "role" in line and isinstance(line.get("content"), list) and isinstance(line.get("timestamp"), int)
    return is_message or any(line.get(mark) is True for mark in _MARKS)


def _committed(source: Source, reader: SourceReader) -> _CommittedLines:
    file = _CommittedLines()
    batch: list[SourceLine] | None = None

    def discard(*, is_last: bool) -> None:
        for line in batch or ():
            reader.reject(line, "its batch was never committed", unfinished=is_last)

    for line in reader.lines(source.files[0]):
        value = line.value
        if value.get("_append") is True:
            discard(is_last=False)
            batch = []
        elif value.get("_meta") is True:
            file.headers.append(line._replace(value=value.get("data", {})))
            file.lines += batch or ()
            file.commits, batch = file.commits + 1, None
        elif _is_header(value) and not file.headers:
            file.headers.append(line)
        else:
            (file.lines if batch is None else batch).append(line)
    discard(is_last=True)
    return file


def _body(lines: list[SourceLine], reader: SourceReader, rewrite: object) -> Iterator[Draft]:
    def state(line: Json) -> list[Event]:
        uuid = derived_uuid("state", line["data"], rewrite)
        return [StateSaved(uuid=uuid, namespace=STATE_NAMESPACE, key=STATE_KEY, value=line["data"], native_format=NAME)]

    has_state = False
    for line in lines:
        if line.value.get("_state") is not True:
            yield from reader.convert(line, partial(line_events, reader=reader))
        elif has_state:
            reader.reject(line, "only a file's first state counts")
        else:
            drafts = reader.convert(line, state)
            has_state = bool(drafts)
            yield from drafts


def _update(header: Json, reader: SourceReader, changes: int = 0) -> list[Event]:
    meta = TranscriptMeta(
        created_at=_time(header["created_at"], reader),
        updated_at=_time(header["updated_at"], reader),
        version=header.get("version", FIRST_VERSION),
        sequence=header.get("sequence", 0),
    )
    if not isinstance(meta.version, int) or not isinstance(meta.sequence, int):
        raise TypeError
    details: Json = {"name": header.get("title") or None, "metadata": to_metadata(meta, changes), "ts": meta.updated_at}
    return [SessionUpdated(uuid=derived_uuid("header", header, changes), **details | native_fields(header))]


def _time(value: str | int, reader: SourceReader) -> datetime:
    return reader.time(value) if isinstance(value, str) else from_seconds(value)
