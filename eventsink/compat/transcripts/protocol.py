"""What an application needs of a transcript store, so that it can be given another backend."""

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
    """`JsonlSessionStore` says what each operation does."""

    def save(self, session_id: str, meta: TranscriptMeta, messages: Saveable) -> TranscriptMeta: ...

    def save_full(self, session_id: str, meta: TranscriptMeta, messages: Saveable, state: Any) -> TranscriptMeta: ...

    def append(self, session_id: str, messages: Saveable) -> TranscriptMeta: ...

    def load(
        self, session_id: str, registry: CustomMessageRegistry | None = None
    ) -> tuple[TranscriptMeta, Messages]: ...

    def load_full(
        self, session_id: str, registry: CustomMessageRegistry | None = None
    ) -> tuple[TranscriptMeta, Messages, Any]: ...

    def load_with_options(
        self,
        session_id: str,
        *,
        entry_types: Iterable[str] | None = None,
        after_timestamp: datetime | int | None = None,
        last_n_entries: int | None = None,
    ) -> tuple[TranscriptMeta, Entries]: ...

    def list(self) -> Sequence[TranscriptMeta]: ...

    def delete(self, session_id: str) -> None: ...

    def save_state(self, session_id: str, state: Any) -> TranscriptMeta: ...

    def load_state(self, session_id: str) -> Any: ...

    def save_interrupt(self, session_id: str, interrupt: Interrupt) -> TranscriptMeta: ...

    def load_interrupt(self, session_id: str) -> Interrupt | None: ...

    def clear_interrupt(self, session_id: str) -> None: ...

    def search(
        self,
        query: str,
        *,
        session_ids: Iterable[str] | None = None,
        entry_types: Iterable[str] | None = None,
        start_time: datetime | None = None,
        end_time: datetime | None = None,
        max_results: int = 50,
    ) -> Sequence[SessionHit]: ...
