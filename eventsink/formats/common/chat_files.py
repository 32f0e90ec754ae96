"""This module reads the file layout that clawft and nanobot share: a header line, then one chat dict a line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from eventsink.diagnostics import warn
from eventsink.errors import UnreadableSourceError
from eventsink.events import Custom, Event, Message, SessionStarted, SessionUpdated, StateSaved, ToolResult
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json, format_time
from eventsink.formats.common.chat_names import is_session_file, key_of
from eventsink.formats.common.importer import Source
from eventsink.formats.common.openai_chat import from_chat, plain_event, to_chat
from eventsink.formats.common.reading import MALFORMED, Candidate, SourceLine, SourceReader, derived_uuid

CLAWFT, NANOBOT = "clawft", "nanobot"
# These are the fields of the `StateSaved` for `last_consolidated`. It indexes the context, so a rewind must restore it.
CONSOLIDATED: Json = {"namespace": "chat", "key": "last_consolidated", "internal": True, "rewinds": True}

_OTHER_PROGRAMS_KEYS = frozenset({"id", "uuid", "type", "title"})


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for a clawft or nanobot file, or None for any other file.

    A file is nanobot's if its header has a field that only nanobot writes, or if its times have no zone.
    """
    path = candidate.path
    if not is_session_file(path.name):
        return None
    header = header_of(candidate)
    first = header or next((line for line in candidate.first_lines if "_type" not in line), {})
    is_message = "role" in first and isinstance(first.get("timestamp"), str) and _OTHER_PROGRAMS_KEYS.isdisjoint(first)
    if not header and not is_message:
        return None
    found = key_of(path.stem, header)
    key = found.key if found else path.stem.encode(errors="backslashreplace").decode()
    if "key" in header or "last_archived" in header or _is_zoneless(first.get("created_at", first.get("timestamp"))):
        return Source(NANOBOT, key, (path, path.with_suffix(".checkpoint.json")))
    return Source(CLAWFT, key, (path,))


def header_of(candidate: Candidate) -> Json:
    """Return a file's header line, or an empty dict if it has none."""
    return next(filter(_is_header, candidate.first_lines), {})


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield a chat file's events. No uuid depends on the format, because clawft continues nanobot's files."""
    lines = list(reader.lines(source.files[0]))
    if not lines:
        raise UnreadableSourceError(f"{source.files[0]} has no readable line. Restore it from a copy, or remove it.")
    header = next((line for line in reversed(lines) if _is_header(line.value)), None)
    times = [header.value.get("created_at") if header else None, *(line.value.get("timestamp") for line in lines)]
    moments = [_timed(time, reader) for time in times if time is not None]
    if not all(moments):
        warn("times not in ISO 8601 were replaced by earlier ones", file=str(source.files[0]), count=moments.count({}))
    started = next(filter(None, moments), {})
    yield to_draft(SessionStarted(uuid=derived_uuid("chat", source.session_id), **started))
    for line in lines:
        if line is not header:
            yield from reader.convert(line, lambda value: [_line_event(value, source, reader)])
    if header:
        count = sum(_is_message(line.value) for line in lines)
        yield from reader.convert(header, lambda value: _header_events(value, count, source, reader))


def note(line: SourceLine, name: str, source: Source, reader: SourceReader) -> list[Draft]:
    """Return a `Custom` event that keeps a line which is not a message."""
    return reader.convert(line, lambda value: [_note(value, name, source, reader)])


def from_line(message: Json) -> Message | ToolResult:
    """Return the event for a message that a running program saves. Unlike an import, this stores its text once."""
    timed = _timed(message.get("timestamp"), SourceReader())
    return from_chat(message, {"timestamp": time_text(timed["ts"]) if timed else ...}, **timed)


def to_line(event: Message | ToolResult) -> Json:
    """Return the chat dict that an event was made from, or the closest equivalent."""
    if event.native_format in (CLAWFT, NANOBOT) and isinstance(event.native, dict):
        return event.native
    return to_chat(event, {"timestamp": time_text(event.ts)})


def time_text(moment: datetime) -> str:
    """Importer a time as a chat file has it: ISO 8601, in UTC."""
    return moment.astimezone(UTC).isoformat()


def _is_header(line: Json) -> bool:
    if "_type" in line:
        return bool(line["_type"] == "metadata")
    return "role" not in line and {"created_at", "metadata"} <= line.keys() and _OTHER_PROGRAMS_KEYS.isdisjoint(line)


def _is_message(line: Json) -> bool:
    return not _is_header(line) and ("_type" not in line or "role" in line)


def _is_zoneless(text: Any) -> bool:
    with suppress(*MALFORMED):
        return datetime.fromisoformat(text).tzinfo is None
    return False


def _timed(text: Any, reader: SourceReader) -> Json:
    """Return an event's `ts` field, or no fields if the time is unusable. Both programs accept such a line."""
    with suppress(*MALFORMED, OSError):
        format_time(moment := reader.time(text))
        return {"ts": moment}
    return {}


def _line_event(value: Json, source: Source, reader: SourceReader) -> Event:
    if not _is_message(value):
        return _note(value, str(value.get("_type", "metadata")), source, reader)
    fields = {"uuid": reader.uuid(value), "native": value, "native_format": source.format}
    event = plain_event(value, **fields, **_timed(value.get("timestamp"), reader))
    return event.replace(synthetic=True) if value.get("_hidden_history") and isinstance(event, Message) else event


def _note(value: Json, name: str, source: Source, reader: SourceReader) -> Custom:
    uuid = reader.uuid(name, value)
    return Custom(uuid=uuid, name=f"{source.format}.{name}", data=value, native=value, native_format=source.format)


def _header_events(header: Json, message_count: int, source: Source, reader: SourceReader) -> Iterator[Event]:
    shared: Json = {"native_format": source.format} | _timed(header.get("updated_at"), reader)
    metadata = header["metadata"] if isinstance(header.get("metadata"), dict) else {}
    count = header.get("last_archived", header.get("last_consolidated", 0))
    if type(count) is not int or count < 0 or ("last_archived" in header and count > message_count):
        warn("last_consolidated does not count messages, so 0 was taken", file=str(source.files[0]))
        count = 0
    yield SessionUpdated(uuid=derived_uuid("header", header), metadata=metadata, native=header, **shared)
    yield StateSaved(uuid=derived_uuid("consolidated", header), value=count, **CONSOLIDATED, **shared)


def is_consolidation(record: Json) -> bool:
    """Return whether a record saves a chat session's `last_consolidated`."""
    return record["type"] == "state_saved" and all(
        record.get(name) == CONSOLIDATED[name] for name in ("namespace", "key")
    )
