"""These classes tie the messages that a graph holds to their records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from langchain_core.messages import BaseMessage

from eventsink.events.values import Json
from eventsink.recording.items import common_length

Ref = Any  # a message's uuid, or [uuid, fields that differ from the record's, fields that it lacks]

_PARTS: list[Callable[[Any], Any]] = [type, attrgetter("__dict__"), attrgetter("__pydantic_extra__")]


@dataclass(slots=True, eq=False)
class StoredMessage:
    """A stored message is the record of one message.

    Attributes:
        hashes: The hashes of its content. It has two if a redaction changed it.
        seq: Its number in the log, or 0 until it has been read back.
        caller: For a result, the message that made its call.
        is_synthetic_call: Whether it is a call that no model made, which is recorded for the audit only.
    """

    uuid: str
    lane: str | None
    native: Json | None = None
    hashes: set[int] = field(default_factory=set)
    seq: int = 0
    latest: MessageVersion | None = None
    caller: StoredMessage | None = None
    is_synthetic_call: bool = False


@dataclass(slots=True, eq=False)
class MessageVersion:
    """A message version is a stored message as LangGraph held it at one time.

    A message can change after it is recorded: LangGraph gives it an id, or an agent gives it a name. It `is_reworded`
    if the record has a tool's bare return value, which the tool's caller has put into other words.
    """

    entry: StoredMessage
    ref: Ref
    message: BaseMessage | None = None
    is_reworded: bool = False


def entries_of(versions: Sequence[MessageVersion]) -> list[StoredMessage]:
    return list(map(attrgetter("entry"), versions))


class KnownMessages:
    """This class remembers a conversation, so that the part which the next one repeats is found without a Python loop.

    Attributes:
        versions: The conversation's messages.
        paired: How many of them, from the start, are known to have a result for each call and a call for each result.
    """

    def __init__(self) -> None:
        self.versions: list[MessageVersion] = []
        self.paired = 0
        self._parts: tuple[list[Any], ...] = [], [], []

    def shared_with(self, messages: Sequence[BaseMessage]) -> int:
        """Return how many messages at the start are unchanged. Every field counts, as nodes edit messages in place."""
        try:
            pairs = zip(_PARTS, self._parts, strict=True)
            return min(common_length(list(map(part, messages)), known) for part, known in pairs)
        except ValueError:  # comparing an array in a tool's artifact raises this
            return 0

    def update(self, versions: list[MessageVersion]) -> None:
        """Remember a conversation, unless it is only the start of the known one, as that of a late checkpoint is."""
        if (shared := common_length(versions, self.versions)) < len(versions):
            self.versions[shared:] = versions[shared:]
            self.paired = self.paired if self.paired <= shared else 0
            for part, known in zip(_PARTS, self._parts, strict=True):
                known[shared:] = [part(version.message) for version in versions[shared:]]
