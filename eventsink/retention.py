"""This module chooses sessions by tags and age, and deletes them. `EventStore.delete` and `rm` both use it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from eventsink.diagnostics import Progress
from eventsink.errors import (
    EventSinkError,
    InvalidArgumentError,
    SessionNotFoundError,
    StorageError,
    StorageUnavailableError,
)
from eventsink.events.base import now
from eventsink.events.codec import Redact
from eventsink.events.values import EPOCH
from eventsink.index.listing import SessionFilter, SessionList
from eventsink.internals import StoreInternals
from eventsink.projections.meta import SessionMeta, tags_in
from eventsink.session.age import is_old, last_active
from eventsink.session.deletion import delete_text
from eventsink.session.lineage import Lineage, read_lineage, save_lineage, with_successors
from eventsink.session.many import skipping
from eventsink.session.masking import mask_log
from eventsink.session.spool import SpanSpool
from eventsink.session.state import load_state
from eventsink.session.uncounted import note_spend_to_be_erased
from eventsink.session.unstored_logs import deletion_marks, erase_pending_of_successor, has_other_pending_logs
from eventsink.storage.backend import Backend, StoredSession

_SESSIONS_PER_COMMIT = 50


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

    @property
    def is_personal(self) -> bool:
        """A personal removal takes an id, a tag or a secret, of which the catalog must keep no stray copy."""
        return bool(self.hide_id or self.drop_tags or self.mask)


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


def is_removable_without_log(session: StoredSession, removal: Removal) -> bool:
    """Return whether a removal has work to do under an id that has no session: data that waits, or an id to hide."""
    return not session.exists() and (_has_waiting_data(session, removal) or (removal.hide_id and is_gone(session)))


def named_for_removal(backend: Backend, session_ids: Sequence[str], removal: Removal) -> list[str]:
    """Return the ids with their successors. To hide them, that includes the ones which were deleted earlier."""
    found = with_successors(backend, session_ids)
    found += [each.id for each in _all_holders(backend, session_ids) if is_removable_without_log(each, removal)]
    return list(dict.fromkeys(found))


def finish_earlier_removal(store: StoreInternals, session_ids: Sequence[str], removal: Removal) -> None:
    """Erase from the caches what a killed deletion of these ids may have left, though its logs are gone."""
    done = [each for each in _all_holders(store.backend, session_ids) if each.deleted_at()]
    if done:
        store.catalog.forget([each.id for each in done])
        _erase_spans(store, [each.id for each in done if not each.exists()], removal)
        _clear_traces(store, removal, None)


def remove_sessions(
    store: StoreInternals,
    session_ids: Sequence[str],
    removal: Removal,
    wanted: SessionFilter | None = None,
    progress: Progress | None = None,
    is_meant: Callable[[StoredSession], bool] = lambda _: True,
    *,
    with_pending: bool = False,
) -> RemovalReport:
    """Delete sessions. Under its lock, each must still pass `wanted` and `is_meant`. A failure stops no other.

    `with_pending` says that the deletion is of each id as a whole, so it holds for any log that is pending under it.
    """
    report = RemovalReport()
    if session_ids:
        remover = _Remover(store, removal, wanted, is_meant, with_pending)
        with store.searcher.without(session_ids), closing(remover):
            for done, session_id in enumerate(session_ids):
                if progress:
                    progress(done, len(session_ids))
                try:
                    remover.remove(store.backend.session(session_id))
                    report.deleted.append(session_id)
                except _NoLongerChosenError:
                    report.spared.append(session_id)
                except StorageUnavailableError:
                    raise
                except EventSinkError as error:
                    if wanted is None or not isinstance(error, SessionNotFoundError):  # else another deletion was first
                        report.failed[session_id] = error
    _erase_spans(store, report.deleted, removal)
    if report.deleted or wanted:  # a filter no longer finds what a killed run of it has deleted
        _clear_traces(store, removal, wanted)
    return report


def _all_holders(backend: Backend, session_ids: Sequence[str]) -> list[StoredSession]:
    """Return the sessions that hold or once held a log of these ids."""
    firsts = list(map(backend.session, session_ids))
    return list(
        dict.fromkeys([*firsts, *(log.session(each) for each in firsts for log in read_lineage(each).values())])
    )


def _has_waiting_data(session: StoredSession, removal: Removal) -> bool:
    return bool(session.pending.names()) or (not removal.keep_usage and SpanSpool(session.backend).holds(session.id))


def _erase_spans(store: StoreInternals, session_ids: Sequence[str], removal: Removal) -> None:
    if not removal.mask:
        SpanSpool(store.backend).erase(session_ids, keep_usage=removal.keep_usage)


def _clear_traces(store: StoreInternals, removal: Removal, wanted: SessionFilter | None) -> None:
    if not removal.keep_usage:
        store.backend.forget_changes()  # once for all, since every follower then looks at every session
    if removal.is_personal or (wanted and wanted.tags and not removal.keep_usage):
        store.catalog.compact()


@dataclass
class _Remover:
    """A remover deletes one session at a time. `remove_sessions` explains the fields.

    The catalog forgets them in batches, since each of its commits waits for the disk. `close` ends the last batch.
    """

    store: StoreInternals
    removal: Removal
    wanted: SessionFilter | None
    is_meant: Callable[[StoredSession], bool]
    with_pending: bool
    _unforgotten: list[str] = field(default_factory=list)

    def remove(self, session: StoredSession) -> None:
        _check(session, self.wanted, is_held_here=False)  # a release would hide a tool that this process is running
        self.store.writers.release(session.id)
        unsaved = Lineage()
        self._erase(session, partial(self._prepare, session, unsaved))
        self._unforgotten.append(session.id)
        if len(self._unforgotten) == _SESSIONS_PER_COMMIT:
            self._forget()
        if unsaved:
            save_lineage(session, unsaved)
        if self.removal.hide_id:
            from eventsink.session.hiding import hide_id  # loads SQLite, which recording does not need

            hide_id(session)

    def close(self) -> None:
        if self._unforgotten:
            self._forget()

    def _forget(self) -> None:
        session_ids, self._unforgotten = self._unforgotten, []
        self.store.catalog.forget(session_ids)

    def _erase(self, session: StoredSession, prepare: Callable[[], None]) -> None:
        removal = self.removal
        if removal.mask:
            mask_log(session, removal.mask)
        elif self.with_pending and not session.exists() and _has_waiting_data(session, removal):
            prepare()
            for name in session.pending.names():  # they go before the tombstone, to make room for it
                session.pending.remove(name)
            self._mark_deleted(session)
            if session.exists():  # a collector has stored some of them meanwhile
                self.remove(session)
        elif removal.keep_usage:
            delete_text(session, removal.drop_tags, prepare)
        elif self.wanted or not (removal.hide_id and is_gone(session)):
            session.delete(prepare)
        else:  # events that a sink has accepted since the earlier deletion may still wait in its backlog
            self._mark_deleted(session)

    def _prepare(self, session: StoredSession, unsaved: Lineage) -> None:
        """Check the session again, and note what must outlast it. What a full disk cannot take is left in `unsaved`."""
        keep_usage, drop_tags = self.removal.keep_usage, self.removal.drop_tags
        _check(session, self.wanted, is_held_here=True)
        if not self.is_meant(session):
            raise _NoLongerChosenError
        if keep_usage or (self.wanted and (read_lineage(session) or has_other_pending_logs(session))):
            note_spend_to_be_erased(session)
        erase_pending_of_successor(session, keep_usage=keep_usage)
        unsaved |= deletion_marks(session, keep_usage=keep_usage, drop_tags=drop_tags, with_pending=self.with_pending)
        if unsaved:
            with suppress(StorageError):  # there is room after the deletion
                save_lineage(session, unsaved)
                unsaved.clear()

    def _mark_deleted(self, session: StoredSession) -> None:
        with self.store.writers.borrow(session.id) as engine:
            engine.log.mark_deleted()
        self.store.writers.release(session.id)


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
