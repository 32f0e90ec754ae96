"""An erasure tells every store to erase one session. This module carries it out in one, and knows nothing of NATS."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain

from pydantic import AwareDatetime, BaseModel

from eventsink.errors import DamagedLogError, EventSinkError, SessionNotFoundError
from eventsink.events.values import Json
from eventsink.projections.meta import tags_in
from eventsink.relay.copies import copies_of
from eventsink.relay.wire import subject_of
from eventsink.retention import Removal, finish_earlier_removal, remove_sessions
from eventsink.session.lineage import read_lineage, save_lineage, session_on_host, with_successors
from eventsink.session.state import load_state
from eventsink.session.uncounted import SET_ASIDE, note_spend_to_be_erased
from eventsink.session.unstored_logs import marks_for
from eventsink.storage.backend import Documents, StoredSession
from eventsink.storage.reader import ignore_lost_tail
from eventsink.store import EventStore


class Erasure(BaseModel):
    """An erasure covers the `logs` that it names, and any other log of the session that began before `erased_at`.

    With `only_named`, that other log must be what `--keep-usage` left of a named one.
    `messages` numbers what it removes from the stream, so that a collector does not report those as missed.
    """

    session_id: str
    erased_at: AwareDatetime
    keep_usage: bool
    drop_tags: set[str]
    only_named: bool
    logs: set[str] = set()
    messages: list[int] = []

    def includes(self, other: Erasure) -> bool:
        """Return whether this erases as much of every log that the other names."""
        erases_as_much = not self.keep_usage or (other.keep_usage and other.drop_tags <= self.drop_tags)
        return erases_as_much and self.only_named <= other.only_named and other.logs <= self.logs

    def apply(self, store: EventStore, *, receives: bool) -> None:
        """Erase what this covers from the store. If the store `receives` records, make it drop late ones too."""
        session = store.internals.backend.session(self.session_id)
        lineage, spared_logs = read_lineage(session), set[str]()
        named = self.logs | {log.stored_in for log_id, log in lineage.items() if log_id in self.logs}
        covered = []
        for holder in holders_of(session):
            copies = [copy for copy in copies_of(holder) if copy.exists()]
            later = [copy for copy in copies if not self._covers(copy, named)]
            spared_logs.update(*map(logs_in, later))
            if any(not self.spares(records_of(copy)) for copy in copies if copy not in later):
                if later:  # a deletion takes every copy
                    raise EventSinkError(f"{holder.location} holds a later log too. Export that, and then `rm`.")
                covered.append(holder.id)
        if self.keep_usage:
            note_spend_to_be_erased(session)
        for documents, name, description in _kept_messages(session):
            mentioned = set(re.findall("[0-9a-f]{64}", description))
            if mentioned & self.logs or not (self.only_named or mentioned & spared_logs):
                documents.remove(name)

        def is_covered(holder: StoredSession) -> bool:  # a later conversation may have begun since the first look
            return any(self._covers(copy, named) for copy in copies_of(holder))

        removal = Removal(self.keep_usage, self.drop_tags)
        finish_earlier_removal(store.internals, [session.id], removal)
        for error in remove_sessions(store.internals, covered, removal, is_meant=is_covered).failed.values():
            raise error
        if receives:
            self._mark_deleted(store, session)

    def _mark_deleted(self, store: EventStore, session: StoredSession) -> None:
        """Give the logs that are not here tombstones. The lineage says whether the usage of each is still wanted."""
        unmarked = self.logs.difference(session.deleted_logs())
        log_ids = unmarked if self.keep_usage else self.logs.intersection(read_lineage(session))
        if marks := marks_for(session, log_ids, keep_usage=self.keep_usage, drop_tags=self.drop_tags):
            save_lineage(session, marks)
        if unmarked:
            with store.internals.writers.borrow(session.id) as engine:
                for log_id in sorted(unmarked):
                    engine.log.mark_deleted(log_id)

    def spares(self, log: Iterator[Json]) -> bool:
        """Return whether a log's records are no more than this erasure would leave of them."""
        if not (self.keep_usage and (header := next(log, {})).get("replaces")):
            return False
        return not any(
            fields["type"] == "message" or self.drop_tags.intersection(name for name, _ in tags_in(fields))
            for fields in chain([header], log)
        )

    def may_cover(self, header: Json) -> bool:
        """Return whether the log with this first record is covered, provided that it began early enough."""
        return not (self.only_named and self.logs.isdisjoint(replaced_logs(header)))

    def _covers(self, copy: StoredSession, named: set[str]) -> bool:
        header = header_in(copy)
        if not header or header["hash"] in named:
            return True
        if not self.may_cover(header):
            return False
        # What `--keep-usage` leaves has the old log's time, and a later conversation is appended to it.
        messages = (each for each in records_of(copy) if each["type"] == "message")
        first = next(messages, header) if header.get("replaces") else header
        return datetime.fromisoformat(first["ts"]) < self.erased_at


def header_in(session: StoredSession) -> Json:
    """Return the first record of a session's log, or an empty object if that is missing or damaged."""
    with suppress(SessionNotFoundError, DamagedLogError), session.read(ignore_lost_tail) as log:
        return log.header() or {}
    return {}


def replaced_logs(header: Json) -> set[str]:
    """Return the ids of the logs whose usage the log with this first record has kept."""
    with suppress(TypeError, KeyError):  # a header from the stream has not been checked
        return {head["log_id"] for head in header.get("replaces") or ()}
    return set()


def records_of(session: StoredSession) -> Iterator[Json]:
    with session.read(ignore_lost_tail) as log:
        yield from (record.fields for record in log.forward())


def holders_of(session: StoredSession) -> list[StoredSession]:
    """Return the sessions that hold the logs of an id. A collector gives each successor a session of its own."""
    return list(map(session.backend.session, with_successors(session.backend, [session.id])))


def logs_in(copy: StoredSession) -> set[str]:
    """Return the ids of the logs whose records a copy holds."""
    if not (header := header_in(copy)):
        return set()
    own = {header["hash"], *replaced_logs(header)}
    return own | {log_id for log_id, log in read_lineage(session_on_host(copy)).items() if log.stored_in in own}


def last_seqs_in(session: StoredSession) -> dict[str, int]:
    """Return how far a session's log and those that it replaces have come, by `log_id`."""
    with suppress(SessionNotFoundError, DamagedLogError), session.read(ignore_lost_tail) as log:
        meta, replaced = load_state(log).meta, (log.header() or {}).get("replaces", ())
        return {head["log_id"]: head["seq"] for head in replaced} | {meta.log_id: meta.head.seq}
    return {}


def _kept_messages(session: StoredSession) -> Iterator[tuple[Documents, str, str]]:
    """Yield where each of a session's pending and set-aside messages is kept, and the JSON that describes it."""
    for name in session.pending.names():
        yield session.pending, name, _description(session.pending, name)
    documents, subject_end = session.backend.documents, json.dumps(subject_of("", session.key))[1:]
    for name in (f"{SET_ASIDE}/{each}" for each in documents.names(SET_ASIDE)):
        if f'{subject_end}, "headers"' in (description := _description(documents, name)):
            yield documents, name, description


def _description(documents: Documents, name: str) -> str:
    return (documents.read(name) or b"").partition(b"\n")[0].decode(errors="replace")
