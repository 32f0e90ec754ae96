"""This module arranges a cost report as the sections of a page, where each period and group leads to its sessions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eventsink.index.costs import PERIOD_KEYS, CostReport
from eventsink.render.pages.cost_chart import chart, day_of
from eventsink.render.pages.cost_shares import Share, ranked

_ALWAYS_RANKED = ("model", "session", "workspace")
_NEVER_SERIES = ("session", "window")  # few of them last from one bar to the next
_MAX_SERIES = 5  # and the rest: base.css has six colours
_MAX_RANKED = 15
_MAX_BEHIND = 10
_MAX_BEHIND_BARS = 500  # over the whole chart


class SessionsBehind(NamedTuple):
    """These are the dearest sessions of one period or group, with the id of the element that lists them."""

    anchor: str
    share: Share
    sessions: list[Share]


class RankedSection(NamedTuple):
    anchor: str
    key: str
    shares: list[Share]
    behind: list[SessionsBehind]


def ranked_keys(keys: Sequence[str]) -> list[str]:
    """Return the keys that get a table. Those that were asked for come first, but `session` is asked for by default."""
    return [*dict.fromkeys([*(key for key in keys if key not in (*PERIOD_KEYS, "session")), *_ALWAYS_RANKED])]


class CostSections:
    """These are the chart and the tables of a report that has rows, and is grouped by `day` and `ranked_keys(keys)`."""

    def __init__(self, report: CostReport, keys: Sequence[str]) -> None:
        rows, tables = report.rows, ranked_keys(keys)
        self.first, self.last = day_of(rows[0]), day_of(rows[-1])
        self.session_count = len({row.keys["session"] for row in rows})
        split = next(key for key in tables if key not in _NEVER_SERIES)
        self.chart = chart(split, ranked(rows, split, _MAX_SERIES), self.first, self.last, keys)
        most = max(1, min(_MAX_BEHIND, _MAX_BEHIND_BARS // len(self.chart.bars)))
        self.periods = [_behind(f"period-{bar.total.name}", bar.total, most) for bar in self.chart.bars]
        self.rankings = [_section(report, key, number) for number, key in enumerate(tables, 1)]
        self.savings = ranked(rows, "model", _MAX_RANKED, "cache.saved_usd")
        unpriced = [row for row in rows if row.cost.unpriced_requests]
        self.unpriced = ranked(unpriced, "session", _MAX_RANKED, "cost.unpriced_requests")
        self._behind = {self.chart.period: self.periods} | {each.key: each.behind for each in self.rankings}
        self._anchors = {
            (key, each.share.name, each.share.is_rest): each.anchor
            for key, lists in self._behind.items()
            for each in lists
        }

    def address(self, key: str, share: Share) -> str | None:
        """Return the link to the sessions of a period or a group, if the page lists them."""
        anchor = self._anchors.get((key, share.name, share.is_rest))
        return anchor and f"#{anchor}"

    def session_ids(self) -> Iterator[str]:
        """Yield the id of each session that the page names."""
        tables = [self.unpriced, *(each.shares for each in self.rankings if each.key == "session")]
        tables += [each.sessions for lists in self._behind.values() for each in lists]
        return (share.name for table in tables for share in table if share.name and not share.is_rest)


def _section(report: CostReport, key: str, number: int) -> RankedSection:
    anchor = f"by-tag-{number}" if key.startswith("tag:") else f"by-{key}"
    shares = ranked(report.rows, key, _MAX_RANKED)
    groups = [] if key == "session" else shares
    behind = [_behind(f"{anchor}-{rank}", share, _MAX_BEHIND) for rank, share in enumerate(groups, 1)]
    return RankedSection(anchor, key, shares, behind)


def _behind(anchor: str, share: Share, most: int) -> SessionsBehind:
    return SessionsBehind(anchor, share, ranked(share.rows, "session", most))
