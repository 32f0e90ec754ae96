"""This module opens the session that an address names, for the screens that show one."""

from __future__ import annotations

from contextlib import AbstractContextManager

from eventsink.diagnostics import Progress
from eventsink.errors import SessionNotFoundError
from eventsink.render.pages.turn_groups import grouped_turns
from eventsink.render.text import one_line
from eventsink.render.times import minute
from eventsink.transcript.current import CurrentTranscript
from eventsink.web.visit import Visit


def open_current(visit: Visit) -> AbstractContextManager[CurrentTranscript]:
    """Open the session's transcript, or raise `StillWorkingError` while a long one is read."""
    site = visit.site
    session = site.backend.session(visit.session_id)
    if not session.exists():
        site.transcripts.forget(session)
        deleted = session.deleted_at()
        fate = f"was deleted on {minute(deleted, visit.zone)}" if deleted else "is not in this store"
        raise SessionNotFoundError(f"The session {one_line(session.id, 200)} {fate}.")

    def read(progress: Progress) -> None:
        with site.transcripts.open(session, progress) as current:
            grouped_turns(current.model)

    if not site.transcripts.has_read(session):
        site.jobs.finish(f"Reading the session {session.id}", read)
    return site.transcripts.open(session)
