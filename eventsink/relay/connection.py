"""This module connects to the stream, and reconnects when asked to. None of its errors quotes a credential."""

from __future__ import annotations

import asyncio
import json
import random
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import nats.errors
from blake3 import blake3
from nats.js import JetStreamContext
from nats.js.api import RetentionPolicy, StorageType, StreamConfig, StreamInfo
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError, ServiceUnavailableError

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, InvalidArgumentError, StorageUnavailableError
from eventsink.relay.client import TolerantClient
from eventsink.relay.wire import HEADER_BYTES
from eventsink.storage.backend import Backend

T = TypeVar("T")
Servers = str | Sequence[str]

DEFAULT_STREAM = "eventsink"
MAX_FRAGMENT_BYTES = 256 * 1024
_TIMEOUT_SECONDS = 15.0
_NOT_ALLOWED = re.compile("authoriz|authentication (?!timeout)|permissions|certificate", re.IGNORECASE)
_FIRST_PAUSE, _MAX_PAUSE = 0.25, 30.0
# A lost connection ends the attempt, so that each new one first checks what the server still holds.
_CLIENT_OPTIONS = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}


class RelayError(EventSinkError):
    """The server refused something, or the relay cannot run here."""


class ServerUnreachableError(RelayError):
    """The server did not answer, or cannot store more just now. Trying again may help."""


class NotPermittedError(RelayError):
    """The credentials do not allow a request."""


class MessageId(NamedTuple):
    """A message id is a message's number in the stream, together with a digest of it.

    The number is not enough, since a server that has lost its newest messages gives their numbers to others.
    """

    seq: int = 0
    digest: str = ""

    @classmethod
    def of(cls, seq: int, subject: str, data: bytes) -> Self:
        return cls(seq, blake3(subject.encode(errors="replace")).update(data).hexdigest(16))


@dataclass(frozen=True)
class OpenStream:
    """An open stream is a live connection, with the stream's `info` from when the connection was made."""

    name: str
    client: TolerantClient
    js: JetStreamContext
    info: StreamInfo

    @property
    def max_fragment_bytes(self) -> int:
        limits = [self.client.max_payload, self.info.config.max_msg_size or -1]
        return max(min(MAX_FRAGMENT_BYTES, *(limit - HEADER_BYTES for limit in limits if limit > 0)), 1)

    async def request(self, api: str) -> Any:
        """Return the JetStream API's whole answer, with the fields that the client does not know."""
        answer = json.loads((await self.client.request(f"$JS.API.{api}", timeout=_TIMEOUT_SECONDS)).data)
        if "error" in answer:
            APIError.from_error(answer["error"])  # this raises
        return answer

    async def if_permitted(self, work: Awaitable[T]) -> T:
        """Await `work`. If the credentials do not allow it, raise `NotPermittedError` and keep the connection."""
        task = asyncio.ensure_future(work)
        self.client.denial = denial = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([task, denial], return_when=asyncio.FIRST_COMPLETED)
            if denial.done():
                raise NotPermittedError(str(denial.result()).removeprefix("nats: "))
            return task.result()
        finally:
            denial.cancel()
            await _stop(task)

    async def has_lost(self, message_id: MessageId) -> bool:
        """Return whether the server has lost this message. One that expired or was purged does not count as lost."""
        if message_id.seq == 0 or message_id.seq > self.info.state.last_seq:
            return message_id.seq > 0
        try:
            message = await self.js.get_msg(self.name, message_id.seq)
        except NotFoundError:
            return False
        return message_id != MessageId.of(message_id.seq, message.subject or "", message.data or b"")

    async def was_replaced(self) -> bool:
        """Return whether the stream has been deleted since the connection was made."""
        try:
            return (await self.js.stream_info(self.name)).created != self.info.created
        except NotFoundError:
            return True


class Connector:
    """A connector runs work against one stream, and has one thread for the disk work that goes with it.

    `stream_id` stands for the stream and its servers in the names of locks and state files.
    """

    def __init__(self, servers: Servers, stream: str, options: Mapping[str, Any]) -> None:
        if not re.fullmatch(r"[\w-]{1,64}", stream, re.ASCII):
            raise InvalidArgumentError(f"A stream's name is 1 to 64 letters, digits, _ and -, not {stream!r}.")
        if taken := {"servers", "error_cb", "closed_cb", "allow_reconnect"}.intersection(options):
            raise InvalidArgumentError(f"The relay sets {min(taken)} itself. It logs to the `eventsink` logger.")
        self._servers = [each.strip() for each in (servers.split(",") if isinstance(servers, str) else servers)]
        self._stream, self._options = stream, options
        self.address = ", ".join(sorted(map(_address, self._servers or [""])))
        _check_websockets(self._servers)
        self.stream_id = f"{stream}-{blake3(self.address.encode()).hexdigest(6)}"
        self._disk = ThreadPoolExecutor(1, "eventsink-relay")
        self._claims = ExitStack()

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work` on the disk thread. Calls run in order, so any that an earlier connection began end first."""
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    async def claim(self, backend: Backend, command: str) -> None:
        """Keep other processes from running `command` with this store and stream, until `finish`."""
        await self.on_disk(self._claims.enter_context, _exclusive_job(backend, f"{command}-{self.stream_id}"))

    async def finish(self, cleanup: Callable[[], object] = lambda: None) -> None:
        """Wait for the disk work that is under way, run `cleanup`, and end the disk thread."""

        def close() -> None:
            with self._claims:
                cleanup()

        last = self._disk.submit(close)
        self._disk.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(last))

    async def run(self, work: Callable[[OpenStream], Awaitable[None]], *, retry: bool) -> None:
        """Connect and run `work`. With `retry`, start it again after each outage, with a growing pause."""
        pause, clock = _FIRST_PAUSE, asyncio.get_running_loop().time
        while True:
            began = clock()
            try:
                return await self._attempt(work)
            except (ServerUnreachableError, StorageUnavailableError) as error:
                if not retry:
                    raise
                pause = _FIRST_PAUSE if clock() - began > 2 * _MAX_PAUSE else pause
                warn("trying again", seconds=pause, error=str(error))
                await asyncio.sleep(pause * random.uniform(0.5, 1))  # a fleet must not come back all at once
                pause = min(pause * 2, _MAX_PAUSE)

    async def _attempt(self, work: Callable[[OpenStream], Awaitable[None]]) -> None:
        """Run `work` on one connection, and stop it as soon as that connection is lost."""
        client, ended = TolerantClient(), asyncio.get_running_loop().create_future()
        last_error: list[Exception] = []

        async def on_error(error: Exception) -> None:
            is_denial = "permissions violation" in str(error).lower()
            if is_denial and client.denial and not client.denial.done():
                client.denial.set_result(error)
                return
            last_error[:] = [error]
            if is_denial:  # else the request would only time out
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
                raise (last_error or [client.last_error or nats.errors.ConnectionClosedError()])[0]
            task.result()
        except EventSinkError:
            raise
        except (nats.errors.Error, OSError) as error:
            is_vague = last_error and isinstance(error, nats.errors.NoServersError)
            raise self._explain(last_error[0] if is_vague else error) from None
        finally:
            await _stop(task)
            with suppress(Exception):
                await asyncio.wait_for(client.close(), 2)

    async def _open(self, client: TolerantClient) -> OpenStream:
        js, name = client.jetstream(timeout=_TIMEOUT_SECONDS), self._stream
        try:
            info = await js.stream_info(name)
        except NotFoundError:
            info = await js.add_stream(name=name, subjects=[f"{name}.>"], storage=StorageType.FILE)
        if fault := _fault_of(info.config):
            raise RelayError(f"The stream {name} {fault}. Change that, or name another stream.")
        return OpenStream(name, client, js, info)

    def _explain(self, error: Exception) -> RelayError:
        """Turn the client's error into ours: a `ServerUnreachableError` if trying again may help."""
        cause = str(error).removeprefix("nats: ") or type(error).__name__
        if isinstance(error, APIError):
            cause = error.description or "JetStream does not answer; it needs nats-server -js"
        if isinstance(error, FileNotFoundError | PermissionError) and error.filename:
            return RelayError(f"Cannot read {error.filename}: {error.strerror}.")
        is_transient = isinstance(error, ServiceUnavailableError | NoStreamResponseError | NotFoundError)
        if _NOT_ALLOWED.search(cause):
            return RelayError(f"The NATS server at {self.address} cannot be used with these credentials: {cause}.")
        if isinstance(error, APIError) and not is_transient:
            return RelayError(f"The NATS server at {self.address} refused: {cause}.")
        if isinstance(error, APIError) and error.description:
            return ServerUnreachableError(f"JetStream at {self.address} says: {cause}. Nothing is lost; try again.")
        return ServerUnreachableError(f"Cannot reach JetStream at {self.address}: {cause}. Nothing is lost; try again.")


@contextmanager
def _exclusive_job(backend: Backend, job: str) -> Iterator[None]:
    """Hold the store's lock for a job during the block. Raises `RelayError` if another process has it."""
    with closing(backend.job_lock(job)) as lock:
        if not lock.take():
            command = job.partition("-")[0]
            raise RelayError(f"Another `eventsink {command}` is running on {backend.location}. One is enough.")
        yield


async def _stop(task: asyncio.Future[Any]) -> None:
    while task.cancel():  # the client swallows a cancellation that comes while it flushes
        await asyncio.wait([task], timeout=0.1)
    await asyncio.gather(task, return_exceptions=True)


def _fault_of(config: StreamConfig) -> str | None:
    """Return what makes a stream unfit for the relay, if anything does."""
    if not {f"{config.name}.>", f"{config.name}.*"}.intersection(config.subjects or ()):
        return f"exists for other subjects than {config.name}.>"
    if (retention := RetentionPolicy(config.retention)) != RetentionPolicy.LIMITS:
        return f"has {retention.value} retention, which drops records that are still needed; it must be limits"
    if config.max_msgs_per_subject > 0 and not config.discard_new_per_subject:
        return "has max_msgs_per_subject, which drops the start of a long session"
    if config.no_ack:
        return "has no_ack, so it never says what it has stored"
    if config.subject_transform:
        return "has a subject_transform, which would file records under other sessions"
    return None


def _check_websockets(servers: Sequence[str]) -> None:
    """Refuse the WebSocket addresses that the client can never use. It would report them as it does an outage."""
    is_websocket = [each.lower().startswith(("ws://", "wss://")) for each in servers]
    if any(is_websocket) and not all(is_websocket):
        raise InvalidArgumentError("ws:// and wss:// servers cannot be mixed with nats:// and tls:// ones.")
    if any(is_websocket) and not find_spec("aiohttp"):
        raise InvalidArgumentError("ws:// and wss:// need `pip install aiohttp`. nats:// and tls:// do not.")


def _address(server: str) -> str:
    """Return a server's host and port. The error for a bad URL does not quote it, since it may hold a password."""
    with suppress(ValueError):
        url = urlsplit(server if "://" in server else f"nats://{server}")
        is_plain = "@" not in url.path + url.query + url.fragment
        if url.hostname and is_plain and url.scheme in ("nats", "tls", "ws", "wss"):
            return f"{url.hostname}:{url.port or 4222}"
    raise InvalidArgumentError("A server is a URL such as nats://host:4222 or tls://user:password@host:4222.")
