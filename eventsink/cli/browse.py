"""This module holds the `ls` command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from eventsink.cli.common import (
    AsJson,
    Branches,
    Programs,
    Projects,
    Since,
    TagFilter,
    Until,
    Workspace,
    Zone,
    exit_if,
    found_nothing,
    note_stale_imports,
    open_store,
    print_json,
    print_lines,
    progress,
    terminal_width,
)
from eventsink.index.scope import parse_tags, parse_zone
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.render.tables import sessions_table
from eventsink.render.tools import edit_lines
from eventsink.session.lost_requests import with_cost_of_lost_requests


def ls(
    context: typer.Context,
    tag: TagFilter = None,
    workspace: Workspace = None,
    program: Programs = None,
    project: Projects = None,
    branch: Branches = None,
    status: Annotated[
        str | None,
        typer.Option("--status", metavar="STATUS", help="Only with this status, such as active or completed."),
    ] = None,
    edited: Annotated[
        str | None,
        typer.Option("--edited", metavar="PATH", help="Only sessions that edited this file: a path, tail or pattern."),
    ] = None,
    since: Since = None,
    until: Until = None,
    tz: Zone = "UTC",
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=0, metavar="N", help="Only the N newest.")] = None,
    as_json: AsJson = False,
) -> None:
    """List sessions, newest first.

    --edited also lists the calls that wrote, edited or patched the file. It does not find a shell command that edits,
    unless the command carries a patch.

    \b
    Examples:
      eventsink ls --project shop-api --since 7d --tz local
      eventsink ls --edited src/cart.py
      eventsink ls --tag customer=acme --status active -n 20
    """
    note_stale_imports(store := open_store(context))
    with progress("Reading sessions") as report:
        sessions = store.sessions(
            tags=parse_tags(tag),
            workspace=workspace,
            status=status,
            since=since,
            until=until,
            tz=tz,
            programs=program or None,
            projects=project or None,
            branches=branch or None,
            edited=edited,
            limit=limit,
            progress=report,
        )
    if as_json and sessions.edits:
        print_json(
            [meta.to_json() | {"edits": [each.to_json() for each in sessions.edits[meta.id]]} for meta in sessions]
        )
    elif as_json:
        print_lines(_json_lines(sessions))
    elif sessions or limit == 0:
        backend = store.internals.backend
        shown = [with_cost_of_lost_requests(backend.session(meta.id), meta) for meta in sessions]
        print_lines(sessions_table(shown, terminal_width(), parse_zone(tz)))
        if sessions.edits:
            print_lines(["", *edit_lines(sessions.edits, parse_zone(tz))])
    elif edited:
        found_nothing(store, "No sessions match. Edits by shell commands are not found: try `eventsink search`.")
    else:
        found_nothing(store, "No sessions match. `eventsink ls` alone lists them all.", program, project)
    exit_if(sessions.skipped_sessions)


def _json_lines(sessions: Sequence[SessionMeta]) -> Iterator[str]:
    """Yield a JSON array one session at a time. `print_json` is several times as slow, and holds it all in memory."""
    yield "["
    for number, meta in enumerate(sessions, 1):
        text = meta_adapter().dump_json(meta, indent=2, ensure_ascii=True).decode()
        yield "  " + text.replace("\n", "\n  ") + ("," if number < len(sessions) else "")
    yield "]"
