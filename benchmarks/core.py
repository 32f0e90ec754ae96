"""Writing and reading one session, beside SQLite, a bare file, OpenAI's SQLiteSession and eventsourcing."""

from __future__ import annotations

import asyncio
import json
import os
import sqlite3
import statistics
import uuid
from contextlib import closing
from functools import partial
from pathlib import Path

from agents import SQLiteSession
from common import Message as Plain
from common import heading, make_messages, race, row, scratch, seconds
from eventsourcing.application import Application
from eventsourcing.domain import DomainEvent

from eventsink import EventStore, Message, SessionPersistenceSink, SessionWriter, ToolCall, ToolResult, Usage


class Stored(DomainEvent):
    message: Plain


def fill(root: Path, messages: list[Plain]) -> None:
    with SessionPersistenceSink(EventStore(root), strict=True) as sink:
        for message in messages:
            sink.bus.emit("s", Message(**message))


def written(folder: Path) -> None:
    """Whole runs are timed, so both sides' periodic syncs count."""
    messages = make_messages(5000)
    with (
        closing(sqlite3.connect(folder / "raw.db", isolation_level=None)) as db,
        SessionPersistenceSink(EventStore(folder / "written"), strict=True) as sink,
    ):
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE log (body TEXT)")

        def emit() -> None:
            for message in messages:
                sink.bus.emit("s", Message(**message))

        def insert() -> None:
            for message in messages:
                db.execute("INSERT INTO log VALUES (?)", [json.dumps(message)])

        ours, theirs = (total / len(messages) for total in race(emit, insert, rounds=15))
    row('`emit`, `"written"`', ours, "SQLite WAL, `synchronous=NORMAL`", theirs, 1.5)


def synced(folder: Path) -> None:
    messages = make_messages(200)
    lines = [json.dumps(message).encode() + b"\n" for message in messages]
    with (
        (folder / "bare.jsonl").open("ab", buffering=0) as bare,
        closing(SQLiteSession("s", folder / "openai.db")) as session,
        SessionPersistenceSink(EventStore(folder / "synced"), durability="synced", strict=True) as sink,
        asyncio.Runner() as loop,
    ):

        def emit() -> None:
            for message in messages:
                sink.bus.emit("s", Message(**message))

        def write() -> None:
            for line in lines:
                bare.write(line)
                getattr(os, "fdatasync", os.fsync)(bare.fileno())

        async def add() -> None:
            for message in messages:
                await session.add_items([message])

        ours, floor, openai = (total / len(messages) for total in race(emit, write, lambda: loop.run(add()), rounds=41))
    row('`emit`, `"synced"`', ours, "bare `write` and `fdatasync`", floor, 1.4)
    row('`emit`, `"synced"`', ours, "OpenAI `SQLiteSession`", openai, 1)


def load(folder: Path) -> None:
    messages, stream = make_messages(5000), uuid.uuid4()
    env = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(folder / "events.db")}
    fill(folder / "load", messages)
    with closing(Application(env=env)) as app:
        app.save(*(Stored(stream, n, Stored.create_timestamp(), message) for n, message in enumerate(messages, 1)))
    expected = [message["content"] for message in messages]

    def ours() -> None:
        assert [event.content for event in EventStore(folder / "load").session("s").context()] == expected

    def theirs() -> None:
        with closing(Application(env=env)) as app:
            assert [event.message["content"] for event in app.events.get(stream)] == expected

    mine, peer = race(ours, theirs, rounds=15)
    row("Load 5,000 messages", mine, "`eventsourcing` on SQLite", peer, 0.9)


def growth(folder: Path) -> None:
    long, short = folder / "long", folder / "short"
    fill(long, make_messages(100_000))
    fill(short, make_messages(1000))
    (message,) = make_messages(1)

    def tail(root: Path) -> None:
        assert len(EventStore(root).session("s").events(last=20)) == 20

    def append(root: Path) -> None:
        with SessionWriter.open_existing(root / "sessions" / "s") as writer:
            writer.append(Message(**message))

    for name, work in (("Open and read the last 20", tail), ("Reopen, append and close", append)):
        at_long, at_short = race(lambda work=work: work(long), lambda work=work: work(short), rounds=41)
        row(f"{name}, of 100,000", at_long, "the same, of 1,000", at_short, 2)


def own_uuids(folder: Path) -> None:
    """Each append is by a new writer, and its uuid says nothing about where in the log an earlier copy could be."""
    (message,) = make_messages(1)

    def append(root: Path, messages: list[Plain]) -> None:
        with SessionPersistenceSink(EventStore(root), strict=True) as sink:
            for each in messages:
                sink.bus.emit("s", Message(uuid=str(uuid.uuid4()), **each))

    append(folder / "long", make_messages(100_000))
    append(folder / "short", make_messages(1000))
    times = race(*(partial(append, folder / name, [message]) for name in ("long", "short")), rounds=201)
    row("Append with the caller's UUID4 and release, of 100,000", times[0], "the same, of 1,000", times[1], 1.2)


def rewind(folder: Path) -> None:
    """A turn is five records. Each round adds one, untimed, and then takes it back."""
    (message,) = make_messages(1)

    def add_turns(store: EventStore, count: int) -> None:
        with SessionPersistenceSink(store, strict=True) as sink:
            for _ in range(count):
                call = Message(role="assistant", content=[ToolCall(id="call", name="search")])
                result = ToolResult(tool_call_id="call", content=message["content"])
                usage = Usage(model="gpt-4o", input_tokens=100)
                sink.bus.emit("s", Message(**message), call, usage, result, Message(role="assistant", content="Done."))

    def rewind_last_turn(root: Path) -> float:
        add_turns(store := EventStore(root), 1)
        turn = store.session("s").meta.turn_count - 1
        return seconds(lambda: store.rewind("s", turn=turn))

    add_turns(EventStore(folder / "long"), 40_000)
    add_turns(EventStore(folder / "short"), 400)
    rounds = [[rewind_last_turn(folder / name) for name in ("long", "short")] for _ in range(21)]
    long, short = map(statistics.median, zip(*rounds, strict=True))
    row("Rewind the last turn, of 200,000 records", long, "the same, of 2,000", short, 3)


def verify(folder: Path) -> None:
    fill(folder, make_messages(50_000))
    session = EventStore(folder).session("s")

    def ours() -> None:
        assert session.verify().ok

    def parse() -> None:
        with (session.session_dir / "events.jsonl").open("rb") as lines:
            for line in lines:
                json.loads(line)

    mine, floor = race(ours, parse, rounds=9)
    row("`verify` 50,000 messages", mine, "`json.loads` of each line", floor, 2)


if __name__ == "__main__":
    heading()
    for benchmark in (written, synced, load, growth, own_uuids, rewind, verify):
        with scratch() as path:
            benchmark(path)
