"""A rollout's lines in one shape, whichever release wrote them, each with a uuid that never changes."""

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

_MIN_UNIQUE_ID_LENGTH, _MAX_ID_LENGTH = 24, 200  # gateways and test servers hand out ids such as `msg_1`
_CONTENT = ("call_id", "role", "content", "summary", "message", "action")
_UUID7 = re.compile("([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f-]{21}", re.IGNORECASE)
_RENAMED = {"turn_started": "task_started", "turn_complete": "task_complete"}

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class RolloutEntry:
    """One line. `is_item` marks what the model saw or wrote; other lines are Codex's own notes."""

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
        """The common fields of the one event that keeps this line. A plain line is added later, which is faster."""
        fields = self._fields(uuid or self.uuid) | {"native_format": NAME}
        return fields if self.line.is_plain else fields | {"native": self.line.value}

    def extra_fields(self, part: object) -> Json:
        """The common fields of another event from this line."""
        return self._fields(digest(self.uuid, part))

    @property
    def stable_content(self) -> list[Any]:
        """What the line says. It outlasts copying, and Codex's migration of a file to a newer layout."""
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
    """A file's entries in order, with a look at those to come."""

    def __init__(self, path: Path, thread_id: str, reader: SourceReader) -> None:
        self._unread = _entries(path, thread_id, reader)
        self._waiting: deque[RolloutEntry] = deque()

    def __iter__(self) -> Iterator[RolloutEntry]:
        for entry in self._unread:
            yield entry
            while self._waiting:
                yield self._waiting.popleft()

    def ahead(self) -> Iterator[RolloutEntry]:
        yield from self._waiting
        for entry in self._unread:
            self._waiting.append(entry)
            yield entry


def parse(line: SourceLine, reader: SourceReader) -> RolloutEntry:
    value = line.value
    ts = reader.time(value["timestamp"]) if "timestamp" in value else None
    return RolloutEntry(line, *_unwrapped(value), ts, format_time(ts) if ts else None)


def text(value: Json, key: str) -> str | None:
    """A field that is text if it is there."""
    found = value.get(key)
    if found is None or isinstance(found, str):
        return found or None
    raise TypeError


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def digest(*parts: Any) -> str:
    """A UUIDv8 for parts that JSON can carry. Every line needs one, and `derived_uuid` takes several times as long."""
    return uuid_of(_encode(parts).encode())


def is_unique(identifier: object) -> bool:
    """Whether an id can be taken to name one thing in the world."""
    return (
        isinstance(identifier, str)
        and identifier.isascii()
        and _MIN_UNIQUE_ID_LENGTH <= len(identifier) <= _MAX_ID_LENGTH
    )


def uuid7_time(identifier: object) -> int | None:
    """When a UUIDv7 was made, in milliseconds."""
    match = _UUID7.fullmatch(identifier) if isinstance(identifier, str) else None
    return int(match[1] + match[2], 16) if match else None


def _unwrapped(value: Json) -> tuple[str, bool, Json]:
    """The first releases wrote a bare header and bare items, with no time on the items."""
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


def _entries(path: Path, thread_id: str, reader: SourceReader) -> Iterator[RolloutEntry]:
    item_ids: set[str] = set()
    moment = None
    alike: dict[str, int] = {}  # lines that say the same at the same moment
    for line in reader.lines(path):
        try:
            entry = parse(line, reader)
            item_id: Any = entry.payload.get("id") if entry.is_item else None
            if is_unique(item_id) and item_id not in item_ids:
                item_ids.add(item_id)
                entry.uuid = item_id
            else:
                if entry.ts_text != moment:
                    moment, alike = entry.ts_text, {}
                uuid = digest(thread_id, moment, entry.stable_content)
                alike[uuid] = times = alike.get(uuid, 0) + 1
                entry.uuid = uuid if times == 1 else digest(uuid, "again", times)
        except (*MALFORMED, RecursionError) as error:
            reader.reject(line, describe(error))
        else:
            yield entry
