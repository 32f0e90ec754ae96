"""A session filter chooses sessions, and a session list holds the meta of those that were chosen."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.events.lifecycle import EMPTY
from eventsink.projections.meta import SessionMeta
from eventsink.session.many import SkippedSession


@dataclass(frozen=True)
class SessionFilter:
    """A session passes the filter if it meets every condition that is given.

    With `ever_tagged`, a tag also counts if the session had it earlier or has it on a response. For `idle_since` the
    catalog gives only candidates, which `retention.list_sessions` checks.
    """

    keys: Collection[str] | None = None
    tags: Mapping[str, str] | None = None
    workspace: PathLike | None = None
    statuses: Collection[str] | None = None
    idle_since: datetime | None = None
    ever_tagged: bool = False

    def workspace_names(self) -> set[str] | None:
        """Return the workspace as it was given, since it may be another machine's, and as this machine resolves it."""
        if not (workspace := self.workspace):
            return None
        resolved = os.path.realpath(os.path.expanduser(workspace))  # noqa: PTH111 - Path's raises for an unknown user
        return {str(workspace), str(Path(workspace)), resolved}


class SessionList(list[SessionMeta]):
    """A session list holds the meta of some `sessions`, with the most recently updated first and empty ones last.

    Its `skipped_sessions` attribute holds those that were `skipped` because they could not be read.
    """

    def __init__(self, sessions: Iterable[SessionMeta], skipped: list[SkippedSession]) -> None:
        never = datetime.min.replace(tzinfo=UTC)
        super().__init__(
            sorted(sessions, key=lambda meta: (meta.status != EMPTY, meta.updated_at or never, meta.id), reverse=True)
        )
        self.skipped_sessions = skipped
