"""These are the rules for days, zones and name patterns that costs, repricing and the tool audit share."""

from __future__ import annotations

from datetime import UTC, date, datetime, tzinfo
from fnmatch import fnmatchcase
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from eventsink.errors import InvalidArgumentError
from eventsink.session.many import Names, as_list


class Days:
    """This is a range of whole days in one time zone. It includes both ends, and either may be left open."""

    def __init__(self, since: date | str | None, until: date | str | None, tz: str | tzinfo) -> None:
        self.since, self.until, self.zone = _parse_day(since, date.min), _parse_day(until, date.max), parse_zone(tz)
        if self.since > self.until:
            raise InvalidArgumentError(f"since ({self.since}) is after until ({self.until}). Swap them.")

    def __contains__(self, moment: datetime) -> bool:
        return self.since <= self.day_of(moment) <= self.until

    @property
    def is_bounded(self) -> bool:
        return (self.since, self.until) != (date.min, date.max)

    def day_of(self, moment: datetime) -> date:
        return moment.astimezone(self.zone).date()


class Patterns:
    """Patterns match names, either whole or with wildcards as in `gpt-4*`, in any case. None matches every name."""

    def __init__(self, names: Names) -> None:
        self.matches_all = names is None
        self._patterns = [name.lower() for name in as_list(names) or ()]

    def __contains__(self, name: str) -> bool:
        name = name.lower()
        return self.matches_all or any(name == each or fnmatchcase(name, each) for each in self._patterns)


def parse_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, tzinfo):
        return zone
    try:
        return UTC if zone.upper() == "UTC" else ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgumentError(f"Unknown time zone {zone!r}. Use an IANA name such as Europe/Paris.") from None


def _parse_day(day: str | date | None, default: date) -> date:
    if isinstance(day, datetime):
        raise InvalidArgumentError("since and until are whole days. Pass a date, not a datetime.")
    try:
        return date.fromisoformat(day) if isinstance(day, str) else day or default
    except ValueError:
        raise InvalidArgumentError(f"{day!r} is not a date. Write it as 2026-12-25.") from None
