"""This module writes a time together with its zone."""

from __future__ import annotations

from datetime import datetime, tzinfo


def zoned_time(moment: datetime, zone: tzinfo, *, seconds: bool = False) -> str:
    """Return a time such as `2026-03-02 13:00 CET`."""
    try:
        local = moment.astimezone(zone)
    except OverflowError:  # within a day of year 1 or year 9999
        local = moment
    return f"{local:%Y-%m-%d %H:%M:%S %Z}" if seconds else f"{local:%Y-%m-%d %H:%M %Z}"
