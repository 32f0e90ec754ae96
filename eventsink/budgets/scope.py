"""A scope says which responses a budget counts, and a window is one day or month of it."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, tzinfo
from typing import Literal, NamedTuple, Self

from eventsink.errors import InvalidArgumentError
from eventsink.index.catalog.schema import QUARTER_SECONDS
from eventsink.index.scope import parse_zone
from eventsink.recording.tags import checked_tags
from eventsink.storage.ids import session_key

Period = Literal["day", "month"]

_DAY = timedelta(days=1)
_DAY_SECONDS = 86_400


class Window(NamedTuple):
    """A window is the days from `since` to `until`, which are the seconds from `start` up to `end`."""

    start: int = -sys.maxsize
    end: int = sys.maxsize
    since: date | None = None
    until: date | None = None

    def covers(self, time: float) -> bool:
        return self.start <= time < self.end


@dataclass(frozen=True, slots=True)
class Scope:
    """A scope has the tags as sorted `names` and their `values`. Equal scopes count the same responses."""

    session_id: str | None
    names: tuple[str, ...]
    values: tuple[str, ...]
    period: Period | None
    zone: tzinfo = field(compare=False)  # some zones have no hash
    zone_name: str

    @classmethod
    def parse(
        cls, session_id: str | None, tags: Mapping[str, str] | None, period: Period | None, tz: str | tzinfo
    ) -> Self:
        if period not in (None, "day", "month"):
            raise InvalidArgumentError(f"period must be 'day' or 'month', not {period!r}.")
        if not isinstance(tags, Mapping | None):
            raise InvalidArgumentError(f"tags must be a mapping such as {{'tenant': 'acme'}}, not {tags!r}.")
        if not isinstance(tz, str | tzinfo):
            raise InvalidArgumentError(f"tz must be a tzinfo or an IANA name such as Europe/Paris, not {tz!r}.")
        checked, zone = checked_tags(tags), parse_zone(tz)
        names = tuple(sorted(checked))
        return cls(session_id, names, tuple(checked[name] for name in names), period, zone, repr(zone))

    @property
    def tags(self) -> dict[str, str]:
        return dict(zip(self.names, self.values, strict=True))

    @property
    def key(self) -> str | None:
        """This is the key of the one session that counts, or None if all do."""
        return None if self.session_id is None else session_key(self.session_id)

    @property
    def is_per_session(self) -> bool:
        """A scope without tags or a period counts each session apart."""
        return not (self.names or self.period)

    def window_at(self, moment: datetime) -> Window:
        if self.period is None:
            return Window()
        since = until = moment.astimezone(self.zone).date()
        if self.period == "month":
            since = since.replace(day=1)
            until = (since + 31 * _DAY).replace(day=1) - _DAY
        return Window(self._start_of(since), self._start_of(until + _DAY), since, until)

    def _start_of(self, day: date) -> int:
        """Search for a day's first second, since a change of the clocks may skip its midnight or repeat it."""

        def day_at(time: int) -> date:
            return datetime.fromtimestamp(time, self.zone).date()

        in_utc = (day - date(1970, 1, 1)).days * _DAY_SECONDS
        quarters = range(in_utc - _DAY_SECONDS, in_utc + _DAY_SECONDS + 1, QUARTER_SECONDS)
        start = quarters[bisect_left(quarters, day, key=day_at)]
        if day_at(start - 1) >= day:
            raise InvalidArgumentError(f"The zone {self.zone} is not a whole number of quarter hours from UTC.")
        return start


def values_of(names: tuple[str, ...], tags: Mapping[str, str]) -> tuple[str | None, ...]:
    """Return the values that `tags` has for `names`. A scope applies if they equal its own."""
    return tuple(map(tags.get, names))
