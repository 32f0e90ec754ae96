"""An overview is what a list says of one session: its meta, its failures, and whether it is running or waiting."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from eventsink.errors import EventSinkError
from eventsink.events.base import now
from eventsink.index.listing import SessionFilter
from eventsink.projections.meta import SessionMeta
from eventsink.projections.tool_runs import FAILED_OUTCOMES
from eventsink.session.lost_requests import with_cost_of_lost_requests
from eventsink.session.many import SkippedSession
from eventsink.session.reader import SessionReader
from eventsink.storage.backend import Backend, StoredSession

if TYPE_CHECKING:
    from eventsink.index.catalog.catalog import Catalog

SessionOrder = Literal["newest", "cost"]
ORDERS: tuple[SessionOrder, ...] = get_args(SessionOrder)

_RECENTLY = timedelta(minutes=2)  # an imported session's program holds no lock, so only time tells that it runs


class Overview(NamedTuple):
    """`state` is `running`, `waiting` for an approval, `crashed`, or else the meta's status."""

    meta: SessionMeta
    state: str
    failures: int


class Overviews(NamedTuple):
    sessions: list[Overview]
    skipped_sessions: list[SkippedSession]


def overviews(
    backend: Backend, catalog: Catalog, wanted: SessionFilter, order: SessionOrder, limit: int, offset: int = 0
) -> Overviews:
    """Return one page of the sessions that pass a filter, with the cost that reports give them."""
    metas, skipped = catalog.page_of_sessions(wanted, order == "cost", limit, offset)
    outcomes, found = catalog.outcomes_of(meta.id for meta in metas), []
    for meta in metas:
        session, counts = backend.session(meta.id), outcomes.get(meta.id, Counter())
        state = "waiting" if counts["awaiting_approval"] else state_of(session, meta)
        failures = sum(counts[outcome] for outcome in FAILED_OUTCOMES)
        found.append(Overview(with_cost_of_lost_requests(session, meta), state, failures))
    return Overviews(found, skipped)


def state_of(session: StoredSession, meta: SessionMeta) -> str:
    """Return `running` or `crashed` for an active session that is either, and otherwise its status."""
    if meta.status == "active":
        with suppress(EventSinkError):
            liveness = SessionReader(session).liveness()
            is_recent = meta.active_at and abs(now() - meta.active_at) < _RECENTLY and not session.holder()
            return "running" if liveness == "live" or is_recent else "crashed" if liveness == "crashed" else meta.status
    return meta.status
