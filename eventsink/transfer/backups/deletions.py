"""This module carries a store's deletions over to its backup. A tombstone that the backup lacks is still to be done."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from eventsink.errors import DamagedLogError, EventSinkError, SessionNotFoundError
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import json_field
from eventsink.storage.ids import hidden_key
from eventsink.transfer.backups.folder import BackupFolder

Tombstones = Mapping[str, list[bytes]]

_WAIT_SECONDS, _POLL_SECONDS = 2.0, 0.01


def carry_deletions(tombstones: Tombstones, folder: BackupFolder, replace: Callable[[str], bool]) -> set[str]:
    """Erase the copies that new `tombstones` name, and only then store those. Return the ids that were erased.

    If the usage was kept, `replace(key)` is tried first, so that the backup is at no moment without that usage.
    """
    target, erased = folder.backend, set()
    known = target.tombstones()
    if new := _lines(tombstones) - _lines(known):
        for key in {*target.keys(), *target.keys("pending")}:
            lines = new.intersection(_lines_of(key, tombstones))
            if lines and not _came_after(copy := target.session_by_key(key), lines):
                erased.add(copy.id)
                if not (any(json_field(line, "kept_usage") for line in lines) and replace(key)):
                    folder.erase(key)
    if changes := list(_changed_files(tombstones, known)):
        folder.erase_caches()
    for name, new_lines in changes:
        folder.write_tombstones(name, new_lines)
    return erased


def wait_for_deletion(session: StoredSession) -> bool:
    """Give a deletion that is under way a moment to finish, since it may leave usage. Return whether none is left."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while (is_under_way := _is_being_deleted(session)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return not is_under_way


def keeps_usage(session: StoredSession) -> bool:
    """Return whether the session's last deletion is one that leaves its usage."""
    lines = _lines_of(session.key, session.backend.tombstones([session.key, hidden_key(session.key)]))
    return bool(lines and json_field(lines[-1], "kept_usage"))


def _is_being_deleted(session: StoredSession) -> bool:
    """Return whether a log has its tombstone and is about to go. One that `pull` brought back was written after it."""
    holder = session.holder() if session.deleted_logs() else None
    if holder and holder.is_alive and not holder.is_pooled:  # a sink may hold a log whose deletion was killed
        with suppress(SessionNotFoundError, DamagedLogError), session.read() as log:
            moment = session.deleted_at((log.header() or {}).get("hash", ""))
            return bool(moment and log.version and log.version.modified_ns <= moment.timestamp() * 1e9)
    return False


def has_new_tombstone(original: StoredSession, copy: StoredSession) -> bool:
    with suppress(EventSinkError):
        is_known = original.deleted_at() in (None, copy.deleted_at())
        return not is_known or has_new_deleted_log(original, copy)
    return False


def has_new_deleted_log(original: StoredSession, copy: StoredSession) -> bool:
    return not set(original.deleted_logs()) <= set(copy.deleted_logs())


def _came_after(copy: StoredSession, tombstones: set[bytes]) -> bool:
    """Return whether a copy is of a log that follows or replaces all of these deleted ones, and so must stay."""
    with suppress(SessionNotFoundError, DamagedLogError), copy.read() as log:
        header = log.header() or {}
        earlier = [*header.get("follows", ()), *(head["log_id"] for head in header.get("replaces", ()))]
        return all(json_field(line, "log_id") in earlier for line in tombstones)
    return False


def _lines_of(key: str, tombstones: Tombstones) -> list[bytes]:
    """Return a session's tombstones under both of its names, oldest first."""
    return [*tombstones.get(hidden_key(key), ()), *tombstones.get(key, ())]


def _lines(tombstones: Tombstones) -> set[bytes]:
    return {line for lines in tombstones.values() for line in lines}


def _changed_files(tombstones: Tombstones, known: Tombstones) -> Iterator[tuple[str, list[bytes]]]:
    """Yield what the backup's files must become. Each line is where the store has it, or stays if the store lost it."""
    in_store = _lines(tombstones)
    for name in {**tombstones, **known}:  # the store's first, so that a line which moves is never in neither file
        ours, theirs = known.get(name, []), tombstones.get(name, [])
        kept = [line for line in ours if line in theirs or line not in in_store]
        if (lines := kept + [line for line in theirs if line not in kept]) != ours:
            yield name, lines
