"""This module holds the relay's commands. Each imports the relay late, so its help works without the extra."""

from __future__ import annotations

import asyncio
import os
import re
import signal
import ssl
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from eventsink.cli.common import (
    AsJson,
    complain,
    exit_if,
    found_nothing,
    open_store,
    print_json,
    progress,
    resolve,
    say,
)
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.render.text import one_line, plural
from eventsink.retention import RemovalReport

if TYPE_CHECKING:
    from eventsink.index.listing import SessionFilter
    from eventsink.relay import CollectReport
    from eventsink.retention import Removal
    from eventsink.store import EventStore

T = TypeVar("T")

_SEED = "SU[A-Z2-7]{56}"


def _file_option(name: str, variable: str, what: str) -> Any:
    return typer.Option(name, envvar=variable, metavar="FILE", exists=True, dir_okay=False, help=what)


_SERVER = typer.Option(
    envvar="NATS_URL",
    metavar="URL",
    help="One server, or several with commas. $NATS_USER, $NATS_PASSWORD and $NATS_TOKEN are read too.",
)
Server = Annotated[str, _SERVER]
OptionalServer = Annotated[str | None, _SERVER]
StreamName = Annotated[str, typer.Option("--stream", metavar="NAME", help="Its subjects begin with this name.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep going, through outages too, until stopped.")]
Creds = Annotated[Path | None, _file_option("--creds", "NATS_CREDS", "A user's credentials file.")]
Nkey = Annotated[Path | None, _file_option("--nkey", "NATS_NKEY", "An NKey seed.")]
TlsCa = Annotated[Path | None, _file_option("--tls-ca", "NATS_CA", "Who signed the server's certificate.")]
TlsCert = Annotated[Path | None, _file_option("--tls-cert", "NATS_CERT", "This client's certificate.")]
TlsKey = Annotated[Path | None, _file_option("--tls-key", "NATS_KEY", "Its private key.")]


def ship(
    context: typer.Context,
    server: Server,
    sessions: Annotated[list[str] | None, typer.Argument(metavar="[SESSION]...", help="Default: all.")] = None,
    follow: Follow = False,
    from_seq: Annotated[
        int | None, typer.Option("--from", min=1, metavar="SEQ", help="Send again from this record; 1 for all.")
    ] = None,
    stream: StreamName = "eventsink",
    creds: Creds = None,
    nkey: Nkey = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    as_json: AsJson = False,
) -> None:
    """Publish the records that the server has not yet acknowledged.

    \b
    Example:
      eventsink ship --server nats://broker:4222 --follow
    """
    from eventsink import relay

    store, options = open_store(context), _client_options(creds, nkey, tls_ca, tls_cert, tls_key)
    chosen = [resolve(store, name) for name in sessions] if sessions else None
    with progress("Shipping") as bar:
        options |= {"stream": stream, "follow": follow, "progress": None if follow else bar}
        report = _run(relay.ship(store, server, sessions=chosen, from_seq=from_seq, **options), follow)
    if as_json:
        print_json(report.to_json())
    else:
        say(f"Shipped {plural(report.records, 'record')} of {plural(len(report.sessions), 'session')}.")
    found_nothing(store)
    exit_if(not report.ok)


def collect(
    context: typer.Context,
    server: Server,
    follow: Follow = False,
    stream: StreamName = "eventsink",
    creds: Creds = None,
    nkey: Nkey = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    as_json: AsJson = False,
) -> None:
    """Append what other hosts have shipped to this root.

    \b
    Example:
      eventsink collect --server nats://broker:4222 --follow
    """
    from eventsink import relay

    options = _client_options(creds, nkey, tls_ca, tls_cert, tls_key)
    with progress("Collecting") as bar:
        work = relay.collect(open_store(context), server, stream=stream, follow=follow, progress=bar, **options)
        report = _run(work, follow)
    _print(report, "Collected", as_json)


def pull(
    context: typer.Context,
    session: Annotated[str, typer.Argument(metavar="SESSION", help="Its whole id.")],
    server: Server,
    stream: StreamName = "eventsink",
    creds: Creds = None,
    nkey: Nkey = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    as_json: AsJson = False,
) -> None:
    """Fetch one session from the stream, to resume it on this host.

    \b
    Example:
      eventsink pull telegram:42 --server nats://broker:4222
    """
    from eventsink import relay

    options = _client_options(creds, nkey, tls_ca, tls_cert, tls_key)
    with progress("Pulling") as bar:
        report = _run(relay.pull(open_store(context), server, session, stream=stream, progress=bar, **options))
    _print(report, "Pulled", as_json)


@dataclass(frozen=True)
class Everywhere:
    """This does the work of `rm --everywhere`. `files` are the options from `--creds` to `--tls-key`, in order."""

    server: str
    stream: str
    wait: float
    files: tuple[Path | None, ...]

    def remove(
        self, store: EventStore, chosen: list[str], removal: Removal, wanted: SessionFilter | None
    ) -> tuple[RemovalReport, dict[str, list[str]]]:
        """Erase the sessions. Return what happened here, and what was not reached, which this also prints."""
        from eventsink.relay.connection import Connector
        from eventsink.relay.erasing import erase_chosen

        connector = Connector(self.server, self.stream, _client_options(*self.files))
        with progress("Erasing") as bar:
            report = _run(erase_chosen(store, connector, chosen, removal, wanted, self.wait, bar))
        for each in report.not_purged:
            complain(f"{one_line(each.session_id)} is still in the stream: {each.error}.")
        for member in report.unconfirmed:
            complain(f"{one_line(member)} has not confirmed. `eventsink rm --everywhere` alone checks again.")
        failed = {each.session_id: EventSinkError(each.error) for each in report.skipped_sessions}
        unreached = {"not_purged": [each.session_id for each in report.not_purged], "unconfirmed": report.unconfirmed}
        return RemovalReport(report.deleted, report.spared, failed), unreached


def _run(work: Coroutine[Any, Any, T], follow: bool = False) -> T:
    """Run `work` until it ends, or until SIGTERM or Ctrl-C. That is how a follower is stopped, so it then exits 0."""

    async def until_terminated() -> T:
        task = asyncio.ensure_future(work)
        before = signal.signal(signal.SIGTERM, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel))
        try:
            return await task
        finally:
            signal.signal(signal.SIGTERM, before)

    try:
        return asyncio.run(until_terminated())
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise typer.Exit(0 if follow else 130) from None


def _client_options(creds: Path | None, nkey: Path | None, *tls: Path | None) -> dict[str, Any]:
    """Return the credentials for `nats.connect`. Passwords and tokens have no flag, since `ps` would show them."""
    from nats.aio.client import RawCredentials

    options: dict[str, Any] = {name: os.environ.get(f"NATS_{name.upper()}") for name in ("user", "password", "token")}
    if creds:
        options["user_credentials"] = RawCredentials(
            _secret(creds, rf"BEGIN NATS USER JWT.+BEGIN USER NKEY SEED-+\s+{_SEED}\b", "credentials")
        )
    if nkey:
        options["nkeys_seed_str"] = _secret(nkey, f"^{_SEED}$", "a user's NKey seed").strip()
    if any(tls):
        authority, certificate, key = tls
        try:
            options["tls"] = ssl.create_default_context(cafile=authority)
            if certificate:
                options["tls"].load_cert_chain(certificate, key)
        except OSError as error:
            raise InvalidArgumentError(f"The TLS files cannot be used: {error.strerror}. They must be PEM.") from None
    return {name: value for name, value in options.items() if value}


def _secret(file: Path, pattern: str, what: str) -> str:
    """Read a credentials file, and check it against `pattern`. Another kind of file could hang the client."""
    text = file.read_text("utf-8-sig", errors="replace")
    if not re.search(pattern, text.strip(), re.DOTALL):
        raise InvalidArgumentError(f"{file} does not hold {what}.")
    return text


def _print(report: CollectReport, verb: str, as_json: bool) -> None:
    for gap in report.gaps:
        complain(
            f"{one_line(gap.session_id)}: record {gap.from_seq} has not come, so later ones are held. "
            f"On its host, ship that session with --from {gap.from_seq}."
        )
    for skipped in report.skipped_sessions:
        complain(f"{one_line(skipped.session_id)}: its records are held. {skipped.error}")
    if as_json:
        print_json(report.to_json())
    else:
        known = f"; {report.duplicates:,} were here already" if report.duplicates else ""
        withheld = f"; {plural(len(report.withheld), 'deleted session')} stayed deleted" if report.withheld else ""
        say(f"{verb} {plural(report.records, 'record')} of {plural(len(report.sessions), 'session')}{known}{withheld}.")
    exit_if(not report.ok)
