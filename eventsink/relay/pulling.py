"""`pull` copies the latest log of one session from the stream into a store."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from eventsink.diagnostics import Progress
from eventsink.errors import SessionNotFoundError
from eventsink.events.values import Json
from eventsink.relay.connection import DEFAULT_STREAM, Connector, NotPermittedError, OpenStream, Servers
from eventsink.relay.copies import copies_of, log_contains
from eventsink.relay.erasure import header_in, replaced_logs
from eventsink.relay.erasure_stream import ErasureStream
from eventsink.relay.listing import FetchedMessage, ListedMessage, fetch, header_of, list_session
from eventsink.relay.receiver import Receiver
from eventsink.relay.reports import CollectReport
from eventsink.relay.ship_state import ShippedSession, ShipState, lost_sessions
from eventsink.retention import Removal, remove_sessions
from eventsink.storage.backend import StoredSession
from eventsink.store import EventStore

_BATCH_BYTES = 16 << 20


async def pull(
    store: EventStore,
    server: Servers,
    session_id: str,
    *,
    stream: str = DEFAULT_STREAM,
    progress: Progress | None = None,
    **options: Any,
) -> CollectReport:
    """Fetch what the store lacks of a session's latest log, to resume it here. `ship` then sends only what is added.

    Args:
        store: The store that receives the session, even if it was deleted there.
        server: A NATS URL, or several in a list or with commas between them.
        session_id: The session's whole id.
        stream: The name of the JetStream stream.
        progress: A function that is called with the number of messages done and the total.
        **options: Further arguments for `nats.connect`, such as credentials.

    Raises:
        SessionNotFoundError: Neither the stream nor the store has a log of the session that was not erased.
        RelayError: The server refused, or did not answer.
    """
    backend = store.internals.backend
    session, connector = backend.session(session_id), Connector(server, stream, options)
    receiver, state = Receiver(backend, restores_deleted=True), ShipState(backend, connector.stream_id)

    async def work(found: OpenStream) -> None:
        on_disk = connector.on_disk
        # Look for lost messages now: once this session's newer message is saved, `ship` would stop its search there.
        shipped = await on_disk(state.load)
        await on_disk(state.save, [], await lost_sessions(found, shipped.values()))
        log = await _latest_log(found, connector, session)
        if log and session.key in shipped and await _follows_own_log(found, connector, session, log):
            await on_disk(_delete_if_all_shipped, store, session, shipped[session.key])
        lacking = await on_disk(_lacking, session, log)
        batch: list[FetchedMessage] = []
        done = size = 0
        async for message in fetch(found, lacking):
            batch.append(message)
            done, size = done + 1, size + len(message.data)
            if size >= _BATCH_BYTES:
                await on_disk(receiver.receive, batch)
                batch, size = [], 0
            if progress:
                progress(done, len(lacking))
        await on_disk(receiver.receive, batch)
        await on_disk(receiver.retry_pending, [session.key])
        if last := await on_disk(_furthest, session, log):  # so that `ship` does not send that much back
            async for message in fetch(found, [last]):
                await on_disk(state.save, [ShippedSession(session.key, last.segment.end_cursor, message.id)])

    try:
        await connector.run(work, retry=False)
    finally:
        await connector.finish(receiver.close)
    return receiver.report


async def _latest_log(stream: OpenStream, connector: Connector, session: StoredSession) -> list[ListedMessage]:
    """Return the messages of the newest log that was not erased, or none if the store's own log follows them all."""
    logs = (await list_session(stream, session.key)).logs
    own = await connector.on_disk(header_in, session)
    erased = _predecessors(own)
    if own:  # only a session that is absent here is restored
        erased |= set(await connector.on_disk(session.deleted_logs)) - {own["hash"]}
    for log in logs.values() if len(logs) > 1 else ():
        erased |= _predecessors(await header_of(stream, log))
    with suppress(NotPermittedError):
        erased |= await stream.if_permitted(ErasureStream(stream).erased_logs(session.key))
    live = [log for log_id, log in logs.items() if log_id not in erased]
    if not (live or (logs and own)):
        raise SessionNotFoundError(
            f"The stream holds nothing of {session.id!r}: it was not shipped, or it expired or was erased."
        )
    return live[-1] if live else []


async def _follows_own_log(
    stream: OpenStream, connector: Connector, session: StoredSession, log: Sequence[ListedMessage]
) -> bool:
    own = await connector.on_disk(header_in, session)
    if not own or own["hash"] == log[0].segment.log_id:
        return False
    return own["hash"] in _predecessors(await header_of(stream, log))


def _predecessors(header: Json) -> set[str]:
    """Return the ids of the deleted logs that a log's first record names."""
    follows = header.get("follows")
    return replaced_logs(header).union(map(str, follows if isinstance(follows, list) else ()))


def _delete_if_all_shipped(store: EventStore, session: StoredSession, shipped: ShippedSession) -> None:
    """Make way for a later log, unless the session has records that exist only here. Then the two conflict."""
    with session.read() as log:
        is_shipped = log.contains(shipped.cursor.position) and log.size == shipped.cursor.position.offset
    if is_shipped and not session.conflicting_copies():
        remove_sessions(store.internals, [session.id], Removal())  # if that fails, they conflict too


def _lacking(session: StoredSession, log: Sequence[ListedMessage]) -> list[ListedMessage]:
    """Return the messages whose records the session does not have, leaving out those that were shipped twice."""
    copies = list(copies_of(session))
    distinct = {(each.segment, each.offset, each.size): each for each in log}.values()
    return [each for each in distinct if not any(log_contains(copy, each.segment.end) for copy in copies)]


def _furthest(session: StoredSession, log: Sequence[ListedMessage]) -> ListedMessage | None:
    furthest_first = sorted(log, key=lambda each: (each.segment.end.seq, each.seq), reverse=True)
    return next((each for each in furthest_first if log_contains(session, each.segment.end)), None)
