"""`TranscriptModel` nests a session's entries into turns, one record at a time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import TypeVar

from eventsink import events as ev
from eventsink.billing.totals import USAGE_TYPES, CostTotals, is_charged, negated_totals
from eventsink.projections.context import Range, without
from eventsink.projections.tool_runs import ToolRun
from eventsink.session.state import empty_state
from eventsink.storage.chain import Record
from eventsink.storage.reader import INVALID_RECORD_ERRORS
from eventsink.storage.tracker import Projection
from eventsink.transcript.entries import (
    EntryReader,
    ParsedRecord,
    TranscriptEntry,
    billed_uuid,
    is_bookkeeping,
    is_summary,
    response_uuid,
)
from eventsink.transcript.items import (
    BilledResponse,
    CallItem,
    DamageItem,
    LoadRecord,
    MessageItem,
    NoteItem,
    Place,
    SubagentItem,
    TranscriptItem,
    TranscriptTurn,
    cost_of,
)

_MAX_DEPTH = 8  # of subagents within subagents; a deeper one is shown at the top again
_MAX_STARTERS = 1000  # how many of a turn's latest calls, at each depth, may have started a new subagent
T = TypeVar("T")
_seq_of = attrgetter("seq")


@dataclass(slots=True)
class _LaneItems:
    messages: list[MessageItem] = field(default_factory=list)
    idle_since: datetime | None = None

    def within(self, ranges: list[Range]) -> Iterable[MessageItem]:
        found = self.messages
        for first, last in ranges:
            yield from found[bisect_left(found, first, key=_seq_of) : bisect_right(found, last, key=_seq_of)]


class TranscriptModel(Projection):
    """This projection keeps a session's turns. They grow in place, and a late record changes the turn that it is for.

    A record that does not fit its type, and a gap in the numbering, become a `DamageItem` and do not raise.

    Args:
        session_id: The session's id.
        load: A function that gives the record at an offset. Without one, the model keeps every record in memory.
        strict: Whether a record that does not fit its type raises after all.

    Attributes:
        state: The fold of the records that could be read.
        load: A function that gives a record that was applied, by its offset.
        left_out: How many records have no item, because they are of no interest.
    """

    def __init__(self, session_id: str, load: LoadRecord | None = None, *, strict: bool = False) -> None:
        self._session_id, self._given_load, self._strict = session_id, load, strict
        self.reset()

    def reset(self) -> None:
        self.state, self.left_out = empty_state(self._session_id), 0
        self._turn = TranscriptTurn(0)
        self._turns, self._turn_starts = [self._turn], [0]
        self._waiting: set[ToolRun] = set()
        self._entries = EntryReader()
        self._last_seq = 0
        self._kept: dict[int, ParsedRecord] = {}
        self.load = self._given_load or self._kept.__getitem__
        self._lanes: defaultdict[str | None, _LaneItems] = defaultdict(_LaneItems)
        self._messages: dict[str, MessageItem] = {}
        self._responses: dict[str, BilledResponse] = {}
        self._calls: dict[ToolRun, CallItem] = {}
        self._early_approvals: dict[str, tuple[NoteItem, Place]] = {}
        # The rest are of the current turn.
        self._subagents: dict[str, SubagentItem] = {}
        self._unnamed: set[str] = set()
        self._starters: defaultdict[int, deque[CallItem]] = defaultdict(lambda: deque(maxlen=_MAX_STARTERS))
        self._prompts: dict[CallItem, set[int]] = {}
        self._turn_start = 0  # the `seq` of its prompt
        self._paused: dict[str | None, ToolRun] = {}  # by lane, the last call that the open interrupt asks about
        self._awaited_summaries: dict[str | None, tuple[NoteItem, ev.CompactionBoundary]] = {}  # by lane

    def turns(self) -> list[TranscriptTurn]:
        """Return the turns. An empty turn 0 is left out."""
        return [turn for turn in self._turns if turn.items or turn.cost != CostTotals()]

    @property
    def kept_turns(self) -> list[TranscriptTurn]:
        """These are all the turns, empty ones included. The list is the model's own."""
        return self._turns

    @property
    def is_waiting(self) -> bool:
        """This is true if a call waits for an approval."""
        return any(run.outcome == "awaiting_approval" for run in self._waiting)

    def discard(self) -> None:
        """Free the records and items now. They refer to one another, so they would wait for the garbage collector."""
        self._kept.clear()
        for turn in self._turns:
            turn.prompt, turn.items, turn.responses = None, [], []
        self.reset()

    def turn_at(self, seq: int) -> TranscriptTurn:
        """Return the turn that a record is stored in."""
        return self._turns[bisect_right(self._turn_starts, seq) - 1]

    def apply(self, record: Record) -> None:
        fields, seq = record.fields, record.fields["seq"]
        self._turn.changed_at = seq
        if (lost := seq - self._last_seq - 1) > 0:
            self._turn.items.append(DamageItem(seq - 1, lost))
        self._last_seq = seq
        try:
            context = self.state.lane(fields.get("agent_id")).ranges(seq) if fields["type"] == "context_set" else []
            self.state.apply(fields, record.end)
            amount = CostTotals.of(fields) if fields["type"] in USAGE_TYPES else None
        except INVALID_RECORD_ERRORS:
            if self._strict:
                raise
            self._turn.items.append(DamageItem(seq))
            return
        entry, offset = self._entries.read(record), record.offset
        if not self._given_load:
            self._kept[offset] = ParsedRecord(entry.fields, entry.event)
        if entry.turn != self._turn.number:
            self._start_turn(entry.turn, seq)
        if entry.runs or self._waiting:
            self._touch_calls(entry.runs)
        if amount:
            self._charge(entry, amount, offset)
        if not amount or type(entry.event) is ev.UnknownEvent:
            self._add(entry, NoteItem(self.load, seq, offset), context)

    def _start_turn(self, number: int, seq: int) -> None:
        self._turn, self._turn_start = TranscriptTurn(number, changed_at=seq), seq
        self._turns.append(self._turn)
        self._turn_starts.append(seq)
        for of_last_turn in (self._subagents, self._unnamed, self._starters, self._prompts):
            of_last_turn.clear()
        self._paused, self._awaited_summaries = {}, {}

    def _touch(self, turn: TranscriptTurn) -> None:
        turn.changed_at = self._turn.changed_at

    def _touch_calls(self, runs: list[ToolRun]) -> None:
        """Mark the turns of the calls that a record names, and of those whose wait it has ended."""
        for run in (*runs, *(each for each in self._waiting if not each.waiting)):
            self._touch(self.turn_at(run.key[0]))
            self._touch(self.turn_at(run.seq))
            self._waiting.add(run) if run.waiting else self._waiting.discard(run)

    def _add(self, entry: TranscriptEntry, note: NoteItem, context: list[Range]) -> None:
        """Add the items that an entry stands for. `note` is used if it has no better form."""
        event, is_wanted = entry.event, not is_bookkeeping(entry.fields)
        if isinstance(event, ev.ToolResult | ev.Approval | ev.InterruptCleared):
            self._lanes[event.agent_id].idle_since = event.ts
        step_of = None
        match event:
            case ev.Message():
                return self._add_message(event, entry, note.offset)
            case ev.ToolResult() if entry.runs:
                return self._add_result(event, entry.runs[0], note.offset)
            case ev.Approval() if not entry.runs:
                self._early_approvals[event.tool_call_id] = note, self._place(event)
            case ev.Approval() if not entry.runs[0].asked:
                return None  # nobody was kept waiting, and the call shows the decision
            case ev.Approval():
                step_of, note.tool = entry.runs[0], entry.runs[0].tool
            case ev.InterruptCleared():
                step_of = self._paused.pop(event.agent_id, None)
            case ev.CompactionBoundary():
                self._find_summary(note, event)
            case ev.Interrupt():
                self._paused.pop(event.agent_id, None)
                if entry.runs:
                    step_of, self._paused[event.agent_id] = entry.runs[0], entry.runs[-1]
                for run in entry.runs:
                    if run not in self._calls:
                        self._place(event).items.append(self._new_call(run, self._place(event)))
            case ev.ContextSet():
                note.moved = self._change_context(event, context)
                is_wanted = any(note.moved)
            case ev.SessionFinished(status="completed"):  # the session's status says so
                is_wanted = False
        if step_of and step_of.key[0] >= self._turn_start and not step_of.answer:
            self._calls[step_of].steps += (note,)
        elif is_wanted:
            self._place(event).items.append(note)
        self.left_out += not is_wanted
        return None

    def _find_summary(self, note: NoteItem, boundary: ev.CompactionBoundary) -> None:
        """Move a compaction's summary to it, or wait for the summary if it is yet to come."""
        item = self._messages.get(boundary.summary_uuid or "")
        if item is None:
            self._awaited_summaries[boundary.agent_id] = note, boundary
        elif item.seq > self._turn_start and is_summary(item.message, boundary):
            with suppress(StopIteration):  # an earlier compaction has taken it
                _replace(item.place.items, item, ())
                note.summary = item

    def _add_message(self, message: ev.Message, entry: TranscriptEntry, offset: int) -> None:
        place, lane = self._place(message), self._lanes[message.agent_id]
        item = self._messages[message.uuid] = MessageItem(self.load, place, message.seq or 0, offset, message.ts)
        item.calls = tuple(self._new_call(run, place) for run in entry.runs)
        if message.role == "assistant" and not message.synthetic and lane.idle_since and lane.idle_since < message.ts:
            item.began_at = lane.idle_since
        lane.idle_since = message.ts
        if place is self._turn and self._turn.number and not place.items:
            self._turn.prompt = item
        awaited = self._awaited_summaries.get(message.agent_id)
        if awaited and is_summary(message, awaited[1]):
            awaited[0].summary = item
            del self._awaited_summaries[message.agent_id]
        else:
            place.items.append(item)
        lane.messages.append(item)
        for uuid in entry.claimed:
            response = self._responses[uuid]
            self._move(response, self._turn, place)
            response.is_side_call = place is not self._turn
            item.responses += (response,)

    def _new_call(self, run: ToolRun, place: Place) -> CallItem:
        steps: tuple[NoteItem, ...] = ()
        if moved := self._calls.get(run):  # an interrupt told of the call first, and now its message has come
            steps, stay = (moved.steps, ()) if run.key[0] >= self._turn_start else ((), moved.steps)
            left: list[TranscriptItem] = [*stay, *moved.subagents]
            _replace(moved.place.items, moved, left)
            if moved in (starters := self._starters[_depth(moved.place)]):
                starters.remove(moved)
        if run.decision and run.id in self._early_approvals:
            note, its_place = self._early_approvals.pop(run.id)
            note.tool = run.tool
            self._touch(self.turn_at(note.seq))
            if not run.asked:  # the call shows the decision
                _replace(its_place.items, note, ())
        call = self._calls[run] = CallItem(self.load, place, run, steps=steps)
        if _depth(place) < _MAX_DEPTH:
            self._starters[_depth(place)].append(call)
        return call

    def _add_result(self, result: ev.ToolResult, run: ToolRun, offset: int) -> None:
        if (call := self._calls.get(run)) is None:
            call = self._new_call(run, self._place(result))
            call.place.items.append(call)
        if call.result_offset is not None and (earlier := call.result):  # the latest result is the one that counts
            insort(call.place.items, NoteItem(self.load, earlier.seq or 0, call.result_offset), key=_seq_of)
        call.result_offset = offset
        call.finished_at = (result.audit and result.audit.finished_at) or (run.answer.ts if run.answer else result.ts)

    def _charge(self, entry: TranscriptEntry, amount: CostTotals, offset: int) -> None:
        fields, named, uuid = entry.fields, billed_uuid(entry.fields), response_uuid(entry.fields)
        turn = self._turns[entry.charged_turn]
        self._touch(turn)
        response = self._responses.get(uuid)
        if response is None or fields["type"] == "usage":
            message = self._messages.get(named or "")
            place = message.place if message else self._subagents.get(entry.event.agent_id or "", turn)
            if response:  # a usage that was lost and sent again comes after its corrections
                self._move(response, turn, place)
            else:
                response = self._responses[uuid] = BilledResponse(self.load, turn, place)
                place.responses.append(response)
            response.is_side_call = "agent_id" in fields or bool(named and "agent" in fields and not message)
            if message:
                message.responses += (response,)
        elif isinstance(response.place, SubagentItem):  # an import may name a subagent late
            response.place.name = response.place.name or entry.event.agent
        if is_charged(fields):
            turn.cost.add(amount)
        response.offsets += (offset,)
        if not isinstance(entry.event, ev.UnknownEvent):
            compacted = (n for each in fields.get("compactions") or () for k, n in each.items() if k != "output_tokens")
            response.prompt_tokens += amount.prompt_tokens - sum(compacted)  # a compaction's prompt is not the context

    def _move(self, response: BilledResponse, turn: TranscriptTurn, place: Place) -> None:
        self._touch(response.turn)
        if turn is not response.turn and (amount := cost_of([response])):
            response.turn.cost.add(negated_totals(amount))
            turn.cost.add(amount)
        if place is not response.place:
            _replace(response.place.responses, response, ())
            place.responses.append(response)
        response.turn, response.place = turn, place

    def _change_context(self, event: ev.ContextSet, before: list[Range]) -> tuple[int, int]:
        """Mark the messages that left the context or came back, and return how many did each."""
        lane, after = self._lanes[event.agent_id], self.state.lane(event.agent_id).ranges(event.seq or 0)
        left = list(lane.within(without(before, after)))
        returned = [item for item in lane.within(without(after, before)) if item.dropped]
        for item in (*left, *returned):
            item.dropped = not item.dropped
            self._touch(self.turn_at(item.seq))
        return len(left), len(returned)

    def _place(self, event: ev.Event) -> Place:
        """Return the turn or subagent that an event's items belong in. A lane's first one in a turn adds a subagent."""
        if (agent_id := event.agent_id) is None:
            return self._turn
        if (subagent := self._subagents.get(agent_id)) is None:
            call = self._starter(event)
            depth = _depth(call.place) + 1 if call else 1
            subagent = SubagentItem(event.seq or 0, agent_id, self.state.lane(agent_id).agent, depth)
            if call:
                call.subagents += (subagent,)
            else:
                self._turn.items.append(subagent)
            self._subagents[agent_id], self._lanes[agent_id].idle_since = subagent, None
            self._unnamed.add(agent_id)
        if event.agent and agent_id in self._unnamed:
            subagent.name = event.agent
            self._unnamed.remove(agent_id)
        return subagent

    def _starter(self, first: ev.Event) -> CallItem | None:
        """Return the call that a lane's first record names or repeats the prompt of, or else the only running call."""
        named, prompt = [first.agent_id], first.text if isinstance(first, ev.Message) else None
        if isinstance(first, ev.Custom) and isinstance(first.data, dict):
            named.append(first.data.get("tool_call_id"))
        calls = sorted((call for each in self._starters.values() for call in each), key=_seq_of)
        if call := next((call for call in calls if call.run.id in named), None):
            return call
        if prompt:
            self._prompts = {call: self._prompts.get(call) or _text_hashes(call.arguments) for call in calls}
            if prompted := [call for call, hashes in self._prompts.items() if hash(prompt) in hashes]:
                return min(prompted, key=lambda call: len(call.subagents))
        running = [call for call in self._starters[0] if not call.run.answer]
        return running[0] if len(running) == 1 else None


def _depth(place: Place) -> int:
    return place.depth if isinstance(place, SubagentItem) else 0


def _text_hashes(arguments: object) -> set[int]:
    values = arguments.values() if isinstance(arguments, dict) else ()
    return {hash(""), *(hash(value) for value in values if isinstance(value, str))}  # never empty, so it is kept


def _replace(items: list[T], old: T, new: Iterable[T]) -> None:
    """Replace an element of a list. The search runs from the end, since the element is usually a recent one."""
    index = next(index for index in reversed(range(len(items))) if items[index] is old)
    items[index : index + 1] = new
