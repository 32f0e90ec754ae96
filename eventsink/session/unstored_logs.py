"""This module extends a deletion at a collector to the logs that are pending or in conflict, and so in no session."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from eventsink.errors import EventSinkError
from eventsink.session.lineage import KnownLog, Lineage, read_lineage, session_on_host
from eventsink.session.uncounted import note_missed
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Cursor
from eventsink.storage.reader import ignore_lost_tail


def pending_logs(session: StoredSession) -> dict[str, list[str]]:
    """Return the names of a session's pending documents by their `log_id`, which is empty if it cannot be read."""
    found = defaultdict(list)
    for name in session.pending.names():
        log_id, description = "", (session.pending.read(name) or b"").partition(b"\n")[0]
        with suppress(ValueError, LookupError, TypeError, EventSinkError):
            log_id = Cursor.parse(json.loads(description)["headers"]["Eventsink-To"]).log_id
        found[log_id].append(name)
    return found


def has_other_pending_logs(session: StoredSession) -> bool:
    """Return whether records are pending of any log but the session's own."""
    return bool((pending := pending_logs(session)) and pending.keys() - {_log_id(session)})


def deletion_marks(
    session: StoredSession, *, keep_usage: bool, drop_tags: Collection[str], with_pending: bool
) -> Lineage:
    """Return what the lineage must say, so that these logs bring back no more than the deletion leaves."""
    log_ids = set(pending_logs(session) if with_pending else ())
    if keep_usage:  # a conflicting copy gets a tombstone, which alone would say that its usage was deleted too
        log_ids.update(map(_log_id, session.conflicting_copies()))
    if log_ids:
        log_ids -= {"", _log_id(session)}
    return marks_for(session, log_ids, keep_usage=keep_usage, drop_tags=drop_tags)


def marks_for(
    session: StoredSession, log_ids: Collection[str], *, keep_usage: bool, drop_tags: Collection[str]
) -> Lineage:
    """Return the lineage's entries for a deletion of these logs, less those that a session here has held."""
    known = read_lineage(session) if log_ids else {}
    return {
        log_id: KnownLog(is_spend_only=keep_usage, is_dropped=not keep_usage, dropped_tags=sorted(drop_tags))
        for log_id in log_ids
        if not known.get(log_id, KnownLog()).stored_in
    }


def erase_pending_of_successor(holder: StoredSession, *, keep_usage: bool) -> None:
    """Erase the pending records of a successor's logs. They are kept under the id that its host uses."""
    if (first := session_on_host(holder)) == holder:
        return
    own = {log_id for log_id, log in read_lineage(first).items() if log.session(first) == holder}
    names = [name for log_id, names in pending_logs(first).items() if log_id in own for name in names]
    if names and keep_usage:
        note_missed(first.backend, "Records that were pending were erased by a deletion.")
    for name in names:
        first.pending.remove(name)


def _log_id(session: StoredSession) -> str:
    with suppress(EventSinkError), session.read(ignore_lost_tail) as log:
        return str((log.header() or {}).get("hash", ""))
    return ""
