"""This module puts the current five-hour windows and the reported limits into words."""

from __future__ import annotations

from decimal import Decimal

from eventsink.billing.windows import CurrentWindow
from eventsink.events.base import now
from eventsink.index.costs import CostReport
from eventsink.projections.usage_limits import UsageLimit
from eventsink.render.text import cost_label, decimal_places, dollars, one_line, plural


def window_notes(report: CostReport) -> list[str]:
    """Return a sentence for each current window and each limit of a report."""
    return [
        *(window_note(window, report.tz) for window in report.current_windows),
        *(limit_note(limit, report.tz) for limit in report.limits),
    ]


def time_left(window: CurrentWindow) -> str:
    hours, minutes = divmod(-int((window.as_of.timestamp() - window.end.timestamp()) // 60), 60)
    return f"{hours} h {minutes} min left" if hours else f"{minutes} min left"


def estimate(window: CurrentWindow, usd: Decimal, places: int) -> str:
    """Format dollars that were worked out from a window's cost, with the mark that the cost has."""
    return dollars(usd, places) + "+" * cost_label(window.cost).endswith("+")


def window_note(window: CurrentWindow, zone: str) -> str:
    whose = f" of {one_line(window.program)}" if window.program else ""
    rate, projected = window.burn_rate_usd_per_hour, window.projected_usd
    places = decimal_places([window.cost.cost_usd])
    note = f"Current window{whose}: {window.start:%H:%M} to {window.end:%H:%M} ({zone}), {time_left(window)}. "
    note += f"So far {cost_label(window.cost, places)}."
    if rate is None or projected is None:
        return note
    return f"{note} At {estimate(window, rate, places)} an hour, it will end at {estimate(window, projected, places)}."


def limit_note(limit: UsageLimit, zone: str) -> str:
    whose = limit.program + (f" ({one_line(limit.name)})" if limit.name != limit.program else "")
    period = f" for {_period(limit.window_minutes)}" if limit.window_minutes else ""
    note = f"Limit of {whose}{period}: {limit.used_percent:g}% used, "
    note += f"as reported at {limit.reported_at:%Y-%m-%d %H:%M} ({zone})."
    if not limit.resets_at:
        return f"{note} It gave no time for the reset."
    return f"{note} It {'resets' if limit.resets_at > now() else 'was reset'} at {limit.resets_at:%Y-%m-%d %H:%M}."


def _period(minutes: int) -> str:
    """Name a period. Early versions of Codex report a minute less than its length."""
    for unit, length in ("day", 1440), ("hour", 60):
        if minutes % length in (0, length - 1):
            return plural((minutes + 1) // length, unit)
    return plural(minutes, "minute")
