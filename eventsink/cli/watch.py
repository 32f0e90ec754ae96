"""This module has the `replay` and `tail` commands."""

from __future__ import annotations

import _thread
import heapq
import select
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Annotated, NamedTuple

import typer
from pydantic_core import to_json

from eventsink.cli.common import (
    AsJson,
    SessionName,
    SessionNames,
    Zone,
    complain,
    exit_if,
    for_each,
    found_nothing,
    ignoring_closed_pipe,
    named_sessions,
    open_store,
    print_records,
    progress,
    resolve,
)
from eventsink.cli.show import Full
from eventsink.errors import InvalidArgumentError
from eventsink.index.scope import parse_zone
from eventsink.render.terminal.feed import Feed, paced, written_at
from eventsink.render.terminal.lookahead import PlacedEntry
from eventsink.render.terminal.screen import Screen
from eventsink.render.terminal.transcript import RecordFilter, TranscriptPrinter, heading
from eventsink.session.state import load_state
from eventsink.storage.chain import Record
from eventsink.storage.reader import warn_of_lost_tail
from eventsink.store import EventStore
from eventsink.transcript.excerpt import Excerpt
from eventsink.transcript.turn_costs import turn_costs

_MIN_SPEED, _MAX_PAUSE = 0.01, 86_400


def replay(
    context: typer.Context,
    session: SessionName,
    speed: Annotated[float, typer.Option(metavar="X", help="Play X times as fast.")] = 1,
    max_pause: Annotated[
        float, typer.Option(metavar="SECONDS", help="Cut longer pauses to this, before --speed applies.")
    ] = 2,
    full: Full = False,
    tz: Zone = "UTC",
    as_json: AsJson = False,
) -> None:
    """Play a session in its own rhythm. Nothing is run again.

    \b
    Example:
      eventsink replay last --speed 4
    """
    if not speed >= _MIN_SPEED:
        raise InvalidArgumentError(f"--speed must be {_MIN_SPEED} or more, not {speed:g}.")
    if not 0 <= max_pause <= _MAX_PAUSE:
        raise InvalidArgumentError(f"--max-pause must be from 0 to {_MAX_PAUSE:,} seconds, not {max_pause:g}.")
    store, zone = open_store(context), parse_zone(tz)
    reader, view = store.session(resolve(store, session)), RecordFilter(full or as_json)
    meta = reader.meta
    printer = TranscriptPrinter(view, Excerpt(), zone, None if as_json else turn_costs(reader.records(), Excerpt()))
    screen, entries = Screen(meta.head.seq), Excerpt().entry_reader()
    with ignoring_closed_pipe(), suppress(KeyboardInterrupt):
        if not as_json:
            screen.title(heading(meta))
        for pause, record in paced((each for each in reader.records() if view.shows(each.fields)), speed, max_pause):
            sys.stdout.flush()
            time.sleep(pause)
            if as_json:
                print_records([record])
            else:
                screen.write(printer.lines(PlacedEntry(entries.read(record))))


def tail(
    context: typer.Context,
    sessions: SessionNames = None,
    last: Annotated[int, typer.Option("--last", "-n", min=0, metavar="N", help="Begin with the last N records.")] = 10,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new ones until Ctrl-C.")] = False,
    full: Full = False,
    tz: Zone = "UTC",
    as_json: AsJson = False,
) -> None:
    """Print the latest records of some sessions or of all, and with -f, those that other processes then write.

    \b
    Examples:
      eventsink tail -f
      eventsink tail last -n 0 -f --json
    """
    store, view = open_store(context), RecordFilter(full or as_json)
    chosen = named_sessions(store, sessions)
    feed = Feed(store.internals.backend, view, parse_zone(tz))
    write = partial(_print_json, with_id=len(sessions or ()) != 1) if as_json else feed.show
    with ignoring_closed_pipe(), suppress(KeyboardInterrupt):
        updates = store.follow(chosen) if follow else None  # first, so that nothing falls between past and future
        backlog = _Backlog(store, view, last)
        is_incomplete = backlog.read(chosen)
        for session_id, record in backlog:
            write(session_id, record)
        if updates is None:
            if last and not backlog.heads and not is_incomplete and not as_json:
                found_nothing(store)
            exit_if(is_incomplete)
            return
        sys.stdout.flush()
        _stop_when_pipe_closes()
        for update in updates:
            if update.restarted:
                complain(f"{update.session_id}: {'its log has been replaced' if update.records else 'deleted'}.")
                backlog.heads.pop(update.session_id, None)
                feed.forget(update.session_id)
            for record in update.records:
                if record.fields["seq"] > backlog.heads.get(update.session_id, 0):
                    write(update.session_id, record)
            sys.stdout.flush()


class _Recent(NamedTuple):
    moment: datetime
    session_id: str
    seq: int
    record: Record


class _Backlog:
    """A backlog holds the last records of some sessions, merged by time. `heads` says how far each had got."""

    def __init__(self, store: EventStore, view: RecordFilter, size: int) -> None:
        self._store, self._view, self._size = store, view, min(size, sys.maxsize)
        self._newest: list[_Recent] = []
        self.heads: dict[str, int] = {}

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        return ((each.session_id, each.record) for each in sorted(self._newest))

    def read(self, chosen: Sequence[str] | None) -> bool:
        """Read the chosen sessions' last records, and return whether any session had to be skipped."""
        if not self._size:
            return False
        if chosen:
            return bool(for_each(chosen, self._take, "Reading")[1])
        with progress("Reading sessions") as report:
            sessions = self._store.sessions(limit=self._size, progress=report)
        return bool(for_each([meta.id for meta in sessions], self._take, "Reading")[1] or sessions.skipped_sessions)

    def _take(self, session_id: str) -> None:
        with self._store.internals.backend.session(session_id).read(warn_of_lost_tail) as log:
            meta = load_state(log).meta
            self.heads[session_id], moment = meta.head.seq, None
            shown = (record for record in log.backward(meta.head) if self._view.shows(record.fields))
            for record in islice(shown, self._size):
                # Clocks can step back, and a session's records must keep their order.
                stated = written_at(record)
                moment = min(moment or stated, stated)
                recent = _Recent(moment, session_id, record.fields["seq"], record)
                if len(self._newest) < self._size:
                    heapq.heappush(self._newest, recent)
                elif heapq.heappushpop(self._newest, recent) is recent:
                    return


def _print_json(session_id: str, record: Record, *, with_id: bool) -> None:
    if with_id:
        name = {"session_id": session_id}
        record = record._replace(line=to_json(name | record.fields | name))
    print_records([record])


def _stop_when_pipe_closes() -> None:
    """Stop once the pipe's reader has left. Otherwise `tail -f | head` would last until the next record came."""
    if sys.platform == "win32":
        return
    output = select.poll()
    output.register(sys.stdout, 0)  # errors and hang-ups are reported unasked

    def wait() -> None:
        output.poll()
        _thread.interrupt_main()

    threading.Thread(target=wait, daemon=True).start()
