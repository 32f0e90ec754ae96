"""This module chooses sessions by tags and age, and deletes them. `EventStore.delete` and `rm` both use it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from eventsink.diagnostics import Progress
from eventsink.errors import EventSinkError, InvalidArgumentError, SessionNotFoundError, StorageUnavailableError
from eventsink.events.base import now
from eventsink.events.codec import Redact
from eventsink.events.values import EPOCH
from eventsink.index.listing import SessionFilter, SessionList
from eventsink.internals import StoreInternals
from eventsink.projections.meta import SessionMeta, tags_in
from eventsink.session.age import is_old, last_active
from eventsink.session.deletion import delete_text
from eventsink.session.lineage import read_lineage, with_successors
from eventsink.session.many import skipping
from eventsink.session.masking import mask_log
from eventsink.session.state import load_state
from eventsink.session.uncounted import note_spend_to_be_erased
from eventsink.storage.backend import Backend, StoredSession


@dataclass(frozen=True)
class Removal:
    """A removal says what is deleted of each session. `EventStore.delete` explains the fields.

    With `mask`, only the secrets are deleted that this function masks.
    """

    keep_usage: bool = False
    drop_tags: Collection[str] = ()
    hide_id: bool = False
    mask: Redact | None = None

    def __post_init__(self) -> None:
        if self.hide_id and self.keep_usage:
            raise InvalidArgumentError("An id cannot be hidden while the usage is kept, since that is stored under it.")
        if self.drop_tags and not self.keep_usage:
            raise InvalidArgumentError("Dropping tags goes with keeping the usage. A full deletion drops them all.")
        if any(not name or "=" in name for name in self.drop_tags):
            raise InvalidArgumentError("Give only the name of each tag to drop, such as `user`, and not its value.")


@dataclass
class RemovalReport:
    """This holds the ids that were `deleted`, those `spared` as they no longer matched, and the errors by id."""

    deleted: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    failed: dict[str, EventSinkError] = field(default_factory=dict)


class _NoLongerChosenError(Exception):
    """The session has changed since it was chosen, and must stay."""


def time_ago(age: timedelta | None) -> datetime | None:
    """Return the time that was `age` ago, or else the earliest or latest time that there is."""
    if age is None:
        return None
    try:
        return now() - age
    except OverflowError:
        return datetime.min.replace(tzinfo=UTC) if age.days > 0 else datetime.max.replace(tzinfo=UTC)


def list_sessions(
    store: StoreInternals, wanted: SessionFilter, limit: int | None = None, progress: Progress | None = None
) -> SessionList:
    """List the sessions that pass a filter. The catalog alone cannot tell whether one is old."""
    if wanted.idle_since is None:
        return store.catalog.sessions(wanted, limit, progress)
    candidates, old = store.catalog.sessions(wanted, None, progress), list[SessionMeta]()
    for meta in candidates:
        if len(old) == limit:
            break
        with skipping(meta.id, candidates.skipped_sessions):
            old += [meta] if is_old(store.backend.session(meta.id), meta, wanted.idle_since) else []
    return SessionList(old, candidates.skipped_sessions)


def last_session(store: StoreInternals, progress: Progress | None) -> list[str]:
    """Return the id of the session that was active last, if there is any."""
    candidates, times = store.catalog.last_active(progress), []
    for meta in candidates:
        with skipping(meta.id, candidates.skipped_sessions):
            times.append((last_active(store.backend.session(meta.id), meta) or EPOCH, meta.id))
    return [max(times)[1]] if times else []


def is_gone(session: StoredSession) -> bool:
    """Return whether a session has been deleted with its usage, so that only its id is left to hide."""
    return not session.exists() and session.deleted_at() is not None


def named_for_removal(backend: Backend, session_ids: Sequence[str], removal: Removal) -> list[str]:
    """Return the ids with their successors. To hide them, that includes the ones which were deleted earlier."""
    found = with_successors(backend, session_ids)
    for first in map(backend.session, session_ids if removal.hide_id else ()):
        holders = first, *(log.session(first) for log in read_lineage(first).values())
        found += [each.id for each in holders if is_gone(each)]
    return list(dict.fromkeys(found))


def remove_sessions(
    store: StoreInternals,
    session_ids: Sequence[str],
    removal: Removal,
    wanted: SessionFilter | None = None,
    progress: Progress | None = None,
    is_meant: Callable[[StoredSession], bool] = lambda _: True,
) -> RemovalReport:
    """Delete sessions. Under its lock, each must still pass `wanted` and `is_meant`. A failure stops no other."""
    report = RemovalReport()
    if not session_ids:
        return report
    with store.searcher.without(session_ids):
        for done, session_id in enumerate(session_ids):
            if progress:
                progress(done, len(session_ids))
            try:
                _remove(store, store.backend.session(session_id), removal, wanted, is_meant)
                report.deleted.append(session_id)
            except _NoLongerChosenError:
                report.spared.append(session_id)
            except StorageUnavailableError:
                raise
            except EventSinkError as error:
                if wanted is None or not isinstance(error, SessionNotFoundError):  # else another deletion was first
                    report.failed[session_id] = error
    if report.deleted and not removal.keep_usage:
        store.backend.forget_changes()  # once for all, since every follower then looks at every session
    is_personal = removal.hide_id or removal.drop_tags or removal.mask
    if report.deleted and (is_personal or (wanted and wanted.tags and not removal.keep_usage)):
        store.catalog.compact()
    return report


def _remove(
    store: StoreInternals,
    session: StoredSession,
    removal: Removal,
    wanted: SessionFilter | None,
    is_meant: Callable[[StoredSession], bool],
) -> None:
    _check(session, wanted, is_held_here=False)  # a release would hide a tool that this process is running
    store.writers.release(session.id)

    def check() -> None:
        _check(session, wanted, is_held_here=True)
        if not is_meant(session):
            raise _NoLongerChosenError
        if removal.keep_usage or (wanted and read_lineage(session)):  # what is pending may be a successor's
            note_spend_to_be_erased(session)

    if removal.mask:
        mask_log(session, removal.mask)
    elif removal.keep_usage:
        delete_text(session, removal.drop_tags, check)
    elif wanted or not (removal.hide_id and is_gone(session)):
        session.delete(check)
    store.catalog.forget(session.id)
    if removal.hide_id:
        from eventsink.session.hiding import hide_id  # loads SQLite, which recording does not need

        hide_id(session)


def _check(session: StoredSession, wanted: SessionFilter | None, *, is_held_here: bool) -> None:
    if wanted is None:
        return
    tags: Mapping[str, str] = wanted.tags or {}
    with session.read() as log:
        meta = load_state(log).meta
        has = (
            {tag for each in log.forward() for tag in tags_in(each.fields)} if wanted.ever_tagged else meta.tags.items()
        )
    is_too_new = wanted.idle_since and not is_old(session, meta, wanted.idle_since, is_held_here=is_held_here)
    if is_too_new or not tags.items() <= has:
        raise _NoLongerChosenError
