"""This module counts the responses that wait in a sink's backlog. They are in no log yet, but have been paid for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from datetime import datetime

from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import USAGE_TYPES
from eventsink.budgets.charges import Charge, Sums
from eventsink.delivery import QueuedBatch
from eventsink.errors import EventSinkError, InvalidEventError
from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.projections.meta import default_tags
from eventsink.projections.state import SessionState
from eventsink.session.fill import as_stored
from eventsink.storage.backend import StoredSession
from eventsink.storage.reader import LogReader, ignore_lost_tail

# These events cost something, or decide the model or the tags of those that do.
_RELEVANT_TYPES = USAGE_TYPES | {"session_started", "session_updated", "model_change", "request_finished"}


class BacklogCharges:
    """This prices and tags one session's waiting responses as its writer will, on a copy of the session's `state`.

    Attributes:
        state: The state as it will be after them.
        answered: The uuids of the requests that they end.
    """

    def __init__(self, session: StoredSession, state: SessionState, prices: PriceBook) -> None:
        self.state, self.answered = deepcopy(state), set[str]()
        self._session, self._prices, self._head = session, prices, state.meta.head
        self._batches: Sequence[QueuedBatch] = ()
        self._records: dict[str, Json] = {}
        self._sums = Sums()

    def all(self) -> Iterator[Charge]:
        return self._sums.charges(default_tags(self.state.meta))

    def leads_to(self, state: SessionState, batches: Sequence[QueuedBatch]) -> bool:
        """Return whether the log is as it was and the backlog has only grown, so that `read_on` will do."""
        last = len(self._batches) - 1
        is_longer = 0 <= last < len(batches) and batches[last] is self._batches[last]
        return is_longer and state.meta.head == self._head

    def read_on(self, batches: Sequence[QueuedBatch]) -> bool:
        """Count the batches that are new, and return whether there were any."""
        new, self._batches = batches[len(self._batches) :], batches
        if not new:
            return False
        with ExitStack() as stack:
            log = deleted_at = None
            with suppress(EventSinkError):  # what keeps the events out of the log may keep readers out too
                deleted_at = self._session.deleted_at()
                log = stack.enter_context(self._session.read(ignore_lost_tail)) if self._head.seq else None
            for event, _ in (draft for batch in new for draft in self._drafts(batch, deleted_at)):
                if event["type"] in _RELEVANT_TYPES and not self._find(event["uuid"], log):
                    with suppress(InvalidEventError):  # a correction that no writer would take
                        for record in as_stored(event, self.state, lambda uuid: self._find(uuid, log), self._prices):
                            self._add(record)
        return True

    def _drafts(self, batch: QueuedBatch, deleted_at: datetime | None) -> list[Draft]:
        if not batch.is_erased_by(deleted_at):
            return batch.drafts()
        with suppress(EventSinkError):
            return batch.kept_spend(self._session, self.state.meta)
        return []

    def _add(self, record: Json) -> None:
        record.pop("native", None)
        self._records[record["uuid"]] = record
        self._sums.add_record(record)
        self.state.apply(record, replace(self._head, seq=record["seq"]))
        self.answered.update(filter(None, [record.get("request_uuid")]))

    def _find(self, uuid: str, log: LogReader | None) -> Json | None:
        return self._records.get(uuid) or (find_counted(log, uuid, self._head.seq) if log else None)


def find_counted(log: LogReader, uuid: str, last_seq: int) -> Json | None:
    """Return a record that has been counted from the log. One that was stored after `last_seq` has not."""
    with suppress(EventSinkError):
        stored = log.find(uuid)
        return stored if stored and stored["seq"] <= last_seq else None
    return None
