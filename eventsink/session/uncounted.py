"""This module finds the spend that a collector has received, or has missed, and that is in no session's log."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal

from eventsink.billing.totals import is_charged
from eventsink.errors import EventSinkError
from eventsink.events.base import now
from eventsink.session.lineage import key_on_host, with_successors
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, Documents, StoredSession
from eventsink.storage.chain import json_field

CONFLICTS_CHANGED = "relay/conflicts-changed"  # a collector writes it anew whenever a conflicting copy has grown
SET_ASIDE, MISSED = "relay/set-aside", "relay/missed"
NOTES = {"missed": MISSED, "set_aside": SET_ASIDE}  # the folder of documents for each cause that has one

_SHIP_AGAIN = "run `eventsink ship --from 1` on {}, and `eventsink collect` here"
_DISMISS = "Then run `eventsink uncounted --dismiss {}`."


@dataclass(frozen=True, slots=True)
class UncountedSpend:
    """This says that a collector's store may lack some spend, of an unknown amount.

    Attributes:
        cause: `conflict` for a conflicting copy, `held` for pending records, `missed` for records that were lost on
            their way, or `set_aside` for malformed messages.
        session_id: The session, if it is known.
        reason: What is missing, in words.
        advice: What to do so that it counts.
    """

    cause: Literal["conflict", "held", "missed", "set_aside"]
    session_id: str | None
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.advice}"


class UncountedFinder:
    """A finder looks for uncounted spend. Asked again, it reads only the conflicting copies that may have changed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scanned: object = None
        self._conflicted: list[StoredSession] = []
        self._verdicts: dict[StoredSession, tuple[object, bool]] = {}

    def find(self, keys: Collection[str] | None = None) -> list[UncountedSpend]:
        """Return what the sessions with these keys, or all, may lack. A store without a relay costs one look."""
        backend, documents = self._backend, self._backend.documents
        if not documents.names("relay") and (backend.folder or not backend.keys("pending")):  # a folder has those there
            return []
        if keys is not None:  # a successor's pending records are kept under the id that its host uses
            keys = sorted({*keys, *map(key_on_host, keys)})
        if (scan := (documents.version(CONFLICTS_CHANGED), keys)) != self._scanned:
            sessions = map(backend.session_by_key, backend.keys() if keys is None else keys)
            self._conflicted = list(filter(_copies_of, sessions))
            self._scanned = scan
        found = [each for session in self._conflicted for each in self._conflicts(session)]
        held = (backend.session_by_key(key) for key in backend.keys("pending") if keys is None or key in keys)
        found += [_held(session) for session in held if session.pending.names()]
        if documents.names(MISSED):
            advice = f"To get them, {_SHIP_AGAIN.format('each host')}. {_DISMISS.format('missed')}"
            found.append(UncountedSpend("missed", None, "records that were lost before they were collected", advice))
        if documents.names(SET_ASIDE):
            advice = "`eventsink uncounted` says why. Fix that, "
            advice += f"{_SHIP_AGAIN.format('the host')}. {_DISMISS.format('set_aside')}"
            found.append(UncountedSpend("set_aside", None, "messages that the collector set aside", advice))
        return found

    def _conflicts(self, session: StoredSession) -> Iterator[UncountedSpend]:
        for copy in _copies_of(session):
            holders = list(map(self._backend.session, with_successors(self._backend, [session.id])))
            versions = [each.version() for each in (copy, *holders)]
            if self._verdicts.get(copy, (None,))[0] != versions:
                self._verdicts[copy] = versions, _has_other_spend(copy, holders)
            if self._verdicts[copy][1]:
                advice = f"To count it, run `eventsink import {shlex.quote(str(copy.backend.location))}`."
                yield UncountedSpend("conflict", session.id, f"a conflicting log of session {session.id!r}", advice)


def note_missed(backend: Backend, what: str) -> None:
    """Keep a note that makes every report incomplete until a person removes it."""
    name = f"{MISSED}/{now():%Y%m%d-%H%M%S}-{os.urandom(4).hex()}.txt"
    backend.documents.write(name, f"{what}\n".encode())


def read_notes(documents: Documents, folder: str) -> dict[str, str]:
    """Return in words what each note in one of the `NOTES` folders says, by the name of its document."""
    notes = {}
    for name in (f"{folder}/{each}" for each in documents.names(folder)):
        line = (documents.read(name) or b"").partition(b"\n")[0]
        reason = json_field(line, "reason")
        notes[name] = f"{json_field(line, 'subject')}: {reason}" if reason else line.decode(errors="replace")
    return notes


def note_spend_to_be_erased(session: StoredSession) -> None:
    """Note what goes with any deletion, though it was not meant to: pending records, and conflicting copies' spend."""
    if session.pending.names() or session.conflicting_copies():
        found = UncountedFinder(session.backend).find([session.key])
        if any(each.session_id for each in found):
            note_missed(session.backend, "Records that were pending or in conflict were erased by a deletion.")


def _copies_of(session: StoredSession) -> list[StoredSession]:
    with suppress(EventSinkError):  # a report skips such a session, and says so
        return session.conflicting_copies()
    return []


def _held(session: StoredSession) -> UncountedSpend:
    advice = f"`eventsink collect` says what they wait for. To fill a gap, {_SHIP_AGAIN.format('its host')}."
    return UncountedSpend("held", session.id, f"records of session {session.id!r} that are held back", advice)


def _has_other_spend(copy: StoredSession, holders: list[StoredSession]) -> bool:
    """Return whether a copy has a response, a correction or an open request that no holder has. If in doubt, it has."""
    from eventsink.formats.common.response_uuids import is_response_uuid  # a program that only records loads no format

    with suppress(EventSinkError), ExitStack() as stack:
        log, *others = (stack.enter_context(each.read()) for each in (copy, *holders))
        # An import restates the corrections to an imported response, under other uuids.
        charged = (each.fields for each in log.forward() if is_charged(each.fields))
        uuids = [each["uuid"] for each in charged if not is_response_uuid(each.get("usage_uuid", ""))]
        uuids += load_state(log).open_requests.by_uuid
        return not all(any(other.find(uuid) for other in others) for uuid in reversed(uuids))
    return True
