"""These functions find out what the stream holds of one session, without fetching its records."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from nats.aio.msg import Msg
from nats.js.errors import NotFoundError

from eventsink.events.values import Json
from eventsink.relay.connection import MessageId, NotPermittedError, OpenStream
from eventsink.relay.consumer import add_consumer, consume
from eventsink.relay.wire import Fragment, MalformedError, Segment, subject_of
from eventsink.storage.chain import parse_line

_PARALLEL_FETCHES = 4  # a slow link must carry them all within the timeout


class ListedMessage(NamedTuple):
    """This says where a message is in the stream, and where its fragment belongs in a log."""

    seq: int
    segment: Segment
    offset: int
    size: int


class FetchedMessage(NamedTuple):
    """This is a whole message, with its id in the stream."""

    id: MessageId
    subject: str
    headers: dict[str, str] | None
    data: bytes


class StreamListing(NamedTuple):
    """A listing has a session's messages by log id, oldest log first. `strays` numbers those that are no fragments."""

    logs: dict[str, list[ListedMessage]]
    strays: list[int]


async def list_session(stream: OpenStream, key: str) -> StreamListing:
    listing = StreamListing({}, [])

    async def note(messages: Sequence[Msg]) -> None:
        for message in messages:
            seq, size = message.metadata.sequence.stream, (message.headers or {}).get("Nats-Msg-Size", "")
            try:
                fragment = Fragment.parse(message.subject, message.headers, bytes(min(int(size), max_size)))
            except (MalformedError, ValueError):
                listing.strays.append(seq)
            else:
                listed = ListedMessage(seq, fragment.segment, fragment.offset, len(fragment.data))
                listing.logs.setdefault(fragment.segment.log_id, []).append(listed)

    name, subject, max_size = f"list-{os.urandom(6).hex()}", subject_of(stream.name, key), stream.client.max_payload
    await add_consumer(stream, name=name, filter_subject=subject, headers_only=True, inactive_threshold=60)
    await consume(stream, name, note)
    with suppress(NotPermittedError):  # then it expires, and till then counts against any limit on consumers
        await stream.if_permitted(stream.js.delete_consumer(stream.name, name))
    return listing


async def fetch(stream: OpenStream, listed: Sequence[ListedMessage]) -> AsyncIterator[FetchedMessage]:
    """Yield these messages in order, except any that have left the stream since they were listed."""

    async def get(seq: int) -> FetchedMessage | None:
        with suppress(NotFoundError):
            message = await stream.js.get_msg(stream.name, seq)
            subject, data = message.subject or "", message.data or b""
            return FetchedMessage(MessageId.of(seq, subject, data), subject, message.headers, data)
        return None

    for start in range(0, len(listed), _PARALLEL_FETCHES):
        group = listed[start : start + _PARALLEL_FETCHES]
        for message in filter(None, await asyncio.gather(*(get(each.seq) for each in group))):
            yield message


async def header_of(stream: OpenStream, log: Sequence[ListedMessage]) -> Json:
    """Return a log's first record, or an empty object if the stream no longer has it."""
    data = b""
    for listed in log:
        if listed.offset == len(data) and b"\n" not in data:
            data += b"".join([message.data async for message in fetch(stream, [listed])])
    return parse_line(data.partition(b"\n")[0]) or {}
