"""`cost_drivers` adds up what the sessions' money went on, and ranks it."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, tzinfo
from decimal import Decimal
from functools import reduce
from heapq import nlargest

from eventsink.billing.amounts import plain
from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import CostTotals
from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.drivers import kinds
from eventsink.drivers.attribution import Attributed, Attribution, attribute
from eventsink.drivers.conversation import SessionConversation, TurnExtent
from eventsink.errors import DamagedLogError, InvalidArgumentError, SessionNotFoundError
from eventsink.events.values import EXACT, Json, format_decimal
from eventsink.index.catalog.response_queries import SessionResponses
from eventsink.index.costs import CostReport, cost_query
from eventsink.session.many import Names, SkippedSession
from eventsink.session.state import apply_each
from eventsink.storage.reader import INVALID_RECORD_ERRORS, ignore_lost_tail
from eventsink.store import EventStore

DEFAULT_TOP = 3


@dataclass(frozen=True, slots=True)
class DriverPlace:
    """A place is a session, or one of its turns, in which money went on a driver.

    Attributes:
        session_id: The session's id.
        turn: The turn's number, or None for the whole session. What is sent again counts in the turn that added it.
        cost_usd: The dollars that went on the driver there.
        command: The command that shows it.
        turns: The dearest turns of a whole session.
    """

    session_id: str
    turn: int | None
    cost_usd: Decimal
    command: str
    turns: list[DriverPlace] = field(default_factory=list)

    def to_json(self) -> Json:
        """Return the place as JSON, with dollars as decimal strings."""
        shared = {"cost_usd": format_decimal(self.cost_usd), "command": self.command}
        if self.turn is not None:
            return {"turn": self.turn} | shared
        return {"session_id": self.session_id} | shared | {"turns": [each.to_json() for each in self.turns]}


@dataclass(frozen=True, slots=True)
class CostDriver:
    """A cost driver is one thing that money went on.

    Attributes:
        kind: What kind of thing it is, such as `tool_results` or `cache_misses`.
        mcp_server: The MCP server whose results or definitions these are, if any.
        name: What to call it. A part's name is a tool, a subagent, the likely cause of a cache miss, or the like.
        measured_usd: The dollars that follow from the provider's token counts alone.
        apportioned_usd: The dollars that are a share, by size, of what the provider counted.
        is_lower_bound: Whether it has a request that is unpriced, or that may have cost more than is recorded.
        sessions: The sessions in which it cost most.
        parts: Its parts, dearest first. They add up to it, and have no parts themselves.
    """

    kind: str
    mcp_server: str | None
    name: str
    measured_usd: Decimal
    apportioned_usd: Decimal
    is_lower_bound: bool
    sessions: list[DriverPlace]
    parts: list[CostDriver]

    @property
    def cost_usd(self) -> Decimal:
        """This is the sum of the measured and the apportioned dollars."""
        return plain(EXACT.add(self.measured_usd, self.apportioned_usd))

    def to_json(self) -> Json:
        """Return the driver as JSON, with dollars as decimal strings."""
        amounts = ("cost_usd", "measured_usd", "apportioned_usd")
        return (
            {"kind": self.kind, "mcp_server": self.mcp_server, "name": self.name}
            | {name: format_decimal(getattr(self, name)) for name in amounts}
            | {"is_lower_bound": self.is_lower_bound, "sessions": [each.to_json() for each in self.sessions]}
            | ({"parts": [each.to_json() for each in self.parts]} if self.parts else {})
        )


@dataclass(frozen=True, slots=True)
class DriverReport:
    """A driver report says what the money of a cost report went on.

    Attributes:
        drivers: The drivers, dearest first. They add up to `costs.total.cost_usd` exactly.
        costs: The cost report for the same filters, which says what is unpriced, skipped or outside the total.
    """

    drivers: list[CostDriver]
    costs: CostReport

    def to_json(self) -> Json:
        """Return the report as `eventsink cost --drivers --json` prints it."""
        of_costs = {name: value for name, value in self.costs.to_json().items() if name != "rows"}
        return {"drivers": [each.to_json() for each in self.drivers]} | of_costs


def cost_drivers(
    store: EventStore,
    *,
    since: date | str | None = None,
    until: date | str | None = None,
    tz: str | tzinfo = "UTC",
    tags: Mapping[str, str] | None = None,
    sessions: Names = None,
    workspace: PathLike | None = None,
    models: Names = None,
    programs: Names = None,
    projects: Names = None,
    branches: Names = None,
    within: Mapping[str, str | None] | None = None,
    top: int = DEFAULT_TOP,
    progress: Progress | None = None,
) -> DriverReport:
    """Rank what the money went on: tool results, instructions, cache misses, subagents and so on.

    The filters are those of `EventStore.costs`. Every session that has a chosen response is read, one at a time.

    Args:
        store: The store to read.
        since: The first day to count.
        until: The last day to count.
        tz: The time zone in which days begin.
        tags: Only responses that have all of these tags.
        sessions: Only this session id, or these.
        workspace: Only sessions that ran in this folder.
        models: Only these models.
        programs: Only sessions of these programs.
        projects: Only sessions of these projects.
        branches: Only responses on these git branches.
        within: Only the responses of one row of a cost report, given as its `keys`. Each value must match exactly.
        top: How many sessions each driver lists, and how many turns of each.
        progress: A function that is called with how much is done and the total.
    """
    if top < 0:
        raise InvalidArgumentError(f"top must be 0 or more, not {top}.")
    query = cost_query(
        store.internals.backend,
        since=since,
        until=until,
        tz=tz,
        tags=tags,
        sessions=sessions,
        workspace=workspace,
        models=models,
        programs=programs,
        projects=projects,
        branches=branches,
        within=within,
    )
    costs, total, ranking = store.internals.catalog.costs(query, progress), CostTotals(), _Ranking(top)
    skipped: list[SkippedSession] = list(costs.skipped_sessions)
    for chosen in store.internals.catalog.responses(query, skipped, progress):
        ranking.add(chosen.session.id, *_attribute_session(chosen, store.internals.prices))
        for response in chosen.responses:
            total.add(response.cost)
    # A session may have grown since the cost report was made.
    return DriverReport(ranking.drivers(), replace(costs, total=total, skipped_sessions=skipped))


def _attribute_session(chosen: SessionResponses, prices: PriceBook) -> tuple[Attribution, Mapping[int, TurnExtent]]:
    """The catalog has counted the responses of a log that cannot be read now, so they stay in the total."""
    conversation = SessionConversation(chosen.session.id)
    with suppress(SessionNotFoundError, DamagedLogError), chosen.session.read(ignore_lost_tail) as log:
        apply_each(log, log.up_to(chosen.head.seq), conversation.apply)
    try:
        return attribute(conversation, chosen.responses, prices), conversation.turns
    except INVALID_RECORD_ERRORS:  # a request's `context` may hold any value
        return attribute(SessionConversation(chosen.session.id), chosen.responses, prices), {}


_Key = tuple[str, str | None, str | None]  # a kind, an MCP server, and a part's name or None for the whole driver


class _Ranking:
    """A ranking keeps the sum of each driver and each part, and only their dearest sessions."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._sums: defaultdict[_Key, Attributed] = defaultdict(Attributed)
        self._places: defaultdict[_Key, list[DriverPlace]] = defaultdict(list)

    def add(self, session_id: str, attribution: Attribution, extents: Mapping[int, TurnExtent]) -> None:
        by_turn: defaultdict[_Key, defaultdict[int | None, Decimal]] = defaultdict(lambda: defaultdict(Decimal))
        for (purpose, turn), amount in attribution.items():
            for key in ((purpose.kind, purpose.mcp_server, name) for name in (None, purpose.name)):
                self._sums[key].add(amount)
                by_turn[key][turn] = EXACT.add(by_turn[key][turn], amount.cost)
        for key, costs in by_turn.items():
            places = [*self._places[key], self._place(session_id, costs, extents)]
            self._places[key] = nlargest(self._top, places, key=lambda each: each.cost_usd)

    def drivers(self) -> list[CostDriver]:
        parts: defaultdict[tuple[str, str | None], list[CostDriver]] = defaultdict(list)
        for kind, server, name in self._sums:
            if name is not None:
                parts[kind, server].append(self._driver((kind, server, name), name, []))
        return _ranked([self._driver((*key, None), _title(*key), _ranked(each)) for key, each in parts.items()])

    def _driver(self, key: _Key, name: str, parts: list[CostDriver]) -> CostDriver:
        amount = self._sums[key]
        dollars = plain(amount.measured), plain(amount.apportioned)
        return CostDriver(key[0], key[1], name, *dollars, amount.is_lower_bound, self._places[key], parts)

    def _place(
        self, session_id: str, costs: Mapping[int | None, Decimal], extents: Mapping[int, TurnExtent]
    ) -> DriverPlace:
        show = f"eventsink show {shlex.quote(session_id)}"
        dearest = nlargest(self._top, (turn for turn in costs if turn is not None), key=costs.__getitem__)
        turns = [
            DriverPlace(session_id, turn, plain(costs[turn]), "{} --at {} -n {}".format(show, *extents[turn]))
            for turn in dearest
        ]
        return DriverPlace(session_id, None, plain(reduce(EXACT.add, costs.values())), show, turns)


def _title(kind: str, mcp_server: str | None) -> str:
    return kinds.KINDS[kind] + (f": MCP {mcp_server}" if mcp_server else "")


def _ranked(drivers: list[CostDriver]) -> list[CostDriver]:
    return sorted(drivers, key=lambda each: (each.cost_usd.copy_negate(), each.name))
