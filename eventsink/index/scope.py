"""These are the rules for days, zones, tags and name patterns that costs, repricing and the tool audit share."""

from __future__ import annotations

import re
from bisect import bisect
from calendar import monthrange
from datetime import UTC, date, datetime, timedelta, tzinfo
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from eventsink.errors import InvalidArgumentError
from eventsink.events.base import now
from eventsink.events.values import EPOCH
from eventsink.session.many import Names, as_list

_HOUR, _DAY = 3600, 86_400
_AGES = {"today": "0d", "yesterday": "1d"}
_FIRST, _LAST = ((day - EPOCH.date()).days * _DAY for day in (date.min, date.max))


class Days:
    """This is a range of whole days in one time zone. It includes both ends, and either may be left open."""

    def __init__(self, since: date | str | None, until: date | str | None, tz: str | tzinfo) -> None:
        self.zone = parse_zone(tz)
        self.since = date.min if since is None else parse_days(since, self.zone)[0]
        self.until = date.max if until is None else parse_days(until, self.zone)[1]
        if self.since > self.until:
            raise InvalidArgumentError(f"since ({self.since}) is after until ({self.until}). Swap them.")

    def __contains__(self, moment: datetime) -> bool:
        return self.since <= self.day_of(moment) <= self.until

    @property
    def is_bounded(self) -> bool:
        return (self.since, self.until) != (date.min, date.max)

    def narrowed_to(self, first: date, last: date) -> Days:
        if first > self.until or last < self.since:
            raise InvalidArgumentError(f"The days from {first} to {last} lie outside the other dates. Widen those.")
        return Days(max(first, self.since), min(last, self.until), self.zone)

    def period_before(self) -> Days | None:
        """Return the days to compare these with, or None if these have no start. An open end counts as today.

        Whole months follow as many whole months, and this month so far follows the same days of the last.
        Any other range follows one of its own length.
        """
        today = now().astimezone(self.zone).date()
        first, last = self.since, today if self.until == date.max else self.until
        if first == date.min or last < first:
            return None
        end, length = first - timedelta(days=1), last - first
        try:
            if first.day == 1 and last.day == monthrange(last.year, last.month)[1]:
                year, month = divmod(2 * (first.year * 12 + first.month) - (last.year * 12 + last.month) - 2, 12)
                return Days(date(year, month + 1, 1), end, self.zone)
            if self.until == date.max and first == today.replace(day=1):
                return Days(end.replace(day=1), min(end, end.replace(day=1) + length), self.zone)
            return Days(end - length, end, self.zone)
        except (ValueError, OverflowError):  # it would begin before the year 1
            return None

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


class ExactNames(Patterns):
    """These patterns match only themselves, in their own case."""

    def __init__(self, names: Names) -> None:
        self.matches_all, self._patterns = names is None, as_list(names) or []

    def __contains__(self, name: str) -> bool:
        return self.matches_all or name in self._patterns


ANY_NAME = Patterns(None)


def parse_tags(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair[1:]:
            raise InvalidArgumentError(f"A tag is written KEY=VALUE, such as customer=acme, not {pair!r}.")
    return dict(pair.split("=", 1) for pair in pairs or ())


def parse_zone(zone: str | tzinfo) -> tzinfo:
    """Return the zone with an IANA name. `local` is this machine's."""
    if isinstance(zone, tzinfo):
        return zone
    try:
        if zone.lower() == "local":
            from tzlocal import get_localzone

            return get_localzone()
        return UTC if zone.upper() == "UTC" else ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgumentError(
            f"Unknown time zone {zone!r}. Use an IANA name such as Europe/Paris, or `local`."
        ) from None


def parse_period(kind: str, label: str) -> tuple[date, date]:
    """Return the first and the last day of a `day`, `week` or `month`, given its value in a report."""
    if kind != "week":
        return parse_days(label, UTC)
    try:
        return date.fromisoformat(f"{label}-1"), date.fromisoformat(f"{label}-7")
    except ValueError:
        raise InvalidArgumentError(f"{label!r} is not a week. Write it as 2026-W52.") from None


def parse_days(when: date | str, zone: tzinfo) -> tuple[date, date]:
    """Return the first and the last day of a date, a month, `today`, `yesterday`, or an age such as `7d` or `2w`."""
    if isinstance(when, datetime):
        raise InvalidArgumentError("since and until are whole days. Pass a date, not a datetime.")
    if isinstance(when, date):
        return when, when
    text = str(when).strip()
    try:
        if month := re.fullmatch(r"(\d{4})-(\d\d?)", text):
            first = date(int(month[1]), int(month[2]), 1)
            return first, first.replace(day=monthrange(first.year, first.month)[1])
        if age := re.fullmatch(r"(\d+) ?([dw])", _AGES.get(text.lower(), text.lower())):
            day = now().astimezone(zone).date() - timedelta(days=int(age[1]) * (7 if age[2] == "w" else 1))
        else:
            day = date.fromisoformat(text)
    except (ValueError, OverflowError):
        raise InvalidArgumentError(
            f"{when!r} is not a date. Write it as 2026-12-25, 2026-12, 7d, 2w, today or yesterday."
        ) from None
    return day, day
