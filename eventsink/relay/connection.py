"""Reaching the stream, again and again if need be. No message here holds a credential."""

from __future__ import annotations

import asyncio
import random
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import nats.errors
from blake3 import blake3
from nats.js import JetStreamContext
from nats.js.api import StorageType, StreamInfo
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError, ServiceUnavailableError

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.relay.client import Client
from eventsink.relay.wire import HEADER_BYTES
from eventsink.storage.backend import Backend

T = TypeVar("T")
Servers = str | Sequence[str]

DEFAULT_STREAM = "eventsink"
PIECE_BYTES = 256 * 1024
_TIMEOUT_SECONDS = 15.0
_NOT_ALLOWED = re.compile("authoriz|authentication (?!timeout)|permissions|certificate", re.IGNORECASE)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# A lost connection ends the attempt, so that each new one first checks what the server still holds.
_CLIENT_OPTIONS = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}


class RelayError(EventSinkError):
    """The server refused something, or the relay cannot run here."""


class ServerUnreachableError(RelayError):
    """The server did not answer, or cannot store more just now. Trying again may help."""


class Mark(NamedTuple):
    """A message in the stream. A server that has lost its newest writes gives their numbers to other messages."""

    seq: int = 0
    digest: str = ""

    @classmethod
    def of(cls, seq: int, subject: str, data: bytes) -> Self:
        return cls(seq, blake3(subject.encode(errors="replace")).update(data).hexdigest(16))


@dataclass(frozen=True)
class Stream:
    """An open connection, and the stream as it was found."""

    name: str
    client: Client
    js: JetStreamContext
    info: StreamInfo

    @property
    def piece_bytes(self) -> int:
        limits = [self.client.max_payload, self.info.config.max_msg_size or -1]
        return max(min(PIECE_BYTES, *(limit - HEADER_BYTES for limit in limits if limit > 0)), 1)

    async def has_lost(self, mark: Mark) -> bool:
        """A message that has expired or was purged is not lost: it was there for its time."""
        if mark.seq == 0 or mark.seq > self.info.state.last_seq:
            return mark.seq > 0
        try:
            message = await self.js.get_msg(self.name, mark.seq)
        except NotFoundError:
            return False
        return mark != Mark.of(mark.seq, message.subject or "", message.data or b"")

    async def was_replaced(self) -> bool:
        """Whether it has been deleted since it was found."""
        try:
            return (await self.js.stream_info(self.name)).created != self.info.created
        except NotFoundError:
            return True


class Link:
    """The way to one stream, and one thread for the disk work that goes with it."""

    def __init__(self, servers: Servers, stream: str, options: Mapping[str, Any]) -> None:
        if not re.fullmatch(r"[\w-]{1,64}", stream, re.ASCII):
            raise InvalidArgumentError(f"A stream's name is 1 to 64 letters, digits, _ and -, not {stream!r}.")
        if taken := {"servers", "error_cb", "closed_cb", "allow_reconnect"}.intersection(options):
            raise InvalidArgumentError(f"The relay sets {min(taken)} itself. It logs to the `eventsink` logger.")
        self._servers = [each.strip() for each in (servers.split(",") if isinstance(servers, str) else servers)]
        self._stream, self._options = stream, options
        self.address = ", ".join(sorted(map(_address, self._servers or [""])))
        self.key = f"{stream}-{blake3(self.address.encode()).hexdigest(6)}"
        self._disk = ThreadPoolExecutor(1, "eventsink-relay")

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """In order, so that work which an earlier connection began has ended first."""
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    async def finish(self, cleanup: Callable[[], object] = lambda: None) -> None:
        """Waits for the disk work that is under way, then for `cleanup`."""
        last = self._disk.submit(cleanup)
        self._disk.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(last))

    async def run(self, work: Callable[[Stream], Awaitable[None]], *, retry: bool) -> None:
        pause, clock = _FIRST_PAUSE, asyncio.get_running_loop().time
        while True:
            began = clock()
            try:
                return await self._attempt(work)
            except ServerUnreachableError as error:
                if not retry:
                    raise
                pause = _FIRST_PAUSE if clock() - began > 2 * _LONGEST_PAUSE else pause
                warn("trying again", seconds=pause, error=str(error))
                await asyncio.sleep(pause * random.uniform(0.5, 1))  # a fleet must not come back all at once
                pause = min(pause * 2, _LONGEST_PAUSE)

    async def _attempt(self, work: Callable[[Stream], Awaitable[None]]) -> None:
        client, ended = Client(), asyncio.get_running_loop().create_future()
        heard: list[Exception] = []

        async def on_error(error: Exception) -> None:
            heard[:] = [error]
            if "permissions violation" in str(error).lower():  # else the request would only time out
                await on_closed()

        async def on_closed() -> None:
            if not ended.done():
                ended.set_result(None)

        async def connected() -> None:
            await client.connect(
                self._servers, **{**_CLIENT_OPTIONS, **self._options}, error_cb=on_error, closed_cb=on_closed
            )
            await work(await self._open(client))

        task = asyncio.ensure_future(connected())
        try:
            await asyncio.wait([task, ended], return_when=asyncio.FIRST_COMPLETED)
            if not task.done() or task.cancelled():
                raise (heard or [client.last_error or nats.errors.ConnectionClosedError()])[0]
            task.result()
        except EventSinkError:
            raise
        except (nats.errors.Error, OSError) as error:
            is_vague = heard and isinstance(error, nats.errors.NoServersError)
            raise self._explain(heard[0] if is_vague else error) from None
        finally:
            while task.cancel():  # the client swallows a cancellation that comes while it flushes
                await asyncio.wait([task], timeout=0.1)
            await asyncio.gather(task, return_exceptions=True)
            with suppress(Exception):
                await asyncio.wait_for(client.close(), 2)

    async def _open(self, client: Client) -> Stream:
        js, name = client.jetstream(timeout=_TIMEOUT_SECONDS), self._stream
        try:
            info = await js.stream_info(name)
        except NotFoundError:
            info = await js.add_stream(name=name, subjects=[f"{name}.>"], storage=StorageType.FILE)
        if not {f"{name}.>", f"{name}.*"}.intersection(info.config.subjects or ()):
            raise RelayError(f"The stream {name} exists for other subjects than {name}.>. Name another stream.")
        return Stream(name, client, js, info)

    def _explain(self, error: Exception) -> RelayError:
        cause = str(error).removeprefix("nats: ") or type(error).__name__
        if isinstance(error, APIError):
            cause = error.description or "JetStream does not answer; it needs nats-server -js"
        if isinstance(error, FileNotFoundError | PermissionError) and error.filename:
            return RelayError(f"Cannot read {error.filename}: {error.strerror}.")
        is_passing = isinstance(error, ServiceUnavailableError | NoStreamResponseError | NotFoundError)
        if _NOT_ALLOWED.search(cause):
            return RelayError(f"The NATS server at {self.address} cannot be used with these credentials: {cause}.")
        if isinstance(error, APIError) and not is_passing:
            return RelayError(f"The NATS server at {self.address} refused: {cause}.")
        if isinstance(error, APIError) and error.description:
            return ServerUnreachableError(f"JetStream at {self.address} says: {cause}. Nothing is lost; try again.")
        return ServerUnreachableError(f"Cannot reach JetStream at {self.address}: {cause}. Nothing is lost; try again.")


@contextmanager
def alone(backend: Backend, job: str) -> Iterator[None]:
    with closing(backend.job_lock(job)) as lock:
        if not lock.take():
            raise RelayError(
                f"Another `eventsink {job.partition('-')[0]}` is running on {backend.location}. One is enough."
            )
        yield


def _address(server: str) -> str:
    """Host and port. The URL may hold a password, so a bad one is not quoted."""
    with suppress(ValueError):
        url = urlsplit(server if "://" in server else f"nats://{server}")
        is_plain = "@" not in url.path + url.query + url.fragment
        if url.hostname and is_plain and url.scheme in ("nats", "tls", "ws", "wss"):
            return f"{url.hostname}:{url.port or 4222}"
    raise InvalidArgumentError("A server is a URL such as nats://host:4222 or tls://user:password@host:4222.")
