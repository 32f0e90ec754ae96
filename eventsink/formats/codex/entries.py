"""A rollout's lines in one shape, whichever release wrote them, each with a uuid that never changes."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from blake3 import blake3

from eventsink.events.values import Json
from eventsink.formats._reading import MALFORMED, Line, Reading, describe

NAME = "codex"

_SHORTEST_UNIQUE_ID, _LONGEST_ID = 24, 200  # gateways and test servers hand out ids such as `msg_1`
_CONTENT = ("call_id", "role", "content", "summary", "message", "action")
_RENAMED = {"turn_started": "task_started", "turn_complete": "task_complete"}

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class Entry:
    """One line. `is_item` marks what the model saw or wrote; other lines are Codex's own notes."""

    line: Line
    kind: str
    is_item: bool
    payload: Json
    ts: datetime | None
    uuid: str = ""
    agent: str | None = None
    inherited: bool = False

    def main(self, uuid: str | None = None) -> Json:
        """The common fields of the one event that keeps this line."""
        return self._fields(uuid or self.uuid) | {"native": self.line.value, "native_format": NAME}

    def further(self, part: object) -> Json:
        """The common fields of another event from this line."""
        return self._fields(digest(self.uuid, part))

    @property
    def essence(self) -> str:
        """A digest of what the line says. It outlasts copying, and Codex's migration of a file to a newer layout."""
        if self.is_item or self.kind == "compacted":
            return digest(self.kind, *map(self.payload.get, _CONTENT))
        return digest(self.kind, self.payload)

    def _fields(self, uuid: str) -> Json:
        fields: Json = {"uuid": uuid}
        if self.ts:
            fields["ts"] = self.ts
        if self.agent:
            fields["agent"] = self.agent
        if self.inherited:
            fields["inherited"] = True
        return fields


class Entries:
    """A file's entries in order, with a look at those to come."""

    def __init__(self, path: Path, thread_id: str, reading: Reading) -> None:
        self._unread = _entries(path, thread_id, reading)
        self._waiting: deque[Entry] = deque()

    def __iter__(self) -> Iterator[Entry]:
        for entry in self._unread:
            yield entry
            while self._waiting:
                yield self._waiting.popleft()

    def ahead(self) -> Iterator[Entry]:
        yield from self._waiting
        for entry in self._unread:
            self._waiting.append(entry)
            yield entry


def parse(line: Line, reading: Reading) -> Entry:
    """The first releases wrote a bare header and bare items, with no time on the items."""
    value = line.value
    ts = reading.time(value["timestamp"]) if "timestamp" in value else None
    kind, payload = text(value, "type"), value.get("payload")
    if kind in ("response_item", "event_msg"):
        inner = text(value["payload"], "type") or kind
        return Entry(line, _RENAMED.get(inner, inner), kind == "response_item", value["payload"], ts)
    if kind is None:
        is_header = "id" in value and ts is not None
        return Entry(line, "session_meta" if is_header else text(value, "record_type") or "unknown", False, value, ts)
    if "payload" not in value:
        return Entry(line, kind, ts is None, value, ts)
    return Entry(line, kind, False, payload if isinstance(payload, dict) else {}, ts)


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
    digits = blake3(_encode(parts).encode()).hexdigest(16)
    return f"{digits[:8]}-{digits[8:12]}-8{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"


def is_unique(identifier: object) -> bool:
    """Whether an id can be taken to name one thing in the world."""
    return isinstance(identifier, str) and _SHORTEST_UNIQUE_ID <= len(identifier) <= _LONGEST_ID


def born(identifier: object) -> int | None:
    """When a UUIDv7 was made, in milliseconds."""
    if isinstance(identifier, str) and len(identifier) == 36 and identifier[14] == "7":
        try:
            return int(identifier[:8] + identifier[9:13], 16)
        except ValueError:
            return None
    return None


def _entries(path: Path, thread_id: str, reading: Reading) -> Iterator[Entry]:
    item_ids: set[str] = set()
    moment, alike = None, Counter[str]()  # lines that say the same at the same moment
    for line in reading.lines(path):
        try:
            entry = parse(line, reading)
            item_id: Any = entry.payload.get("id") if entry.is_item else None
            if is_unique(item_id) and item_id not in item_ids:
                item_ids.add(item_id)
                entry.uuid = item_id
            else:
                if (stamp := line.value.get("timestamp")) != moment:
                    moment, alike = stamp, Counter()
                essence = entry.essence
                alike[essence] += 1
                entry.uuid = digest(thread_id, moment, essence, alike[essence])
        except (*MALFORMED, RecursionError) as error:
            reading.reject(line, describe(error))
        else:
            yield entry
