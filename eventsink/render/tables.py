"""Listings and reports for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from eventsink.index.costs import CostReport
from eventsink.projections.meta import SessionMeta
from eventsink.projections.totals import CostTotals
from eventsink.render.text import cost_label, one_line, plural


def table(text_columns: Sequence[str], number_columns: Sequence[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in text_columns:
        result.add_column(Text(one_line(name)), overflow="fold")
    for name in number_columns:
        result.add_column(name, justify="right", no_wrap=True)
    return result


def add_row(to: Table, *cells: str | None, style: str | None = None) -> None:
    to.add_row(*(Text(one_line(cell)) for cell in cells), style=style)


def sessions_table(sessions: Iterable[SessionMeta]) -> Table:
    result = table(["session", "updated (UTC)", "status", "name"], ["messages", "cost"])
    for meta in sessions:
        updated = f"{meta.updated_at:%Y-%m-%d %H:%M}" if meta.updated_at else None
        name = one_line(meta.name or meta.goal, 40)
        add_row(result, meta.id, updated, meta.status, name, f"{meta.message_count:,}", cost_label(meta.cost))
    return result


def cost_table(report: CostReport) -> Table:
    result = table(report.by or [""], ["requests", "input", "cache read", "cache write", "output", "cost"])
    for row in report.rows if report.by else ():
        add_row(result, *(value or "(none)" for value in row.keys.values()), *_figures(row.cost))
    add_row(result, "total", *[""] * (len(report.by) - 1), *_figures(report.total), style="bold")
    return result


def cost_caveats(report: CostReport) -> list[str]:
    total, caveats = report.total, []
    if total.unpriced_requests:
        count = plural(total.unpriced_requests, "request")
        caveats.append(f"Not in the total: {count} without a price. Rates for more models go in prices.toml.")
    if total.lower_bound_requests:
        caveats.append(f"{plural(total.lower_bound_requests, 'request')} may have cost more than is recorded.")
    if report.skipped_sessions:
        caveats.append(f"Not in the total: {plural(len(report.skipped_sessions), 'session')} that could not be read.")
    return caveats


def _figures(cost: CostTotals) -> list[str]:
    written = cost.cache_write_tokens + cost.cache_write_1h_tokens
    counts = (cost.requests, cost.input_tokens, cost.cache_read_tokens, written, cost.output_tokens)
    return [*(f"{count:,}" for count in counts), cost_label(cost)]
