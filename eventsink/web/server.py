"""This module listens on a port and runs the web app there."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from anyio.to_thread import current_default_thread_limiter

from eventsink.errors import EventSinkError
from eventsink.store import EventStore
from eventsink.web.access import WebAccess
from eventsink.web.app import new_app
from eventsink.web.site import Site

_PAGES_AT_ONCE = 8  # each is drawn in memory, and Python draws only one at a time anyway
_STALLED_SECONDS = 30
_MAX_CONNECTIONS = 500


class WebServer:
    """A web server takes its port at once, so that its address works as soon as it is printed. Port 0 is any.

    With an `otlp_token`, it also takes spans from whoever has that, and masks their secrets if it is to `redact`.
    """

    def __init__(
        self,
        store: EventStore,
        host: str,
        port: int,
        allowed_hosts: Collection[str] = (),
        otlp_token: str = "",
        *,
        redact: bool = False,
    ) -> None:
        self._socket = _listen(host, port)
        bound, port = self._socket.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(bound).is_loopback
        shown = "127.0.0.1" if bound == "0.0.0.0" else "::1" if bound == "::" else bound
        self.origin = f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
        self.site, self.access = Site(store), WebAccess(port, [host, *allowed_hosts])
        app = new_app(self.site, self.access)
        self._filing: AbstractContextManager[None] = nullcontext()
        if otlp_token:  # this needs an extra
            from eventsink.web.otlp.endpoint import OtlpEndpoint
            from eventsink.web.otlp.filing import TraceFiler

            filer = TraceFiler(store, redact=redact)
            app, self._filing = OtlpEndpoint(app, filer, otlp_token), filer.running()
        config = uvicorn.Config(
            app,
            ws="websockets-sansio",
            ws_max_size=1024,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # an address can hold the token, or a search
            server_header=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)

    @property
    def address(self) -> str:
        return f"{self.origin}/?token={self.access.token}"

    def run(self) -> None:
        """Serve until `stop` is called, or on the main thread until a signal comes."""
        with self._socket, self.site.feed.running(), self._filing:
            self.site.warm_up()
            asyncio.run(self._serve())

    def stop(self) -> None:
        self._server.should_exit = True

    async def _serve(self) -> None:
        current_default_thread_limiter().total_tokens = _PAGES_AT_ONCE
        await self._server.serve([self._socket])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise EventSinkError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from None
    # Each connection inherits these. One whose client has gone, or has stopped reading, is closed with its buffer.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_SECONDS * 1000)
    return listener
