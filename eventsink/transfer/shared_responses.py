"""This module decides which session pays for a response that several sessions hold, and which was forked from which."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

from eventsink.billing.bill import Bill
from eventsink.billing.corrections import completeness, correction_to
from eventsink.errors import EventSinkError, StorageUnavailableError
from eventsink.events import SessionUpdated
from eventsink.events.codec import to_draft
from eventsink.events.values import Json
from eventsink.formats.common.response_uuids import RESPONSE_PREFIX
from eventsink.index.catalog.catalog import ResponseCopy
from eventsink.store import EventStore


def assign_payers(store: EventStore) -> Iterator[tuple[str, EventSinkError]]:
    """Charge each shared response to one session, and give the sessions that copied it a parent.

    The result depends only on what the sessions hold, so the order of imports does not matter. The work is done as the
    returned iterator is consumed. It yields the id and the error of each session that could not be written.
    """
    return _PayerAssignment(store).run()


class _PayerAssignment:
    """This holds the state of one call of `assign_payers`."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._meta = cache(lambda session_id: store.session(session_id).meta)
        self._bill = cache(lambda session_id: Bill.of(r.fields for r in store.session(session_id).records()))
        self._charges: defaultdict[str, dict[str, Json | None]] = defaultdict(dict)  # what to pay, by session and uuid
        self._in_common: defaultdict[str, Counter[str]] = defaultdict(Counter)  # responses shared, by both sessions
        self._payers: defaultdict[str, set[str]] = defaultdict(set)  # by session, who pays for its copies

    def run(self) -> Iterator[tuple[str, EventSinkError]]:
        """Decide all payers, and then write the corrections and the parents."""
        for uuid, copies in self._store.internals.catalog.shared_responses(RESPONSE_PREFIX).items():
            payer = self._choose_payer(uuid, [copy for copy in copies if not copy.inherited])
            for copier in (copy.session_id for copy in copies if copy.session_id != payer):
                self._in_common[copier].update(copy.session_id for copy in copies)
                self._payers[copier].update([payer] if payer else [])
        # Charge the payer before refunding the others, so that a crash between the two loses no spend.
        steps = [
            *((each, partial(self._correct, each, charges, True)) for each, charges in self._charges.items()),
            *((each, partial(self._correct, each, charges, False)) for each, charges in self._charges.items()),
            *((each, partial(self._name_parent, each)) for each, payers in self._payers.items() if payers),
        ]
        for session_id, step in steps:
            try:
                step()
            except StorageUnavailableError:
                raise
            except EventSinkError as error:
                yield session_id, error
                if step.func == self._correct:
                    return
            finally:
                self._store.internals.writers.release(session_id)

    def _choose_payer(self, uuid: str, unmarked: Sequence[ResponseCopy]) -> str | None:
        """Return the session that pays for a response, if any, and plan the corrections that this needs.

        Old versions of a program copy history without marking it as inherited. Among such `unmarked` copies, the
        session that began first pays, or else the one that ended first.
        """
        charged = [copy.session_id for copy in unmarked if copy.requests]
        if len(unmarked) < 2 or not charged:
            return next(iter(charged), None)
        payer = min((copy.session_id for copy in unmarked), key=self._age)
        if charged != [payer]:
            reports = [self._bill(session_id).responses[uuid].corrected() for session_id in charged]
            if len({report.get("request_id") for report in reports}) > 1:
                return None  # a gateway that reuses its message id
            for session_id in charged:
                self._charges[session_id][uuid] = None
            self._charges[payer][uuid] = max(reports, key=completeness)
        return payer

    def _age(self, session_id: str) -> tuple[object, ...]:
        meta = self._meta(session_id)
        return meta.created_at, meta.updated_at, session_id

    def _correct(self, session_id: str, charges: Mapping[str, Json | None], paying: bool) -> None:
        if chosen := {uuid: wanted for uuid, wanted in charges.items() if bool(wanted) == paying}:
            reason = "this session made the request" if paying else "a copy of another session's response"
            with self._store.internals.writers.borrow(session_id) as engine:
                responses = Bill.of(record.fields for record in engine.log.forward()).responses
                made = (correction_to(responses[uuid], chosen[uuid], reason) for uuid in chosen if uuid in responses)
                engine.write([to_draft(correction) for correction in made if correction], sync=True)

    def _name_parent(self, session_id: str) -> None:
        """Set a session's parent to the payer that shares most responses with it. A parent from its file stays."""
        payers, meta = self._payers[session_id], self._meta(session_id)
        parent = max(sorted(payers), key=self._in_common[session_id].__getitem__)
        is_open = meta.parent_session_id is None or meta.parent_session_id in payers - {parent}
        if is_open and meta.updated_at and self._meta(parent).parent_session_id != session_id:
            with self._store.internals.writers.borrow(session_id) as engine:
                if not engine.is_empty:
                    engine.write([to_draft(SessionUpdated(parent_session_id=parent, ts=meta.updated_at))])
