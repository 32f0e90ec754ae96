"""This module reads the usage limits that Codex reports, from the lines that an import keeps in `native`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from eventsink.events.values import EPOCH, Json

CODEX = "codex"


@dataclass(frozen=True, slots=True)
class UsageLimit:
    """This is how much of one of its plan's limits a program said was used. Its times are in the report's zone.

    Attributes:
        program: The program that reported it.
        name: The program's name for the set of limits, since some models have their own.
        window_minutes: The length of the period that the limit covers, if it was given.
        used_percent: The share that was used, from 0 to 100.
        reported_at: When the program said so.
        resets_at: When the period ends, if it was given.
    """

    program: str
    name: str
    window_minutes: int | None
    used_percent: float
    reported_at: datetime
    resets_at: datetime | None

    def to_json(self) -> Json:
        """Return the fields as JSON values."""
        values = {name: getattr(self, name) for name in self.__slots__}
        return {name: each.isoformat() if isinstance(each, datetime) else each for name, each in values.items()}


def limits_in(record: Json, zone: tzinfo) -> Iterator[UsageLimit]:
    """Yield the limits in a record. A fork's copy has none, since its time is that of the copying."""
    match record:
        case {"native_format": "codex", "native": {"payload": {"type": "token_count", "rate_limits": dict(limits)}}}:
            for slot in () if record.get("inherited") else ("primary", "secondary"):
                with suppress(TypeError, ValueError, KeyError, OverflowError):  # the line is as Codex wrote it
                    yield _limit(limits, slot, datetime.fromisoformat(record["ts"]), zone)


def _limit(limits: Json, slot: str, reported_at: datetime, zone: tzinfo) -> UsageLimit:
    # The first versions wrote `primary_used_percent` and the like, and gave no time for the reset.
    window = dict(limits.get(slot) or {name.removeprefix(f"{slot}_"): value for name, value in limits.items()})
    used, minutes = float(window["used_percent"]), window.get("window_minutes")
    if not 0 <= used < float("inf"):
        raise ValueError(used)
    resets_at = None
    match window:
        case {"resets_at": str(text)}:
            resets_at = datetime.fromisoformat(text)
        case {"resets_at": int(second) | float(second)}:
            resets_at = EPOCH + timedelta(seconds=second)
        case {"resets_in_seconds": int(seconds) | float(seconds)}:
            resets_at = reported_at + timedelta(seconds=seconds)
    return UsageLimit(
        program=CODEX,
        name=str(limits.get("limit_name") or limits.get("limit_id") or CODEX),
        window_minutes=int(minutes) if minutes else None,
        used_percent=used,
        reported_at=reported_at.astimezone(zone),
        resets_at=resets_at and resets_at.astimezone(zone),
    )
