"""Tool results, joined to their calls in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from eventsink import events as ev
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.meta import starts_turn
from eventsink.projections.tool_runs import UNKNOWN_TOOL, Answer, Decision, ToolRun
from eventsink.render.terminal.content import signature
from eventsink.storage.chain import Record

_MOST_RECORDS, _MOST_BYTES = 1000, 8 * 1024 * 1024  # held back while a call waits for its result
_MOST_OPEN_CALLS = 1000


@dataclass(slots=True, eq=False)
class Call:
    """`followers` are the approvals and the result that are shown with the call, and not in their own place."""

    run: ToolRun
    signature: str
    scene: int
    followers: list[Entry] = field(default_factory=list)
    is_shown: bool = False
    lack: str = ""  # why no result is shown


@dataclass(slots=True, eq=False)
class Entry:
    """A record, with the `calls` that it makes or the call that it is `about`."""

    fields: Json
    event: ev.Event
    size: int
    calls: list[Call] = field(default_factory=list)
    about: Call | None = None
    is_moved: bool = False


class Pairing:
    """A result moves up to its call, but never past a prompt, an interrupt, a compaction or a subagent's start."""

    def __init__(self) -> None:
        self._open: deque[Call] = deque(maxlen=_MOST_OPEN_CALLS)
        self._lanes: set[str | None] = set()
        self._scene = 0

    def at_once(self, record: Record) -> Entry:
        """For a view that cannot wait for what comes next."""
        entry = self._enter(record)
        for call in entry.calls:
            call.is_shown = True
        return entry

    def looking_ahead(self, records: Iterable[Record]) -> Iterator[Entry]:
        held: deque[Entry] = deque()
        size = 0
        try:
            for record in records:
                held.append(self._enter(record))
                size += held[-1].size
                while held and (
                    len(held) > _MOST_RECORDS or size > _MOST_BYTES or all(call.run.answer for call in held[0].calls)
                ):
                    size -= held[0].size
                    for call in held[0].calls:
                        call.is_shown = True
                        call.lack = "" if call.run.answer else "no result nearby"
                    yield held.popleft()
        except Exception:  # what stands before damage is still worth seeing
            yield from held
            raise
        for call in self._open:
            call.lack = "awaiting approval" if call.run.waiting else "no result"
        yield from held

    def _enter(self, record: Record) -> Entry:
        event = from_record(record.fields)
        entry = Entry(record.fields, event, len(record.line))
        match event:
            case ev.Message():
                self._scene += starts_turn(record.fields) or event.agent_id not in self._lanes
                self._lanes.add(event.agent_id)
                entry.calls = [self._call(event, call.id, call.name, signature(call)) for call in event.tool_calls]
                self._open += entry.calls
            case ev.ToolResult():
                entry.about = self._answer(event)
                entry.about.run.answer = Answer.of(record.fields)
            case ev.Approval():
                entry.about = self._decide(event)
            case ev.Interrupt():
                self._scene += 1
                pending = {call.id for call in event.pending_tool_calls}
                for call in self._open:
                    if call.run.id in pending:
                        call.run.asked, call.run.waiting_in = True, (event.agent_id,)
            case ev.InterruptCleared():
                for call in self._open:
                    if event.agent_id in (None, call.run.agent_id):
                        call.run.waiting_in = ()
            case ev.CompactionBoundary():
                self._scene += 1
        if (about := entry.about) and not about.is_shown and about.scene == self._scene:
            about.followers.append(entry)
            entry.is_moved = True
        return entry

    def _call(self, event: ev.Event, call_id: str, name: str, label: str) -> Call:
        origin = event.ts, event.agent_id, event.agent, bool(event.inherited)
        return Call(
            ToolRun((0, 0), call_id, name, event.type, event.seq or 0, event.uuid, 0, 0, *origin), label, self._scene
        )

    def _answer(self, result: ev.ToolResult) -> Call:
        for call in reversed(self._open):
            is_same_call = (call.run.id, call.run.agent_id) == (result.tool_call_id, result.agent_id)
            if is_same_call and result.call_message_uuid in (None, call.run.uuid):
                self._open.remove(call)
                return call
        unseen = self._call(result, result.tool_call_id, result.tool_name or UNKNOWN_TOOL, "")
        unseen.is_shown = True
        return unseen

    def _decide(self, approval: ev.Approval) -> Call | None:
        for call in reversed(self._open):
            if call.run.id == approval.tool_call_id and approval.agent_id in (None, call.run.agent_id):
                call.run.decision = Decision(approval.ts, approval.decision, approval.by, approval.reason)
                call.run.waiting_in = call.run.waiting_in if approval.deferred else ()
                return call
        return None
