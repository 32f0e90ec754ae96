"""`search`."""

from __future__ import annotations

import re
from typing import Annotated

import typer
from rich.text import Text

from eventsink.cli.common import (
    AsJson,
    TagFilter,
    complain,
    console,
    exit_if,
    open_store,
    parse_tags,
    print_json,
    progress,
)
from eventsink.index.search.hits import SearchHit
from eventsink.render.text import one_line, plural

_WHITE_SPACE = re.compile(r"[ \t\r\n]+")


def search(
    context: typer.Context,
    query: Annotated[list[str], typer.Argument(metavar="QUERY...", help="Words that must all be there.")],
    session: Annotated[
        list[str] | None, typer.Option("--session", metavar="SESSION", help="Only in this session.")
    ] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", metavar="TYPE", help="Only such records, such as tool_result.")
    ] = None,
    role: Annotated[list[str] | None, typer.Option("--role", metavar="ROLE", help="Only this role's messages.")] = None,
    tool: Annotated[
        list[str] | None, typer.Option("--tool", metavar="NAME", help="Only this tool's calls and results.")
    ] = None,
    workspace: Annotated[str | None, typer.Option(metavar="DIR", help="Only sessions in this workspace.")] = None,
    tag: TagFilter = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="From this UTC day, or this ISO time.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Up to and including this day or time.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="The most hits to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Find text in every session's history, best match first.

    Case and accents do not matter, and "double quotes" make a phrase. If a word of the query begins with a dash, put
    the options first, then --, then the query. --session, --type, --role, --tool and --tag can be repeated.

    \b
    Examples:
      eventsink search '"connection refused"' --type tool_result
      eventsink search --tool bash -- rm -rf
      eventsink search -- --force
    """
    store = open_store(context)
    with progress("Searching") as report:
        hits = store.search(
            " ".join(query),
            sessions=[store.resolve(name) for name in session] if session else None,
            types=types or None,
            roles=role or None,
            tools=tool or None,
            workspace=workspace,
            tags=parse_tags(tag),
            since=since,
            until=until,
            limit=limit,
            progress=report,
        )
    if as_json:
        print_json([hit.to_json() for hit in hits])
    else:
        out = console()
        for hit in hits:
            out.print(_heading(hit), _snippet(hit), sep="\n", soft_wrap=True)
        if not hits:
            complain("no hits.")
        elif len(hits) == limit:
            complain(f"showing the best {plural(limit, 'hit')}; there may be more, which a higher --limit shows.")
    exit_if(hits.skipped_sessions)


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
