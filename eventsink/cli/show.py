"""This module is the `show` command."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from datetime import UTC, tzinfo
from typing import Annotated

import typer

from eventsink.cli.common import (
    SESSION_OR_FIXTURE,
    AsJson,
    Zone,
    complain,
    ignoring_closed_pipe,
    open_store,
    print_records,
    session_or_fixture,
)
from eventsink.errors import InvalidArgumentError
from eventsink.index.scope import parse_zone
from eventsink.projections.state import SessionState
from eventsink.render.terminal.lookahead import PlacedEntry, looking_ahead
from eventsink.render.terminal.screen import Screen
from eventsink.render.terminal.transcript import RecordFilter, TranscriptPrinter, heading
from eventsink.render.text import facts, one_line
from eventsink.session.lost_requests import lost_records, with_lost_cost
from eventsink.session.reader import SessionReader
from eventsink.session.state import load_state, state_at
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.reader import ignore_lost_tail
from eventsink.transcript.excerpt import Excerpt, context_records, last_records
from eventsink.transcript.turn_costs import turn_costs

Full = Annotated[bool, typer.Option("--full", help="Fold nothing, and show bookkeeping records too.")]

_MAX_LANES_NAMED = 10


def show(
    context: typer.Context,
    session: Annotated[str, typer.Argument(metavar="SESSION", help=SESSION_OR_FIXTURE)],
    last: Annotated[
        int | None, typer.Option("--last", "-n", min=0, metavar="N", help="Only the last N records.")
    ] = None,
    full: Full = False,
    as_context: Annotated[bool, typer.Option("--context", help="Only what the model would be sent next.")] = False,
    lane: Annotated[
        str | None, typer.Option("--lane", metavar="LANE", help="Only this subagent, by id or name, or `main`.")
    ] = None,
    at: Annotated[int | None, typer.Option(min=1, metavar="SEQ", help="As it stood after this record.")] = None,
    tz: Zone = "UTC",
    as_json: AsJson = False,
) -> None:
    """Print a session's transcript. The numbers in the margin are each record's SEQ.

    \b
    Examples:
      eventsink show last --last 20
      eventsink show last --context --at 2
    """
    store, zone = open_store(context), parse_zone(tz)
    stored = session_or_fixture(store, session)
    last = last and min(last, sys.maxsize)
    with ignoring_closed_pipe():
        if as_json and not as_context and lane is None and at is None:
            print_records(SessionReader(stored).records(last))
        else:
            print_session(
                stored, last=last, full=full, as_context=as_context, lane=lane, at=at, zone=zone, as_json=as_json
            )


def print_session(
    stored: StoredSession,
    *,
    last: int | None = None,
    full: bool = False,
    as_context: bool = False,
    lane: str | None = None,
    at: int | None = None,
    zone: tzinfo = UTC,
    as_json: bool = False,
) -> None:
    with stored.read(lambda loss: complain(f"records may be missing: {loss}")) as log:
        state = load_state(log)
        if at is not None:
            if at > state.meta.head.seq:
                raise InvalidArgumentError(f"--at {at} is past the last record, which is {state.meta.head.seq}.")
            state = state_at(log, at)
        meta, agent_id = state.meta, _lane_named(state, lane)
        view = RecordFilter(full or as_json, None if lane is None else frozenset([agent_id]))
        excerpt = Excerpt() if last is None or as_context else last_records(log, meta, last, view.shows)
        lost = [] if as_json or at else lost_records(log, state)

    def read() -> Iterator[Record]:  # a generator, so that a failure to print is not blamed on the log
        with stored.read(ignore_lost_tail) as log:
            if as_context:
                yield from context_records(log, state, agent_id, last)
            else:
                yield from log.up_to(meta.head.seq, excerpt.start)
                yield from lost

    if as_json:
        print_records(record for record in read() if view.in_lane(record.fields))
        return
    screen, title = Screen(meta.head.seq + len(lost)), heading(with_lost_cost(meta, lost))
    part = "context" if as_context else excerpt.turn and f"after the prompt of turn {excerpt.turn}"
    if scope := facts(part, lane and f"lane {agent_id or 'main'}", at and f"as of #{at}"):
        title.append(f"\n{one_line(scope)}", "magenta")
    screen.title(title)
    costs = None if as_context else turn_costs(read(), excerpt)
    printer, reader = TranscriptPrinter(view, None if as_context else excerpt, zone, costs), excerpt.entry_reader()
    for placed in map(PlacedEntry, map(reader.read, read())) if as_context else looking_ahead(read(), reader):
        screen.write(printer.lines(placed))


def _lane_named(state: SessionState, name: str | None) -> str | None:
    subagents = {lane.agent_id: lane.agent for lane in state.lanes.values() if lane.agent_id}
    if name is None or name in subagents:
        return name
    if name == "main":
        return None
    matches = [agent_id for agent_id, agent in subagents.items() if agent == name or agent_id.startswith(name)]
    if len(matches) == 1:
        return matches[0]
    choices = [f"{each} ({subagents[each]})" if subagents[each] else each for each in matches or subagents]
    problem, choices = ("Several lanes match", choices) if matches else ("No lane matches", ["main", *choices])
    shown = ", ".join(choices[:_MAX_LANES_NAMED]) + (", ..." if len(choices) > _MAX_LANES_NAMED else "")
    raise InvalidArgumentError(f"{problem} {name!r}. Use one of: {shown}.")
