"""This module holds the `serve` command."""

from __future__ import annotations

import os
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
    otlp: Annotated[
        bool, typer.Option("--otlp", help="Take spans at /v1/traces, from whoever has $EVENTSINK_OTLP_TOKEN.")
    ] = False,
) -> None:
    """Browse, search, watch and audit in the browser, until Ctrl-C.

    The first line of output is the address to open. It holds a secret token.

    \b
    Examples:
      eventsink serve
      eventsink serve --import
      eventsink serve --port 8000 --no-open
    """
    if usage_only and not import_:
        raise InvalidArgumentError("--usage-only says how to import. Pass --import as well.")
    if redact and not (import_ or otlp):
        raise InvalidArgumentError("--redact masks what is imported or received. Pass --import or --otlp as well.")
    otlp_token = os.environ.get("EVENTSINK_OTLP_TOKEN", "").strip() if otlp else ""
    if otlp and not (otlp_token and otlp_token.isascii()):
        raise InvalidArgumentError("--otlp needs a secret in $EVENTSINK_OTLP_TOKEN, in ASCII, for exporters to send.")
    if otlp and port is None:
        port = DEFAULT_PORT  # exporters would not find any other
    store = open_store(context)
    store.internals.backend.changes(keys=["-"])  # a store that cannot be reached ends the command, as it does any other
    server = _listen(store, host, port, allow_host or [], otlp_token, redact)
    say(server.address)
    sys.stdout.flush()
    if sys.stderr.isatty():
        complain(f"Showing {store.internals.backend.location} at that address, until Ctrl-C.")
    if otlp:
        complain(f"Taking spans at {server.origin}/v1/traces")
    if otlp and usage_only:
        complain("--usage-only applies to imports. Spans are stored with their text.")
    if not server.is_loopback:
        complain(_WARNING)
    if not no_open:
        launch = f"{server.origin}/?token={server.access.launch_token}"
        threading.Thread(target=webbrowser.open, args=[launch], daemon=True).start()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if import_:
            stack.enter_context(importing(context.obj, server.site.show_import, usage_only=usage_only, redact=redact))
        server.run()


def _listen(
    store: EventStore, host: str, port: int | None, allowed_hosts: list[str], otlp_token: str, redact: bool
) -> WebServer:
    if port is None:
        with suppress(EventSinkError):
            return WebServer(store, host, DEFAULT_PORT, allowed_hosts)
    return WebServer(store, host, port or 0, allowed_hosts, otlp_token, redact=redact)
