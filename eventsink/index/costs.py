"""Cost reports. Each response is filtered and grouped by its own time, model and tags."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json
from eventsink.index.listing import SkippedSession, has_tags, read_each
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log
from eventsink.projections.meta import SessionMeta
from eventsink.projections.totals import UNKNOWN_MODEL, CostTotals, is_charged

GROUP_KEYS = ("session", "day", "week", "month", "model", "provider", "workspace", "agent")

Group = tuple[str | None, ...]


@dataclass(frozen=True, slots=True)
class CostRow:
    keys: dict[str, str | None]
    cost: CostTotals


@dataclass(frozen=True, slots=True)
class CostReport:
    by: tuple[str, ...]
    rows: list[CostRow]
    total: CostTotals
    skipped_sessions: list[SkippedSession]

    @property
    def complete(self) -> bool:
        """Whether every response has a price and every session could be read."""
        return not (self.total.unpriced_requests or self.skipped_sessions)

    def to_json(self) -> Json:
        return {
            "rows": [row.keys | row.cost.to_json() for row in self.rows],
            "total": self.total.to_json(),
            "complete": self.complete,
            "skipped_sessions": [skipped.session_id for skipped in self.skipped_sessions],
        }


@dataclass(frozen=True)
class CostQuery:
    by: tuple[str, ...]
    zone: tzinfo = UTC
    since: date = date.min
    until: date = date.max
    tags: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in self.by:
            if key not in GROUP_KEYS and not (key.startswith("tag:") and len(key) > 4):
                raise InvalidArgumentError(f"Cannot group by {key!r}. Use {', '.join(GROUP_KEYS)} or tag:KEY.")
        if self.since > self.until:
            raise InvalidArgumentError(f"since ({self.since}) is after until ({self.until}). Swap them.")

    def run(self, folders: Iterable[SessionFolder]) -> CostReport:
        skipped: list[SkippedSession] = []
        groups: defaultdict[Group, CostTotals] = defaultdict(CostTotals)
        total = CostTotals()
        for session in read_each(folders, self._group_session, skipped):
            for group, cost in session.items():
                groups[group].add(cost)
                total.add(cost)
        ordered = sorted(groups, key=lambda group: [(value is None, value) for value in group])
        rows = [CostRow(dict(zip(self.by, group, strict=True)), groups[group]) for group in ordered]
        return CostReport(self.by, rows, total, skipped)

    def _group_session(self, log: Log, meta: SessionMeta) -> dict[Group, CostTotals]:
        groups: defaultdict[Group, CostTotals] = defaultdict(CostTotals)
        for usage, _, _ in log.forward(stop=meta.head.offset):
            if is_charged(usage):
                day, tags = (
                    datetime.fromisoformat(usage["ts"]).astimezone(self.zone).date(),
                    meta.tags | usage.get("tags", {}),
                )
                if self.since <= day <= self.until and has_tags(tags, self.tags):
                    values = {
                        "session": meta.id,
                        "workspace": meta.workspace,
                        "day": day.isoformat(),
                        "week": f"{day:%G-W%V}",
                        "month": day.isoformat()[:7],
                        "model": usage.get("model") or UNKNOWN_MODEL,
                        "provider": usage.get("provider"),
                        "agent": usage.get("agent"),
                    } | {f"tag:{key}": value for key, value in tags.items()}
                    groups[tuple(map(values.get, self.by))].add(CostTotals.of(usage))
        return groups


def parse_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    keys = (key.strip() for part in ([by] if isinstance(by, str) else by) for key in part.split(","))
    return tuple(dict.fromkeys(key for key in keys if key))


def parse_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, tzinfo):
        return zone
    try:
        return UTC if zone.upper() == "UTC" else ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgumentError(f"Unknown time zone {zone!r}. Use an IANA name such as Europe/Paris.") from None


def parse_day(day: str | date | None, default: date) -> date:
    if isinstance(day, datetime):
        raise InvalidArgumentError("since and until are whole days. Pass a date, not a datetime.")
    try:
        return date.fromisoformat(day) if isinstance(day, str) else day or default
    except ValueError:
        raise InvalidArgumentError(f"{day!r} is not a date. Write it as 2026-12-25.") from None
