"""`ls` and `show`."""

from __future__ import annotations

from typing import Annotated

import typer

from eventsink.cli.common import (
    AsJson,
    SessionName,
    TagFilter,
    console,
    exit_if,
    open_store,
    parse_tags,
    print_json,
    print_records,
    say,
)
from eventsink.render import terminal
from eventsink.render.tables import sessions_table
from eventsink.session.reader import SessionReader


def ls(
    context: typer.Context,
    tag: TagFilter = None,
    workspace: Annotated[str | None, typer.Option(metavar="DIR", help="Only in this workspace.")] = None,
    status: Annotated[str | None, typer.Option(help="Only with this status, such as active or completed.")] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the N newest.")] = None,
    as_json: AsJson = False,
) -> None:
    """List sessions, newest first.

    \b
    Example:
      eventsink ls --tag customer=acme
    """
    store = open_store(context)
    sessions = store.sessions(tags=parse_tags(tag), workspace=workspace, status=status)
    if as_json:
        print_json([meta.to_json() for meta in sessions[:limit]])
    elif sessions:
        console().print(sessions_table(sessions[:limit]))
    else:
        say(f"No {'matching ' if tag or workspace or status else ''}sessions in {store.root}.")
    exit_if(sessions.skipped)


def show(
    context: typer.Context,
    session: SessionName,
    last: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N records.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Do not fold long output.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a session's transcript.

    \b
    Example:
      eventsink show last --last 20
    """
    store = open_store(context)
    reader = store.session(store.resolve(session))
    if as_json:
        print_records(reader.records(last))
    else:
        print_transcript(reader, last, full)


def print_transcript(reader: SessionReader, last: int | None = None, full: bool = False) -> None:
    out = console()
    out.print(terminal.heading(reader.meta))
    for line in terminal.transcript(reader if last is None else reader.events(last), full=full):
        out.print(line, soft_wrap=True)
