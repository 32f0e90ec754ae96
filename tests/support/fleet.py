"""Helpers for the tests of the relay."""

import asyncio
import contextlib

import nats
import pytest
from helpers import eventually, user

import eventsink as es
from eventsink import relay
from eventsink.session.many import chosen_sessions


def write(store, session_id, *said):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for text in said:
            sink.bus.emit(session_id, user(text), es.Usage(model="m", cost_usd=1))


def ship(store, server, **options):
    return asyncio.run(relay.ship(store, server.url, **options))


def collect(store, server, **options):
    return asyncio.run(relay.collect(store, server.url, **options))


def logs(*stores):
    sessions = [session for each in stores for session in chosen_sessions(each.internals.backend)]
    return {each.key: each.read_bytes(0, each.version().size) for each in sessions}


def on_stream(server, work):
    async def run():
        async with await nats.connect(server.url) as client:
            return await work(client.jetstream())

    return asyncio.run(run())


async def until(condition):
    await asyncio.to_thread(eventually, condition)


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.ensure_future(work)
    yield
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.wait_for(task, 30)
