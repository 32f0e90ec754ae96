"""`erase` removes sessions from this store and from the stream, and tells every other store to do the same."""

from __future__ import annotations

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from nats.js.errors import APIError

from eventsink.diagnostics import Progress, warn
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events.base import now
from eventsink.index.listing import SessionFilter
from eventsink.relay.connection import DEFAULT_STREAM, Connector, NotPermittedError, OpenStream, Servers
from eventsink.relay.copies import copies_of
from eventsink.relay.erasure import Erasure, holders_of, last_seqs_in, logs_in, records_of
from eventsink.relay.erasure_stream import ErasureStream, place_of
from eventsink.relay.listing import ListedMessage, StreamListing, fetch, header_of, list_session
from eventsink.relay.reports import EraseReport
from eventsink.retention import Removal, list_sessions, remove_sessions, time_ago
from eventsink.session.lineage import session_on_host
from eventsink.session.many import Names, SkippedSession, as_list
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import parse_line
from eventsink.store import EventStore

_POLL_SECONDS = 0.25
_BYTES_PER_NUMBER = 24  # so that the numbers of the purged messages fill at most half of an erasure


async def erase(
    store: EventStore,
    server: Servers,
    sessions: Names = None,
    *,
    tags: Mapping[str, str] | None = None,
    older_than: timedelta | None = None,
    ever_tagged: bool = False,
    keep_usage: bool = False,
    drop_tags: Names = None,
    wait: float = 10.0,
    stream: str = DEFAULT_STREAM,
    progress: Progress | None = None,
    **options: Any,
) -> EraseReport:
    """Erase sessions here, in the stream, and at every shipper and collector when it next connects.

    The report names what has not been reached. With no sessions and no filter, this erases nothing new: it checks
    on the earlier erasures, and purges what was shipped of them meanwhile.

    Args:
        store: The store in which the filters choose the sessions.
        server: A NATS URL, or several in a list or with commas between them.
        sessions: The whole id or ids to erase, which need not be in this store. Do not pass a filter too.
        tags: Erase the sessions that have all of these tags.
        older_than: Erase the sessions that this store last saw active longer ago than this.
        ever_tagged: Count each of `tags` also if a session had it earlier, or has it on a response.
        keep_usage: Erase only the text, and keep token counts, costs, tags and times.
        drop_tags: With `keep_usage`, the name or names of the tags to erase with the text.
        wait: The most seconds to wait for the shippers and collectors to confirm.
        stream: The name of the JetStream stream.
        progress: A function that is called with the number of sessions done and the total.
        **options: Further arguments for `nats.connect`, such as credentials.

    Raises:
        RelayError: The server did not answer, or refused an erasure.
    """
    ids, removal, wanted = as_list(sessions), Removal(keep_usage, as_list(drop_tags) or ()), None
    has_filter = bool(tags) or older_than is not None
    if ids is not None and has_filter:
        raise InvalidArgumentError("Say what to erase: either sessions, or tags, older_than or both.")
    connector, unread = Connector(server, stream, options), list[SkippedSession]()
    if has_filter:
        wanted = SessionFilter(tags=tags, idle_since=time_ago(older_than), ever_tagged=ever_tagged)
        listed = await asyncio.to_thread(list_sessions, store.internals, wanted)
        ids, unread = [meta.id for meta in listed], listed.skipped_sessions
    report = await erase_chosen(store, connector, ids or [], removal, wanted, wait, progress)
    report.skipped_sessions += unread
    return report


async def erase_chosen(
    store: EventStore,
    connector: Connector,
    session_ids: Sequence[str],
    removal: Removal,
    wanted: SessionFilter | None,
    wait: float,
    progress: Progress | None,
) -> EraseReport:
    """Erase these sessions everywhere. If `wanted` chose them, each must still pass it under its lock."""
    sessions, report = [store.internals.backend.session(each) for each in session_ids], EraseReport()

    async def work(stream: OpenStream) -> None:
        await ErasureStream(stream).create()
        eraser = _Eraser(store, stream, connector, removal, report)
        for done, session in enumerate(sessions, 1):
            await (eraser.erase_if(session, wanted) if wanted else eraser.erase(session))
            if progress:
                progress(done, len(sessions))
        if not sessions:
            await eraser.recall_earlier()
        await eraser.await_confirmations(wait)
        await eraser.purge_again()

    try:
        await connector.run(work, retry=False)
    finally:
        await connector.finish()
    return report


class _Eraser:
    """An eraser publishes erasures, carries them out here and in the stream, and fills in the report."""

    def __init__(
        self, store: EventStore, stream: OpenStream, connector: Connector, removal: Removal, report: EraseReport
    ) -> None:
        self._store, self._stream, self._erasures = store, stream, ErasureStream(stream)
        self._on_disk, self._removal, self._report = connector.on_disk, removal, report
        self._erased_logs = defaultdict[str, set[str]](set)  # by session id

    async def erase_if(self, session: StoredSession, wanted: SessionFilter) -> None:
        """Erase a session if it passes the filter under its lock. The filter says nothing of its id's other logs."""
        erasure = await self._on_disk(self._new_erasure, session, True)
        here = await self._on_disk(remove_sessions, self._store.internals, [session.id], self._removal, wanted)
        self._report.spared += here.spared
        self._report.skipped_sessions += [SkippedSession(name, str(error)) for name, error in here.failed.items()]
        try:
            if not (here.spared or here.failed):
                await self._carry_out(session, erasure)
        except BaseException:  # a lost connection cancels this
            warn("a session may be erased only here, where no filter finds it now; name it", session_id=session.id)
            raise

    async def erase(self, session: StoredSession) -> None:
        """Erase every log of an id. The name that a collector gave a successor stands for that one alone."""
        await self._carry_out(session, await self._on_disk(self._new_erasure, session, False))

    def _new_erasure(self, session: StoredSession, only_named: bool) -> Erasure:
        """Return an erasure that names the logs which this store knows of, except those that it spares."""
        first = session_on_host(session)
        erasure = Erasure(
            session_id=first.id,
            erased_at=now(),
            keep_usage=self._removal.keep_usage,
            drop_tags=set(self._removal.drop_tags),
            only_named=only_named or first != session,
        )
        for holder in [session] if erasure.only_named else holders_of(session):
            for copy in copies_of(holder):
                with suppress(EventSinkError):  # erasing it will name the cause
                    erasure.logs |= set() if erasure.spares(records_of(copy)) else logs_in(copy)
        if not erasure.only_named:  # last, so that a log which is being deleted is found in one way or the other
            erasure.logs.update(session.deleted_logs())
        return erasure

    async def _carry_out(self, chosen: StoredSession, erasure: Erasure) -> None:
        """Add the stream's logs to an erasure, publish it, and then carry it out here and in the stream."""
        session = chosen.backend.session(erasure.session_id)
        listing = await list_session(self._stream, session.key)
        last_seqs = await self._on_disk(last_seqs_in, chosen)
        for log_id, log in listing.logs.items():
            header = await header_of(self._stream, log)
            if erasure.spares(iter([header])) and await self._spares(erasure, log):
                if max(each.segment.end.seq for each in log) >= last_seqs.get(log_id, 0):  # else text may be on its way
                    erasure.logs.discard(log_id)
            elif erasure.may_cover(header):
                erasure.logs.add(log_id)
        messages = _messages_of(listing, erasure.logs)
        if not erasure.keep_usage:  # else a collector that has missed one may lack some spend, and must say so
            erasure.messages = messages[-(self._stream.max_fragment_bytes // _BYTES_PER_NUMBER) :]
        earlier = [each async for _, each in self._erasures.erasures(session.key)]
        if not any(each.includes(erasure) for each in earlier):  # a repeat would make every host confirm again
            await self._erasures.publish(erasure)
        try:
            await self._on_disk(partial(erasure.apply, self._store, receives=False))
            self._report.deleted.append(chosen.id)
        except EventSinkError as error:
            self._report.skipped_sessions.append(SkippedSession(session.id, str(error)))
        if await self._purge(session, messages):
            self._erased_logs[session.id] |= erasure.logs.union(*(each.logs for each in earlier))

    async def recall_earlier(self) -> None:
        """Include every earlier erasure in `purge_again`."""
        async for _, erasure in self._erasures.erasures():
            self._erased_logs[erasure.session_id] |= erasure.logs

    async def await_confirmations(self, seconds: float) -> None:
        """Wait until every known shipper and collector has confirmed every erasure, and report those that have not."""
        deadline, here = time.monotonic() + seconds, await self._on_disk(place_of, self._store)
        last = await self._erasures.last_erasure()
        consumers = await self._stream.js.consumers_info(self._stream.name)
        while last:
            confirmations = await self._erasures.confirmations()
            silent = {each.name for each in consumers if each.name.startswith("collect-")}
            silent -= {each.member for each in confirmations}
            behind = [
                f"{each.member} at {each.place}" for each in confirmations if each.seq < last and each.place != here
            ]
            self._report.unconfirmed = sorted([*behind, *silent])
            if not self._report.unconfirmed or time.monotonic() >= deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)

    async def purge_again(self) -> None:
        """Purge what the hosts shipped before they learnt of the erasures."""
        for session_id, logs in self._erased_logs.items():
            session = self._store.internals.backend.session(session_id)
            await self._purge(session, _messages_of(await list_session(self._stream, session.key), logs))

    async def _purge(self, session: StoredSession, messages: Sequence[int]) -> bool:
        """Delete messages one by one, which overwrites them on the server's disk and spares a later conversation."""
        try:
            for seq in messages:
                with _unless_gone():
                    await self._stream.if_permitted(self._stream.js.delete_msg(self._stream.name, seq))
        except (NotPermittedError, APIError) as error:
            cause = error.description if isinstance(error, APIError) else error
            self._report.not_purged.append(SkippedSession(session.id, str(cause)))
            return False
        return True

    async def _spares(self, erasure: Erasure, log: Sequence[ListedMessage]) -> bool:
        """Return whether a log in the stream holds only usage that the erasure keeps. Only text needs fragments."""
        if any(each.size < each.segment.size for each in log):
            return False
        lines = [line async for message in fetch(self._stream, log) for line in message.data.splitlines()]
        return erasure.spares(filter(None, map(parse_line, lines)))


def _messages_of(listing: StreamListing, logs: set[str]) -> list[int]:
    return sorted([*listing.strays, *(each.seq for log_id in logs for each in listing.logs.get(log_id, ()))])


@contextmanager
def _unless_gone() -> Iterator[None]:
    """Ignore the refusal to delete a message that has just expired or been deleted."""
    try:
        yield
    except APIError as error:
        if not re.search("not found|no message", error.description or ""):
            raise
