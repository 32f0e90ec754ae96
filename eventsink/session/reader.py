"""`SessionReader` reads one session."""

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
from eventsink.projections.meta import SessionMeta, is_prompt
from eventsink.projections.tool_calls import OpenToolCall
from eventsink.session.backends import as_folder
from eventsink.session.context import context_backward
from eventsink.session.exchanges import Exchange, read_exchanges
from eventsink.session.history import last_turns
from eventsink.session.lost_requests import lost_records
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
    """This describes a lane, which is one agent's thread in a session. The main lane has no `agent_id`."""

    agent_id: str | None
    agent: str | None
    message_count: int
    last_uuid: str | None


class SessionReader:
    """A session reader answers questions about one session. Get one from `EventStore.session`.

    It holds no lock and no file, and each call sees all that has been written so far. If the end of the log has been
    lost, it logs a warning and returns what is left. Other damage raises `DamagedLogError`.
    """

    def __init__(self, session: StoredSession) -> None:
        self._session = session

    def __repr__(self) -> str:
        return f"SessionReader({self._session.id!r})"

    @property
    def session_id(self) -> str:
        """This is the id of the session that is being read."""
        return self._session.id

    @property
    def session_dir(self) -> Path:
        """This is the folder that holds the session's files."""
        return as_folder(self._session.location)

    @property
    def meta(self) -> SessionMeta:
        """The meta is the session's current summary: its name, status, counts and cost."""
        with self._read() as log:
            return load_state(log).meta

    def records(self, last: int | None = None) -> Iterator[Record]:
        """Yield the history as it is stored, oldest first, or only its `last` records. Each has its `fields` and
        `line`.
        """
        with self._read() as log:
            if last is not None:
                yield from reversed(list(islice(_backward(log), _limit(last))))
                return
            yield from log.forward()

    def __iter__(self) -> Iterator[Event]:
        """Yield the history as events, in constant memory."""
        return (from_record(record.fields) for record in self.records())

    @overload
    def events(self, last: int | None = None) -> list[Event]: ...

    @overload
    def events(self, last: int | None = None, *, types: type[E] | tuple[type[E], ...]) -> list[E]: ...

    def events(self, last: int | None = None, *, types: type[Event] | tuple[type[Event], ...] = Event) -> list[Any]:
        """Return the history as events, oldest first.

        Args:
            last: Return only this many, from the end.
            types: Return only instances of this event class, or of these.
        """
        if last is None:
            return [event for event in self if isinstance(event, types)]
        with self._read() as log:
            events = (from_record(record.fields) for record in _backward(log))
            return list(islice((event for event in events if isinstance(event, types)), _limit(last)))[::-1]

    def context(
        self, agent_id: str | None = None, *, last: int | None = None, at: int | None = None, turns: int | None = None
    ) -> list[Message | ToolResult]:
        """Return the messages and tool results that a lane's model should be sent next, in order.

        Args:
            agent_id: A subagent's lane. The default is the main lane.
            last: Return only this many, from the end.
            at: Return the context as it was after the record with this `seq`.
            turns: Return only this many whole turns, from the end. Unlike `last`, it keeps calls with their results.
        """
        with self._read() as log:
            state = load_state(log) if at is None else state_at(log, at)
            newest_first = islice(context_backward(log, state, agent_id), None if last is None else _limit(last))
            chosen = list(newest_first)[::-1] if turns is None else last_turns(newest_first, is_prompt, turns)
        return cast("list[Message | ToolResult]", list(map(from_record, chosen)))

    def requests(self) -> list[Exchange]:
        """Return each model request in order, with what it sent, how it ended and what it used."""
        with self._read() as log:
            return list(read_exchanges(log))

    def replay(self, bus: EventBus, session_id: str | None = None) -> int:
        """Emit the history again on `bus`, batch by batch, and return how many events there were.

        The events go to this session's id, unless `session_id` names another.
        """
        count = 0
        with self._read() as log:
            for batch in renumbered(log.forward(), bool(log.repaired_gaps())):
                bus.emit(session_id or self.session_id, *map(from_record, batch))
                count += len(batch)
        return count

    def lanes(self) -> list[LaneInfo]:
        """Describe the main lane, and then each subagent's in the order that they began."""
        with self._read() as log:
            state = load_state(log)
        lanes = [state.lane(None), *(lane for lane in state.lanes.values() if lane.agent_id)]
        return [LaneInfo(lane.agent_id, lane.agent, lane.message_count, lane.last_uuid) for lane in lanes]

    def lane(self, agent_id: str | None) -> list[Event]:
        """Return the whole history of the subagent `agent_id`, or of the main lane for None."""
        return [from_record(record.fields) for record in self.records() if record.fields.get("agent_id") == agent_id]

    def get(self, uuid: str) -> Event | None:
        """Return the event that has this `uuid`, or None."""
        with self._read() as log:
            record = log.find(uuid)
        return from_record(record) if record else None

    def pending_interrupt(self, agent_id: str | None = None) -> Interrupt | None:
        """Return the latest interrupt of the main lane, or of the subagent `agent_id`, unless it has been cleared."""
        with self._read() as log:
            state = load_state(log)
            if (seq := state.lane(agent_id).interrupt_seq) is None:
                return None
            event = _first(record for record in log.backward(state.meta.head) if record.fields["seq"] == seq)
        return event if isinstance(event, Interrupt) else None

    def saved_state(self, key: str, namespace: str = "") -> StateSaved | None:
        """Return the latest state that was saved under `key` in `namespace`, unless it has been deleted."""
        wanted = {(kind, namespace, key) for kind in ("state_saved", "state_deleted")}
        with self._read() as log:
            changes = (record for record in _backward(log) if record.fields["type"].startswith("state_"))
            event = _first(r for r in changes if tuple(map(r.fields.get, ("type", "namespace", "key"))) in wanted)
        return event if isinstance(event, StateSaved) else None

    def orphaned_tool_calls(self) -> list[OpenToolCall]:
        """Return the calls in any lane's context that have no result and await no approval."""
        return self._unanswered_calls(awaiting_approval=False)

    def calls_awaiting_approval(self) -> list[OpenToolCall]:
        """Return the calls in any lane's context that an interrupt has left waiting for a decision."""
        return self._unanswered_calls(awaiting_approval=True)

    def explain_cost(self) -> CostExplanation:
        """Return each response with its rates, price source and corrections. A lost tail raises here too."""
        with self._session.read() as log:
            bill, _ = Bill.read(log)
            for record in lost_records(log, load_state(log)):
                bill.apply(record.fields)
        return CostExplanation.of(self.session_id, bill)

    def liveness(self) -> Liveness:
        """Return `live` while a writer holds the session, `crashed` if it was dropped in mid-work, and else `idle`."""
        holder = self._session.holder()
        if (holder and holder.is_alive) or (self._session.has_tool_running() and self.orphaned_tool_calls()):
            return "live"
        status = self.meta.status
        crashed = status == "crashed" or (status == "active" and (holder or self.orphaned_tool_calls()))
        return "crashed" if crashed else "idle"

    def verify(self, seals: Iterable[Seal] = ()) -> Verification:
        """Check that the session is as it was written, and still holds what any of its `seals` says."""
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


def stored_session(reader: SessionReader) -> StoredSession:
    """Return the session that a reader reads, for eventsink's own modules."""
    if not isinstance(reader, SessionReader):
        raise InvalidArgumentError("This takes a session from `store.session(id)` or `load_session(path)`.")
    return reader._session  # noqa: SLF001 - this module's own
