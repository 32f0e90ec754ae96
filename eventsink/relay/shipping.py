"""`ship` publishes a store's records to the stream."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from blake3 import blake3

from eventsink.diagnostics import Progress
from eventsink.errors import InvalidArgumentError
from eventsink.relay.connection import (
    DEFAULT_STREAM,
    Connector,
    MessageId,
    OpenStream,
    Servers,
    ServerUnreachableError,
)
from eventsink.relay.erasure_stream import ErasureFollower, place_of
from eventsink.relay.outbox import Outbox, cursor_before
from eventsink.relay.reports import ShipReport
from eventsink.relay.ship_state import ShippedSession, ShipState, lost_sessions
from eventsink.relay.wire import Fragment, Segment, subject_of
from eventsink.session.many import Names, as_list
from eventsink.storage.ids import session_key
from eventsink.store import EventStore

_POLL_SECONDS, _CHECK_SECONDS = 0.25, 5.0
_WINDOW_BYTES, _WINDOW_MESSAGES = 1 << 20, 256  # a slow link must carry a window within the timeout


async def ship(
    store: EventStore,
    server: Servers,
    *,
    stream: str = DEFAULT_STREAM,
    sessions: Names = None,
    from_seq: int | None = None,
    follow: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> ShipReport:
    """Publish the records that the server has not yet acknowledged.

    Args:
        store: The store whose sessions are sent.
        server: A NATS URL, or several in a list or with commas between them.
        stream: The name of the JetStream stream. It is created if it does not exist.
        sessions: The id or ids of the sessions to send. The default is all of them.
        from_seq: Send again from the record with this number, even if it was acknowledged. 1 sends everything.
        follow: Keep sending new records, and reconnect after outages, until the task is cancelled.
        progress: A function that is called with the number of sessions done and the total.
        **options: Further arguments for `nats.connect`, such as credentials.

    Raises:
        ServerUnreachableError: The server did not answer. With `follow`, it is tried again instead.
        RelayError: The server refused, or another `ship` is sending this store to this stream.
    """
    if from_seq is not None and from_seq < 1:
        raise InvalidArgumentError(f"Records count from 1, so there is no shipping from {from_seq}.")
    connector, ids, backend = Connector(server, stream, options), as_list(sessions), store.internals.backend
    shipper = _Shipper(store, connector, None if ids is None else set(map(session_key, ids)), follow, progress)
    try:
        for session_id in ids if ids and not follow else ():
            await connector.on_disk(store.session, session_id)  # it raises for an unknown one
        await connector.claim(backend, "ship")
        if from_seq:
            await connector.on_disk(shipper.resend_from, from_seq)
        await connector.run(shipper.send, retry=follow)
    finally:
        await connector.finish()
    return shipper.report


class _Shipper:
    """A shipper publishes what the outbox yields, and records what the server acknowledges."""

    def __init__(
        self, store: EventStore, connector: Connector, keys: set[str] | None, follow: bool, progress: Progress | None
    ) -> None:
        self._store, self._backend, self._connector, self._keys = store, store.internals.backend, connector, keys
        self._follow, self._progress = follow, progress
        self._state = ShipState(self._backend, connector.stream_id)
        self.report = ShipReport()

    def resend_from(self, seq: int) -> None:
        """Move the stored cursors back, so that record `seq` and all after it count as unsent."""
        chosen = (each for each in self._state.load().values() if self._keys is None or each.key in self._keys)
        sent_past = [each.key for each in chosen if each.cursor.position.seq >= seq]
        sessions = filter(lambda session: seq > 1 and session.exists(), map(self._backend.session_by_key, sent_past))
        self._state.save([ShippedSession(each.key, cursor_before(each, seq)) for each in sessions], forget=sent_past)

    async def send(self, stream: OpenStream) -> None:
        on_disk = self._connector.on_disk
        shipped = await on_disk(self._state.load)
        await on_disk(self._state.save, [], await lost_sessions(stream, shipped.values()))
        member = f"ship-{blake3((await on_disk(place_of, self._store)).encode()).hexdigest(6)}"
        erasures = ErasureFollower(stream, self._connector, self._store, member)
        new_outbox = partial(Outbox, self._backend, shipped, self._keys, stream.max_fragment_bytes)
        await self._erase(erasures)
        await self._send_changes(stream, outbox := new_outbox())
        self.report.skipped_sessions += erasures.failures
        while self._follow:
            check_at = time.monotonic() + _CHECK_SECONDS
            while time.monotonic() < check_at:
                await asyncio.sleep(_POLL_SECONDS)
                await self._send_changes(stream, outbox)
            if await stream.was_replaced():  # asking also notices a server that has frozen
                await on_disk(self._state.save, [], list(shipped))
                raise ServerUnreachableError(f"The stream {stream.name} was deleted, so every session goes again.")
            if await self._erase(erasures):
                outbox = new_outbox()

    async def _erase(self, erasures: ErasureFollower) -> bool:
        """Carry out any new erasures. What is left of their sessions counts as unsent, since the stream was purged."""
        keys = [session_key(each.session_id) for each in await erasures.catch_up()]
        await self._connector.on_disk(self._state.save, [], keys)
        return bool(keys)

    async def _send_changes(self, stream: OpenStream, outbox: Outbox) -> None:
        on_disk = self._connector.on_disk
        if not (changed := await on_disk(outbox.changed)):
            return
        fragments, numbers = outbox.fragments(changed), {key: number for number, key in enumerate(sorted(changed), 1)}
        while window := await on_disk(_next_window, fragments):
            ids = await asyncio.gather(*(_publish(stream, fragment) for fragment in window))
            whole = [(each.segment, message_id) for each, message_id in zip(window, ids, strict=True) if each.is_last]
            await on_disk(self._note_acknowledged, whole)
            if self._progress:
                self._progress(numbers[window[-1].segment.key], len(numbers))
        await on_disk(self._state.save_versions, outbox.finished)
        self.report.skipped_sessions = list(outbox.skipped_sessions.values())

    def _note_acknowledged(self, segments: Sequence[tuple[Segment, MessageId]]) -> None:
        self._state.save([ShippedSession(each.key, each.end_cursor, message_id) for each, message_id in segments])
        self.report.records += sum(each.records for each, _ in segments)
        if not self._follow:  # a follower's set would grow for ever
            self.report.sessions.update(self._backend.session_by_key(each.key).id for each, _ in segments)


async def _publish(stream: OpenStream, fragment: Fragment) -> MessageId:
    subject = subject_of(stream.name, fragment.segment.key)
    ack = await stream.js.publish(subject, fragment.data, stream=stream.name, headers=fragment.headers)
    return MessageId.of(ack.seq, subject, fragment.data)


def _next_window(fragments: Iterator[Fragment]) -> list[Fragment]:
    """Take as many fragments as may be unacknowledged at once."""
    window, size = [], 0
    for fragment in fragments:
        window.append(fragment)
        size += len(fragment.data)
        if size >= _WINDOW_BYTES or len(window) == _WINDOW_MESSAGES:
            break
    return window
