"""This module finds the lines that a rollout copied from its parent.

Copies get new timestamps, so times do not help.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from eventsink.disk.filesystem import FileSystem
from eventsink.formats.codex.entries import RolloutEntries, RolloutEntry, dig, digest, uuid7_time
from eventsink.formats.codex.files import RolloutHeader, find_rollout
from eventsink.formats.common.reading import SourceReader

_ALWAYS_NAMES_TURNS = (0, 135)


class CopyDetector:
    """A copy detector decides for each entry whether it is inherited.

    A turn whose id is older than the thread's id was copied. Where turns have no ids, lines are compared with those of
    the parent's file.
    """

    def __init__(self, header: RolloutHeader, fs: FileSystem) -> None:
        self._header, self._fs, self._created_at = header, fs, uuid7_time(header.thread_id)
        self.parent_id = header.parent_id
        self._may_have_parent = bool(header.parent_id) or not header.meta
        self._holds_copies = self._is_copying = bool(header.detail("forked_from_id")) and not header.base_id
        self._needs_parent = header.version < _ALWAYS_NAMES_TURNS
        self._has_begun = False  # whether the thread's own first turn has begun

    @property
    def is_in_doubt(self) -> bool:
        """This is true if copies may go undetected, because the parent's file is needed and was not found."""
        return self._is_matching and not self._parents_lines

    def is_copy(self, entry: RolloutEntry) -> bool:
        """Return whether an entry was copied from the parent. Call this for every entry, in order."""
        kind, payload = entry.kind, entry.payload
        if kind == "token_usage_record" and payload.get("thread_id"):
            return bool(payload["thread_id"] != self._header.thread_id)
        if self._has_begun:
            return False
        if kind == "session_meta":
            if payload.get("id") == self._header.thread_id or not isinstance(payload.get("id"), str):
                return False
            self.parent_id = self.parent_id or payload["id"]
            self._may_have_parent = self._holds_copies = self._is_copying = True
        elif kind in ("task_started", "turn_context") and (turn_time := uuid7_time(payload.get("turn_id"))):
            self._is_copying = self._may_have_parent and turn_time < (self._created_at or 0)
            self._has_begun, self._needs_parent = not self._is_copying, False
        elif kind == "thread_settings_applied" and payload.get("thread_id") == self._header.thread_id:
            self._is_copying = False
        elif self._is_matching and (entry.is_item or _total(entry)):
            is_parents = _fingerprint(entry) in self._parents_lines
            self._is_copying = is_parents and (self._is_copying or not entry.is_item)
        return self._is_copying

    @property
    def _is_matching(self) -> bool:
        return self._needs_parent and self._holds_copies

    @cached_property
    def _parents_lines(self) -> set[str]:
        with suppress(OSError):
            if path := find_rollout(self.parent_id or "", self._header.path, self._fs):
                entries = RolloutEntries(path, "", SourceReader(self._fs))
                return {_fingerprint(entry) for entry in entries if entry.is_item or _total(entry)}
        return set()


def _total(entry: RolloutEntry) -> object:
    return dig(entry.payload, "info", "total_token_usage", "total_tokens") if entry.kind == "token_count" else None


def _fingerprint(entry: RolloutEntry) -> str:
    if entry.is_item:
        return digest(entry.stable_content)
    totals = entry.payload["info"]["total_token_usage"]
    return digest(*map(totals.get, ("input_tokens", "cached_input_tokens", "output_tokens")))
