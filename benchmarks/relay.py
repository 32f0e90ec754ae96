"""This times `ship` and then `collect`, beside bare nats-py with the same records. It needs `nats-server` on the PATH.

The peer sends one record in each message, and stores nothing. The last row gives it messages as large as eventsink's.
"""

from __future__ import annotations

import asyncio
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import nats
from common import heading, make_messages, race, row, scratch, seconds
from importing import Command

from eventsink import EventStore, Message, SessionPersistenceSink, relay
from eventsink.relay.connection import MAX_FRAGMENT_BYTES
from eventsink.relay.segments import split
from eventsink.relay.wire import Fragment, subject_of
from eventsink.session.many import chosen_sessions
from eventsink.storage.tracker import PassThrough, Tracker

_numbers = count()


@contextmanager
def broker(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["nats-server", "-js", "-sd", folder / "broker", "-a", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"Server is ready" in line)
        try:
            yield f"nats://127.0.0.1:{port}"
        finally:
            process.kill()


def fill(root: Path, sessions: int, each: int) -> list[bytes]:
    """Write the sessions, and return their logs."""
    messages = make_messages(each)
    with SessionPersistenceSink(EventStore(root), strict=True) as sink:
        for number in range(sessions):
            for message in messages:
                sink.bus.emit(f"s{number}", Message(**message))
    return [path.read_bytes() for path in root.glob("sessions/*/events.jsonl")]


async def ours(url: str, root: Path, records: int) -> None:
    stream = f"run{next(_numbers)}"
    await relay.ship(EventStore(root), url, stream=stream)
    assert (await relay.collect(EventStore(root.with_name(stream)), url, stream=stream)).records == records


async def bare(url: str, payloads: list[bytes]) -> None:
    stream, batch = f"run{next(_numbers)}", max(min(500, (4 << 20) // len(payloads[1])), 1)
    async with await nats.connect(url) as client:
        js = client.jetstream(timeout=60)
        await js.add_stream(name=stream, subjects=[f"{stream}.>"])
        for start in range(0, len(payloads), batch):
            await asyncio.gather(
                *[await js.publish_async(f"{stream}.s", each) for each in payloads[start : start + batch]]
            )
        subscription, left = await js.pull_subscribe(f"{stream}.>", "reader"), len(payloads)
        while left:
            for message in await subscription.fetch(min(left, batch), timeout=60):
                await message.ack()
                left -= 1
        await client.flush()


def compare(sessions: int, each: int, *, packed: bool = False) -> None:
    with scratch() as folder, broker(folder) as url:
        logs = fill(folder / "host", sessions, each)
        payloads = lines = [line for log in logs for line in log.splitlines(keepends=True)]
        if packed:
            payloads = [
                log[at : at + MAX_FRAGMENT_BYTES] for log in logs for at in range(0, len(log), MAX_FRAGMENT_BYTES)
            ]
        works = partial(ours, url, folder / "host", len(lines)), partial(bare, url, payloads)
        times = race(*(partial(lambda work: asyncio.run(work()), work) for work in works), rounds=3)
    work = f"{len(lines):,} records in {sessions:,} sessions: {len(lines) / times[0]:,.0f} a second"
    row(work, times[0], f"`nats-py`, {'256 KiB' if packed else 'a record'} a message", times[1], 2)


def trickle(sessions: int, each: int) -> str:
    """Time `collect` on a fleet's traffic, where each message holds one record and the sessions take turns."""

    async def publish(url: str, root: Path) -> None:
        fragments = []
        for session in chosen_sessions(EventStore(root).internals.backend):
            with session.read() as log:
                for segment in split(log, Tracker(PassThrough()), log.size, max_bytes=1):
                    offset = segment.start.offset
                    fragments.append(Fragment(segment, offset, log.data.read(offset, segment.size)))
        async with await nats.connect(url) as client:
            await client.jetstream().add_stream(name="eventsink", subjects=["eventsink.>"])
            for fragment in sorted(fragments, key=lambda fragment: fragment.segment.end.seq):
                await client.jetstream().publish(
                    subject_of("eventsink", fragment.segment.key), fragment.data, headers=fragment.headers
                )

    with scratch() as folder, broker(folder) as url:
        fill(folder / "host", sessions, each)
        asyncio.run(publish(url, folder / "host"))
        took = seconds(lambda: asyncio.run(relay.collect(EventStore(folder / "central"), url)))
    return f"`collect` takes in {sessions * each / took:,.0f} one-record messages a second of {sessions:,} sessions."


def memory(each: int) -> str:
    with scratch() as folder, broker(folder) as url:
        subprocess.run([sys.executable, __file__, folder / "host", str(each)], check=True)  # a child inherits our peak
        commands = [
            Command(sys.executable, "-m", "eventsink", "--root", folder / root, verb, "--server", url)
            for root, verb in (("host", "ship"), ("central", "collect"))
        ]
        for command in commands:
            command()
    return f"{4 * each:,} records: `ship` {commands[0].peak:.0f} MB, `collect` {commands[1].peak:.0f} MB"


if __name__ == "__main__":
    if len(sys.argv) == 3:
        fill(Path(sys.argv[1]), 4, int(sys.argv[2]))
    elif not shutil.which("nats-server"):
        sys.exit(__doc__)
    else:
        peaks = [memory(each) for each in (10_000, 100_000)]
        heading()
        compare(50, 1000)
        compare(1000, 20)
        compare(50, 1000, packed=True)
        print(f"\nPeak memory for {'; for '.join(peaks)}.")
        print(trickle(1000, 40))
