"""`ship`: publishing a root's records."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from eventsink.diagnostics import Progress
from eventsink.errors import InvalidArgumentError
from eventsink.relay.connection import DEFAULT_STREAM, Link, Mark, Servers, ServerUnreachableError, Stream, alone
from eventsink.relay.outbox import Outbox, Parcel, cursor_at
from eventsink.relay.reports import ShipReport
from eventsink.relay.shipped import Place, Shipped, lost_sessions
from eventsink.relay.wire import Piece, subject_of
from eventsink.session.many import Names, as_list
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.storage.ids import session_key
from eventsink.store import EventStore

Sendable = TypeVar("Sendable", Parcel, Piece)

_POLL_SECONDS, _CHECK_SECONDS = 0.25, 5.0
_ROUND_BYTES, _ROUND_MESSAGES = 1 << 20, 256  # a slow link must carry a round within the timeout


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
    """Publish what the server has not yet acknowledged of these sessions, or of all; or again from record `from_seq`.

    With `follow` it goes on, and outlasts outages, until it is cancelled. `options` go to `nats.connect`.
    """
    if from_seq is not None and from_seq < 1:
        raise InvalidArgumentError(f"Records count from 1, so there is no shipping from {from_seq}.")
    link, ids = Link(server, stream, options), as_list(sessions)
    names = None if ids is None else {session_key(each if follow else store.session(each).session_id) for each in ids}
    shipper = _Shipper(store.internals.backend, link, names, follow, progress)
    with alone(store.internals.backend, f"ship-{link.key}"):
        try:
            if from_seq:
                await link.on_disk(shipper.go_back, from_seq)
            await link.run(shipper.send, retry=follow)
        finally:
            await link.finish()
    return shipper.report


class _Shipper:
    def __init__(
        self, backend: Backend, link: Link, names: set[str] | None, follow: bool, progress: Progress | None
    ) -> None:
        self._backend, self._link, self._names, self._follow, self._progress = backend, link, names, follow, progress
        self._shipped = Shipped(backend, link.key)
        self._places: dict[str, Place] = {}
        self.report = ShipReport()

    def go_back(self, seq: int) -> None:
        places = [each for each in self._shipped.load().values() if self._names is None or each.name in self._names]
        sent_past = [place.name for place in places if place.cursor.position.seq >= seq]
        sessions = filter(lambda session: seq > 1 and session.exists(), map(self._backend.session_by_key, sent_past))
        self._shipped.save([Place(session.key, cursor_at(session, seq), Mark()) for session in sessions], sent_past)

    async def send(self, stream: Stream) -> None:
        self._places = await self._link.on_disk(self._shipped.load)
        await self._forget(await lost_sessions(stream, self._places.values()))
        outbox = Outbox(self._backend, self._places, self._names, stream.piece_bytes)
        await self._send_news(stream, outbox)
        while self._follow:
            check_at = time.monotonic() + _CHECK_SECONDS
            while time.monotonic() < check_at:
                await asyncio.sleep(_POLL_SECONDS)
                await self._send_news(stream, outbox)
            if await stream.was_replaced():  # asking also notices a server that has frozen
                await self._forget(list(self._places))
                raise ServerUnreachableError(f"The stream {stream.name} was deleted, so every session goes again.")

    async def _forget(self, names: list[str]) -> None:
        await self._link.on_disk(self._shipped.save, [], names)
        for name in names:
            del self._places[name]

    async def _send_news(self, stream: Stream, outbox: Outbox) -> None:
        changed = await self._link.on_disk(outbox.changed)
        parcels, order = outbox.parcels(changed), {name: number for number, name in enumerate(sorted(changed), 1)}
        while some := await self._link.on_disk(_one_round, parcels):
            await self._publish(stream, some)
            if self._progress:
                self._progress(order[some[-1].span.name], len(order))
        self.report.skipped_sessions = list(outbox.skipped_sessions.values())

    async def _publish(self, stream: Stream, parcels: Sequence[Parcel]) -> None:
        async def publish(piece: Piece) -> tuple[str, Mark]:
            subject = subject_of(stream.name, piece.span.name)
            ack = await stream.js.publish(subject, piece.data, stream=stream.name, headers=piece.headers)
            return piece.span.name, Mark.of(ack.seq, subject, piece.data)

        pieces = (piece for each in parcels for piece in each.span.pieces(each.data, stream.piece_bytes))
        marks: dict[str, Mark] = {}
        while window := _one_round(pieces):
            marks.update(await asyncio.gather(*map(publish, window)))
        places = {
            span.name: Place(span.name, Cursor(span.log_id, span.end), marks[span.name], version)
            for _, span, _, _, version in parcels
        }
        await self._link.on_disk(self._shipped.save, places.values())
        self._places.update(places)
        self.report.records += sum(each.records for each in parcels)
        if not self._follow:  # a list that would grow for ever
            self.report.sessions.update(each.session_id for each in parcels)


def _one_round(items: Iterator[Sendable]) -> list[Sendable]:
    """As many parcels or pieces as may be in memory and unacknowledged at once."""
    taken, size = [], 0
    for item in items:
        taken.append(item)
        size += len(item.data)
        if size >= _ROUND_BYTES or len(taken) == _ROUND_MESSAGES:
            break
    return taken
