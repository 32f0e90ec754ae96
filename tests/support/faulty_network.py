"""A loopback relay in front of a test's own server, which can lose a connection or go silent."""

import socket
import threading
from contextlib import suppress


class FaultyNetwork:
    """Set `lose` to (text, "request" or "answer") to cut the next connection that carries the text, at that point."""

    def __init__(self, server):
        self._server, self._listener = server, socket.create_server(("127.0.0.1", 0))
        self.port, self.lose, self.losses = self._listener.getsockname()[1], None, 0
        self.is_down = self.goes_down = False
        self.flowing, self._sockets = threading.Event(), []
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def through(self, url):
        return url.replace(f":{self._server.port}/", f":{self.port}/") + "&sslmode=disable"

    def go_down(self):
        self.is_down = True
        _shut(*self._sockets)

    def close(self):
        self.flowing.set()
        _shut(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.is_down:
                    client.close()
                    continue
                server, doomed = socket.create_connection(("127.0.0.1", self._server.port)), threading.Event()
                self._sockets += client, server
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(*ends, doomed), daemon=True).start()

    def _pass_on(self, source, target, is_request, doomed):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                if is_request and (lose := self.lose) and lose[0] in data:
                    self.lose, self.losses = None, self.losses + 1
                    doomed.set()
                    if lose[1] == "request":
                        break
                elif doomed.is_set() and not is_request:
                    if data[-6:-1] == b"Z\0\0\0\5":  # "ready for a query" comes after the commit
                        break
                    continue
                target.sendall(data)
        if doomed.is_set() and self.goes_down:
            self.go_down()
        _shut(source, target)


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
