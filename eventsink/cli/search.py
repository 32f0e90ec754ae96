"""This module holds the `search` command."""

from __future__ import annotations

import re
from datetime import tzinfo
from typing import Annotated

import typer
from rich.text import Text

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
    complain,
    console,
    exit_if,
    found_nothing,
    named_sessions,
    note_stale_imports,
    open_store,
    print_json,
    print_lines,
    progress,
    terminal_width,
)
from eventsink.index.scope import parse_tags, parse_zone
from eventsink.index.search.hits import SearchHit
from eventsink.projections.meta import SessionMeta
from eventsink.render.text import details_of, facts, one_line, plural, short_id
from eventsink.render.times import zoned_time

_WHITE_SPACE = re.compile(r"[ \t\r\n]+")
_DETAIL_WIDTH = 40


def search(
    context: typer.Context,
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help="Words that must all be there.")],
    prefix: Annotated[bool, typer.Option("--prefix", help="Match the beginnings of words too.")] = False,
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
        list[str] | None,
        typer.Option("--tool", metavar="NAME", help="Only this tool, or a pattern such as 'mcp__*'. Repeatable."),
    ] = None,
    workspace: Workspace = None,
    program: Programs = None,
    project: Projects = None,
    branch: Branches = None,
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
      eventsink search --prefix migrat --project shop-api --since 7d
      eventsink search --tool bash -- rm -rf
      eventsink search -- --force
    """
    note_stale_imports(store := open_store(context))
    chosen, zone = named_sessions(store, session), parse_zone(tz)
    with progress("Searching") as report:
        hits = store.search(
            " ".join(query),
            prefix=prefix,
            sessions=chosen,
            types=types or None,
            roles=role or None,
            tools=tool or None,
            workspace=workspace,
            tags=parse_tags(tag),
            programs=program or None,
            projects=project or None,
            branches=branch or None,
            since=since,
            until=until,
            tz=zone,
            limit=limit,
            progress=report,
        )
    metas = store.internals.catalog.meta_of(hit.session_id for hit in hits)
    details = {id_: details_of(metas.get(id_) or SessionMeta(id_)) for id_ in {hit.session_id for hit in hits}}
    if as_json:
        print_json([hit.to_json() | details[hit.session_id] for hit in hits])
    else:
        out = console()
        with out.capture() as drawn:  # left to write by itself, rich would make a closed pipe a failure
            for hit in hits:
                out.print(_heading(hit, details[hit.session_id], zone), _snippet(hit), sep="\n", soft_wrap=True)
        print_lines(drawn.get().split("\n")[:-1])
        if not hits:
            advice = "word, so try" if prefix else "word whole, so try --prefix, or"
            found_nothing(
                store, f"No hits. A record must hold every {advice} fewer words or filters.", program, project
            )
        elif len(hits) == limit:
            complain(f"Showing the best {plural(limit, 'hit')}; there may be more, which a higher --limit shows.")
    exit_if(hits.skipped_sessions)


def _heading(hit: SearchHit, session: dict[str, str | None], zone: tzinfo) -> Text:
    record = f"#{hit.seq}", zoned_time(hit.ts, zone), hit.role or hit.type, hit.tool, hit.agent_id
    place = "".join(f"  {one_line(each)}" for each in record if each)
    about = facts(*(one_line(each, _DETAIL_WIDTH) for each in session.values()))
    name, room = one_line(hit.session_id), terminal_width()
    heading = Text.assemble((name if room is None else short_id(name), "bold"), (place, "dim"))
    least = heading.cell_len
    heading.append(about and f"  {about}")
    if room is not None:  # a heading that wrapped would look like the text of the hit
        heading.truncate(max(room, least + 1), overflow="ellipsis")
    return heading


def _snippet(hit: SearchHit) -> Text:
    line, at = Text("  "), 0
    for start, end in [*hit.highlights, (len(hit.snippet), len(hit.snippet))]:
        line.append(one_line(_WHITE_SPACE.sub(" ", hit.snippet[at:start])))
        line.append(one_line(_WHITE_SPACE.sub(" ", hit.snippet[start:end])), "bold yellow")
        at = end
    return line
