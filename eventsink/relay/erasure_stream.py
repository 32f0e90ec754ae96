"""Erasures and their confirmations have a stream of their own, which outlasts the records' limits.

An older collector never sees it. `docs/fleets.md` describes its subjects.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError
from pydantic import BaseModel, ValidationError

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, StorageUnavailableError
from eventsink.relay.connection import Connector, MessageId, NotPermittedError, OpenStream
from eventsink.relay.erasure import Erasure
from eventsink.relay.wire import subject_of
from eventsink.session.many import SkippedSession
from eventsink.storage.ids import session_key
from eventsink.store import EventStore

Model = TypeVar("Model", bound=BaseModel)

_RETRY_SECONDS = 60.0
_STORE_NAME = "name-in-fleet"


class Confirmation(BaseModel):
    """This says that a shipper or a collector, the `member`, has carried out at `place` every erasure up to `seq`."""

    member: str
    place: str
    seq: int


def place_of(store: EventStore) -> str:
    """Return a name that no other store in the fleet has. That of a database is the same from every host."""
    backend = store.internals.backend
    if backend.folder:
        return f"{socket.gethostname()}:{backend.location}"
    if backend.documents.version(_STORE_NAME) is None:  # two hosts may each have a database at localhost
        backend.documents.write(_STORE_NAME, f"{backend.location} #{secrets.token_hex(4)}".encode())
    return (backend.documents.read(_STORE_NAME) or b"").decode()


class ErasureStream:
    """This reads and writes the erasures and confirmations that belong to one stream of records."""

    def __init__(self, records: OpenStream) -> None:
        self._js, self._replicas = records.js, records.info.config.num_replicas
        self._name = f"{records.name}-erasures"

    async def create(self) -> None:
        """Create the stream, unless it exists. It keeps each subject's last message, and so each member's."""
        try:
            await self._js.stream_info(self._name)
        except NotFoundError:
            subjects = [f"{self._name}.>"]
            await self._js.add_stream(
                name=self._name, subjects=subjects, max_msgs_per_subject=1, num_replicas=self._replicas
            )

    async def publish(self, erasure: Erasure) -> None:
        subject = f"{subject_of('erase', session_key(erasure.session_id))}.{os.urandom(8).hex()}"
        await self._publish(subject, erasure)

    async def confirm(self, confirmation: Confirmation) -> None:
        await self._publish(f"confirm.{confirmation.member}", confirmation)

    def erasures(self, key: str = "*", after: int = 0) -> AsyncIterator[tuple[MessageId, Erasure]]:
        return self._read(f"{subject_of('erase', key)}.*", Erasure, after)

    async def erased_logs(self, key: str) -> set[str]:
        return {log_id async for _, erasure in self.erasures(key) for log_id in erasure.logs}

    async def last_erasure(self) -> int:
        """Return the newest erasure's number, or 0."""
        return max([message_id.seq async for message_id, _ in self.erasures()], default=0)

    async def confirmations(self) -> list[Confirmation]:
        return [each async for _, each in self._read("confirm.*", Confirmation, 0)]

    async def holds(self, message_id: MessageId) -> bool:
        found = await anext(self.erasures(after=message_id.seq - 1), None)
        return found is not None and found[0] == message_id

    async def _publish(self, subject: str, content: BaseModel) -> None:
        await self._js.publish(f"{self._name}.{subject}", content.model_dump_json().encode(), stream=self._name)

    async def _read(self, pattern: str, model: type[Model], seq: int) -> AsyncIterator[tuple[MessageId, Model]]:
        with suppress(NotFoundError):
            while True:
                message = await self._js.get_msg(self._name, seq + 1, f"{self._name}.{pattern}", next=True)
                seq, data = message.seq or seq + 1, message.data or b""
                try:
                    yield MessageId.of(seq, message.subject or "", data), model.model_validate_json(data)
                except ValidationError:
                    warn("a malformed message is ignored", stream=self._name, seq=seq)


class ErasureFollower:
    """A follower carries out new erasures in a shipper's or a collector's store, and confirms them.

    It serves one connection. `failures` has the sessions that it could not erase, which it tries again each minute.
    """

    def __init__(self, stream: OpenStream, connector: Connector, store: EventStore, member: str) -> None:
        self._stream, self._erasures, self._on_disk = stream, ErasureStream(stream), connector.on_disk
        self._store, self._member, self._documents = store, member, store.internals.backend.documents
        self._job = member.partition("-")[0]
        self._name = f"relay/erased-{self._job}-{connector.stream_id}.json"
        self._done = MessageId()  # every erasure up to this one has been carried out
        self._read_to, self._restart_at, self._is_refused = 0, 0.0, False
        self._confirmed: int | None = None
        self.failures: list[SkippedSession] = []

    async def catch_up(self) -> list[Erasure]:
        """Carry out the new erasures, and return them. If the server refuses their stream, say so once and go on."""
        applied: list[Erasure] = []
        try:
            if not self._is_refused:
                await self._stream.if_permitted(self._apply_new(applied))
        except ServiceUnavailableError:
            raise
        except (NotPermittedError, APIError) as error:
            warn("`rm --everywhere` cannot reach this store", error=str(error))
            self._is_refused = True
        return applied

    async def _apply_new(self, applied: list[Erasure]) -> None:
        if time.monotonic() >= self._restart_at:
            await self._restart()
        before = self._done
        async for message_id, erasure in self._erasures.erasures(after=self._read_to):
            try:
                await self._on_disk(partial(erasure.apply, self._store, receives=self._job == "collect"))
                applied.append(erasure)
            except StorageUnavailableError:
                raise
            except EventSinkError as error:
                warn("a session could not be erased", session_id=erasure.session_id, error=str(error))
                self.failures.append(SkippedSession(erasure.session_id, f"It could not be erased. {error}"))
            self._read_to, self._done = message_id.seq, self._done if self.failures else message_id
        if self._done != before:
            await self._on_disk(self._documents.write, self._name, json.dumps(self._done).encode())
        if self._confirmed != self._done.seq:
            place = await self._on_disk(place_of, self._store)
            await self._erasures.confirm(Confirmation(member=self._member, place=place, seq=self._done.seq))
            self._confirmed = self._done.seq

    async def _restart(self) -> None:
        """Go back to the stored position, or to the start if the server has lost that erasure."""
        await self._erasures.create()
        saved = await self._on_disk(self._documents.read, self._name)
        with suppress(ValueError, TypeError):
            seq, digest = json.loads(saved or b"")
            self._done = MessageId(int(seq), str(digest))
        if self._done.seq and not await self._erasures.holds(self._done):
            self._done = MessageId()
        self._read_to, self.failures, self._restart_at = self._done.seq, [], time.monotonic() + _RETRY_SECONDS
