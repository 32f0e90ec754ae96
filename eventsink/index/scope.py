"""What a pass over the logs themselves covers: which sessions, days and names."""

from __future__ import annotations

from datetime import date, datetime, tzinfo
from fnmatch import fnmatchcase

from eventsink.errors import InvalidArgumentError
from eventsink.index.costs import parse_day, parse_zone
from eventsink.session.many import Names, as_list


class Days:
    """Whole days in a zone, both ends included."""

    def __init__(self, since: date | str | None, until: date | str | None, tz: str | tzinfo) -> None:
        self.since, self.until, self._zone = parse_day(since, date.min), parse_day(until, date.max), parse_zone(tz)
        if self.since > self.until:
            raise InvalidArgumentError(f"since ({self.since}) is after until ({self.until}). Swap them.")

    def __contains__(self, moment: datetime) -> bool:
        return self.since <= moment.astimezone(self._zone).date() <= self.until

    def begin_after(self, moment: datetime) -> bool:
        return moment.astimezone(self._zone).date() < self.since


class Patterns:
    """Names or patterns such as `gpt-4*`, in any case. None stands for every name."""

    def __init__(self, names: Names) -> None:
        self._patterns = None if names is None else [name.lower() for name in as_list(names) or ()]

    def __contains__(self, name: str) -> bool:
        name = name.lower()
        return self._patterns is None or any(name == each or fnmatchcase(name, each) for each in self._patterns)
