"""These functions fetch a consumer's messages in order, and acknowledge each batch once it has been stored."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig
from nats.js.errors import APIError

from eventsink.diagnostics import Progress
from eventsink.relay.connection import MessageId, OpenStream, ServerUnreachableError

_MAX_BATCH_MESSAGES = 16_384
_MAX_BATCH_BYTES, _FETCH_MESSAGES = 16 << 20, 64
_WAIT_SECONDS = 1.0
_MAX_ACK_PENDING_EXCEEDED = 10121  # the server's error code


async def consume(
    stream: OpenStream,
    consumer: str,
    store: Callable[[Sequence[Msg]], Awaitable[None]],
    *,
    follow: bool = False,
    progress: Progress | None = None,
) -> int:
    """Pass the consumer's waiting messages to `store` in batches, and return how many there were.

    With `follow`, go on for ever, and pass an empty batch whenever nothing has come for a second.
    """
    subscription = await stream.js.pull_subscribe_bind(consumer, stream.name)
    info = await subscription.consumer_info()
    max_batch = min(_MAX_BATCH_MESSAGES, info.config.max_ack_pending or _MAX_BATCH_MESSAGES)
    max_fetch = await _max_fetch(stream, consumer)
    first = received = info.delivered.consumer_seq if info.delivered else 0
    pending = total = info.num_pending or 0
    was_short = False
    while follow or (pending and received - first < total):
        messages = await _fetch_batch(subscription, pending, max_batch, max_fetch)
        numbers = [message.metadata.sequence.consumer for message in messages]
        if numbers != list(range(received + 1, received + 1 + len(messages))):
            raise _missing_message_error()
        await store(messages)
        for message in messages:
            await message.ack()
        if messages:
            received, pending, was_short = numbers[-1], messages[-1].metadata.num_pending, False
        else:
            info = await subscription.consumer_info()
            # The server has sent more than came. They may still be on their way, so only a second time is a loss.
            is_short = bool(info.delivered and info.delivered.consumer_seq > received)
            if is_short and was_short:
                raise _missing_message_error()
            pending, was_short = (info.num_pending or 0) + is_short, is_short
        if progress and not follow:
            progress(min(received - first, total), total)
    await stream.client.flush()
    return received - first


async def _max_fetch(stream: OpenStream, consumer: str) -> int:
    """Return how many messages to ask for at once. The client's own consumer info leaves the server's limit out."""
    info = await stream.request(f"CONSUMER.INFO.{stream.name}.{consumer}")
    return min(_FETCH_MESSAGES, info["config"].get("max_batch") or _FETCH_MESSAGES)


async def _fetch_batch(
    subscription: JetStreamContext.PullSubscription, pending: int, max_batch: int, max_fetch: int
) -> list[Msg]:
    """Fetch the next messages. A backlog comes in large batches, since each session in a batch costs one sync."""
    batch: list[Msg] = []
    size = 0
    with suppress(TimeoutError):
        while not batch or (pending and size < _MAX_BATCH_BYTES and len(batch) < max_batch):
            # Ask for no more than are known to be there, since a fetch waits for all that it asks for.
            count = min(pending, max_fetch, max_batch - len(batch)) or 1
            messages = await subscription.fetch(count, timeout=_WAIT_SECONDS)
            batch += messages
            size += sum(len(message.data) for message in messages)
            pending = messages[-1].metadata.num_pending if messages else 0
    return batch


def message_id_of(message: Msg) -> MessageId:
    return MessageId.of(message.metadata.sequence.stream, message.subject, message.data)


async def add_consumer(stream: OpenStream, **settings: Any) -> None:
    """Add a consumer. If the server allows it fewer unacknowledged messages, it takes those."""
    config = ConsumerConfig(ack_policy=AckPolicy.EXPLICIT, ack_wait=300, **settings)
    try:
        await stream.js.add_consumer(stream.name, config, max_ack_pending=2 * _MAX_BATCH_MESSAGES)
    except APIError as error:
        if error.err_code != _MAX_ACK_PENDING_EXCEEDED:
            raise
        await stream.js.add_consumer(stream.name, config)


def _missing_message_error() -> ServerUnreachableError:
    return ServerUnreachableError("A message went missing on its way from the server. Nothing is lost; try again.")
