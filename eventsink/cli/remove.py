"""This module holds the `rm` command."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Annotated

import typer

from eventsink.cli import relay
from eventsink.cli.common import (
    AsJson,
    DryRun,
    TagFilter,
    busy,
    complain,
    exit_if,
    named_sessions,
    open_store,
    parse_age,
    print_json,
    progress,
    say,
)
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import parse_tags
from eventsink.internals import StoreInternals
from eventsink.projections.meta import SessionMeta, tags_in
from eventsink.render.text import one_line, plural
from eventsink.retention import (
    Removal,
    RemovalReport,
    finish_earlier_removal,
    is_removable_without_log,
    list_sessions,
    named_for_removal,
    remove_sessions,
    time_ago,
)
from eventsink.session.deletion import has_only_usage


def rm(
    context: typer.Context,
    sessions: Annotated[
        list[str] | None, typer.Argument(metavar="SESSION", help="Ids, unique prefixes or `last`.")
    ] = None,
    tag: TagFilter = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only if last active over 12h, 30d or 8w ago.")
    ] = None,
    keep_usage: Annotated[bool, typer.Option("--keep-usage", help="Remove the text and keep the bill.")] = False,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
    ever_tagged: Annotated[
        bool, typer.Option("--ever-tagged", help="Also if the session had the --tag earlier, or has it on a response.")
    ] = False,
    drop_tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="With --keep-usage, remove this tag too. Repeatable.")
    ] = None,
    hide_id: Annotated[
        bool, typer.Option("--hide-id", help="Keep only a digest of the id. Upgrade every process on the root first.")
    ] = False,
    everywhere: Annotated[
        bool, typer.Option("--everywhere", help="Also in the stream, and on every host and collector. Takes whole ids.")
    ] = False,
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long they have to confirm.")] = 10.0,
    server: relay.OptionalServer = None,
    stream: relay.StreamName = "eventsink",
    creds: relay.Creds = None,
    nkey: relay.Nkey = None,
    tls_ca: relay.TlsCa = None,
    tls_cert: relay.TlsCert = None,
    tls_key: relay.TlsKey = None,
) -> None:
    """Delete sessions, or only their text. It cannot be undone.

    \b
    Examples:
      eventsink rm last --dry-run
      eventsink rm --older-than 90d --keep-usage
      eventsink rm --tag user=u17 --ever-tagged --keep-usage --drop-tag user --dry-run
    """
    store, removal = open_store(context), Removal(keep_usage, drop_tag or (), hide_id)
    has_filter = bool(tag or older_than)
    if (sessions and has_filter) or not (sessions or has_filter or everywhere):
        raise InvalidArgumentError("Say what to delete: either sessions, or --tag, --older-than or both.")
    if ever_tagged and not tag:
        raise InvalidArgumentError("--ever-tagged goes with --tag.")
    wanted, skipped, also_tagged = None, list[str](), list[str]()
    if everywhere and not server:
        raise InvalidArgumentError("--everywhere needs --server or $NATS_URL.")
    if everywhere and hide_id:
        raise InvalidArgumentError("--hide-id does not go with --everywhere, whose erasure must name the session.")
    if server not in (None, os.environ.get("NATS_URL")) and not everywhere:
        raise InvalidArgumentError("--server goes with --everywhere.")
    if everywhere and not has_filter:  # a session need not be here, so its id could be taken for a prefix of another's
        chosen = list(dict.fromkeys(store.resolve(name) if name == "last" else name for name in sessions or ()))
    elif sessions:
        if not dry_run:
            finish_earlier_removal(store.internals, sessions, removal)
        gone = [name for name in sessions if is_removable_without_log(store.internals.backend.session(name), removal)]
        chosen = gone + (named_sessions(store, [name for name in sessions if name not in gone]) or [])
        chosen = named_for_removal(store.internals.backend, chosen, removal)
    else:
        idle_since = time_ago(parse_age(older_than) if older_than else None)
        wanted = SessionFilter(tags=parse_tags(tag), idle_since=idle_since, ever_tagged=ever_tagged)
        chosen, skipped = _matching(store.internals, wanted, removal)
        if tag and not ever_tagged:
            also_tagged = _also_tagged(store.internals, wanted, removal, chosen)
    what = "the text of " if keep_usage else ""
    if chosen and hide_id:
        complain(
            "An older eventsink cannot see the deletion of a hidden id. Every process on this root must be upgraded."
        )
    if chosen and not (dry_run or yes):
        _confirm(chosen, what)
    report, unreached = RemovalReport(chosen), dict[str, list[str]]()
    if everywhere and server and not dry_run:
        fleet = relay.Everywhere(server, stream, wait, (creds, nkey, tls_ca, tls_cert, tls_key))
        report, unreached = fleet.remove(store, chosen, removal, wanted)
    elif not dry_run:
        with busy("Deleting") as show:
            report = remove_sessions(store.internals, chosen, removal, wanted, show, with_pending=wanted is None)
    for name, error in report.failed.items():
        complain(f"{name}: {error}")
    for name in report.spared:
        complain(f"{one_line(name)} was kept: it has been used or tagged since it was chosen.")
    if as_json:
        outcome = {"deleted": report.deleted, "failed": [*skipped, *report.failed], "spared": report.spared}
        print_json({"dry_run": dry_run, **outcome, "also_tagged": also_tagged, **unreached})
    else:
        for name in report.deleted if dry_run or yes else ():
            say(one_line(name))
        say(f"{'Would delete' if dry_run else 'Deleted'} {what}{plural(len(report.deleted), 'session')}.")
    exit_if(skipped or report.failed or any(unreached.values()))


def _matching(store: StoreInternals, wanted: SessionFilter, removal: Removal) -> tuple[list[str], list[str]]:
    """Return the ids that pass the filter and have something to remove, and those that could not be read."""
    with progress("Reading sessions") as report:
        listed = list_sessions(store, wanted, progress=report)
    chosen = [meta.id for meta in listed if not _is_done(store, meta, removal)]
    return chosen, [each.session_id for each in listed.skipped_sessions]


def _is_done(store: StoreInternals, meta: SessionMeta, removal: Removal) -> bool:
    if not (removal.keep_usage and has_only_usage(meta)):
        return False
    if not removal.drop_tags:
        return True
    with suppress(EventSinkError), store.backend.session(meta.id).read() as log:
        return not any(name in removal.drop_tags for each in log.forward() for name, _ in tags_in(each.fields))
    return False


def _also_tagged(store: StoreInternals, wanted: SessionFilter, removal: Removal, chosen: list[str]) -> list[str]:
    """Name the sessions that only `--ever-tagged` would take, and return their ids."""
    ever, taken = _matching(store, replace(wanted, ever_tagged=True), removal)[0], set(chosen)
    if others := [name for name in ever if name not in taken]:
        complain(
            f"{plural(len(others), 'other session')} had that tag earlier or on a response. Add --ever-tagged to take:"
        )
        typer.echo("\n".join(f"  {one_line(name)}" for name in others), err=True)
    return others


def _confirm(chosen: list[str], what: str) -> None:
    typer.echo("\n".join(map(one_line, chosen)), err=True)
    try:
        with redirect_stdout(sys.stderr):  # even with `err`, the prompt ends on standard output
            typer.confirm(f"Delete {what}{plural(len(chosen), 'session')} for good?", abort=True, err=True)
    except typer.Abort:
        raise EventSinkError("Nothing was deleted. Answer y, or pass --yes.") from None
