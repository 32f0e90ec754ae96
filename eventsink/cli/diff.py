"""This module is the `diff` command."""

from __future__ import annotations

from typing import Annotated

import typer

from eventsink.cli.common import (
    SESSION_OR_FIXTURE,
    AsJson,
    busy,
    exit_if,
    open_store,
    print_json,
    print_lines,
    session_or_fixture,
    terminal_width,
)
from eventsink.comparison.sessions import compare_sessions
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.render.comparison import comparison_lines
from eventsink.session.reader import SessionReader


def diff(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help=SESSION_OR_FIXTURE)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same, for the session to compare with A.")],
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX", help="Ignore text that matches, such as a date. Repeatable."),
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=0, help="Show this many differences. JSON has all.")
    ] = 10,
    as_json: AsJson = False,
) -> None:
    """Show where two sessions part, and how their cost, tokens, time and failures differ.

    The exit status is 0 if they behaved alike, 1 if they did not, and 2 if they could not be compared.

    \b
    Examples:
      eventsink diff chat last
      eventsink diff chat last --json --ignore '\\d{4}-\\d\\d-\\d\\d'
    """
    store = open_store(context)
    try:
        sessions = SessionReader(session_or_fixture(store, a)), SessionReader(session_or_fixture(store, b))
        with busy("Comparing"):
            comparison = compare_sessions(*sessions, ignore=ignore or ())
    except EventSinkError as error:  # status 1 would say that they differ
        raise InvalidArgumentError(str(error)) from None
    if as_json:
        print_json(comparison.to_json())
    else:
        print_lines(comparison_lines(comparison, limit, terminal_width()))
    exit_if(comparison.differences)
