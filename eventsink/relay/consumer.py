"""These functions fetch a consumer's messages in order, and acknowledge each batch once it has been stored."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig

from eventsink.diagnostics import Progress
from eventsink.relay.connection import MessageId, OpenStream, ServerUnreachableError

_MAX_BATCH_MESSAGES = 16_384
_MAX_BATCH_BYTES, _FETCH_MESSAGES = 16 << 20, 64
_WAIT_SECONDS = 1.0


async def consume(
    stream: OpenStream,
    subscription: JetStreamContext.PullSubscription,
    store: Callable[[Sequence[Msg]], Awaitable[None]],
    *,
    follow: bool = False,
    progress: Progress | None = None,
) -> int:
    """Pass the waiting messages to `store` in batches, and return how many there were.

    With `follow`, go on for ever, and pass an empty batch whenever nothing has come for a second.
    """
    info = await subscription.consumer_info()
    first = received = info.delivered.consumer_seq if info.delivered else 0
    pending = total = info.num_pending or 0
    was_short = False
    while follow or (pending and received - first < total):
        messages = await _fetch_batch(subscription, pending)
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


async def _fetch_batch(subscription: JetStreamContext.PullSubscription, pending: int) -> list[Msg]:
    """Fetch the next messages. A backlog comes in large batches, since each session in a batch costs one sync."""
    batch: list[Msg] = []
    size = 0
    with suppress(TimeoutError):
        while not batch or (pending and size < _MAX_BATCH_BYTES and len(batch) < _MAX_BATCH_MESSAGES):
            # Ask for no more than are known to be there, since a fetch waits for all that it asks for.
            messages = await subscription.fetch(min(pending, _FETCH_MESSAGES) or 1, timeout=_WAIT_SECONDS)
            batch += messages
            size += sum(len(message.data) for message in messages)
            pending = messages[-1].metadata.num_pending if messages else 0
    return batch


def message_id_of(message: Msg) -> MessageId:
    return MessageId.of(message.metadata.sequence.stream, message.subject, message.data)


def consumer_config(**settings: Any) -> ConsumerConfig:
    return ConsumerConfig(
        ack_policy=AckPolicy.EXPLICIT, ack_wait=300, max_ack_pending=2 * _MAX_BATCH_MESSAGES, **settings
    )


def _missing_message_error() -> ServerUnreachableError:
    return ServerUnreachableError("A message went missing on its way from the server. Nothing is lost; try again.")
