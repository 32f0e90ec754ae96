"""A session filter chooses sessions, and a session list holds the meta of those that were chosen."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.events.lifecycle import EMPTY
from eventsink.events.report_json import report_json
from eventsink.events.values import Json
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
    parent_key: str | None = None
    outcomes: Sequence[Collection[str]] = ()  # for each of these, a call must have one of its outcomes

    def where_run(self, programs: Names, projects: Names, branches: Names) -> SessionFilter:
        """Return this filter with conditions on the program, the project and the git branch."""
        return replace(self, programs=Patterns(programs), projects=Patterns(projects), branches=Patterns(branches))

    def for_session(self, key: str) -> SessionFilter:
        """Return the filter for one session that has passed. Only the branches still choose among its records."""
        return SessionFilter([key], branches=self.branches)

    def workspace_names(self) -> set[str] | None:
        """Return the workspace as it was given, since it may be another machine's, and as this machine resolves it."""
        if not (workspace := self.workspace):
            return None
        resolved = os.path.realpath(os.path.expanduser(workspace))  # noqa: PTH111 - Path's raises for an unknown user
        return {str(workspace), str(Path(workspace)), resolved}


@dataclass(frozen=True, slots=True)
class FileEdit:
    """A file edit is a tool call that wrote, edited or patched a file.

    Attributes:
        path: The file, with forward slashes. A relative path is joined to the session's workspace, if it has one.
        seq: The number of the record that made the call.
        uuid: The uuid of that record.
        ts: When the call was made.
        tool: The name of the tool.
        tool_call_id: The id that the model gave the call.
        agent_id: The subagent that made the call, or None for the main agent.
    """

    path: str
    seq: int
    uuid: str
    ts: datetime
    tool: str
    tool_call_id: str
    agent_id: str | None

    def to_json(self) -> Json:
        """Return the fields as JSON values."""
        return report_json(self)


class SessionList(list[SessionMeta]):
    """A session list holds the meta of some `sessions`, with the most recently updated first and empty ones last.

    Its `skipped_sessions` attribute holds those that were `skipped` because they could not be read. If the
    sessions were chosen by an edited file, `edits` has the calls that edited it, by session id.
    """

    def __init__(
        self,
        sessions: Iterable[SessionMeta],
        skipped: list[SkippedSession],
        edits: Mapping[str, list[FileEdit]] | None = None,
    ) -> None:
        never = datetime.min.replace(tzinfo=UTC)
        super().__init__(
            sorted(sessions, key=lambda meta: (meta.status != EMPTY, meta.updated_at or never, meta.id), reverse=True)
        )
        self.skipped_sessions = skipped
        self.edits = dict(edits or {})
