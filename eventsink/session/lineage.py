"""A lineage lists the logs that a collector has met under one session id, where some were deleted and others followed.

It holds only hashes, numbers and the names of tags, so it can outlive a deletion. `relay/successors.py` uses it.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache

from blake3 import blake3
from pydantic import TypeAdapter

from eventsink.errors import StorageError
from eventsink.storage.backend import LOCK_TIMEOUT, Backend, StoredSession

LINEAGES = "relay/lineages"  # the folder of documents


@dataclass(slots=True)
class KnownLog:
    """A known log is a host's log that has arrived, or that a deletion or the header of another has named.

    Attributes:
        suffix: What is added to the id to name the session that holds it here.
        stored_in: The `log_id` that this session had when the log arrived. It is empty until then.
        seq: The last of its records that was recorded again. It is 0 while the log is copied byte for byte.
        shifts: Pairs of a `seq` in the host's log and what must be added to it, from there on, to get the `seq` here.
        named_by: The `log_id` of a later log that names it.
        replaced_at: Its last `seq` when its host deleted its text, if that is known.
        is_spend_only: Whether a deletion here took its text, and not its usage, before a session held it.
        is_dropped: Whether a deletion here took all of it before a session held it.
        dropped_tags: The names of the tags that were deleted here before a session held it.
    """

    suffix: str = ""
    stored_in: str = ""
    seq: int = 0
    shifts: list[tuple[int, int]] = field(default_factory=list)
    named_by: str = ""
    replaced_at: int = 0
    is_spend_only: bool = False
    is_dropped: bool = False
    dropped_tags: list[str] = field(default_factory=list)

    def session(self, first: StoredSession) -> StoredSession:
        """Return the session that holds this log. `first` is the session that has the id itself."""
        name = first.key if "~" in first.key else first.id  # a shortened key may be all that is left of the id
        return first.backend.session(name + self.suffix) if self.suffix else first


Lineage = dict[str, KnownLog]  # by `log_id`


def read_lineage(session: StoredSession) -> Lineage:
    documents, name = session.backend.documents, _name(session)
    try:
        return _adapter().validate_json(data) if (data := documents.read(name)) else {}
    except ValueError:
        raise StorageError(f"{documents.location(name)} is damaged. Restore it from a backup.") from None


def save_lineage(session: StoredSession, logs: Lineage) -> None:
    """Add `logs` to what is stored, which another collector may have changed."""
    with closing(session.backend.job_lock("lineage")) as lock:
        deadline = time.monotonic() + LOCK_TIMEOUT
        while not lock.take():
            if time.monotonic() > deadline:
                raise StorageError(f"Another collector of {session.backend.location} is stuck. Stop it, and try again.")
            time.sleep(0.005)
        merged = merge_lineages(read_lineage(session), logs)
        session.backend.documents.write(_name(session), _adapter().dump_json(merged, exclude_defaults=True))


def merge_lineages(stored: Lineage, newer: Lineage) -> Lineage:
    """Return the logs of both, each as it is in the one that knows more of it."""
    merged = stored | newer
    for log_id in stored.keys() & newer.keys():
        both = newer[log_id], stored[log_id]
        log = merged[log_id] = max(both, key=lambda each: (bool(each.stored_in), each.seq))
        log.replaced_at = max(each.replaced_at for each in both)
        log.named_by = log.named_by or max(each.named_by for each in both)
        log.is_spend_only = any(each.is_spend_only for each in both)
        log.is_dropped = any(each.is_dropped for each in both)
        log.dropped_tags = sorted({name for each in both for name in each.dropped_tags})
    return merged


def with_successors(backend: Backend, session_ids: Iterable[str]) -> list[str]:
    """Return the ids, each with those of the sessions that hold its other logs. They stand in for one that is gone."""
    found: list[str] = []
    for session in map(backend.session, session_ids):
        others = (log.session(session) for log in read_lineage(session).values() if log.suffix)
        ids = [other.id for other in others if other.exists()]
        found += ids if ids and not session.exists() else [session.id, *ids]
    return list(dict.fromkeys(found))


def session_on_host(holder: StoredSession) -> StoredSession:
    """Return the session under whose id the holder's logs were shipped."""
    backend, key = holder.backend, key_on_host(holder.key)
    if key == holder.key:
        return holder
    first = backend.session_by_key(key)
    return first if any(log.session(first) == holder for log in read_lineage(first).values()) else holder


def suffix_for(log_id: str) -> str:
    """Return what is added to an id to name the session of a log that follows a deleted one."""
    return f"@{log_id[:12]}"


def key_on_host(key: str) -> str:
    """Return a session's key without any such suffix."""
    return re.sub("(?<=.)%40[0-9a-f]{12}$", "", key)


def _name(session: StoredSession) -> str:
    return f"{LINEAGES}/{blake3(session.key.encode()).hexdigest(16)}.json"


@cache
def _adapter() -> TypeAdapter[Lineage]:
    return TypeAdapter(Lineage)
