"""nats-py's client, made to pass on any message that a stream can hold, so that a stray one can be set aside."""

from __future__ import annotations

import nats.aio.client
from nats.aio.msg import Msg
from nats.js.api import Header


class Client(nats.aio.client.Client):
    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (ValueError, IndexError):  # it would end the client's read loop
            return None

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        if headers and reply.startswith(b"$JS.ACK."):
            headers.pop(Header.STATUS, None)  # a fetch would take it for the server's own word
        text = subject.decode(errors="replace").encode()
        return super()._build_message(sid, text, reply, data, headers)  # type: ignore[no-any-return]
