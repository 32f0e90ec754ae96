"""This module imports a session from the file of the store that eventsink replaced, when it is first used."""

from __future__ import annotations

from eventsink.diagnostics import warn
from eventsink.events.codec import Redact
from eventsink.formats.common.importer import Source
from eventsink.store import EventStore
from eventsink.transfer.merge import merge
from eventsink.transfer.options import ImportOptions


def take_over(store: EventStore, source: Source, redact: Redact | None) -> None:
    """Import a source, unless the store has or has deleted a session of that id. The file is only read."""
    with store.internals.writers.borrow(source.session_id) as engine:
        root = engine.session.backend.folder
        if root and engine.state.meta.head.seq == 0 and engine.session.deleted_at() is None:
            for bad in merge(engine, source, ImportOptions(redact=redact, fs=root.fs)).bad_lines:
                warn("a line was not taken over", file=bad.file, line=bad.line, reason=bad.reason)
            engine.flush()
