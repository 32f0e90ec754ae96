"""`collect` copies records from the stream into a store."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from nats.aio.msg import Msg
from nats.js.api import DeliverPolicy
from nats.js.errors import NotFoundError

from eventsink.diagnostics import Progress, warn
from eventsink.relay.connection import (
    DEFAULT_STREAM,
    Connector,
    MessageId,
    OpenStream,
    Servers,
)
from eventsink.relay.consumer import add_consumer, consume, message_id_of
from eventsink.relay.erasure_stream import ErasureFollower
from eventsink.relay.receiver import Receiver
from eventsink.relay.reports import CollectReport, MissingRecords
from eventsink.session.many import SkippedSession
from eventsink.store import EventStore

_RETRY_SECONDS = 5.0


async def collect(
    store: EventStore,
    server: Servers,
    *,
    stream: str = DEFAULT_STREAM,
    follow: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> CollectReport:
    """Append what has been shipped since this store last collected.

    Args:
        store: The store that receives the sessions.
        server: A NATS URL, or several in a list or with commas between them.
        stream: The name of the JetStream stream. It is created if it does not exist.
        follow: Keep collecting, and reconnect after outages, until the task is cancelled.
        progress: A function that is called with the number of messages done and the total, except with `follow`.
        **options: Further arguments for `nats.connect`, such as credentials.

    Raises:
        ServerUnreachableError: The server did not answer. With `follow`, it is tried again instead.
        RelayError: The server refused, or another `collect` is reading this stream into this store.
    """
    backend = store.internals.backend
    connector, receiver = Connector(server, stream, options), Receiver(backend, prices=store.internals.prices.path)
    try:
        await connector.claim(backend, "collect")
        await connector.run(_Collector(store, connector, receiver, follow, progress).consume, retry=follow)
    finally:
        await connector.finish(receiver.close)
    return receiver.report


class _Collector:
    """A collector feeds the stream to a receiver, and keeps its position in the store.

    It does not trust the server's record of that position, since a server can lose its newest state, and a store can be
    restored from a backup.
    """

    def __init__(
        self, store: EventStore, connector: Connector, receiver: Receiver, follow: bool, progress: Progress | None
    ) -> None:
        self._connector, self._receiver, self._follow, self._progress = connector, receiver, follow, progress
        self._central, self._documents = store, store.internals.backend.documents
        self._name = f"relay/collected-{connector.stream_id}.json"
        self._consumer, self._last_message = f"collect-{os.urandom(6).hex()}", MessageId()
        self._erased: set[int] = set()  # the numbers of the messages to come that erasures have purged
        self._retry_at = 0.0
        self._problems: dict[MissingRecords | SkippedSession, bool] = {}  # True once a problem has been logged

    async def consume(self, stream: OpenStream) -> None:
        await self._connector.on_disk(self._load)
        erasures = ErasureFollower(stream, self._connector, self._central, self._consumer)

        async def erase() -> None:
            for erasure in await erasures.catch_up():
                self._erased.update(erasure.messages)

        async def store(messages: Sequence[Msg]) -> None:
            await erase()  # first, so that a later conversation never lies beside the erased one
            await self._connector.on_disk(self._store, messages)

        await self._connector.on_disk(self._save)  # a confirmation names the consumer, so its name must last
        await erase()
        expired = max(stream.info.state.first_seq - 1, 0)
        if await stream.has_lost(self._last_message):
            warn("the server has lost messages that were collected, so the stream is read again")
            self._last_message = MessageId(expired)
        elif expired > self._last_message.seq:
            await self._connector.on_disk(self._count_missed, expired)
            self._last_message = MessageId(expired)
        await self._place_consumer(stream)
        await consume(stream, self._consumer, store, follow=self._follow, progress=self._progress)
        await self._connector.on_disk(self._receiver.retry_pending)
        self._receiver.report.skipped_sessions += erasures.failures

    async def _place_consumer(self, stream: OpenStream) -> None:
        """Use the durable consumer if it stands at the stored position, and otherwise make it again there."""
        js, name = stream.js, self._consumer
        await self._connector.on_disk(self._save)
        with suppress(NotFoundError):
            info = await js.consumer_info(stream.name, name)
            if info.delivered and info.delivered.stream_seq == self._last_message.seq and not info.num_ack_pending:
                return
            await js.delete_consumer(stream.name, name)
        start = {"deliver_policy": DeliverPolicy.BY_START_SEQUENCE, "opt_start_seq": self._last_message.seq + 1}
        await add_consumer(stream, durable_name=name, **start)

    def _store(self, messages: Sequence[Msg]) -> None:
        if messages:
            self._receiver.receive(messages)
            new = {each.metadata.sequence.stream: each for each in messages}
            new = {seq: message for seq, message in new.items() if seq > self._last_message.seq}
            if new:
                self._count_missed(max(new), new)
                self._last_message = message_id_of(new[max(new)])
                self._save()
        if self._follow and time.monotonic() > self._retry_at:
            self._retry_pending()

    def _count_missed(self, last: int, received: Collection[int] = ()) -> None:
        """Count the messages up to number `last` that were neither received nor erased."""
        erased = {seq for seq in self._erased if self._last_message.seq < seq <= last}
        if count := last - self._last_message.seq - len(erased.union(received)):
            warn("messages left the stream uncollected; `ship --from 1` sends a host's again", count=count)
            self._receiver.note_missed(count)

    def _retry_pending(self) -> None:
        """Retry what is pending, and log once each problem that two tries in a row have found.

        Empty the report too, since a follower never returns it.
        """
        began = time.monotonic()
        self._receiver.retry_pending()
        report, self._receiver.report = self._receiver.report, CollectReport()
        before, self._problems = self._problems, {}
        problems: list[MissingRecords | SkippedSession] = [*report.gaps, *report.skipped_sessions]
        for problem in problems:
            self._problems[problem] = problem in before
            if before.get(problem) is False:
                warn("records are held back", **asdict(problem))
        # Retries may take a tenth of the time at most.
        self._retry_at = began + max(_RETRY_SECONDS, 10 * (time.monotonic() - began))

    def _load(self) -> None:
        with suppress(ValueError, LookupError, TypeError):  # then the stream is read from its start
            saved = json.loads(self._documents.read(self._name) or b"")
            last_message = MessageId(int(saved["seq"]), str(saved["digest"]))
            self._consumer, self._last_message = str(saved["consumer"]), last_message
            self._erased.update(map(int, saved.get("erased", ())))

    def _save(self) -> None:
        self._erased = {seq for seq in self._erased if seq > self._last_message.seq}
        saved = json.dumps({"consumer": self._consumer, "erased": [*self._erased]} | self._last_message._asdict())
        self._documents.write(self._name, saved.encode(), durable=False)
