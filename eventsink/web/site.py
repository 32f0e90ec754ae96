"""A site is what all the screens of one server share."""

from __future__ import annotations

from eventsink.diagnostics import Progress
from eventsink.store import EventStore
from eventsink.tool_audit import ToolAudit
from eventsink.transcript.current import TranscriptCache
from eventsink.web.import_status import ImportStatus
from eventsink.web.jobs import Jobs
from eventsink.web.live import ChangeFeed

INDEXING = "Indexing for search"
_SESSIONS, _TOOLS = "Reading sessions", "Reading tool calls"


class Site:
    """A site holds the store, the feed of its changes and the jobs that read it.

    Each `read_` method brings something up to date, or raises `StillWorkingError`, which shows the progress.
    """

    def __init__(self, store: EventStore) -> None:
        self.store, self.backend, self.catalog = store, store.internals.backend, store.internals.catalog
        self.feed, self.jobs = ChangeFeed(self.backend), Jobs()
        self.transcripts = TranscriptCache()
        self.import_status: ImportStatus | None = None

    def show_import(self, status: ImportStatus) -> None:
        self.import_status = status
        self.feed.set_notice("import", status.notice)

    def warm_up(self) -> None:
        self.jobs.start(_SESSIONS, self._catch_up)

    def read_sessions(self) -> None:
        self.jobs.finish(_SESSIONS, self._catch_up)

    def read_tool_calls(self) -> None:
        self.read_sessions()
        self.jobs.finish(_TOOLS, lambda progress: ToolAudit(self.store, outcomes=[]).report(progress=progress))

    def read_text(self) -> None:
        self.jobs.finish(INDEXING, lambda progress: self.store.open_search_index(progress=progress))

    def _catch_up(self, progress: Progress) -> None:
        self.catalog.catch_up(progress=progress)
