"""Every session's meta. One that cannot be read is named and passed over."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from eventsink.projections.meta import SessionMeta
from eventsink.session.many import SkippedSession


class SessionList(list[SessionMeta]):
    """Sessions, newest first, and in `skipped_sessions` those that could not be read."""

    def __init__(self, sessions: Iterable[SessionMeta], skipped: list[SkippedSession]) -> None:
        never = datetime.min.replace(tzinfo=UTC)
        super().__init__(sorted(sessions, key=lambda meta: (meta.updated_at or never, meta.id), reverse=True))
        self.skipped_sessions = skipped


def has_tags(tags: Mapping[str, str], wanted: Mapping[str, str] | None) -> bool:
    return not wanted or wanted.items() <= tags.items()
