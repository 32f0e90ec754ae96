"""Reading one session."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from eventsink.billing.bill import Bill
from eventsink.billing.explanation import CostExplanation
from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, Interrupt, Message, StateSaved, ToolResult
from eventsink.events.codec import from_record
from eventsink.projections.meta import SessionMeta
from eventsink.projections.tool_calls import OpenToolCall
from eventsink.session.backends import as_folder
from eventsink.session.context import context_backward
from eventsink.session.orphans import unanswered_calls
from eventsink.session.renumbering import renumbered
from eventsink.session.seals import Seal
from eventsink.session.state import load_state, state_at
from eventsink.session.verify import Verification, verify
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader, warn_of_lost_tail

if TYPE_CHECKING:
    from eventsink.bus import EventBus

E = TypeVar("E", bound=Event)
Liveness = Literal["live", "crashed", "idle"]


@dataclass(frozen=True, slots=True)
class LaneInfo:
    """One agent's thread in a session. The main one has no `agent_id`."""

    agent_id: str | None
    agent: str | None
    message_count: int
    last_uuid: str | None


class SessionReader:
    """A view of a session. It holds no lock and no file, and each call sees all that has been written so far."""

    def __init__(self, session: StoredSession) -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"SessionReader({self._session.id!r})"

    @property
    def session_id(self) -> str:
        return self._session.id

    @property
    def session_dir(self) -> Path:
        return as_folder(self._session.location)

    @property
    def meta(self) -> SessionMeta:
        with self._read() as log:
            return load_state(log).meta

    def records(self, last: int | None = None) -> Iterator[Record]:
        """The history as it is stored, one record at a time."""
        with self._read() as log:
            if last is not None:
                yield from reversed(list(islice(_backward(log), _limit(last))))
                return
            yield from log.forward()

    def __iter__(self) -> Iterator[Event]:
        """The history, in constant memory."""
        return (from_record(record.fields) for record in self.records())

    @overload
    def events(self, last: int | None = None) -> list[Event]: ...

    @overload
    def events(self, last: int | None = None, *, types: type[E] | tuple[type[E], ...]) -> list[E]: ...

    def events(self, last: int | None = None, *, types: type[Event] | tuple[type[Event], ...] = Event) -> list[Any]:
        """The history, or its `last` events, oldest first."""
        if last is None:
            return [event for event in self if isinstance(event, types)]
        with self._read() as log:
            events = (from_record(record.fields) for record in _backward(log))
            return list(islice((event for event in events if isinstance(event, types)), _limit(last)))[::-1]

    def context(
        self, agent_id: str | None = None, *, last: int | None = None, at: int | None = None
    ) -> list[Message | ToolResult]:
        """What a lane's model should see next, or would have seen after the record whose `seq` is `at`."""
        with self._read() as log:
            state = load_state(log) if at is None else state_at(log, at)
            chosen = islice(context_backward(log, state, agent_id), None if last is None else _limit(last))
            return cast("list[Message | ToolResult]", [from_record(record) for record in chosen][::-1])

    def replay(self, bus: EventBus, session_id: str | None = None) -> int:
        """Emit the history again, batch by batch, under this id or another. Returns how many events there were."""
        count = 0
        with self._read() as log:
            for batch in renumbered(log.forward(), bool(log.repaired_gaps())):
                bus.emit(session_id or self.session_id, *map(from_record, batch))
                count += len(batch)
        return count

    def lanes(self) -> list[LaneInfo]:
        """The main lane, then each subagent's in the order they began."""
        with self._read() as log:
            state = load_state(log)
        lanes = [state.lane(None), *(lane for lane in state.lanes.values() if lane.agent_id)]
        return [LaneInfo(lane.agent_id, lane.agent, lane.message_count, lane.last_uuid) for lane in lanes]

    def lane(self, agent_id: str | None) -> list[Event]:
        """One lane's whole history."""
        return [from_record(record.fields) for record in self.records() if record.fields.get("agent_id") == agent_id]

    def get(self, uuid: str) -> Event | None:
        with self._read() as log:
            record = log.find(uuid)
        return from_record(record) if record else None

    def pending_interrupt(self, agent_id: str | None = None) -> Interrupt | None:
        """The lane's latest interrupt, unless it has been cleared."""
        with self._read() as log:
            state = load_state(log)
            if (seq := state.lane(agent_id).interrupt_seq) is None:
                return None
            event = _first(record for record in log.backward(state.meta.head) if record.fields["seq"] == seq)
        return event if isinstance(event, Interrupt) else None

    def saved_state(self, key: str, namespace: str = "") -> StateSaved | None:
        """The latest state saved under a key, unless it has been deleted."""
        wanted = {(kind, namespace, key) for kind in ("state_saved", "state_deleted")}
        with self._read() as log:
            changes = (record for record in _backward(log) if record.fields["type"].startswith("state_"))
            event = _first(r for r in changes if tuple(map(r.fields.get, ("type", "namespace", "key"))) in wanted)
        return event if isinstance(event, StateSaved) else None

    def orphaned_tool_calls(self) -> list[OpenToolCall]:
        """Calls in any lane's context that have no result and await no approval."""
        return self._unanswered_calls(awaiting_approval=False)

    def calls_awaiting_approval(self) -> list[OpenToolCall]:
        return self._unanswered_calls(awaiting_approval=True)

    def explain_cost(self) -> CostExplanation:
        """Each response with its rates, price source and corrections. Raises unless the whole log can be read."""
        with self._session.read() as log:
            bill, _ = Bill.read(log)
        return CostExplanation.of(self.session_id, bill)

    def liveness(self) -> Liveness:
        """`live` while a writer holds the session; `crashed` if an active one was dropped in mid-work."""
        holder = self._session.holder()
        if (holder and holder.is_alive) or (self._session.has_tool_running() and self.orphaned_tool_calls()):
            return "live"
        status = self.meta.status
        crashed = status == "crashed" or (status == "active" and (holder or self.orphaned_tool_calls()))
        return "crashed" if crashed else "idle"

    def verify(self, seals: Iterable[Seal] = ()) -> Verification:
        return verify(self._session, [seal for seal in seals if seal.session_id == self.session_id])

    def _read(self) -> AbstractContextManager[LogReader]:
        return self._session.read(warn_of_lost_tail)

    def _unanswered_calls(self, *, awaiting_approval: bool) -> list[OpenToolCall]:
        with self._read() as log:
            state = load_state(log)
            calls = unanswered_calls(log, state)
        return [call for call in calls if (call.tool_call_id in state.awaiting_approval) == awaiting_approval]


def _backward(log: LogReader) -> Iterator[Record]:
    return log.backward(load_state(log).meta.head)


def _first(records: Iterable[Record]) -> Event | None:
    return next((from_record(record.fields) for record in records), None)


def _limit(last: int) -> int:
    if last < 0:
        raise InvalidArgumentError(f"last must be 0 or more, not {last}.")
    return last
