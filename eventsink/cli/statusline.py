"""This module holds the `statusline` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated

import typer

from eventsink.billing.totals import CostTotals
from eventsink.billing.windows import CurrentWindow
from eventsink.cli.common import Zone, open_store, say
from eventsink.errors import EventSinkError, InvalidArgumentError, SessionLockedError, StorageUnavailableError
from eventsink.events.values import Json
from eventsink.formats.claude_code.files import NAME
from eventsink.index.catalog.refresh import OutOfTimeError
from eventsink.index.scope import Days
from eventsink.render.text import cost_label, one_line, plural
from eventsink.render.windows import estimate, time_left
from eventsink.retention import is_gone
from eventsink.store import EventStore
from eventsink.transfer.running_session import import_running, source_of

CATCH_UP_SECONDS = 2.0
_CENTS = 2
_MAX_REASON = 200


def statusline(
    context: typer.Context,
    tz: Zone = "UTC",
    usage_only: Annotated[bool, typer.Option("--usage-only", help="Leave the text behind.")] = False,
) -> None:
    """Print the session's, today's and the window's cost, for Claude Code's status line.

    It reads Claude Code's JSON from standard input, and imports that session first.
    Whatever goes wrong is said on the line, and the exit status is 0.

    \b
    Examples:
      eventsink statusline --tz local
    """
    try:
        given = _read_input()
        line = " · ".join(_parts(open_store(context), given, Days("today", "today", tz), usage_only))
    except Exception as error:  # Claude Code would show nothing at all for a failure
        line = f"eventsink: {_reason(error)}"
    say(line)


def _read_input() -> Json:
    with suppress(ValueError, RecursionError):
        match None if sys.stdin.isatty() else json.loads(sys.stdin.buffer.read()):
            case dict(given) if isinstance(given.get("transcript_path"), str):
                return given
    raise InvalidArgumentError("Standard input must be Claude Code's status-line JSON, with a transcript_path.")


def _parts(store: EventStore, given: Json, today: Days, usage_only: bool) -> Iterator[str]:
    session_id, problems = _update(store, given, usage_only)
    catalog, is_behind = store.internals.catalog, bool(problems)
    if session_id and is_gone(store.internals.backend.session(session_id)):
        yield "session deleted"
    else:
        listed = catalog.meta_of([session_id] if session_id else [])
        cost = next((meta.cost for meta in listed.values()), CostTotals())
        yield f"session {_amount(cost, is_behind)}"
    try:
        spend, lacking = catalog.recent_spend(NAME, today, CATCH_UP_SECONDS)
    except OutOfTimeError:
        yield from ("today ?", "window ?")
        problems.append("still reading the store; `eventsink ls` finishes that")
    else:
        is_behind = is_behind or bool(lacking)
        yield f"today {_amount(spend.today, is_behind)}"
        yield _window(spend.window, is_behind)
        problems += [f"{plural(lacking, 'gap')} in the store; `eventsink cost` says more"] if lacking else []
    yield from _reported_limit(given, today.zone)
    yield from problems[:1]


def _update(store: EventStore, given: Json, usage_only: bool) -> tuple[str | None, list[str]]:
    """Import the session. Return its id, and why it is not up to date."""
    session_id = named if isinstance(named := given.get("session_id"), str) else None
    try:
        if source := source_of(Path(given["transcript_path"]).expanduser()):
            session_id = source.session_id
            reasons = [one_line(each, _MAX_REASON) for each in import_running(store, source, usage_only=usage_only)]
        else:
            reasons = []
    except StorageUnavailableError:
        raise
    except SessionLockedError:
        reasons = ["another process is writing the session"]
    except (EventSinkError, OSError) as error:
        reasons = [_reason(error)]
    return session_id, [f"not up to date: {each}" for each in reasons]


def _amount(cost: CostTotals, is_behind: bool) -> str:
    label = cost_label(cost, _CENTS)
    return f"{label}+" if is_behind and label[-1].isdigit() else label


def _window(window: CurrentWindow | None, is_behind: bool) -> str:
    if window is None:
        return f"window {_amount(CostTotals(), is_behind)}"
    rate = window.burn_rate_usd_per_hour
    pace = "" if rate is None else f"{estimate(window, rate, _CENTS)}/h, "
    return f"window {_amount(window.cost, is_behind)} ({pace}{time_left(window)})"


def _reported_limit(given: Json, zone: tzinfo) -> Iterator[str]:
    """Yield what Claude Code itself says of the plan's five-hour limit, which it does only for a subscription."""
    match given:
        case {
            "rate_limits": {
                "five_hour": {"used_percentage": int(used) | float(used), "resets_at": int(second) | float(second)}
            }
        }:
            with suppress(ValueError, OverflowError, OSError):
                yield f"limit {used:.0f}% until {datetime.fromtimestamp(second, zone):%H:%M}"


def _reason(error: Exception) -> str:
    return one_line(str(error) if isinstance(error, EventSinkError | OSError) else repr(error), _MAX_REASON)
