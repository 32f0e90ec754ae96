"""Which sessions may have changed, without looking at them all. Only one whose lock is held can."""

from __future__ import annotations

import time

from eventsink.log.filesystem import File
from eventsink.log.locks import is_held_open
from eventsink.log.paths import Root

_REVIEW_SECONDS = 2.0


class Activity:
    """Reads `locks/.opened`, where each taker of a lock notes the session's folder name."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._notes: File | None = None
        self._offset = 0
        self._has_begun = False
        self._names: set[str] = set()
        self._open: set[str] = set()
        self._listed: object = None
        self._review_at = 0.0

    def suspects(self) -> set[str]:
        """Every session at first. Then those that have been open since the last call, or were copied in or out."""
        suspects = self._newly_opened() | self._open
        if time.monotonic() > self._review_at:
            self._open = {name for name in suspects if is_held_open(self._root, name)}
            self._review_at = time.monotonic() + _REVIEW_SECONDS
            return suspects | self._come_or_gone()
        self._open = suspects
        return suspects

    def close(self) -> None:
        if self._notes:
            self._notes.close()
            self._notes = None

    def _newly_opened(self) -> set[str]:
        fs, path = self._root.fs, self._root.opened
        if self._notes and self._notes.is_at(path):
            data = self._notes.read(self._offset, max(self._notes.stat()[0] - self._offset, 0))
            *names, unfinished = data.split(b"\n")
            self._offset += len(data) - len(unfinished)
            return {name.decode(errors="replace") for name in names if name and b"/" not in name}
        if self._has_begun and self._notes is None and fs.stamp(path) is None:
            return set()
        self.close()  # it is new or was started afresh, so any session may have been opened
        try:
            self._notes = fs.open(path, "read")
            self._offset = self._notes.stat()[0]
        except FileNotFoundError:
            pass
        self._has_begun, self._review_at = True, 0.0
        return self._come_or_gone() | self._names

    def _come_or_gone(self) -> set[str]:
        listed = self._root.fs.stamp(self._root.sessions)
        if listed is not None and listed == self._listed:
            return set()
        before, self._names, self._listed = self._names, set(self._root.folder_names()), listed
        return before ^ self._names
