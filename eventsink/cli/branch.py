"""This module holds the `rewind` and `fork` commands."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from eventsink.cli.common import AsJson, DryRun, SessionName, busy, open_store, print_json, resolve, say, terminal_width
from eventsink.errors import InvalidArgumentError
from eventsink.events import Message, ToolResult
from eventsink.render.text import one_line, plural

Turn = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The last turn to keep, as `show` numbers them; 0 for none.")
]
Uuid = Annotated[str | None, typer.Option("--uuid", metavar="UUID", help="The last record to keep, by its uuid.")]
At = Annotated[int | None, typer.Option(min=1, metavar="SEQ", help="The last record to keep, as `show` numbers them.")]

_MAX_SHOWN = 10


def rewind(
    context: typer.Context,
    session: SessionName,
    turn: Turn = None,
    uuid: Uuid = None,
    at: At = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Make a session's context what it was at an earlier point. The history and the cost stay.

    \b
    Example:
      eventsink rewind last --turn 1 --dry-run
    """
    if sum(point is not None for point in (turn, uuid, at)) != 1:
        raise InvalidArgumentError("Say where to go back to, with one of --turn, --at and --uuid.")
    store = open_store(context)
    session_id = resolve(store, session)
    with busy("Rewinding"):
        done = store.rewind(session_id, turn=turn, uuid=uuid, at=at, dry_run=dry_run)
    if as_json:
        facts = {"session_id": session_id, "dry_run": dry_run, "seq": done.seq, "agent_id": done.agent_id}
        lists = {"dropped": [each.uuid for each in done.dropped], "orphans": list(map(asdict, done.orphans))}
        print_json(facts | {"kept": done.kept} | lists)
        return
    for event in done.dropped[:_MAX_SHOWN]:
        say(one_line(f"- #{event.seq} {_summary(event)}", min(terminal_width() or 100, 100)))
    if len(done.dropped) > _MAX_SHOWN:
        say(f"  and {len(done.dropped) - _MAX_SHOWN:,} more")
    lane = f"lane {one_line(done.agent_id)} of " if done.agent_id else ""
    say(
        f"{'Would rewind' if dry_run else 'Rewound'} {lane}{one_line(session_id)} to record {done.seq}: "
        f"{plural(done.kept, 'message')} in the context, {len(done.dropped):,} only in the history."
    )
    if done.orphans:
        names = one_line(", ".join(call.tool_name for call in done.orphans))
        say(f"That leaves unanswered: {names}. Run them again, or resume with close_orphans=True.")


def _summary(event: Message | ToolResult) -> str:
    if isinstance(event, ToolResult):
        return f"result of {event.tool_name or event.tool_call_id}: {event.text[:200]}"
    return f"{event.role}: {event.text[:200] or ', '.join(f'{call.name}(…)' for call in event.tool_calls)}"


def fork(
    context: typer.Context,
    session: SessionName,
    turn: Turn = None,
    uuid: Uuid = None,
    at: At = None,
    new_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The copy's id. Default: a generated one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a session, or its start, into a new one, and print its id. The copy is not charged again.

    \b
    Example:
      eventsink fork last --turn 1 --id second-try
    """
    store = open_store(context)
    parent = resolve(store, session)
    with busy("Copying"):
        forked = store.fork(parent, turn=turn, uuid=uuid, at=at, new_id=new_id)
    if as_json:
        print_json({"session_id": forked, "parent_session_id": parent})
    else:
        say(one_line(forked))
