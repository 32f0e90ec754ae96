"""These are the rules for days, zones and name patterns that costs, repricing and the tool audit share."""

from __future__ import annotations

from bisect import bisect
from datetime import UTC, date, datetime, timedelta, tzinfo
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from eventsink.errors import InvalidArgumentError
from eventsink.events.values import EPOCH
from eventsink.session.many import Names, as_list

_HOUR, _DAY = 3600, 86_400
_FIRST, _LAST = ((day - EPOCH.date()).days * _DAY for day in (date.min, date.max))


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

    def day_at(self, second: int) -> date:
        """Return the day of a time in seconds since 1970."""
        return self.day_of(EPOCH + timedelta(seconds=second))

    @cached_property
    def spans(self) -> list[range]:
        """These are the seconds since 1970 that lie in the days. Clocks that go back over midnight leave a gap."""
        start, stop = ((day - EPOCH.date()).days * _DAY for day in (self.since, self.until))
        stop += _DAY
        # No zone is a day from UTC, so only the changes of the clocks within a day of either end matter.
        cuts = {start - _DAY, stop - _DAY, stop + _DAY, *self._clock_changes(start), *self._clock_changes(stop)}
        spans: list[range] = []
        if self.since == date.min:  # a zone's earliest offset is its local mean time, which would make an odd edge
            start -= 2 * _DAY
        for first, last in pairwise(sorted(cuts)):
            offset = self._offset_at(first)
            if span := range(max(first, start - offset), min(last, stop - offset)):
                spans.append(range(spans.pop().start, span.stop) if spans and spans[-1].stop == span.start else span)
        return spans

    def _clock_changes(self, near: int) -> list[int]:
        """Return the seconds within a day of `near` at which the zone's offset changes."""

        def first_change(after: int, offset: int) -> int:
            return after + bisect(range(after, after + _HOUR), False, key=lambda at: self._offset_at(at) != offset)

        offsets = [(hour, self._offset_at(hour)) for hour in range(near - _DAY, near + _DAY + 1, _HOUR)]
        return [first_change(hour, offset) for (hour, offset), (_, later) in pairwise(offsets) if later != offset]

    def _offset_at(self, second: int) -> int:
        moment = EPOCH + timedelta(seconds=max(_FIRST + _DAY, min(second, _LAST - _DAY)))
        return (moment.astimezone(self.zone).replace(tzinfo=UTC) - moment) // timedelta(seconds=1)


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
