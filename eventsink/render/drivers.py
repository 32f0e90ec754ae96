"""This module lays out a report of cost drivers for the terminal and for CSV."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import reduce

from eventsink.billing.totals import CostTotals
from eventsink.drivers.report import CostDriver, DriverReport
from eventsink.events.values import EXACT
from eventsink.projections.meta import SessionMeta
from eventsink.render.columns import Column, table_lines
from eventsink.render.text import cost_column, decimal_places, dollars, facts, one_line, title_of

CSV_HEADER = (
    *("kind", "mcp_server", "name", "cost_usd", "measured_usd", "apportioned_usd", "is_lower_bound"),
    *("top_session", "top_turn", "command"),
)
METHOD = (
    "Measured dollars follow from the provider's token counts. Apportioned dollars are shares of those counts, by size."
    " A message costs again with each request that carries it, and that counts in the turn that added it."
)
_NOTES = {
    "cache_misses": "A cache miss costs what was paid beyond the price of a cache read. Its cause is the likely one.",
    "unrecorded_input": (
        "Input not in the log was billed, but no stored message accounts for it."
        " Most coding agents do not write their instructions and tool definitions to their files."
    ),
}
_MAX_PARTS = 5
_MINOR_SHARE = Decimal("0.1")


def driver_table(report: DriverReport, room: int | None) -> Iterator[str]:
    """Return the lines of a table that has each driver, its dearest parts beneath it, and the total."""
    rows: list[tuple[str, Sequence[CostDriver]]] = []
    for driver in report.drivers:
        parts = driver.parts
        if driver.kind == "prompts":  # its one part says nothing more
            parts = []
        shown = parts if len(parts) <= _MAX_PARTS + 1 else parts[:_MAX_PARTS]
        rows += [(driver.name, [driver]), *((f"  {part_name(part)}", [part]) for part in shown)]
        if rest := parts[len(shown) :]:
            rows.append((f"  {len(rest):,} more", rest))
    total = report.costs.total
    costs = [*(_as_totals(drivers) for _, drivers in rows), total]
    rows.append(("total", report.drivers))
    places = decimal_places(cost.cost_usd for cost in costs)

    def amounts(name: str) -> list[str]:
        return [dollars(amount, places) if (amount := _sum(drivers, name)) else "" for _, drivers in rows]

    shares = [f"{cost.cost_usd / total.cost_usd:.1%}" if total.cost_usd > 0 else "" for cost in costs]
    columns = [
        Column("driver", [one_line(name) for name, _ in rows], "text"),
        Column("cost", cost_column(costs)),
        Column("share", shares, expendable=1),
        Column("measured", amounts("measured_usd"), expendable=2),
        Column("apportioned", amounts("apportioned_usd")),
    ]
    return table_lines(columns, room, has_total=True)


def places_to_look(
    report: DriverReport, sessions: Mapping[str, SessionMeta], room: int | None, *, is_brief: bool
) -> Iterator[str]:
    """Yield each driver's dearest sessions and turns. A command is never cut, so that it can be copied.

    If the list `is_brief`, a minor driver has only one session.
    """
    places = decimal_places([report.costs.total.cost_usd, *(driver.cost_usd for driver in report.drivers)])
    yield "Where to look (each command shows the dearest turn)"
    for driver in report.drivers:
        yield one_line(driver.name)
        is_minor = driver.cost_usd <= report.costs.total.cost_usd * _MINOR_SHARE
        for session in driver.sessions[: 1 if is_brief and is_minor else None]:
            meta = sessions.get(session.session_id)
            cost = dollars(session.cost_usd, places) if session.cost_usd or not driver.is_lower_bound else "unpriced"
            turns = ", ".join(str(each.turn) for each in session.turns)
            title = one_line((meta and title_of(meta)) or session.session_id, 40)
            where = turns and f"turn{'s' * (len(session.turns) > 1)} {turns}"
            yield one_line(f"  {facts(cost, where, title)}", room)
            yield f"    {one_line((session.turns or [session])[0].command)}"


def driver_notes(report: DriverReport) -> list[str]:
    return [METHOD, *(_NOTES[driver.kind] for driver in report.drivers if driver.kind in _NOTES)]


def csv_rows(report: DriverReport) -> Iterator[list[object]]:
    """Yield a row for each part, so that a column adds up to the total. A cost that is wholly unknown is empty."""
    for part in (part for driver in report.drivers for part in driver.parts):
        is_known = part.cost_usd or not part.is_lower_bound
        amounts = [each if is_known else None for each in (part.cost_usd, part.measured_usd, part.apportioned_usd)]
        place = next((place for session in part.sessions for place in (*session.turns, session)), None)
        where = (place.session_id, place.turn, place.command) if place else (None,) * 3
        yield [part.kind, part.mcp_server, part.name, *amounts, str(part.is_lower_bound).lower(), *where]


def part_name(part: CostDriver) -> str:
    return part.name.removeprefix(f"mcp__{part.mcp_server}__") if part.mcp_server else part.name


def _sum(drivers: Sequence[CostDriver], name: str) -> Decimal:
    return reduce(EXACT.add, (getattr(driver, name) for driver in drivers), Decimal(0))


def _as_totals(drivers: Sequence[CostDriver]) -> CostTotals:
    """Return totals that `cost_column` marks as it would these drivers' requests."""
    is_marked = any(driver.is_lower_bound for driver in drivers)
    return CostTotals(requests=1, unpriced_requests=is_marked, cost_usd=_sum(drivers, "cost_usd"))
