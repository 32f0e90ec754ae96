"""This module adapts the client of nats-py."""

from __future__ import annotations

import asyncio

import nats.aio.client
from nats.aio.msg import Msg
from nats.js.api import Header


class TolerantClient(nats.aio.client.Client):
    """This client delivers any message that a stream can hold, however odd, so that a stray one can be set aside."""

    denial: asyncio.Future[Exception] | None = None  # while this waits, it takes the next permissions violation

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (ValueError, IndexError):  # raising would end the client's read loop
            return None

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        if headers and reply.startswith(b"$JS.ACK."):
            headers.pop(Header.STATUS, None)  # a fetch would mistake it for a status from the server
        text = subject.decode(errors="replace").encode()
        return super()._build_message(sid, text, reply, data, headers)  # type: ignore[no-any-return]
