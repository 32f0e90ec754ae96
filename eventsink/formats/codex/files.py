"""This module recognises rollouts, reads their headers, and finds the files that they continue."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from eventsink.disk.filesystem import FileSystem
from eventsink.events.values import Json, is_encodable
from eventsink.formats.codex.entries import NAME, dig, parse, uuid7_time
from eventsink.formats.common.importer import Source
from eventsink.formats.common.raw_lines import COMPRESSED, is_compressed
from eventsink.formats.common.reading import MALFORMED, Candidate, SourceLine, SourceReader, is_mac_metadata

_UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A thread that has been reverted goes on in a new file, which has an id of its own.
_FILE_NAME = re.compile(rf"rollout-.*?(?P<thread>{_UUID})(?:_(?P<rollout>{_UUID}))?.*\.jsonl(?:\.zst)?", re.IGNORECASE)
_RECORD_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted", "token_usage_record")
_LIVE, _ARCHIVED = "sessions", "archived_sessions"


@dataclass(frozen=True)
class RolloutHeader:
    """A header identifies a rollout. Its `meta` is the first line's payload, or empty if that is damaged or missing."""

    path: Path
    thread_id: str
    rollout_id: str
    meta: Json = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, fs: FileSystem) -> RolloutHeader:
        """Read a file's header. Without a usable first line, the thread id comes from the file's name."""
        reader, name = SourceReader(fs), _FILE_NAME.fullmatch(path.name)
        meta: Json = {}
        with suppress(StopIteration, *MALFORMED):
            first = parse(next(reader.lines(path)), reader)
            meta = first.payload if first.kind == "session_meta" and _text_or_none(first.payload["id"]) else {}
        if name and reader.bad_lines and meta.get("id") != name["thread"]:
            meta = {}  # the file's own header is damaged, and this one is an ancestor's
        thread_id = meta.get("id") or (name["thread"] if name else path.stem)
        return cls(path, thread_id, (name and name["rollout"]) or thread_id, meta)

    def detail(self, *keys: str) -> str | None:
        """Return the string at a path of keys in `meta`, or None if there is none."""
        return _text_or_none(dig(self.meta, *keys))

    @property
    def parent_id(self) -> str | None:
        """This is the thread that this one was spawned or forked from, if any."""
        named = (
            self.detail("source", "subagent", "thread_spawn", "parent_thread_id"),
            self.detail("parent_thread_id"),
            self.detail("forked_from_id"),
            self.detail("session_id") if self.agent else None,
            self.base_id if self.rollout_id == self.thread_id else None,
        )
        return next((parent for parent in named if parent and parent != self.thread_id), None)

    @property
    def base_id(self) -> str | None:
        """This is the rollout that holds the history before this file's first line, if any."""
        return self.detail("history_base", "thread_id")

    @property
    def agent(self) -> str | None:
        """This is the subagent's name, if any. One that Codex starts itself is named by its kind, such as `review`."""
        spawn = ("source", "subagent", "thread_spawn")
        places: tuple[tuple[str, ...], ...] = (
            ("agent_nickname",),
            (*spawn, "agent_nickname"),
            ("agent_role",),
            (*spawn, "agent_role"),
        )
        places += (("agent_type",), (*spawn, "agent_type"), (*spawn, "agent_path"))
        named = (self.detail(*keys) for keys in (*places, ("source", "subagent"), ("source", "subagent", "other")))
        return next(filter(None, named), "subagent" if dig(self.meta, "source", "subagent") else None)

    @property
    def version(self) -> tuple[int, ...]:
        """This is the version of Codex that wrote the file."""
        return tuple(map(int, re.findall(r"\d{1,9}", self.detail("cli_version") or "")))


class HistoryBase(NamedTuple):
    """A history base is a rollout that another one continues. Its lines before the ordinal `end` are inherited."""

    header: RolloutHeader
    end: int


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for a rollout, or None for any other file. A compressed one counts if it has no plain copy."""
    path, fs = candidate.path, candidate.fs
    name = _FILE_NAME.fullmatch(path.name)
    if is_compressed(path) and fs.stamp(path.with_suffix("")):
        return None
    if not name and not any(map(_is_rollout_line, candidate.first_lines)):
        return None
    header = RolloutHeader.read(path, fs)
    earlier = tuple(base.header.path for base in bases(header, fs))
    return Source(NAME, header.thread_id, (path,), earlier, revision=repr(indexed_name(header, fs)))


def indexed_name(header: RolloutHeader, fs: FileSystem) -> tuple[str, str] | None:
    """Return a thread's latest name in its home's `session_index.jsonl`, and when it was given."""
    with suppress(OSError):
        if (home := _home(header.path)) and (stamp := fs.stamp(index := home / "session_index.jsonl")):
            return _names_in(index, stamp).get(header.thread_id)
    return None


def bases(header: RolloutHeader, fs: FileSystem) -> list[HistoryBase]:
    """Return the files that a rollout continues, oldest first. The search stops at one that is missing or too short."""
    found: list[HistoryBase] = []
    visited = {header.rollout_id}
    while (base_id := header.base_id) and base_id not in visited:
        visited.add(base_id)
        end, size = (dig(header.meta, "history_base", key) for key in ("end_ordinal_exclusive", "end_byte_offset"))
        try:
            path = find_rollout(base_id, header.path, fs)
            if path is None or not isinstance(end, int) or not _has_lines_up_to(path, end, size, fs):
                break
            header = RolloutHeader.read(path, fs)
        except OSError:
            break
        found.append(HistoryBase(header, min(end, found[-1].end) if found else end))
    return found[::-1]


def find_rollout(rollout_id: str, beside: Path, fs: FileSystem) -> Path | None:
    """Return the file of a rollout, looking in the folder of `beside` and then in the rest of its Codex home."""
    endings = tuple(f"{mark}{rollout_id}.jsonl{suffix}" for mark in "-_" for suffix in ("", COMPRESSED))
    for folder in _folders(rollout_id, beside, fs):
        for name in sorted(_names(folder, fs)):  # the plain file comes first
            if name.endswith(endings):
                return folder / name
    return None


def ordinal(line: SourceLine) -> int:
    """Return a line's position in its thread's history, counted from 0."""
    number = line.value.get("ordinal")
    return number if isinstance(number, int) else line.number - 1


def _folders(rollout_id: str, beside: Path, fs: FileSystem) -> Iterator[Path]:
    """Yield the folders that may hold a rollout, the likeliest first.

    Folders are named by local date, which can differ by a day from the UTC date in the id.
    """
    yield beside.parent
    if (home := _home(beside)) is None:
        return
    with suppress(OverflowError):
        made = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=uuid7_time(rollout_id) or 0)
        yield from (home / _LIVE / f"{made + timedelta(days):%Y/%m/%d}" for days in (0, -1, 1))
    for top in (home / _ARCHIVED, home / _LIVE):
        level = [top]
        while level and len(level[0].parts) <= len(top.parts) + 3:
            yield from level
            level = [folder / name for folder in level for name in _names(folder, fs) if name.isdigit()]


def _home(rollout: Path) -> Path | None:
    return next((folder.parent for folder in rollout.parents[:4] if folder.name in (_LIVE, _ARCHIVED)), None)


@lru_cache(maxsize=1)
def _names_in(index: Path, _stamp: object) -> dict[str, tuple[str, str]]:
    """Read an index once for all threads. `_stamp` makes a changed file be read again."""
    entries = (map(line.value.get, ("id", "thread_name", "updated_at")) for line in SourceReader().lines(index))
    return {str(thread): (str(name), str(given_at)) for thread, name, given_at in entries if _text_or_none(name)}


def _names(folder: Path, fs: FileSystem) -> list[str]:
    try:
        return [name for name in fs.list_dir(folder) if not is_mac_metadata(name)]
    except OSError:
        return []


def _has_lines_up_to(path: Path, end: int, size: Any, fs: FileSystem) -> bool:
    if isinstance(size, int) and 0 < size <= (fs.stamp(path) or (0, 0))[0]:
        return True
    return any(ordinal(line) >= end - 1 for line in SourceReader(fs).lines(path))


def _is_rollout_line(line: Json) -> bool:
    if "payload" in line:
        return line.get("type") in _RECORD_TYPES and isinstance(line["payload"], dict)
    return line.get("record_type") == "state" or line.keys() - {"git"} == {"id", "timestamp", "instructions"}


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value and is_encodable(value) else None
