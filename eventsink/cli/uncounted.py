"""This module holds the `uncounted` command."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Literal

import typer

from eventsink.cli.common import AsJson, exit_if, open_store, print_json, say
from eventsink.errors import InvalidArgumentError
from eventsink.render.text import one_line, plural
from eventsink.session.uncounted import NOTES, UncountedFinder, read_notes


def uncounted(
    context: typer.Context,
    dismiss: Annotated[
        Literal["missed", "set_aside", "held"] | None,
        typer.Option(metavar="missed|set_aside|held", help="Remove these for good, so that reports are complete."),
    ] = None,
    session: Annotated[
        list[str] | None,
        typer.Option(metavar="SESSION", help="With --dismiss held, the whole id whose records to give up. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what spend a collector's store may lack, or dismiss what has been dealt with.

    \b
    Examples:
      eventsink uncounted
      eventsink uncounted --dismiss missed
    """
    backend = open_store(context).internals.backend
    if (dismiss == "held") != bool(session):
        raise InvalidArgumentError("--dismiss held and --session go together.")
    if dismiss:
        count = 0
        for documents in [backend.session(each).pending for each in session or ()] or [backend.documents]:
            for name in documents.names() if session else read_notes(documents, NOTES[dismiss]):
                documents.remove(name)
                count += 1
        print_json({"dismissed": count}) if as_json else say(f"Dismissed {plural(count, 'item')}.")
        return
    found = UncountedFinder(backend).find()
    notes = {cause: list(read_notes(backend.documents, folder).values()) for cause, folder in NOTES.items()}
    if as_json:
        print_json([asdict(each) | {"notes": notes.get(each.cause, [])} for each in found])
    else:
        for each in found:
            say(one_line(f"{each.cause}: {each}"))
            for note in notes.get(each.cause, ()):
                say(f"  {one_line(note)}")
        if not found:
            say("Nothing is uncounted.")
    exit_if(found)
