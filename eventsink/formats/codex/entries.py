"""This module parses a rollout's lines into one shape, whichever release wrote them, and gives each a stable uuid."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from eventsink.events.values import Json, format_time
from eventsink.formats.common.reading import MALFORMED, SourceLine, SourceReader, describe, uuid_of

NAME = "codex"

_MIN_UNIQUE_ID_LENGTH, _MAX_ID_LENGTH = 24, 200  # gateways hand out ids such as `msg_1`
_CONTENT = ("call_id", "role", "content", "summary", "message", "action")
_UUID7 = re.compile("([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f-]{21}", re.IGNORECASE)
_RENAMED = {"turn_started": "task_started", "turn_complete": "task_complete"}

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class RolloutEntry:
    """An entry is one line of a rollout. It `is_item` if the model saw or wrote it; other lines are Codex's notes."""

    line: SourceLine
    kind: str
    is_item: bool
    payload: Json
    ts: datetime | None
    ts_text: str | None
    uuid: str = ""
    agent: str | None = None
    inherited: bool = False

    def main_fields(self, uuid: str | None = None) -> Json:
        """Return the common fields of the one event that keeps this line as `native`.

        A plain line is left out here. The caller adds it after validation, which is faster.
        """
        fields = self._fields(uuid or self.uuid) | {"native_format": NAME}
        return fields if self.line.is_plain else fields | {"native": self.line.value}

    def extra_fields(self, part: object) -> Json:
        """Return the common fields of a further event from this line. `part` makes its uuid distinct."""
        return self._fields(digest(self.uuid, part))

    @property
    def stable_content(self) -> list[Any]:
        """This is the part of the line that stays the same when Codex copies it or migrates its file."""
        if self.is_item or self.kind == "compacted":
            return [self.kind, *map(self.payload.get, _CONTENT)]
        return [self.kind, self.payload]

    def _fields(self, uuid: str) -> Json:
        fields: Json = {"uuid": uuid}
        if self.ts:
            fields["ts"] = self.ts
        if self.agent:
            fields["agent"] = self.agent
        if self.inherited:
            fields["inherited"] = True
        return fields


class RolloutEntries:
    """This iterates over a file's unread entries in order, and lets the caller look ahead."""

    def __init__(self, path: Path, thread_id: str, reader: SourceReader) -> None:
        self._path, self._thread_id, self._reader = path, thread_id, reader
        self._unread: Iterator[RolloutEntry] = iter(())
        self._waiting: deque[RolloutEntry] = deque()
        self._item_ids: set[str] = set()
        self._moment: str | None = None
        self._alike: dict[str, int] = {}  # counts the lines that have the same content and time

    def __iter__(self) -> Iterator[RolloutEntry]:
        self._unread = self._read()
        for entry in self._unread:
            yield entry
            while self._waiting:
                yield self._waiting.popleft()

    def ahead(self) -> Iterator[RolloutEntry]:
        """Yield the entries after the current one, without consuming them."""
        yield from self._waiting
        for entry in self._unread:
            self._waiting.append(entry)
            yield entry
        self._reader.is_provisional = True

    def _read(self) -> Iterator[RolloutEntry]:
        for line in self._reader.lines(self._path):
            try:
                entry = parse(line, self._reader)
                entry.uuid = self._uuid(entry)
            except (*MALFORMED, RecursionError) as error:
                self._reader.reject(line, describe(error))
            else:
                yield entry

    def _uuid(self, entry: RolloutEntry) -> str:
        item_id: Any = entry.payload.get("id") if entry.is_item else None
        if is_unique(item_id) and item_id not in self._item_ids:
            self._item_ids.add(item_id)
            return str(item_id)
        if entry.ts_text != self._moment:
            self._moment, self._alike = entry.ts_text, {}
        uuid = digest(self._thread_id, self._moment, entry.stable_content)
        self._alike[uuid] = times = self._alike.get(uuid, 0) + 1
        return uuid if times == 1 else digest(uuid, "again", times)


def parse(line: SourceLine, reader: SourceReader) -> RolloutEntry:
    """Return a line as an entry that has no uuid yet."""
    value = line.value
    ts = reader.time(value["timestamp"]) if "timestamp" in value else None
    return RolloutEntry(line, *_unwrapped(value), ts, format_time(ts) if ts else None)


def text(value: Json, key: str) -> str | None:
    """Return a string field, or None if it is absent or empty. Raise `TypeError` if it has another type."""
    found = value.get(key)
    if found is None or isinstance(found, str):
        return found or None
    raise TypeError


def dig(value: Any, *keys: str) -> Any:
    """Return the value at a path of keys in nested dicts, or None if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def digest(*parts: Any) -> str:
    """Return a stable UUIDv8 for JSON values. Most lines need one, and `derived_uuid` is several times slower."""
    return uuid_of(_encode(parts).encode())


def is_unique(identifier: object) -> bool:
    """Return whether an id is long enough to be taken as globally unique."""
    return (
        isinstance(identifier, str)
        and identifier.isascii()
        and _MIN_UNIQUE_ID_LENGTH <= len(identifier) <= _MAX_ID_LENGTH
    )


def uuid7_time(identifier: object) -> int | None:
    """Return when a UUIDv7 was made, in milliseconds since the epoch, or None for any other value."""
    match = _UUID7.fullmatch(identifier) if isinstance(identifier, str) else None
    return int(match[1] + match[2], 16) if match else None


def _unwrapped(value: Json) -> tuple[str, bool, Json]:
    """Return a line's kind, whether it is an item, and its payload.

    The first releases wrote the header and the items without an envelope, and gave the items no time.
    """
    kind, payload = text(value, "type"), value.get("payload")
    if kind in ("response_item", "event_msg"):
        inner = text(value["payload"], "type") or kind
        return _RENAMED.get(inner, inner), kind == "response_item", value["payload"]
    if kind is None:
        is_header = "id" in value and "timestamp" in value
        return "session_meta" if is_header else text(value, "record_type") or "unknown", False, value
    if "payload" not in value:
        return kind, "timestamp" not in value, value
    return kind, False, payload if isinstance(payload, dict) else {}
