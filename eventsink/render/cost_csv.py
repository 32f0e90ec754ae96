"""This module lays out a cost report for CSV."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, fields

from eventsink.billing.report import CostRow
from eventsink.billing.totals import CostTotals
from eventsink.index.costs import CostReport


def cost_csv(report: CostReport) -> tuple[list[str], Iterator[list[object]]]:
    """Return the header and the rows. There is no total, so that a column can be summed."""
    figures = [field.name for field in fields(CostTotals)]
    return [*report.by, *figures, "cache_hit_rate", "cache_saved_usd"], map(_csv_row, report.rows)


def _csv_row(row: CostRow) -> list[object]:
    """Return a row's cells. An amount that is wholly unknown is an empty cell, not a zero."""
    *counts, spent = astuple(row.cost)
    saved = row.cache.saved_usd
    return [
        *row.keys.values(),
        *counts,
        None if row.cost.unpriced_requests and not spent else spent,
        row.cache.hit_rate,
        None if row.cache.requests_without_rates and not saved else saved,
    ]
