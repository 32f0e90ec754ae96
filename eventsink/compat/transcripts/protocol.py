"""This module defines what an application needs from a transcript store."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Protocol, runtime_checkable

from eventsink.compat.transcripts.entries import Entries, Messages, Saveable
from eventsink.compat.transcripts.registry import CustomMessageRegistry
from eventsink.compat.transcripts.search import SessionHit
from eventsink.events import Interrupt
from eventsink.formats.common.transcripts import TranscriptMeta


@runtime_checkable
class SessionStore(Protocol):
    """This protocol lets an application swap `JsonlSessionStore` for a store of its own.

    `JsonlSessionStore` describes each operation in full.
    """

    def save(self, session_id: str, meta: TranscriptMeta, messages: Saveable) -> TranscriptMeta:
        """Replace the messages of `session_id` with `messages`, under the header `meta`, and return the new meta."""

    def save_full(self, session_id: str, meta: TranscriptMeta, messages: Saveable, state: Any) -> TranscriptMeta:
        """Save `meta`, `messages` and `state` for `session_id` in one write, and return the new meta."""

    def append(self, session_id: str, messages: Saveable) -> TranscriptMeta:
        """Add `messages` to the existing session `session_id`, and return the new meta."""

    def load(self, session_id: str, registry: CustomMessageRegistry | None = None) -> tuple[TranscriptMeta, Messages]:
        """Return the meta and messages of `session_id`, with custom messages decoded by `registry`."""

    def load_full(
        self, session_id: str, registry: CustomMessageRegistry | None = None
    ) -> tuple[TranscriptMeta, Messages, Any]:
        """Return the meta, messages and state of `session_id`, with custom messages decoded by `registry`."""

    def load_with_options(
        self,
        session_id: str,
        *,
        entry_types: Iterable[str] | None = None,
        after_timestamp: datetime | int | None = None,
        last_n_entries: int | None = None,
    ) -> tuple[TranscriptMeta, Entries]:
        """Return the meta of `session_id`, and its last `last_n_entries` of `entry_types` after `after_timestamp`."""

    def list(self) -> Sequence[TranscriptMeta]:
        """Return every session's meta, most recently updated first."""

    def delete(self, session_id: str) -> None:
        """Delete the session `session_id`."""

    def save_state(self, session_id: str, state: Any) -> TranscriptMeta:
        """Store `state` as the application's state for `session_id`, and return the new meta."""

    def load_state(self, session_id: str) -> Any:
        """Return the application's state for `session_id`, or None if there is none."""

    def save_interrupt(self, session_id: str, interrupt: Interrupt) -> TranscriptMeta:
        """Store `interrupt` as the pending interrupt of `session_id`, and return the meta."""

    def load_interrupt(self, session_id: str) -> Interrupt | None:
        """Return the pending interrupt of `session_id`, or None if there is none."""

    def clear_interrupt(self, session_id: str) -> None:
        """Clear the pending interrupt of `session_id`, if there is one."""

    def search(
        self,
        query: str,
        *,
        session_ids: Iterable[str] | None = None,
        entry_types: Iterable[str] | None = None,
        start_time: datetime | None = None,
        end_time: datetime | None = None,
        max_results: int = 50,
    ) -> Sequence[SessionHit]:
        """Return at most `max_results` entries that match `query`, best first.

        `session_ids`, `entry_types`, `start_time` and `end_time` narrow the search.
        """
