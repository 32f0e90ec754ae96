"""`verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from eventsink.cli.common import AsJson, exit_if, open_store, print_json, say
from eventsink.render.text import one_line, plural

OptionalSession = Annotated[str | None, typer.Argument(metavar="[SESSION]", help="Default: every session.")]


def verify(context: typer.Context, session: OptionalSession = None, as_json: AsJson = False) -> None:
    """Check that logs are as they were written.

    \b
    Example:
      eventsink verify last
    """
    store = open_store(context)
    results = store.verify() if session is None else [store.session(store.resolve(session)).verify()]
    damaged = [result for result in results if not result.ok]
    if as_json:
        print_json({"ok": not damaged, "sessions": [result.to_json() for result in results]})
    else:
        for result in results:
            for finding in result.findings:
                say(one_line(f"{result.session_id}: {finding}"))
        checked = f"{plural(len(results), 'session')}, {plural(sum(result.records for result in results), 'record')}"
        say(f"{checked}: {f'{len(damaged)} damaged' if damaged else 'ok'}")
    exit_if(damaged)
