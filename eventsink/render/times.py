"""These functions write a time as it is in the reader's zone."""

from __future__ import annotations

from datetime import datetime, tzinfo


def local_time(moment: datetime, zone: tzinfo) -> datetime:
    try:
        return moment.astimezone(zone)
    except OverflowError:  # within a day of year 1 or year 9999
        return moment


def minute(moment: datetime, zone: tzinfo) -> str:
    """Return a time such as `2026-03-02 13:00`."""
    return local_time(moment, zone).isoformat(" ")[:16]


def clock(moment: datetime, zone: tzinfo) -> str:
    """Return a time such as `13:00:59`."""
    return local_time(moment, zone).time().isoformat("seconds")


def zoned_time(moment: datetime, zone: tzinfo, *, seconds: bool = False) -> str:
    """Return a time such as `2026-03-02 13:00 CET`."""
    local = local_time(moment, zone)
    return f"{local:%Y-%m-%d %H:%M:%S %Z}" if seconds else f"{local:%Y-%m-%d %H:%M %Z}"
