"""The OpenAI Agents `Session`, beside the SDK's `SQLiteSession`. That syncs each write, so this does too."""

from __future__ import annotations

import asyncio
from contextlib import closing
from functools import partial

from agents import Session, SQLiteSession
from common import heading, make_messages, race, row, scratch

from eventsink import EventStore, SessionPersistenceSink
from eventsink.runtimes.openai_agents import EventSinkSession

HISTORY, MESSAGES = make_messages(5000), make_messages(100)


async def append(session: Session) -> None:
    for message in MESSAGES:
        await session.add_items([message])


async def read(session: Session) -> None:
    for _ in MESSAGES:
        assert await session.get_items(20) == MESSAGES[-20:]


async def turn(session: Session) -> None:
    for message in MESSAGES:
        await session.add_items([message])
        assert (await session.get_items(20))[19] == message


def main() -> None:
    with (
        scratch() as folder,
        closing(SQLiteSession("s", folder / "openai.db")) as peer,
        SessionPersistenceSink(EventStore(folder / "root"), durability="synced", strict=True) as sink,
        asyncio.Runner() as loop,
    ):
        sessions = EventSinkSession("s", sink), peer
        for session in sessions:
            loop.run(session.add_items(HISTORY))
        heading()
        for name, work in (("Append", append), ("Read the last 20", read), ("Append, then read the last 20", turn)):
            totals = race(*(partial(lambda *each: loop.run(each[0](each[1])), work, s) for s in sessions), rounds=31)
            ours, theirs = (total / len(MESSAGES) for total in totals)
            row(name, ours, "`SQLiteSession`", theirs, 1)


if __name__ == "__main__":
    main()
