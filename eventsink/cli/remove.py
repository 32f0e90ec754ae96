"""This module holds the `rm` command."""

from __future__ import annotations

import re
import sys
from contextlib import redirect_stdout
from datetime import timedelta
from typing import Annotated

import typer

from eventsink.cli.common import (
    AsJson,
    DryRun,
    TagFilter,
    exit_if,
    for_each,
    named_sessions,
    open_store,
    parse_tags,
    print_json,
    progress,
    say,
)
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.render.text import one_line, plural

_UNITS = {"h": "hours", "d": "days", "": "days", "w": "weeks"}


def rm(
    context: typer.Context,
    sessions: Annotated[
        list[str] | None, typer.Argument(metavar="SESSION", help="Ids, unique prefixes or `last`.")
    ] = None,
    tag: TagFilter = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only if last updated over 12h, 30d or 8w ago.")
    ] = None,
    keep_usage: Annotated[bool, typer.Option("--keep-usage", help="Remove the text and keep the bill.")] = False,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete sessions, or only their text. It cannot be undone.

    \b
    Examples:
      eventsink rm last --dry-run
      eventsink rm --older-than 90d --keep-usage
    """
    store, skipped = open_store(context), []
    if bool(sessions) == bool(tag or older_than):
        raise InvalidArgumentError("Say what to delete: either sessions, or --tag, --older-than or both.")
    if (chosen := named_sessions(store, sessions)) is None:
        age = _parse_age(older_than) if older_than else None
        with progress("Reading sessions") as report:
            listed = store.sessions(tags=parse_tags(tag), older_than=age, progress=report)
        chosen = [meta.id for meta in listed if not (keep_usage and meta.text_deleted and not meta.message_count)]
        skipped = [each.session_id for each in listed.skipped_sessions]
    what = "the text of " if keep_usage else ""
    if chosen and not (dry_run or yes):
        typer.echo("\n".join(map(one_line, chosen)), err=True)
        try:
            with redirect_stdout(sys.stderr):  # even with `err`, the prompt ends on standard output
                typer.confirm(f"Delete {what}{plural(len(chosen), 'session')} for good?", abort=True, err=True)
        except typer.Abort:
            raise EventSinkError("Nothing was deleted. Answer y, or pass --yes.") from None
    deleted, failed = for_each(
        chosen, lambda name: store.delete(name, keep_usage=keep_usage, dry_run=dry_run), "Deleting"
    )
    if as_json:
        print_json({"dry_run": dry_run, "deleted": list(deleted), "failed": [*skipped, *failed]})
    else:
        for name in deleted if dry_run or yes else ():
            say(one_line(name))
        say(f"{'Would delete' if dry_run else 'Deleted'} {what}{plural(len(deleted), 'session')}.")
    exit_if(skipped or failed)


def _parse_age(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6}) ?([hdw]?)", text.strip().lower())
    if match is None:
        raise InvalidArgumentError(f"--older-than takes hours, days or weeks, such as 12h, 30d or 8w, not {text!r}.")
    return timedelta(**{_UNITS[match[2]]: int(match[1])})
