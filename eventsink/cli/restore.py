"""This module holds the `restore` command."""

from __future__ import annotations

import typer

from eventsink.cli.common import AsJson, SessionName, busy, complain, exit_if, open_store, print_json, resolve, say
from eventsink.render.text import one_line, plural
from eventsink.transfer.restoring import restore_session


def restore(context: typer.Context, session: SessionName, as_json: AsJson = False) -> None:
    """Put an imported session back where its program looks, and print the command that resumes it.

    It works for Claude Code, Codex, Gemini CLI and pi, and never overwrites a file that has anything the log lacks.
    To bring back a whole store from a backup, use `eventsink import DIR` instead.

    \b
    Examples:
      eventsink restore last
      CLAUDE_CONFIG_DIR=~/.claude-work eventsink restore last
    """
    store = open_store(context)
    session_id = resolve(store, session)
    with busy("Restoring"):
        report = restore_session(store, session_id)
    for warning in report.warnings:
        complain(one_line(warning))
    for path in report.kept:
        complain(f"{one_line(path)} differs from the log and may be newer, so it was kept. Move it away to replace it.")
    if as_json:
        print_json(report.to_json())
    else:
        first = f", starting with {one_line(report.written[0])}" if report.written else ""
        rest = f"; {len(report.unchanged):,} already there" if report.unchanged else ""
        complain(f"Restored {plural(len(report.written), 'file')}{first}{rest}. To resume:")
        say(report.command)
    exit_if(report.kept)
