"""This module decides which records show that a session was really used. Its age is counted from the last of them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta

from eventsink.events.base import uuid_time
from eventsink.events.values import Json

CLOCK_SKEW = timedelta(minutes=5)  # an event that is dated further ahead than this is in the future

_MAINTENANCE_TYPES = frozenset({"repair", "usage_correction"})
_RESTORED_BY_REWIND = frozenset({"interrupt_cleared", "state_saved"})
_LABELLING_FIELDS = frozenset(
    {"seq", "type", "uuid", "ts", "more", "hash", "tags", "from_now_on", "program", "parent_session_id"}
)


@dataclass(slots=True)
class Activity:
    """This projection finds the time of the last activity. `is_in_rewind` says that a rewind's batch goes on."""

    is_in_rewind: bool = False

    def after(self, record: Json, latest: datetime | None) -> datetime | None:
        """Return the time of the last activity once `record` is applied, if it was `latest` before.

        The clock plays no part, so the log always gives the same time: a record is in the future if its uuid says so.
        """
        if self._is_maintenance(record):
            return latest
        moment = datetime.fromisoformat(record["ts"])
        is_jump = latest is None or moment - latest > CLOCK_SKEW  # a uuid is too slow to read for every record
        if is_jump and (made := uuid_time(record["uuid"])) and moment - made > CLOCK_SKEW:
            return latest if latest or "replaces" in record else made  # a deletion made that uuid
        return moment if latest is None or moment > latest else latest

    def _is_maintenance(self, record: Json) -> bool:
        kind = record["type"]
        if (kind == "context_set" and record.get("reason") == "rewind") or (
            self.is_in_rewind and kind in _RESTORED_BY_REWIND
        ):
            self.is_in_rewind = "more" in record
            return True
        self.is_in_rewind = False
        if kind == "session_updated":
            return record.keys() <= _LABELLING_FIELDS
        return kind in _MAINTENANCE_TYPES
