"""This module carries a store's deletions over to its backup. A tombstone that the backup lacks is still to be done."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime

from eventsink.errors import DamagedLogError, SessionNotFoundError
from eventsink.events.values import format_time
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import json_field
from eventsink.transfer.backups.folder import BackupFolder

Tombstones = Mapping[str, list[bytes]]


def carry_deletions(source: Backend, tombstones: Tombstones, folder: BackupFolder) -> set[str]:
    """Erase the copies that new `tombstones` name, and only then store those. Return the ids that were erased."""
    target, erased = folder.backend, set()
    known = target.tombstones()
    if new := _lines(tombstones) - _lines(known):
        # A tombstone may hide its id, so each copy asks for its own, and knows it by its time.
        times = {str(json_field(line, "deleted_at")) for line in new}
        for key in {*target.keys(), *target.keys("pending")}:
            if (moment := last_erasure(source.session_by_key(key))) and format_time(moment) in times:
                erased.add(target.session_by_key(key).id)
                folder.erase(key)
        folder.erase_caches()
    for name, lines in _changed_files(tombstones, known):
        folder.write_tombstones(name, lines)
    return erased


def last_erasure(session: StoredSession) -> datetime | None:
    """Return when a session was last deleted or masked. Masking deletes a log, but not the id."""
    return max(filter(None, map(session.deleted_at, [None, *session.deleted_logs()[-1:]])), default=None)


def is_being_deleted(session: StoredSession) -> bool:
    """Return whether a log has its tombstone and is about to go. One that `pull` brought back was written after it."""
    if last_erasure(session) and (holder := session.holder()) and holder.is_alive:
        with suppress(SessionNotFoundError, DamagedLogError), session.read() as log:
            moment = session.deleted_at((log.header() or {}).get("hash"))
            return bool(moment and log.version and log.version.modified_ns <= moment.timestamp() * 1e9)
    return False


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
