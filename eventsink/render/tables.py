"""This module lays out session listings and cost reports for the terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, tzinfo
from decimal import Decimal
from typing import TYPE_CHECKING

from eventsink.billing.causes import UnpricedRequests
from eventsink.billing.report import CacheUse, CostRow
from eventsink.index.costs import PERIOD_KEYS, CostReport
from eventsink.projections.meta import SessionMeta
from eventsink.render.columns import Column, table_lines
from eventsink.render.text import cost_column, cost_label, details_of, dollars, one_line, plural, short_id
from eventsink.render.times import minute
from eventsink.render.windows import window_notes

if TYPE_CHECKING:
    from rich.table import Table

_BAR_CELLS = 12
_EIGHTHS = " ▏▎▍▌▋▊▉"
_MAX_ADVISED = 10
_MAX_NAMED = 5


def table(text_columns: Sequence[str], number_columns: Sequence[str] = ()) -> Table:
    from rich import box  # slow to import, and `ls` and `cost` do without it
    from rich.table import Table
    from rich.text import Text

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in text_columns:
        result.add_column(Text(one_line(name)), overflow="fold")
    for name in number_columns:
        result.add_column(name, justify="right", no_wrap=True)
    return result


def add_row(to: Table, *cells: str | None, style: str | None = None) -> None:
    from rich.text import Text

    to.add_row(*(Text(one_line(cell)) for cell in cells), style=style)


def sessions_table(sessions: Sequence[SessionMeta], room: int | None, zone: tzinfo = UTC) -> Iterator[str]:
    updated = [minute(meta.updated_at, zone) if meta.updated_at else "" for meta in sessions]
    columns = [
        Column("session", [one_line(meta.id) for meta in sessions], "text", abridge=short_id),
        Column(f"updated ({zone})", updated, "label", 2),
        Column("status", [one_line(meta.status, 16) for meta in sessions], "label", 5),
        *_detail_columns(sessions, (1, 3, 4)),
        Column("messages", [f"{meta.message_count:,}" for meta in sessions], expendable=6),
        Column("cost", cost_column([meta.cost for meta in sessions])),
    ]
    return table_lines(columns, room)


def _detail_columns(
    sessions: Sequence[SessionMeta | None], expendable: Sequence[int], without: Collection[str] = ()
) -> list[Column]:
    """Return the sessions' names, projects and programs. A column that would be empty is left out."""
    details = [details_of(meta) if meta else {} for meta in sessions]
    columns = [
        Column(name, [one_line(each.get(name), width) for each in details], "note", rank)
        for name, width, rank in zip(("name", "project", "program"), (40, 24, 24), expendable, strict=True)
    ]
    return [column for column in columns if any(column.cells) and column.title not in without]


def cost_table(
    report: CostReport, room: int | None, *, blocks: bool, sessions: Mapping[str, SessionMeta] | None = None
) -> Iterator[str]:
    """Return the lines of a cost report's table.

    `blocks` says whether the output can carry block characters, and `sessions` has the meta of those in its rows.
    """
    groups = report.rows if report.by else []
    sums = {f"{report.rest_groups:,} more": report.rest} if report.rest else {}
    sums["total"] = CostRow({}, report.total, report.cache)
    rows = [*groups, *sums.values()]
    costs, blank = [row.cost for row in rows], [""] * len(sums)
    highest = max((row.cost.cost_usd for row in groups), default=Decimal(0))
    keys = [
        Column(
            one_line(f"{key} ({report.tz})" if key in (*PERIOD_KEYS, "window") else key),
            [_key_cell(key, row.keys.get(key)) for row in groups] + (blank if number else list(sums)),
            "text",
            abridge=short_id if key == "session" else str,
        )
        for number, key in enumerate(report.by or [""])
    ]
    keys += _detail_columns([(sessions or {}).get(row.keys.get("session") or "") for row in rows], (1, 3, 4), report.by)
    figures = [
        Column("requests", [f"{cost.requests:,}" for cost in costs], expendable=5),
        Column("input", [f"{cost.input_tokens:,}" for cost in costs], expendable=9),
        Column("cache read", [f"{cost.cache_read_tokens:,}" for cost in costs], expendable=10),
        Column("cache write", [f"{c.cache_write_tokens + c.cache_write_1h_tokens:,}" for c in costs], expendable=11),
        Column("output", [f"{cost.output_tokens:,}" for cost in costs], expendable=8),
        Column("cached", [_percent(row.cache) for row in rows], expendable=7),
        Column("cost", cost_column(costs)),
    ]
    if report.total.lower_bound_requests:
        marked = [f"{cost.lower_bound_requests:,}" if cost.lower_bound_requests else "" for cost in costs]
        figures.insert(1, Column("marked +", marked, expendable=6))
    if len(groups) > 1 and highest > 0:
        bars = [_bar(row.cost.cost_usd / highest, blocks) for row in groups] + blank
        figures.append(Column("", bars, "label", 6 if "session" in report.by else 1))
    return table_lines([*keys, *figures], room, has_total=True)


def _key_cell(key: str, value: str | None) -> str:
    if key == "window" and value:
        return value[:16].replace("T", " ")  # the column's title names the zone
    return one_line(value or "(none)")


def cache_summary(report: CostReport) -> list[str]:
    total, cache = report.total, report.cache
    if total.prompt_tokens == total.input_tokens:
        return []
    summary = f"Cache: {_percent(cache)} of input was read from it."
    if cache.saved_usd > 0:
        summary += f" Caching saved {dollars(cache.saved_usd)}."
    elif cache.saved_usd < 0:
        summary += f" Caching cost {dollars(-cache.saved_usd)} more than it saved."
    if cache.requests_without_rates:
        summary += f" The saving is unknown for {plural(cache.requests_without_rates, 'request')} without rates."
    return [summary]


def cost_caveats(report: CostReport) -> list[str]:
    total, caveats = report.total, window_notes(report)
    if total.lower_bound_requests:
        marked = plural(total.lower_bound_requests, "request")
        caveats.append(f"{marked} may have cost more than is recorded, out of {total.requests:,}. A + marks them.")
        for each in report.lower_bounds:
            size = plural(each.requests, "request") + (f", {dollars(each.cost_usd)} recorded" if each.cost_usd else "")
            caveats.append(f"{each.reason[0].upper()}{each.reason[1:]} ({size}). {each.advice}")
    if total.unpriced_requests:
        models = _some([f"{one_line(model)}: {count:,}" for model, count in report.unpriced_models.items()])
        count = plural(total.unpriced_requests, "request")
        in_part = any(each.cause in ("rate", "priced_now") for each in report.unpriced)
        caveats.append(f"Not in the total: {'all or part of ' * in_part}{count} without a price ({models}).")
        caveats += _advice(report.unpriced)
    if report.unitemised:
        caveats.append(f"Not in the total: {_unitemised(report)}.")
    if inherited := report.inherited.requests:
        what = f"{plural(inherited, 'request')} ({cost_label(report.inherited)})"
        caveats.append(f"Not in the total: {what} that forks inherited from sessions that are not here.")
    if skipped := report.skipped_sessions:
        names = _some([one_line(each.session_id) for each in skipped])
        caveats.append(f"Not in the total: {plural(len(skipped), 'session')} that could not be read ({names}).")
    caveats += [one_line(f"Not in the total: {each}") for each in report.uncounted[:_MAX_ADVISED]]
    if (more := len(report.uncounted) - _MAX_ADVISED) > 0:
        caveats.append(f"`eventsink cost --json` lists {more:,} more under `uncounted`.")
    return caveats


def _advice(unpriced: list[UnpricedRequests]) -> list[str]:
    """Return a line for each model and cause, with the most requests first."""
    lines = []
    for each in sorted(unpriced, key=lambda each: -each.requests)[:_MAX_ADVISED]:
        whose = each.model + (f" from {each.provider}" if each.provider else "")
        lines.append(one_line(f"{whose} ({plural(each.requests, 'request')}): {each.reason}. {each.advice}"))
    more = len(unpriced) - _MAX_ADVISED
    return [*lines, f"`eventsink cost --json` has the advice for {more:,} more."] if more > 0 else lines


def budget_line(report: CostReport, limit: Decimal) -> str:
    verdict, spent = report.against_budget(limit), report.total.cost_usd
    if verdict == "over":
        return f"Over budget: {cost_label(report.total)} is {dollars(spent - limit)} more than {dollars(limit)}."
    if verdict == "within":
        return f"Within budget: {cost_label(report.total)} of {dollars(limit)}."
    unpriced, skipped = report.total.unpriced_requests, len(report.skipped_sessions)
    unknowns = [(unpriced, plural(unpriced, "unpriced request")), (skipped, plural(skipped, "skipped session"))]
    unknowns.append((len(report.uncounted), "uncounted spend"))
    causes = " and ".join(text for count, text in unknowns if count)
    return f"Budget undecided: {causes} could take it past {dollars(limit)}."


def _unitemised(report: CostReport) -> str:
    spends = report.unitemised
    tokens = sum(
        each.input_tokens + each.cache_read_tokens + each.cache_write_tokens + each.output_tokens for each in spends
    )
    what = plural(tokens, "token")
    if searches := sum(each.web_searches for each in spends):
        what += f" and {searches:,} web {'search' if searches == 1 else 'searches'}"
    if report.unitemised_usd:
        what += f" ({dollars(report.unitemised_usd)}{'+' * any(each.cost_usd is None for each in spends)})"
    sessions = plural(len({each.session_id for each in spends}), "session")
    return f"{what} that the agent's own running total shows but does not itemise, in {sessions}"


def _some(names: list[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _percent(cache: CacheUse) -> str:
    return "" if cache.hit_rate is None else f"{cache.hit_rate:.1%}"


def _bar(share: Decimal, blocks: bool) -> str:
    if share <= 0:
        return ""
    whole, eighths = divmod(max(round(share * _BAR_CELLS * 8), 1), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip() if blocks else "#" * max(whole, 1)
