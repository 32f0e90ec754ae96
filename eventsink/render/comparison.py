"""This module draws a comparison of two sessions for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import groupby
from typing import Any

from eventsink.comparison.behaviour import RunTotals
from eventsink.comparison.sessions import AlignedTurn, Comparison
from eventsink.render.columns import Column, table_lines
from eventsink.render.text import cost_label, decimal_places, dollars, duration, one_line, plural, printable

_MAX_SAME_IN_A_ROW, _PROMPT_WIDTH = 3, 60


def comparison_lines(comparison: Comparison, limit: int, room: int | None) -> Iterator[str]:
    """Yield the aligned turns, the first `limit` differences and the figures of both sessions."""
    differences = comparison.differences
    if differences:
        count = plural(len(differences), "difference")
        yield f"The sessions first part in turn {differences[0].turn}, with {count} in all."
        yield ""
        yield from table_lines(_turn_columns(comparison.turns), room)
    else:
        yield "The sessions behaved alike."
    for difference in differences[:limit]:
        yield ""
        yield printable(str(difference))
    if len(differences) > limit:
        yield f"\n{len(differences) - limit:,} more: raise --limit to see them."
    yield ""
    yield from table_lines(_figure_columns(comparison.before, comparison.after), room)
    yield from map(printable, comparison.not_compared)


def _turn_columns(turns: list[AlignedTurn]) -> list[Column]:
    rows: list[tuple[str, ...]] = []
    for is_same, group in groupby(turns, lambda turn: turn.is_same):
        first, *rest = same = list(group)
        if is_same and len(same) > _MAX_SAME_IN_A_ROW:
            rows.append((f"{first.before}-{rest[-1].before}", f"{first.after}-{rest[-1].after}", "same", "", ""))
            continue
        for turn in same:
            state = "only A" if turn.after is None else "only B" if turn.before is None else "differs"
            numbers = ("" if number is None else str(number) for number in (turn.before, turn.after))
            calls = ", ".join(f"+{b}" if a is None else f"-{a}" if b is None else a for a, b in turn.calls)
            rows.append((*numbers, "same" if is_same else state, one_line(turn.prompt, _PROMPT_WIDTH), one_line(calls)))
    a, b, states, prompts, tools = map(list, zip(*rows, strict=True))
    return [
        Column("A", a),
        Column("B", b),
        Column("Turn", states, "label"),
        Column("Prompt", prompts, "note"),
        Column("Calls", tools, "note", expendable=1),
    ]


def figure_rows(a: RunTotals, b: RunTotals) -> list[list[str]]:
    """Return each figure's title, its value in both sessions and the change."""

    def row(title: str, read: Callable[[RunTotals], Any], show: Callable[[Any], str] = "{:,}".format) -> list[str]:
        change = read(b) - read(a)
        return [
            title,
            show(read(a)),
            show(read(b)),
            f"{'+' if change > 0 else '-'}{show(abs(change))}" if change else "",
        ]

    places = decimal_places([a.cost.cost_usd, b.cost.cost_usd])
    cost = row("Cost", lambda each: each.cost.cost_usd, lambda amount: dollars(amount, places))
    cost[1:3] = cost_label(a.cost, places), cost_label(b.cost, places)
    if a.cost.unpriced_requests or b.cost.unpriced_requests:
        cost[3] = "unknown"
    return [
        cost,
        row("Requests", lambda each: each.cost.requests),
        row("Tokens in", lambda each: each.cost.prompt_tokens),
        row("Tokens out", lambda each: each.cost.output_tokens),
        row("Working time", lambda each: each.seconds, lambda seconds: duration(timedelta(seconds=seconds))),
        row("Tool calls", lambda each: each.calls),
        row("Failures", lambda each: each.failures),
    ]


def _figure_columns(a: RunTotals, b: RunTotals) -> list[Column]:
    titles, before, after, changes = map(list, zip(*figure_rows(a, b), strict=True))
    return [Column("", titles, "label"), Column("A", before), Column("B", after), Column("Change", changes)]
