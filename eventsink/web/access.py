"""This module decides who may read the store through the web app, and sets the headers that protect each answer."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
_OPEN_PATH = "/static/"  # it has only eventsink's own styles and scripts, which a refusal needs too

Refuse = Callable[[int, str, str], Response]  # takes a status, a heading and a sentence


class WebAccess:
    """This holds a server's tokens, and the names under which it may be asked for.

    Attributes:
        token: The secret in the printed address, which then becomes a cookie.
        launch_token: A secret that works once, for the browser's command line, which other users can read.
    """

    def __init__(self, port: int, hosts: Collection[str] = ()) -> None:
        self.token = secrets.token_urlsafe(32)
        self.launch_token: str | None = secrets.token_urlsafe(32)
        self.cookie = f"eventsink-{port}"  # a browser shares cookies between ports
        self._hosts = {"localhost", *(host.lower() for host in hosts)}

    def allows_host(self, header: str) -> bool:
        """Return whether a Host header is one of ours. Another site can point a name here, but not an IP address."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def redeem(self, token: str) -> bool:
        """Return whether a token from an address is good. The launch token is then used up."""
        if self.launch_token and is_secret(token, self.launch_token):
            self.launch_token = None
            return True
        return is_secret(token, self.token)

    def has_cookie(self, connection: HTTPConnection) -> bool:
        return is_secret(connection.cookies.get(self.cookie, ""), self.token)


class AccessGuard:
    """This middleware lets a request through only if its host, its origin and its token are right."""

    def __init__(self, app: ASGIApp, access: WebAccess, refuse: Refuse) -> None:
        self._app, self._access, self._refuse = app, access, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._answer_instead(HTTPConnection(scope))
        if answer and scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await (answer or self._app)(scope, receive, send_protected)

    def _answer_instead(self, connection: HTTPConnection) -> Response | None:
        """Return a refusal, or the redirect that turns a token into a cookie, or None to let the request through."""
        access = self._access
        if not access.allows_host(connection.headers.get("host", "")):
            return self._refuse(400, "Unknown host", "To use this name, start the server with --allow-host NAME.")
        if _is_from_another_site(connection):
            return self._refuse(403, "Not from here", "Another site's page may not ask this server for anything.")
        if (token := connection.query_params.get("token")) is not None and (
            access.redeem(token) or access.has_cookie(connection)
        ):
            address = connection.url.remove_query_params("token")
            path = "/" + connection.scope["raw_path"].decode("latin-1").lstrip("/\\")  # never another host
            answer = RedirectResponse(path + (address.query and f"?{address.query}"), 303)
            answer.set_cookie(access.cookie, access.token, httponly=True, secure=address.is_secure)
            return answer
        if access.has_cookie(connection) or connection.scope["path"].startswith(_OPEN_PATH):
            return None
        return self._refuse(
            401, "A token is needed", "Open the address that `eventsink serve` printed. It is new each time it starts."
        )


def _is_from_another_site(connection: HTTPConnection) -> bool:
    """Return whether another page made the request, other than by a link. One on another port gets our cookie too."""
    headers = connection.headers
    if origin := headers.get("origin"):
        return origin.partition("://")[2] != headers["host"]
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and (
        headers.get("sec-fetch-dest") != "document"
    )


def is_secret(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())
