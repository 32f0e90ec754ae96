"""This module holds back what the span processor writes, so that a run is stored whole and once, or not at all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count

from eventsink.billing.bill import Bill, Response
from eventsink.billing.totals import USAGE_TYPES
from eventsink.delivery import Delivery, HeldSession
from eventsink.events import Custom, Event
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.internals import StoreInternals
from eventsink.runtimes.opentelemetry.spans import to_datetime
from eventsink.session.deletion import spend_only
from eventsink.store import EventStore

_LOCK_SECONDS = 1.0  # other traces wait meanwhile, and this one is tried again
_SYNCS_AT_ONCE = 8  # they mostly wait for the disk


class AlreadyFiledError(Exception):
    """A session has some of the spans already. They are in `span_ids`."""

    def __init__(self, span_ids: set[str]) -> None:
        self.span_ids = span_ids


def spans_in_logs(store: EventStore, trace_ids: Collection[str]) -> dict[str, set[str]]:
    """Return the ids of the spans that any session has of these traces, by trace id."""
    found = defaultdict[str, set[str]](set)
    for events in store.locate(map(_key, trace_ids)).events.values() if trace_ids else ():
        for data in (event.data for event in events if isinstance(event, Custom) and isinstance(event.data, dict)):
            found[data["trace"]].update(data["spans"])
    return found


def _key(trace_id: str) -> str:
    return f"otlp:{trace_id}"


@dataclass
class _RunBatch:
    held: HeldSession
    drafts: list[Draft] = field(default_factory=list)
    spans: dict[str, Json] = field(default_factory=dict)


class RunBatches(Delivery):
    """This delivery keeps each session locked and its events in memory, until `commit` stores them as one batch.

    The batch ends with a record that lists its spans, by which a repeat is known.

    Attributes:
        span: The span that is being recorded.
        has_ended_run: Whether a run has ended since the last commit.
        has_discarded: Whether any event was not stored, so that the processor's memory differs from the log.
        deleted: The sessions that refused this trace, since they were deleted after it began.
    """

    def __init__(self, store: StoreInternals) -> None:
        super().__init__(
            store, is_synced=False, strict=True, on_error=None, redact=None, lock_timeout=_LOCK_SECONDS, backlog_bytes=0
        )
        self.span: Json | None = None
        self.has_ended_run = self.has_discarded = False
        self.deleted = set[str]()
        self._trace_id, self._usages = "", defaultdict[str, Iterator[int]](count)
        self._locks, self._batches = ExitStack(), dict[str, _RunBatch]()
        self._written: set[str] = set()
        self._failure: Exception | None = None

    @contextmanager
    def trace(self, trace_id: str) -> Iterator[None]:
        """Store the block's events as those of this trace. If it raises, what it has not committed is dropped."""
        self._trace_id, self._failure, self._usages = trace_id, None, defaultdict(count)
        try:
            with self._locks:
                yield
                self.commit()
        finally:
            self.has_discarded |= bool(self._batches)
            self._batches.clear()

    @contextmanager
    def hold(self, session_id: str, timeout: float) -> Iterator[HeldSession]:
        if self._failure:
            raise self._failure
        if session_id not in self._batches:
            try:
                held = self._locks.enter_context(super().hold(session_id, timeout))
                self._batches[session_id] = _RunBatch(held._replace(after_write=set()))
            except Exception as error:  # the processor only logs it
                self._failure = error
                raise
        try:
            yield self._batches[session_id].held
        except Exception:
            self.has_discarded = True
            raise

    def write_held(self, held: HeldSession, events: Sequence[Event], *, sync: bool = False) -> None:
        assert self.span
        batch, drafts = self._batches[held.engine.session.id], [to_draft(event) for event in events]
        # A usage outlasts the deletion of its session's text, so its uuid must tell a repeat by itself.
        usages = (draft.fields["uuid"] for draft in drafts if draft.fields["type"] == "usage")
        span_id = self.span["id"]
        uuids = {uuid: f"otlp:{self._trace_id}:{span_id}:{next(self._usages[span_id])}" for uuid in usages}
        for fields, _ in drafts if uuids else ():
            fields |= {key: uuids[fields[key]] for key in ("uuid", "usage_uuid") if fields.get(key) in uuids}
        batch.drafts += drafts
        batch.spans[span_id] = self.span
        self.has_ended_run |= any(event.type == "session_finished" for event in events)

    def responses(self, session_id: str) -> list[tuple[str, Response]]:
        """Return a session's responses from this trace, each with the id of the span that it is noted under."""
        with self.hold(session_id, self.lock_timeout) as held:
            bill, prefix = Bill.read(held.engine.log)[0], f"{_key(self._trace_id)}:"
        return [(uuid.split(":")[2], each) for uuid, each in bill.responses.items() if uuid.startswith(prefix)]

    def mark_request_running(self, request_uuid: str) -> None:
        """Make no mark, since a request is stored together with its end."""

    def flush(self, *, release: bool = False) -> None:
        """Do nothing unless it is to `release` the sessions. The processor flushes often, so use `sync`."""
        if release:
            super().flush(release=True)

    def sync(self) -> None:
        """Sync and release the sessions that were written, or raise."""
        written, self._written = self._written, set()
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            list(threads.map(self._writers.release, written))
        super().flush()

    def commit(self) -> None:
        if self._failure:
            raise self._failure
        for batch in self._batches.values():
            if batch.drafts:
                self._store(batch)
        self._written.update(self._batches)
        self._batches.clear()
        self._locks.close()
        self.has_ended_run = False

    def _store(self, batch: _RunBatch) -> None:
        engine, spans = batch.held.engine, batch.spans.values()
        deleted_at = engine.session.deleted_at()
        if deleted_at and deleted_at >= to_datetime(min(span["start"] for span in spans)):
            self.has_discarded = True
            if not engine.state.meta.text_deleted:
                self.deleted.add(engine.session.id)
                return
            usages = [each for each in batch.drafts if each.fields["type"] in USAGE_TYPES]
            new = [each for each in usages if not engine.find(each.fields["uuid"])]
            batch.held.write_drafts(spend_only(new, engine.session), False)
            return
        filed: set[str] = set()
        for uuid in (f"otlp:{self._trace_id}:{number}" for number in count()):
            if (earlier := engine.find(uuid)) is None:
                break
            filed.update(earlier["data"]["spans"])
        if not filed.isdisjoint(batch.spans):
            raise AlreadyFiledError(filed)
        data, end = {"trace": self._trace_id, "spans": [*batch.spans]}, max(span["end"] for span in spans)
        note = Custom(uuid=uuid, name="otlp_spans", data=data, ts=to_datetime(end), lookup_keys=[_key(self._trace_id)])
        batch.held.write_drafts([*batch.drafts, to_draft(note)], False)
        if not self.has_discarded:
            for tell in batch.held.after_write or ():  # this spares the next run from reading its context again
                tell(engine.state)
