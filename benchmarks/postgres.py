"""eventsink on PostgreSQL beside other ways to use the same server: `python benchmarks/postgres.py [PART]...`.

The server is a throwaway one on loopback with its default durability, so every commit on both sides is synced.
"""

from __future__ import annotations

import asyncio
import gc
import json
import multiprocessing
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

from common import heading, make_messages, race, row, scratch, seconds, show_time

from eventsink import EventStore, Message, SessionPersistenceSink, Usage

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from postgres_server import PostgresServer

MESSAGES = make_messages(5000)


def emit(server: PostgresServer) -> None:

    some = MESSAGES[:200]
    with SessionPersistenceSink(EventStore(server.url()), strict=True) as sink, server.connect() as connection:
        connection.prepare_threshold = 0
        connection.execute("CREATE TABLE bare (id bigserial PRIMARY KEY, session text, message text)")

        def ours() -> None:
            for message in some:
                sink.bus.emit("s", Message(**message))

        def with_usage() -> None:
            for message in some:
                sink.bus.emit("u", Message(**message), Usage(model="gpt-4o", input_tokens=1000, output_tokens=100))

        def bare() -> None:
            for message in some:
                connection.execute("INSERT INTO bare (session, message) VALUES (%s, %s)", ["s", json.dumps(message)])

        message, usage, floor = (total / len(some) for total in race(ours, with_usage, bare, rounds=21))
    row("`emit` of a message", message, "a bare `INSERT` and commit", floor, 1.5)
    row("`emit` of a message and its usage", usage, "a bare `INSERT` and commit", floor)


def resume(server: PostgresServer) -> None:
    """Each round uses new objects and a new connection on both sides, as a replica that has just started does."""
    from agents.extensions.memory import SQLAlchemySession

    from eventsink.runtimes.openai_agents import EventSinkSession

    url, replicas = server.url(), count()
    peer_url = url.partition("?")[0].replace("postgresql:", "postgresql+asyncpg:")

    async def turn(session: EventSinkSession | SQLAlchemySession, items: list[dict[str, str]]) -> None:
        assert len(await session.get_items()) >= len(MESSAGES) - len(items)
        await session.add_items(items)

    async def ours(items: list[dict[str, str]]) -> None:
        with EventStore(f"{url}&application_name=replica{next(replicas)}") as store:
            await turn(EventSinkSession("s", store), items)

    async def theirs(items: list[dict[str, str]]) -> None:
        session = SQLAlchemySession.from_url("s", url=peer_url, create_tables=items is MESSAGES)
        await turn(session, items)
        await session.engine.dispose()

    with asyncio.Runner() as loop:
        for side in (ours, theirs):
            loop.run(side(MESSAGES))
        times = race(*(partial(lambda side: loop.run(side(MESSAGES[:1])), side) for side in (ours, theirs)), rounds=15)
    row("A cold replica resumes 5,000 messages and appends", times[0], "`SQLAlchemySession`", times[1], 1)


def langgraph(server: PostgresServer) -> None:
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph_saver import one_run

    from eventsink.runtimes.langgraph import EventSinkSaver

    url = server.url("graph")
    with EventStore(url) as store, PostgresSaver.from_conn_string(url.partition("?")[0]) as peer:
        store.sessions()
        peer.setup()
        times = seconds(lambda: one_run(EventSinkSaver(store))), seconds(lambda: one_run(peer))
    row("500 LangGraph steps of 1 KB", times[0], "`PostgresSaver`", times[1], 1)
    ours, theirs = _size(server, "graph"), _size(server, "public", "checkpoint%")
    verdict = "≤ 0.1" + ("" if ours <= theirs / 10 else " **missed**")
    print(f"| Their space | {ours / 1e6:.1f} MB | the same | {theirs / 1e6:.0f} MB | {ours / theirs:.3g} | {verdict} |")


def conversations(server: PostgresServer) -> None:
    """200 conversations of 10 turns, with a model that takes 1 to 2 seconds, beside a task that times the loop."""
    from eventsink.runtimes.openai_agents import EventSinkSession

    async def converse(sink: SessionPersistenceSink, number: int) -> None:
        session = EventSinkSession(f"chat-{number}", sink)
        await asyncio.sleep(number / 200)
        for turn in range(10):
            assert len(await session.get_items()) == 2 * turn
            await session.add_items(MESSAGES[2 * turn : 2 * turn + 1])
            await asyncio.sleep(1 + number / 200)
            await session.add_items(MESSAGES[2 * turn + 1 : 2 * turn + 2])
            await sink.bus.emit_async(f"chat-{number}", Usage(model="gpt-4o", input_tokens=1000))

    async def longest_stall(sink: SessionPersistenceSink) -> float:
        work, longest = asyncio.gather(*(converse(sink, number) for number in range(200))), 0.0
        while not work.done():
            before = time.perf_counter()
            await asyncio.sleep(0.002)
            longest = max(longest, time.perf_counter() - before - 0.002)
        await work
        return longest

    with SessionPersistenceSink(EventStore(server.url(application_name="chats")), strict=True) as sink:
        sink.bus.emit("warm-up", Usage(model="gpt-4o", input_tokens=1))
        gc.collect()
        gc.freeze()  # else the longest stall is Python's collection of all that the peers have imported
        stall = asyncio.run(longest_stall(sink))
        ((opened,),) = server.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'chats'")
    verdict = "≤ 50 ms" + ("" if stall <= 0.05 else " **missed**")
    print(f"| Longest stall of 200 conversations, on {opened} connections | {show_time(stall)} | | | | {verdict} |")


def _write_turns(url: str, number: int) -> None:
    with SessionPersistenceSink(EventStore(url), strict=True) as sink:
        for turn, message in enumerate(MESSAGES[:2000]):
            usage = [Usage(model="gpt-4o", input_tokens=1000, output_tokens=100)] * (turn % 2)
            sink.bus.emit(f"chat-{number}-{turn // 40}", Message(**message), *usage)


def capacity(server: PostgresServer) -> None:
    """Four replicas write at once. The server's own processor time says how far it would go with cores to itself."""

    def server_seconds() -> float:
        time.sleep(1)  # the time of a server process is added to its parent's once it has ended
        return sum(map(int, Path(f"/proc/{server.process.pid}/stat").read_text().split()[15:17])) / 100

    def write_at_once() -> None:
        replicas = [multiprocessing.get_context("fork").Process(target=_write_turns, args=(url, n)) for n in range(4)]
        for replica in replicas:
            replica.start()
        for replica in replicas:
            replica.join()

    EventStore(url := server.url("capacity")).sessions()
    before, batches = server_seconds(), 4 * 2000
    rate = batches / seconds(write_at_once)
    time_each, size_each = (server_seconds() - before) / batches, _size(server, "capacity") / batches
    print(f"\nFour replicas wrote {rate:,.0f} batches a second, half of them with a usage.")
    print(f"Each took {show_time(time_each)} of the server's processor time, and {size_each:,.0f} bytes.")


def _size(server: PostgresServer, schema: str, tables: str = "%") -> int:
    chosen = "FROM pg_tables WHERE schemaname = %s AND tablename LIKE %s"
    total = f"SELECT sum(pg_total_relation_size(schemaname || '.' || tablename)) {chosen}"
    return int(server.sql(total, [schema, tables])[0][0])


def main() -> None:
    parts = {each.__name__: each for each in (emit, resume, langgraph, conversations, capacity)}
    chosen, sys.argv[1:] = sys.argv[1:] or list(parts), []
    with scratch() as folder:
        folder.chmod(0o755)  # the server may run as another user
        tempfile.tempdir = str(folder)
        with closing(PostgresServer(fsync="on").start()) as server:
            heading()
            for name in chosen:
                parts[name](server)


if __name__ == "__main__":
    main()
