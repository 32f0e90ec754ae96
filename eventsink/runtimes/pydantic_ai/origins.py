"""This module tells where a message that a session lacks has come from, and whether it was erased there."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cache

from pydantic_ai.messages import ModelMessage, ModelResponse

from eventsink.store import EventStore

_SESSION_KEY = "eventsink_session"


def note_session(response: ModelResponse, session_id: str) -> None:
    """Name in a subagent's response the session that pays for it, since its conversation id names only a lane."""
    response.metadata = {**(response.metadata or {}), _SESSION_KEY: session_id}


class MessageOrigins:
    """This class follows the new messages of one history, in order, on their way into the session `session_id`."""

    def __init__(self, store: EventStore, session_id: str) -> None:
        backend, self._session_id = store.internals.backend, session_id
        self._exists = cache(store.__contains__)
        self._deleted_at = cache(lambda origin: backend.session(origin).deleted_at())
        self._was_erased_here = self._was_erased_elsewhere = False

    @property
    def has_erased_messages(self) -> bool:
        """This is true if storing the messages would bring back text that was deleted."""
        return self._was_erased_here or self._was_erased_elsewhere

    def is_paid_for_elsewhere(self, message: ModelMessage) -> bool:
        """Take the next message, and return whether another session has paid for it, even one that is now deleted."""
        named = {message.conversation_id, (message.metadata or {}).get(_SESSION_KEY)}
        others = {origin for origin in named if origin and origin != self._session_id}
        erased = {origin for origin in (*others, self._session_id) if self._is_erased_in(origin, message)}
        is_held = any(map(self._exists, others - erased))
        self._was_erased_here |= self._session_id in erased and (self._session_id in named or not is_held)
        # A fork outlives its source, so a message of a session that still exists vouches for those before it.
        self._was_erased_elsewhere = not is_held and (self._was_erased_elsewhere or bool(others & erased))
        return is_held or bool(others & erased)

    def _is_erased_in(self, session_id: str, message: ModelMessage) -> bool:
        deleted = self._deleted_at(session_id)
        moments = (getattr(each, "timestamp", None) for each in (message, *message.parts))
        return deleted is not None and any(_with_zone(moment) <= deleted for moment in moments if moment)


def _with_zone(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
