"""This module holds the `serve` command."""

from __future__ import annotations

import sys
import threading
import webbrowser
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from eventsink.cli.common import Redacting, complain, open_store, say
from eventsink.cli.import_process import importing
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.store import EventStore
from eventsink.web.server import WebServer

DEFAULT_PORT = 7464
_WARNING = (
    "Listening beyond this machine, without TLS: anyone on the network can read the token and the sessions as they "
    "pass. Put a reverse proxy in front, or use an SSH tunnel."
)


def serve(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help=f"Default: {DEFAULT_PORT}, or any free port if that is taken."
        ),
    ] = None,
    no_open: Annotated[bool, typer.Option("--no-open", help="Do not open a browser.")] = False,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Listen here. Any but a loopback address lets other machines in.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer under this name too, as for a proxy. Repeatable.")
    ] = None,
    import_: Annotated[
        bool, typer.Option("--import", help="Import the coding agents' sessions, and keep them current.")
    ] = False,
    usage_only: Annotated[bool, typer.Option("--usage-only", help="With --import, leave the text behind.")] = False,
    redact: Redacting = False,
) -> None:
    """Browse, search, watch and audit in the browser, until Ctrl-C.

    The first line of output is the address to open. It holds a secret token.

    \b
    Examples:
      eventsink serve
      eventsink serve --import
      eventsink serve --port 8000 --no-open
    """
    if (usage_only or redact) and not import_:
        raise InvalidArgumentError("--usage-only and --redact say how to import. Pass --import as well.")
    store = open_store(context)
    store.internals.backend.changes(keys=["-"])  # a store that cannot be reached ends the command, as it does any other
    server = _listen(store, host, port, allow_host or [])
    say(server.address)
    sys.stdout.flush()
    if not server.is_loopback:
        complain(_WARNING)
    if not no_open:
        launch = f"{server.origin}/?token={server.access.launch_token}"
        threading.Thread(target=webbrowser.open, args=[launch], daemon=True).start()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if import_:
            stack.enter_context(importing(context.obj, server.site.show_import, usage_only=usage_only, redact=redact))
        server.run()


def _listen(store: EventStore, host: str, port: int | None, allowed_hosts: list[str]) -> WebServer:
    if port is None:
        with suppress(EventSinkError):
            return WebServer(store, host, DEFAULT_PORT, allowed_hosts)
    return WebServer(store, host, port or 0, allowed_hosts)
