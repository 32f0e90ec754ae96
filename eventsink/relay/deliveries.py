"""Taking a consumer's messages in order, and acknowledging each lot once the caller has stored it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig

from eventsink.diagnostics import Progress
from eventsink.relay.connection import Mark, ServerUnreachableError, Stream

_LOT_MESSAGES = 16_384
_LOT_BYTES, _FETCH_MESSAGES = 16 << 20, 64
_WAIT_SECONDS = 1.0


async def consume(
    stream: Stream,
    subscription: JetStreamContext.PullSubscription,
    store: Callable[[Sequence[Msg]], Awaitable[None]],
    *,
    follow: bool = False,
    progress: Progress | None = None,
) -> int:
    """What is there now, or with `follow` all that comes; `store` then also gets empty lots. Returns how many came."""
    info = await subscription.consumer_info()
    first = received = info.delivered.consumer_seq if info.delivered else 0
    pending = total = info.num_pending or 0
    was_short = False
    while follow or (pending and received - first < total):
        messages = await _fetch_lot(subscription, pending)
        numbers = [message.metadata.sequence.consumer for message in messages]
        if numbers != list(range(received + 1, received + 1 + len(messages))):
            raise _went_missing()
        await store(messages)
        for message in messages:
            await message.ack()
        if messages:
            received, pending, was_short = numbers[-1], messages[-1].metadata.num_pending, False
        else:
            info = await subscription.consumer_info()
            is_short = bool(info.delivered and info.delivered.consumer_seq > received)  # they may just have come
            if is_short and was_short:
                raise _went_missing()
            pending, was_short = (info.num_pending or 0) + is_short, is_short
        if progress and not follow:
            progress(min(received - first, total), total)
    await stream.client.flush()
    return received - first


async def _fetch_lot(subscription: JetStreamContext.PullSubscription, pending: int) -> list[Msg]:
    """A backlog comes in large lots, since each session in a lot costs a sync however many messages it has."""
    lot: list[Msg] = []
    size = 0
    with suppress(TimeoutError):
        while not lot or (pending and size < _LOT_BYTES and len(lot) < _LOT_MESSAGES):
            # No more than are known to be there, since a fetch waits for all that it asks for.
            messages = await subscription.fetch(min(pending, _FETCH_MESSAGES) or 1, timeout=_WAIT_SECONDS)
            lot += messages
            size += sum(len(message.data) for message in messages)
            pending = messages[-1].metadata.num_pending if messages else 0
    return lot


def mark_of(message: Msg) -> Mark:
    return Mark.of(message.metadata.sequence.stream, message.subject, message.data)


def consumer_config(**settings: Any) -> ConsumerConfig:
    return ConsumerConfig(ack_policy=AckPolicy.EXPLICIT, ack_wait=300, max_ack_pending=2 * _LOT_MESSAGES, **settings)


def _went_missing() -> ServerUnreachableError:
    return ServerUnreachableError("A message went missing on its way from the server. Nothing is lost; try again.")
