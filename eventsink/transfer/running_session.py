"""This module imports one running Claude Code session, at a cost that does not depend on the size of the store."""

from __future__ import annotations

from pathlib import Path

from eventsink.formats.claude_code import IMPORTER
from eventsink.formats.claude_code.files import recognise
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import Candidate
from eventsink.retention import is_gone
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.store import EventStore
from eventsink.transfer.import_cache import ImportCache
from eventsink.transfer.options import ImportOptions
from eventsink.transfer.withheld_text import noted_among, shows_withholding, was_stripped

_LOCK_SECONDS = 0.5
_IMPORTERS = {IMPORTER.name: IMPORTER}  # finding it by name would load every other importer


def source_of(transcript: Path) -> Source | None:
    """Return the session that a transcript belongs to, or None if Claude Code has written nothing there yet."""
    return recognise(Candidate(transcript)) if transcript.is_file() else None


def import_running(store: EventStore, source: Source, *, usage_only: bool = False) -> list[str]:
    """Add what the session and its subagents have gained, and return why any of it could not be read.

    A deleted session stays deleted. One whose text has been withheld gains only usage.
    """
    backend, writers = store.internals.backend, store.internals.writers
    session = backend.session(source.session_id)
    if is_gone(session):
        return []
    options, cache = _prepare(store, usage_only or bool(noted_among(backend.documents, [session.id])))
    if not options.usage_only and _lacks_text(session, is_known=cache.knows([source])):
        options, cache = _prepare(store, usage_only=True)
    fingerprint = cache.measure([source])[0]
    if cache.has([source], fingerprint):
        return []
    from eventsink.transfer.merge import merge  # an unchanged transcript needs none of it

    try:
        with writers.borrow(session.id, _LOCK_SECONDS) as engine, store.internals.catalog.keeping_up(engine):
            if is_gone(session):  # while this process waited for the lock
                return []
            merged = merge(engine, source, options)
            engine.flush()
    finally:
        writers.release(session.id)
    errors = merged.errors + [str(line) for line in merged.bad_lines if not line.unfinished]
    if store.internals.catalog.is_charged_twice(session.id):  # a resumed session can begin with a copy of another
        from eventsink.transfer.shared_responses import assign_payers

        errors += [str(error) for _, error in assign_payers(store)]
    if not errors:
        cache.add([source], fingerprint)
        cache.save()
    return errors


def _prepare(store: EventStore, usage_only: bool) -> tuple[ImportOptions, ImportCache]:
    """Return the options and a cache of their own, which is small however much `eventsink import` has read."""
    options = ImportOptions(usage_only=usage_only, own_importers=_IMPORTERS)
    document = f"cache/running-{'usage' if usage_only else 'text'}.json"
    return options, ImportCache(store.internals.backend, options, document)


def _lacks_text(session: StoredSession, *, is_known: bool) -> bool:
    """A log that `is_known` was searched for masks before, so any that it has gained are the transcript's own words."""
    if not session.exists():
        return False
    with session.read() as log:
        return was_stripped(log, load_state(log).meta) or (not is_known and shows_withholding(log))
