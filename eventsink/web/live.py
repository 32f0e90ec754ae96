"""This module tells open pages that the store has changed. A page then asks again for what it shows.

It uses a WebSocket, because a browser keeps only six HTTP connections to one server, and a stream would take one a tab.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from starlette.websockets import WebSocket, WebSocketDisconnect

from eventsink.errors import EventSinkError, InvalidSessionIdError
from eventsink.storage.backend import Backend
from eventsink.storage.ids import session_key
from eventsink.storage.version import Version

_POLL_SECONDS = 0.2


class ChangeFeed:
    """A change feed watches a store on one thread, however many pages are open.

    Attributes:
        count: How many times something has changed. A page carries the count at which it was drawn.
    """

    def __init__(self, backend: Backend) -> None:
        self.count = 0
        self._backend, self._stopped = backend, threading.Event()
        self._notices: dict[str, str] = {}
        self._listeners: dict[Callable[[], object], str | None] = {}

    @property
    def notice(self) -> str:
        """This is what every page says at its top, such as the progress of an import."""
        return " ".join(self._notices.copy().values())

    def set_notice(self, topic: str, text: str | None) -> None:
        if self._notices.get(topic) != text:
            if text is None:
                del self._notices[topic]
            else:
                self._notices[topic] = text
            self._wake(None)

    @contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self._watch, name="eventsink-changes", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    async def serve(self, socket: WebSocket) -> None:
        """Send a message after each change to the `session` in the query, or else to any, since the count `since`."""
        try:
            key = session_key(name) if (name := socket.query_params.get("session")) else None
        except InvalidSessionIdError:
            return await socket.close()
        await socket.accept()
        changed = asyncio.Event()
        listener = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        self._listeners[listener] = key
        if socket.query_params.get("since") != str(self.count):
            changed.set()
        sending = asyncio.create_task(self._send(socket, changed))
        try:
            while (await socket.receive())["type"] != "websocket.disconnect":
                pass
        finally:
            del self._listeners[listener]
            sending.cancel()

    async def _send(self, socket: WebSocket, changed: asyncio.Event) -> None:
        """Changes that come while a slow page is being written to become one message, so nothing piles up."""
        with suppress(WebSocketDisconnect, RuntimeError):
            while await changed.wait():
                changed.clear()
                await socket.send_json({"notice": self.notice})

    def _wake(self, keys: Collection[str] | None) -> None:
        self.count += 1
        for listener, key in self._listeners.copy().items():
            if key is None or keys is None or key in keys:
                with suppress(RuntimeError):  # the server is stopping
                    listener()

    def _watch(self) -> None:
        token: object = None
        versions: dict[str, Version | None] = {}
        may_have_changed, is_due = self._backend.watch(), True
        while not self._stopped.is_set():
            try:
                if may_have_changed() or is_due:
                    changes = self._backend.changes(token)
                    token, changed = changes.token, changes.against(versions)
                    versions.update(changed)
                    if changed:
                        self._wake(changed)
                    is_due = False
                    self.set_notice("store", None)
            except (EventSinkError, OSError) as error:
                is_due = True
                self.set_notice("store", f"{error} Waiting for the store.")
            self._stopped.wait(_POLL_SECONDS)
