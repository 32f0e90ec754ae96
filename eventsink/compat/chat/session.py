"""This module holds `ChatSession`, a caller's own copy of a conversation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from eventsink.compat.chat.history import for_provider
from eventsink.errors import InvalidArgumentError
from eventsink.events.base import now
from eventsink.events.values import MAX_DEPTH, Json, too_deep
from eventsink.formats.common.chat_files import time_text

T = TypeVar("T")


class ChatBaseline(NamedTuple):
    """A chat baseline is a conversation as it was last loaded or saved, which the next save is compared with.

    Nothing in it is ever changed, so baselines can share their messages.
    """

    log_id: str
    uuids: list[str]
    messages: list[Json]
    metadata: Json
    last_consolidated: int


@dataclass
class ChatSession:
    """A chat session is your own copy of a conversation. Nothing is stored until `SessionManager.save_session`.

    Attributes:
        key: The session's key, such as `telegram:42`.
        messages: The conversation, as OpenAI-style dicts. You may change the list freely.
        created_at: When the session was created.
        updated_at: When the session was last changed.
        metadata: Your own JSON data about the session.
        last_consolidated: How many leading messages the program has summarised elsewhere.
    """

    key: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    created_at: datetime = field(default_factory=now)
    updated_at: datetime = field(default_factory=now)
    metadata: dict[str, Any] = field(default_factory=dict)
    last_consolidated: int = 0
    _base: ChatBaseline | None = field(default=None, repr=False, compare=False, kw_only=True)

    def add_message(self, role: str, content: Any, extras: Mapping[str, Any] | None = None, **more: Any) -> None:
        """Add a message with the current time to this copy.

        Args:
            role: The message's role, such as `"user"`.
            content: The message's content.
            extras: Other keys for the message.
            more: Further keys, such as `tool_calls`.
        """
        self.updated_at = now()
        self.messages.append(
            {"role": role, "content": content, "timestamp": time_text(self.updated_at), **(extras or {}), **more}
        )

    def get_history(self, max_messages: int | None = None) -> list[dict[str, Any]]:
        """Return the messages as a provider takes them, or at most the last `max_messages`.

        A tool result whose call is outside that window is left out.
        """
        if max_messages is not None and max_messages < 0:
            raise InvalidArgumentError(f"max_messages must be 0 or more, not {max_messages}.")
        start = 0 if max_messages is None else max(len(self.messages) - max_messages, 0)
        return copied(for_provider(self.messages[start:]))

    def clear(self) -> None:
        """Remove all messages, and keep `metadata`. Messages that were saved stay in the session's history."""
        self.messages, self.last_consolidated, self.updated_at = [], 0, now()


def baseline_of(session: ChatSession) -> ChatBaseline | None:
    """Return what a copy was last loaded or saved as. A method would become part of the public API."""
    return session._base  # noqa: SLF001 - this module's own class


def set_baseline(session: ChatSession, base: ChatBaseline) -> None:
    session._base = base  # noqa: SLF001 - this module's own class


def copied(value: T, depth: int = 0) -> T:
    """Return a deep copy of the dicts and lists in `value`.

    Other values are shared, so that the copy equals the original even if they do not compare equal to their own copies.
    """
    if depth > MAX_DEPTH:
        raise too_deep()
    copy: Any = value
    if isinstance(value, dict):
        copy = {key: item if type(item) is str else copied(item, depth + 1) for key, item in value.items()}
    elif isinstance(value, list):
        copy = [copied(item, depth + 1) for item in value]
    return copy  # type: ignore[no-any-return]
