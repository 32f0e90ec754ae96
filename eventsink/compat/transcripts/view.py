"""This module reads a transcript from a session's log."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from eventsink.events.values import Json
from eventsink.formats.common.transcripts import (
    STATE_KEY,
    STATE_NAMESPACE,
    TRANSCRIPT_TYPES,
    TranscriptMeta,
    transcript_meta,
)
from eventsink.projections.state import SessionState
from eventsink.session.context import context_backward
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession, not_found
from eventsink.storage.reader import LogReader, warn_of_lost_tail


class TranscriptView(NamedTuple):
    """A transcript view reads a transcript as of the point in the log that `state` has reached."""

    log: LogReader
    state: SessionState

    @property
    def meta(self) -> TranscriptMeta:
        return transcript_meta(self.state.meta)

    def backward(self) -> Iterator[Json]:
        """Yield the transcript's messages, custom messages and other entries, last first."""
        return context_backward(self.log, self.state, types=TRANSCRIPT_TYPES)

    def records(self) -> list[Json]:
        return list(self.backward())[::-1]

    def history_backward(self) -> Iterator[Json]:
        return (record.fields for record in self.log.backward(self.state.meta.head))

    def saved_state(self) -> Json | None:
        """Return the record of the application's latest state, or None if there is none or it was deleted."""
        if "state_saved" in self.state.meta.event_counts:
            for record in self.history_backward():
                is_state = record["type"] in ("state_saved", "state_deleted")
                if is_state and (record.get("namespace"), record["key"]) == (STATE_NAMESPACE, STATE_KEY):
                    return record if record["type"] == "state_saved" else None
        return None


@contextmanager
def open_view(session: StoredSession) -> Iterator[TranscriptView]:
    with session.read(warn_of_lost_tail) as log:
        state = load_state(log)
        if state.meta.head.seq == 0:  # its first write is still under way
            raise not_found(session)
        yield TranscriptView(log, state)
