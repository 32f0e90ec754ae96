"""This module presents a stored session as a chat, and keeps it current by reading only new records."""

from __future__ import annotations

from eventsink.compat.chat.session import ChatBaseline, ChatSession, copied
from eventsink.errors import SessionNotFoundError, UnsupportedFormatError
from eventsink.events import Message, ToolResult
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.formats.common.chat_files import is_consolidation, to_line
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.context import context_backward
from eventsink.session.state import CheckpointedState
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Tracker


class ChatView(CheckpointedState):
    """A chat view holds the main lane's context. `seqs` gives each message's record number by uuid, in order."""

    def __init__(self, stored: StoredSession) -> None:
        super().__init__(stored.id)
        self._stored, self._tracker = stored, Tracker(self)

    def reset(self) -> None:
        super().reset()
        self.seqs: dict[str, int] = {}
        self.messages: list[Json] = []
        self.last_consolidated = 0
        self._must_reread = True  # the context has changed other than by growing

    def restore(self, log: LogReader) -> Cursor:
        cursor, self._must_reread = super().restore(log), True
        if "state_saved" in self.state.meta.event_counts:
            saved = (record.fields for record in log.backward(cursor.position) if is_consolidation(record.fields))
            self.last_consolidated = _count_in(next(saved, {}))
        return cursor

    def apply(self, record: Record) -> None:
        fields, open_from = record.fields, self.state.lane(None).open_from
        super().apply(record)
        if self.state.lane(None).open_from != open_from:
            self._must_reread = True
        elif is_consolidation(fields):
            self.last_consolidated = _count_in(fields)
        elif fields["type"] in MESSAGE_TYPES and "agent_id" not in fields and not self._must_reread:
            self._add(fields)

    def refresh(self) -> ChatView:
        """Read the new records, without a lock. A session that does not exist gives an empty view."""
        try:
            with self._stored.read() as log:
                self._tracker.catch_up(log)
                if self._must_reread:
                    self.seqs, self.messages, self._must_reread = {}, [], False
                    for record in reversed(list(context_backward(log, self.state))):
                        self._add(record)
        except SessionNotFoundError:
            self._tracker.reset()
        return self

    @property
    def exists(self) -> bool:
        return self.state.meta.head.seq > 0

    def baseline(self) -> ChatBaseline:
        meta = self.state.meta
        return ChatBaseline(meta.log_id, list(self.seqs), self.messages.copy(), meta.metadata, self.last_consolidated)

    def session(self) -> ChatSession:
        meta = self.state.meta
        session = ChatSession(meta.id, copied(self.messages), metadata=copied(meta.metadata), _base=self.baseline())
        session.last_consolidated = self.last_consolidated
        session.created_at = meta.created_at or session.created_at
        session.updated_at = meta.updated_at or session.created_at
        return session

    def _add(self, record: Json) -> None:
        if not isinstance(event := from_record(record), Message | ToolResult):
            raise UnsupportedFormatError(
                f"Record {record['seq']} of {self._stored.log_location} is a message that this eventsink cannot read. "
                "Upgrade eventsink."
            )
        if event.uuid not in self.seqs:
            self.seqs[event.uuid] = record["seq"]
            self.messages.append(to_line(event))


def _count_in(consolidation: Json) -> int:
    return value if type(value := consolidation.get("value")) is int else 0
