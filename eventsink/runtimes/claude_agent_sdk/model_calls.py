"""This module collects a compaction's model requests, which the CLI writes to a file and never sends to a store."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from eventsink.events.values import Json
from eventsink.formats.common.reading import SourceReader
from eventsink.threads import in_thread

LANE = "model-calls"
SUBPATH = f"subagents/agent-{LANE}"  # this lane is not a subagent that the SDK could resume
FLUSH_SECONDS = 0.25  # the CLI writes each file a tenth of a second late
MAX_WAITS = 8


class ModelCallFile:
    """A model call file holds those requests for one CLI process.

    It lies beside the transcript, in a folder that the SDK removes after a resumed run.
    """

    def __init__(self, transcript_path: str) -> None:
        self._path = Path(transcript_path).with_suffix("") / "subagents" / LANE / "calls.jsonl.record"
        self._signature: object = None
        self._taken = self._taken_at_boundary = self._unanswered = 0

    @property
    def is_idle(self) -> bool:
        """This is true if every request in the file has been answered."""
        return self._unanswered <= 0

    async def collect(self, store: Callable[[list[Json]], Awaitable[None]]) -> None:
        """Pass any new entries in the file to `store`."""
        reading, taken = SourceReader(), self._taken
        if (stamp := reading.fs.stamp(self._path)) == self._signature:
            return
        if entries := await in_thread(self._entries_after, taken, reading):
            await store(entries)
        calls = [entry["attachment"] for entry in entries if isinstance(entry.get("attachment"), dict)]
        self._unanswered += sum(("sent" in call) - ("came" in call) for call in calls)
        self._signature, self._taken = stamp, taken + len(entries)

    async def collect_compaction(self, store: Callable[[list[Json]], Awaitable[None]]) -> None:
        """Collect the requests of a compaction that has just ended, waiting briefly for the CLI to write them."""
        for _ in range(MAX_WAITS):
            await asyncio.sleep(FLUSH_SECONDS)
            await self.collect(store)
            if self._taken > self._taken_at_boundary and self.is_idle:
                break
        self._taken_at_boundary, self._unanswered = self._taken, 0

    def _entries_after(self, taken: int, reading: SourceReader) -> list[Json]:
        with suppress(FileNotFoundError):
            return [line.value for line in islice(reading.lines(self._path), taken, None)]
        return []
