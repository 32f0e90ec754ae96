"""A session filter chooses sessions, and a session list holds the meta of those that were chosen."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.events.lifecycle import EMPTY
from eventsink.index.scope import ANY_NAME, Days, Patterns
from eventsink.projections.meta import SessionMeta
from eventsink.session.many import Names, SkippedSession


@dataclass(frozen=True)
class SessionFilter:
    """A session passes the filter if it meets every condition that is given.

    With `ever_tagged`, a tag also counts if the session had it earlier or has it on a response. For `idle_since` the
    catalog gives only candidates, which `retention.list_sessions` checks. One of `branches` must be one that the
    session was ever on, and one of the days in `under_way` must lie between its first and its last activity.
    """

    keys: Collection[str] | None = None
    tags: Mapping[str, str] | None = None
    workspace: PathLike | None = None
    statuses: Collection[str] | None = None
    idle_since: datetime | None = None
    ever_tagged: bool = False
    programs: Patterns = ANY_NAME
    projects: Patterns = ANY_NAME
    branches: Patterns = ANY_NAME
    under_way: Days | None = None

    def where_run(self, programs: Names, projects: Names, branches: Names) -> SessionFilter:
        """Return this filter with conditions on the program, the project and the git branch."""
        return replace(self, programs=Patterns(programs), projects=Patterns(projects), branches=Patterns(branches))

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
