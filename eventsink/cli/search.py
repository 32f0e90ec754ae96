"""This module holds the `search` command."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, time, tzinfo
from typing import Annotated

import typer
from rich.text import Text

from eventsink.cli.common import (
    AsJson,
    Since,
    TagFilter,
    Until,
    Workspace,
    Zone,
    complain,
    console,
    exit_if,
    found_nothing,
    named_sessions,
    note_stale_imports,
    open_store,
    parse_tags,
    print_json,
    print_lines,
    progress,
)
from eventsink.index.scope import parse_zone
from eventsink.index.search.hits import SearchHit
from eventsink.render.text import one_line, plural

_WHITE_SPACE = re.compile(r"[ \t\r\n]+")


def search(
    context: typer.Context,
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help="Words that must all be there.")],
    session: Annotated[
        list[str] | None, typer.Option("--session", metavar="SESSION", help="Only in this session. Repeatable.")
    ] = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="Only such records, such as tool_result. Repeatable."),
    ] = None,
    role: Annotated[
        list[str] | None, typer.Option("--role", metavar="ROLE", help="Only this role's messages. Repeatable.")
    ] = None,
    tool: Annotated[
        list[str] | None, typer.Option("--tool", metavar="NAME", help="Only this tool, by its exact name. Repeatable.")
    ] = None,
    workspace: Workspace = None,
    tag: TagFilter = None,
    since: Since = None,
    until: Until = None,
    tz: Zone = "UTC",
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, metavar="N", help="Only the N best.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Find text in every session's history, best match first.

    Case and accents do not matter, and "double quotes" make a phrase. If a word of the query begins with a dash, put
    the options first, then --, then the query. --since and --until also take a time: 2026-12-25T10:00.

    \b
    Examples:
      eventsink search '"connection refused"' --type tool_result
      eventsink search --tool bash -- rm -rf
      eventsink search -- --force
    """
    note_stale_imports(store := open_store(context))
    chosen, zone = named_sessions(store, session), parse_zone(tz)
    with progress("Searching") as report:
        hits = store.search(
            " ".join(query),
            sessions=chosen,
            types=types or None,
            roles=role or None,
            tools=tool or None,
            workspace=workspace,
            tags=parse_tags(tag),
            since=_in_zone(since, time.min, zone),
            until=_in_zone(until, time.max, zone),
            limit=limit,
            progress=report,
        )
    if as_json:
        print_json([hit.to_json() for hit in hits])
    else:
        out = console()
        with out.capture() as drawn:  # left to write by itself, rich would make a closed pipe a failure
            for hit in hits:
                out.print(_heading(hit), _snippet(hit), sep="\n", soft_wrap=True)
        print_lines(drawn.get().split("\n")[:-1])
        if not hits:
            found_nothing(store, "No hits. A record must hold every word whole, so try fewer words or filters.")
        elif len(hits) == limit:
            complain(f"Showing the best {plural(limit, 'hit')}; there may be more, which a higher --limit shows.")
    exit_if(hits.skipped_sessions)


def _in_zone(text: str | None, time_of_day: time, zone: tzinfo) -> datetime | str | None:
    """Parse a day or a time, in `zone` unless it has its own. Return other text unchanged, for the search to refuse."""
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text or ""), time_of_day, zone)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text or "")
        return moment.replace(tzinfo=moment.tzinfo or zone)
    return text


def _heading(hit: SearchHit) -> Text:
    details = f"#{hit.seq}", f"{hit.ts:%Y-%m-%d %H:%M}Z", hit.role or hit.type, hit.tool, hit.agent_id
    return Text.assemble((one_line(hit.session_id), "bold"), ("".join(f"  {one_line(d)}" for d in details if d), "dim"))


def _snippet(hit: SearchHit) -> Text:
    line, at = Text("  "), 0
    for start, end in [*hit.highlights, (len(hit.snippet), len(hit.snippet))]:
        line.append(one_line(_WHITE_SPACE.sub(" ", hit.snippet[at:start])))
        line.append(one_line(_WHITE_SPACE.sub(" ", hit.snippet[start:end])), "bold yellow")
        at = end
    return line
