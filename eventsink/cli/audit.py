"""This module holds the `verify`, `repair`, `seal` and `rebuild` commands."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli.common import (
    AsJson,
    DryRun,
    SessionNames,
    chosen_sessions,
    exit_if,
    for_each,
    found_nothing,
    open_store,
    print_json,
    print_lines,
    progress,
    resolve,
    say,
)
from eventsink.render.text import one_line, plural
from eventsink.session import verify as checks
from eventsink.session.seals import read_seals


def verify(
    context: typer.Context,
    sessions: SessionNames = None,
    seal_file: Annotated[
        Path | None,
        typer.Option("--seal", metavar="FILE", exists=True, dir_okay=False, help="Also check against these seals."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that logs are as they were written.

    \b
    Examples:
      eventsink verify
      eventsink verify last --seal seals.jsonl
    """
    store, seals = open_store(context), read_seals(seal_file) if seal_file else []
    work = {each.id: (each, own) for each, own in checks.sessions_to_verify(store.internals.backend, seals).items()}
    names = list(dict.fromkeys(name if name in work else resolve(store, name) for name in sessions or work))
    if not names:
        found_nothing(store)
    verified, failed = for_each(names, lambda name: checks.verify(*work[name]), "Verifying")
    results = list(verified.values())
    damaged = len(failed) + sum(not result.ok for result in results)
    if as_json:
        print_json({"ok": not damaged, "sessions": [result.to_json() for result in results]})
    else:
        for result in results:
            for finding in result.findings:
                say(one_line(f"{result.session_id}: {finding}"))
        checked = f"{plural(len(results), 'session')}, {plural(sum(result.records for result in results), 'record')}"
        sealed = f"; seals cover {plural(sum(result.sealed_records for result in results), 'record')}" if seals else ""
        say(f"{checked}: {f'{damaged} damaged' if damaged else 'ok'}{sealed}")
    exit_if(damaged)


def repair(
    context: typer.Context, sessions: SessionNames = None, dry_run: DryRun = False, as_json: AsJson = False
) -> None:
    """Make damaged sessions readable and writable again.

    It appends a record that names the damaged bytes. They stay in the file, and `verify` goes on listing them.

    \b
    Example:
      eventsink repair --dry-run
    """
    store = open_store(context)
    results, failed = for_each(
        chosen_sessions(store, sessions), lambda name: store.repair(name, dry_run=dry_run), "Repairing"
    )
    repaired = {name: gaps for name, gaps in results.items() if gaps}
    if as_json:
        listed = [{"session_id": name, "gaps": [gap.model_dump() for gap in gaps]} for name, gaps in repaired.items()]
        print_json({"dry_run": dry_run, "sessions": listed, "failed": failed})
    else:
        for name, gaps in repaired.items():
            for gap in gaps:
                say(one_line(f"{name}: line {gap.line}, bytes {gap.start} to {gap.end}: {gap.reason}"))
        say(f"{plural(len(repaired), 'session')} {'would be ' if dry_run else ''}repaired.")
    exit_if(failed)


def seal(context: typer.Context, sessions: SessionNames = None, as_json: AsJson = False) -> None:
    """Print each session's head, to be kept where its writers cannot reach.

    \b
    Example:
      eventsink seal >> seals.jsonl
    """
    store = open_store(context)
    seals, failed = for_each(chosen_sessions(store, sessions), store.seal, "Sealing")
    if as_json:
        print_json([asdict(each) for each in seals.values()])
    else:
        print_lines(json.dumps(asdict(each)) for each in seals.values())
    exit_if(failed)


def rebuild(context: typer.Context, sessions: SessionNames = None, as_json: AsJson = False) -> None:
    """Make every derived file again from the logs.

    Without a SESSION, that includes the catalog and the search index.

    \b
    Example:
      eventsink rebuild
    """
    store = open_store(context)
    rebuilt, failed = for_each(chosen_sessions(store, sessions), store.rebuild, "Rebuilding")
    if not sessions and store.internals.backend.keys():
        with progress("Cataloguing") as report:
            unread = store.internals.catalog.rebuild(progress=report)
        with progress("Indexing") as report:
            unread += store.rebuild_search_index(progress=report)
        failed = list(dict.fromkeys([*failed, *(each.session_id for each in unread)]))
    if as_json:
        print_json({"rebuilt": list(rebuilt), "failed": failed})
    else:
        say(f"{plural(len(rebuilt), 'session')} rebuilt.")
    exit_if(failed)
