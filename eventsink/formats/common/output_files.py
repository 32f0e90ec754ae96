"""This module reads the files in which a program keeps tool output that is too large for its transcript."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from pydantic_core import to_json

from eventsink.errors import EventSinkError
from eventsink.events import Custom
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.formats.common.reading import BadLine, SourceReader, derived_uuid, is_mac_metadata, uuid_of

TOOL_OUTPUT = ".tool-output"  # an event's name is that of its format, followed by this

_MAX_BYTES = 32 * 1024 * 1024
_MAX_ESCAPED_BYTES = 48 * 1024 * 1024  # text that is larger than this as JSON is kept as bytes
_PREVIEW_BYTES = 2 * 1024 * 1024  # what fits in a record beside the largest file's bytes, however it is escaped
_NOTICE_LENGTH = 2000
_OF_THE_RESULT = ("ts", "agent_id", "agent", "inherited")


def output_files(folder: Path) -> list[Path]:
    """Return the regular files under a session's folder of outputs. No symbolic link is followed."""
    if not folder.is_dir() or folder.is_symlink() or folder.parent.is_symlink():
        return []
    found, folders = [], [folder]
    while folders:
        try:
            with os.scandir(folder := folders.pop()) as listing:
                entries = [each for each in listing if not is_mac_metadata(each.name)]
        except OSError:
            found.append(folder)  # reading it reports the error, and the transcript is still imported
            continue
        found += (folder / each.name for each in entries if each.is_file(follow_symlinks=False))
        folders += (folder / each.name for each in entries if each.is_dir(follow_symlinks=False))
    return sorted(found)


class OutputFiles:
    """These are the files of a session's folder of outputs that have not been made into events yet."""

    def __init__(self, format: str, folder: Path, files: Sequence[Path], reader: SourceReader) -> None:
        self.unread = {file.relative_to(folder).as_posix(): file for file in files}
        self._event_name, self._reader = format + TOOL_OUTPUT, reader
        self._file_name = re.compile(rf"{re.escape(folder.name)}(?:/|\\+)([\w.-]*\w)")

    def of_result(self, result: Json) -> Iterator[Draft]:
        """Yield the event for a tool result's file, if it has one. A path in the result only chooses among `unread`."""
        content, call_id = result.get("content"), result["tool_call_id"]
        notice = content if type(content) is str else to_json(content).decode()
        for name in (*self._file_name.findall(notice[:_NOTICE_LENGTH]), f"{call_id}.txt", f"{call_id}.json"):
            if name in self.unread:
                shared = {field: value for field, value in result.items() if field in _OF_THE_RESULT}
                yield from self._read(name, {"tool_call_id": call_id}, shared)

    def remaining(self, began: str) -> Iterator[Draft]:
        """Yield the events for the files that no result names.

        They get the time at which the session `began`, so that none of them comes back after a deletion.
        """
        for name in list(self.unread):
            yield from self._read(name, {}, {"ts": began} if began else {})

    def _read(self, name: str, origin: Json, shared: Json) -> Iterator[Draft]:
        if (content := self._content(self.unread.pop(name))) is None:
            return
        text = _exact_text(content)
        native: Json = {"native": content, "native_format": self._event_name} if text is None else {}
        if text is None:
            text = content[:_PREVIEW_BYTES].decode(errors="backslashreplace")
        uuid = derived_uuid(self._event_name, os.fsencode(name).hex(), uuid_of(content))
        event = Custom(uuid=uuid, name=self._event_name, data={"file": name, **origin, "text": text}, **native)
        yield Draft(to_draft(event).fields | shared, "ts" in shared)

    def _content(self, path: Path) -> bytes | None:
        reader = self._reader
        try:
            with suppress(FileNotFoundError), closing(reader.fs.open(path, "read")) as file:
                if (size := file.stat()[0]) <= _MAX_BYTES:
                    reader.bytes_read += size
                    return file.read(0, size)
                reader.bad_lines.append(BadLine(str(path), 1, "the file is larger than the limit of 32 MiB"))
        except OSError as error:
            reader.errors.append(EventSinkError(f"{path} cannot be read: {error.strerror}."))
        return None


def _exact_text(content: bytes) -> str | None:
    """Return a file's content as text, or None if a record cannot hold it exactly in that form."""
    with suppress(UnicodeDecodeError):
        text = content.decode()
        if len(content) <= _PREVIEW_BYTES or len(to_json(text)) <= _MAX_ESCAPED_BYTES:
            return text
    return None
