"""This module reads which responses a cost screen's address chooses, and makes the links that keep that choice."""

from __future__ import annotations

import shlex
from dataclasses import replace
from datetime import date, timedelta
from typing import Any, NamedTuple

from eventsink.billing.windows import CurrentWindow
from eventsink.events.base import now
from eventsink.index.costs import PERIOD_KEYS, CostQuery, Groups, cost_query, group_text, parse_groups, parse_keys
from eventsink.index.scope import Days
from eventsink.render.pages.cost_shares import Share
from eventsink.web.addresses import address
from eventsink.web.visit import Visit

TURN = "turn"
_DEFAULT_DAYS = 30
_NEXT_KEYS = {"session": None, "day": "project", "week": "day", "month": "day"}
_OPTIONS = ("project", "program", "model", "branch", "tag")  # the command spells these as the address does


class TrailStep(NamedTuple):
    key: str
    value: str | None
    href: str


class CostScope:
    """A scope is the filters of an address, and the groups that were entered, which its `in` parameters list in order.

    Without dates, a session or `range=all`, it covers the 30 days that end with the latest spend.
    """

    def __init__(self, visit: Visit) -> None:
        self._visit, self.within = visit, parse_groups(visit.all("in"))
        self.filters: dict[str, Any] = visit.filters | {
            "models": visit.all("model") or None,
            "sessions": visit.all("session") or None,
            "within": self.within,
        }
        visit.site.read_sessions()
        self.query: CostQuery = cost_query(visit.site.backend, **self.filters)
        self.today, keys = now().astimezone(visit.zone).date(), self.query.sessions.keys
        self.is_one_session = keys is not None and len(keys) == 1
        self._dates: dict[str, object] = {}  # links spell the default out, so that new spend cannot move it
        is_all_time = visit.choice("range", ("", "all")) or keys is not None or "window" in self.within
        self.is_default = not (is_all_time or self.query.days.is_bounded)
        if self.is_default and (last := visit.site.catalog.last_day_of_spend(self.query)):
            first = date.fromordinal(max(1, last.toordinal() - _DEFAULT_DAYS + 1))
            self._dates = {"since": first, "until": last}
            self.filters |= self._dates
            self.query = replace(self.query, days=self.query.days.narrowed_to(first, last))
        self.by = parse_keys(visit.all("by")) or (TURN if self.is_one_session else "model",)

    def grouped(self) -> CostQuery:
        return cost_query(self._visit.site.backend, self.by, **self.filters)

    def link(self, path: str = "/cost", /, **changes: object) -> str:
        return self._visit.link(path, **self._dates | {"turn": None, "response": None} | changes)

    def into(self, groups: Groups, **changes: object) -> str:
        """Return the link that enters a group, and splits it by the next key that says something."""
        entered = self.within | dict(sorted(groups.items(), key=lambda group: group[0] == "window"))
        by = next((after for key, after in _NEXT_KEYS.items() if key in groups), "session")
        if by in entered:
            by = "session"
        if by == "session" and self.is_one_session:
            by = None
        return self.link(**_steps(entered) | {"by": by} | changes)

    def address(self, key: str, share: Share) -> str | None:
        """Return the link of a chart's bar or series."""
        return None if share.is_rest else self.into({key: share.name})

    def trail(self) -> list[TrailStep]:
        """Return the way back: everything, and then each group, split as it was when the next one was chosen."""
        groups = list(self.within.items())
        splits = [*self.within, self._visit.all("by")]
        return [
            TrailStep(key, value, self.link(**_steps(dict(groups[:depth])), by=splits[depth]))
            for depth, (key, value) in enumerate([("", None), *groups])
        ]

    def ranges(self) -> list[tuple[str, str, bool]]:
        """Return the words and the link of each quick choice of dates, and whether it is the present one."""
        month = self.today.replace(day=1)
        this_month, last_month = (f"{day:%Y-%m}" for day in (month, month - timedelta(days=1)))
        choices = {
            "Today": ("today", None),
            "7 days": ("6d", None),
            "30 days": ("29d", None),
            "This month": (this_month, None),
            "Last month": (last_month, last_month),
            "All time": (None, None),
        }
        given = self.filters["since"], self.filters["until"]
        return [
            (
                words,
                self.link(
                    self._visit.request.url.path,
                    since=since,
                    until=until,
                    range=None if since else "all",
                    **self._undated(),
                ),
                given == (since, until),
            )
            for words, (since, until) in choices.items()
        ]

    def period(self, days: Days) -> str:
        """Return the link to the same groups on other days."""
        return self.link(since=days.since, until=days.until, **self._undated())

    def window(self, window: CurrentWindow) -> str:
        """Return the link to all of a current window, which no filter applies to."""
        groups = {"program": window.program, "window": window.start.isoformat(timespec="minutes")}
        return address("/cost", **_steps(groups), by="session", range="all", tz=self._visit.text("tz"))

    def _undated(self) -> dict[str, object]:
        return _steps({key: value for key, value in self.within.items() if key not in (*PERIOD_KEYS, "window")})

    def command(self, *options: str) -> str:
        """Return the command that chooses the same responses."""
        words = ["eventsink", "cost", *options]
        days = self.query.days
        for name, day in ("since", days.since), ("until", days.until):
            words += [f"--{name}", str(day)] if day not in (date.min, date.max) else []
        words += ["--tz", str(days.zone)]
        words += [word for name in _OPTIONS for value in self._visit.all(name) for word in (f"--{name}", value)]
        groups = (group_text(key, value) for key, value in self.within.items() if key not in PERIOD_KEYS)
        words += [word for group in groups for word in ("--within", group)]
        sessions = self._visit.all("session")
        return shlex.join([*words, "--", *sessions] if sessions else words)


def _steps(groups: Groups) -> dict[str, object]:
    return {"in": [group_text(key, value) for key, value in groups.items()]}
