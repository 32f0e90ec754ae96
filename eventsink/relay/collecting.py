"""`collect` and `pull`: from the stream into a root."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import DeliverPolicy
from nats.js.errors import NotFoundError

from eventsink.diagnostics import Progress, warn
from eventsink.errors import SessionNotFoundError
from eventsink.relay.connection import DEFAULT_STREAM, Link, Mark, Servers, Stream, alone
from eventsink.relay.copies import reaches
from eventsink.relay.deliveries import consume, consumer_config, mark_of
from eventsink.relay.receiver import Receiver
from eventsink.relay.reports import CollectReport, MissingRecords
from eventsink.relay.shipped import Place, Shipped, lost_sessions
from eventsink.relay.wire import MalformedError, Piece, subject_of
from eventsink.session.many import SkippedSession
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.store import EventStore

_REVIEW_SECONDS = 5.0


async def collect(
    store: EventStore,
    server: Servers,
    *,
    stream: str = DEFAULT_STREAM,
    follow: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> CollectReport:
    """Append what has been shipped since this root last collected.

    With `follow` it goes on, and outlasts outages, until it is cancelled. `options` go to `nats.connect`.
    """
    link, receiver = Link(server, stream, options), Receiver(store.internals.backend)
    with alone(store.internals.backend, f"collect-{link.key}"):
        try:
            await link.run(_Collector(store.internals.backend, link, receiver, follow, progress).consume, retry=follow)
        finally:
            await link.finish(receiver.close)
    return receiver.report


async def pull(
    store: EventStore,
    server: Servers,
    session_id: str,
    *,
    stream: str = DEFAULT_STREAM,
    progress: Progress | None = None,
    **options: Any,
) -> CollectReport:
    """Fetch one session, to be resumed here. `ship` then sends only what is added to it."""
    session = store.internals.backend.session(session_id)
    link, receiver = Link(server, stream, options), Receiver(store.internals.backend, restores_deleted=True)
    shipped = Shipped(store.internals.backend, link.key)
    places: list[Place] = []

    def take(messages: Sequence[Msg]) -> None:
        receiver.receive(messages)
        for message in messages:
            with suppress(MalformedError):
                span = Piece.parse(message.subject, message.headers, message.data).span
                if reaches(session, span.end) and (not places or places[0].cursor.position.seq <= span.end.seq):
                    places[:] = [Place(session.key, Cursor(span.log_id, span.end), mark_of(message))]

    async def fetch(found: Stream) -> None:
        earlier = await link.on_disk(shipped.load)  # this session's newer mark would hide a loss from `ship`
        await link.on_disk(shipped.save, [], await lost_sessions(found, earlier.values()))
        config = consumer_config(inactive_threshold=60)
        subscription = await found.js.pull_subscribe(subject_of(stream, session.key), stream=stream, config=config)
        if not await consume(found, subscription, partial(link.on_disk, take), progress=progress):
            raise SessionNotFoundError(f"The stream holds nothing of {session_id!r}: it was not shipped, or expired.")

    try:
        await link.run(fetch, retry=False)
        await link.on_disk(receiver.review, [session.key])
        await link.on_disk(shipped.save, places)
    finally:
        await link.finish(receiver.close)
    return receiver.report


class _Collector:
    """The root says how far it has got, not the server, which can lose its newest state or outlive a restored root."""

    def __init__(
        self, backend: Backend, link: Link, receiver: Receiver, follow: bool, progress: Progress | None
    ) -> None:
        self._link, self._receiver, self._follow, self._progress = link, receiver, follow, progress
        self._documents, self._name = backend.documents, f"relay/collected-{link.key}.json"
        self._consumer, self._mark = f"collect-{os.urandom(6).hex()}", Mark()
        self._review_at = 0.0
        self._troubles: dict[MissingRecords | SkippedSession, bool] = {}  # whether each has been logged

    async def consume(self, stream: Stream) -> None:
        await self._link.on_disk(self._load)
        expired = max(stream.info.state.first_seq - 1, 0)
        if await stream.has_lost(self._mark):
            warn("the server has lost messages that were collected, so the stream is read again")
            self._mark = Mark(expired)
        elif expired > self._mark.seq:
            self._missed(expired - self._mark.seq)
            self._mark = Mark(expired)
        subscription, store = await self._subscribe(stream), partial(self._link.on_disk, self._store)
        await consume(stream, subscription, store, follow=self._follow, progress=self._progress)
        await self._link.on_disk(self._receiver.review)

    async def _subscribe(self, stream: Stream) -> JetStreamContext.PullSubscription:
        js, name = stream.js, self._consumer
        await self._link.on_disk(self._save)
        with suppress(NotFoundError):
            info = await js.consumer_info(stream.name, name)
            if info.delivered and info.delivered.stream_seq == self._mark.seq and not info.num_ack_pending:
                return await js.pull_subscribe_bind(name, stream.name)
            await js.delete_consumer(stream.name, name)
        start = {"deliver_policy": DeliverPolicy.BY_START_SEQUENCE, "opt_start_seq": self._mark.seq + 1}
        await js.add_consumer(stream.name, consumer_config(durable_name=name, **start))
        return await js.pull_subscribe_bind(name, stream.name)

    def _store(self, messages: Sequence[Msg]) -> None:
        if messages:
            self._receiver.receive(messages)
            news = {each.metadata.sequence.stream: each for each in messages}
            news = {seq: message for seq, message in news.items() if seq > self._mark.seq}
            if news:
                self._missed(max(news) - self._mark.seq - len(news))
                self._mark = mark_of(news[max(news)])
                self._save()
        if self._follow and time.monotonic() > self._review_at:
            self._review()

    def _missed(self, count: int) -> None:
        if count:
            warn("messages left the stream uncollected; `ship --from 1` sends a host's again", count=count)
            self._receiver.report.missed_messages += count

    def _review(self) -> None:
        """Logs a trouble that two reviews in a row have found, once. The report is emptied, as nobody will read it."""
        began = time.monotonic()
        self._receiver.review()
        report, self._receiver.report = self._receiver.report, CollectReport()
        before, self._troubles = self._troubles, {}
        troubles: list[MissingRecords | SkippedSession] = [*report.gaps, *report.skipped_sessions]
        for trouble in troubles:
            self._troubles[trouble] = trouble in before
            if before.get(trouble) is False:
                warn("records are held back", **asdict(trouble))
        self._review_at = began + max(_REVIEW_SECONDS, 10 * (time.monotonic() - began))  # a tenth of the time at most

    def _load(self) -> None:
        with suppress(ValueError, LookupError, TypeError):  # then from the start
            saved = json.loads(self._documents.read(self._name) or b"")
            self._consumer, self._mark = str(saved["consumer"]), Mark(int(saved["seq"]), str(saved["digest"]))

    def _save(self) -> None:
        saved = json.dumps({"consumer": self._consumer} | self._mark._asdict())
        self._documents.write(self._name, saved.encode(), durable=False)
