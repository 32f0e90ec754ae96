"""A stored session as a conversation, kept current by reading only what was added to its log."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from eventsink.errors import SessionNotFoundError, UnsupportedFormatError
from eventsink.events import Message, ToolResult
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.formats._chat import CONSOLIDATED, to_line
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.state import SessionState
from eventsink.session.context import context_backward
from eventsink.session.derived import empty_state, fold, load_state
from eventsink.stores.chat.session import ChatSession, Version, copied


@dataclass
class View:
    """The main lane's context. `seqs` maps each message's uuid to its record, in the order of `messages`."""

    state: SessionState
    seqs: dict[str, int] = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    last_consolidated: int = 0

    @classmethod
    def read(cls, folder: SessionFolder, earlier: View | None = None) -> View:
        """It takes no lock. `earlier` is used up, and a session that does not exist gives an empty view."""
        try:
            with open_log(folder) as log:
                if earlier and log.reaches(earlier.state.meta.head):
                    view = earlier
                    view._catch_up(log)
                else:
                    view = cls(load_state(log))
                    view._read_context(log)
                    if "state_saved" in view.state.meta.event_counts:
                        records = (record.fields for record in log.backward(view.state.meta.head))
                        view.last_consolidated = _consolidation(records, 0)
                if loss := log.shortfall(view.state.meta.head):
                    raise loss
                return view
        except SessionNotFoundError:
            return cls(empty_state(folder))

    @property
    def exists(self) -> bool:
        return self.state.meta.head.seq > 0

    def version(self) -> Version:
        meta = self.state.meta
        return Version(meta.log_id, list(self.seqs), self.messages.copy(), meta.metadata, self.last_consolidated)

    def session(self) -> ChatSession:
        meta = self.state.meta
        session = ChatSession(meta.id, copied(self.messages), metadata=copied(meta.metadata), _base=self.version())
        session.last_consolidated = self.last_consolidated
        session.created_at = meta.created_at or session.created_at
        session.updated_at = meta.updated_at or session.created_at
        return session

    def _catch_up(self, log: Log) -> None:
        open_from = self.state.lane(None).open_from
        records = list(log.forward(self.state.meta.head))
        fold(log, self.state, records)
        added = [record.fields for record in records]
        self.last_consolidated = _consolidation(reversed(added), self.last_consolidated)
        if self.state.lane(None).open_from == open_from:
            self._add(log, (fields for fields in added if fields["type"] in MESSAGE_TYPES and "agent_id" not in fields))
        else:
            self._read_context(log)

    def _read_context(self, log: Log) -> None:
        self.seqs, self.messages = {}, []
        self._add(log, reversed(list(context_backward(log, self.state))))

    def _add(self, log: Log, records: Iterable[Json]) -> None:
        for record in records:
            if not isinstance(event := from_record(record), Message | ToolResult):
                raise UnsupportedFormatError(
                    f"Record {record['seq']} of {log.folder.log} is a message that this eventsink cannot read. "
                    "Upgrade eventsink."
                )
            if event.uuid not in self.seqs:
                self.seqs[event.uuid] = record["seq"]
                self.messages.append(to_line(event))


def _consolidation(newest_first: Iterable[Json], default: int) -> int:
    for record in newest_first:
        if record["type"] == "state_saved" and CONSOLIDATED.items() <= record.items():
            return value if type(value := record.get("value")) is int else 0
    return default
