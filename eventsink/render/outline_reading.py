"""Reading a log, or what damage has left of it, into an `Outline`."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from eventsink import events as ev
from eventsink.billing.bill import Bill
from eventsink.billing.totals import USAGE_TYPES, CostTotals, is_charged
from eventsink.errors import DamagedLogError
from eventsink.events.blocks import Block
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.context import Range, without
from eventsink.projections.meta import starts_turn
from eventsink.projections.state import SessionState
from eventsink.projections.tool_runs import ToolRun, ToolRuns
from eventsink.render.outline import Call, Item, Note, Outline, Said, Span, Subagent, Turn
from eventsink.render.outline_notes import context_note, note_on
from eventsink.render.text import plural
from eventsink.session.state import empty_state, fold
from eventsink.session.verify import verify
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.damage import find_damage
from eventsink.storage.reader import LogReader, ignore_lost_tail

_PROMPT_COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens")
_DEEPEST = 8  # subagents within subagents; a deeper one is shown at the top again


def read_outline(session: StoredSession) -> Outline:
    """Damage does not raise: the outline has what can be read, and `verification` says what is wrong."""
    with session.read(ignore_lost_tail) as log:
        verification = verify(session)
        if not verification.ok:  # step over the damage as a repair would, but write nothing
            log.step_over(find_damage(log).gaps)
        records = list(_readable(log))
        builder = _Builder(empty_state(session.id), records)
        for record in records:
            builder.take(record, log)
    builder.charge()
    turns = [turn for turn in builder.turns if turn.items or turn.cost != CostTotals()]
    return Outline(builder.state.meta, turns, verification, builder.bookkeeping)


def _readable(log: LogReader) -> Iterator[Record]:
    with suppress(DamagedLogError):  # the verification names it
        for record in log.forward():
            record.fields.pop("native", None)  # often most of the record, and never shown
            yield record


@dataclass(slots=True)
class _Place:
    turn: Turn
    subagent: Subagent | None = None
    depth: int = 0

    @property
    def items(self) -> list[Item]:
        return (self.subagent or self.turn).items


@dataclass(slots=True)
class _Lane:
    place: _Place | None = None
    seqs: list[int] = field(default_factory=list)  # of `said`
    said: list[Said] = field(default_factory=list)
    idle_since: datetime | None = None

    def within(self, ranges: list[Range]) -> list[Said]:
        cuts = (slice(bisect_left(self.seqs, first), bisect_right(self.seqs, last)) for first, last in ranges)
        return [said for cut in cuts for said in self.said[cut]]


class _Builder:
    def __init__(self, state: SessionState, records: list[Record]) -> None:
        self.state, self.turns, self.bookkeeping = state, [Turn(0)], 0
        self._events: dict[int, ev.Event] = {}
        runs = ToolRuns()
        for record in records:
            with suppress(ValueError, TypeError):  # it does not fit its type, and `take` says so
                event = from_record(record.fields)
                if not isinstance(event, ev.UnknownEvent):
                    runs.apply(record.fields, record.offset)
                self._events[record.fields["seq"]] = event
        self._runs = {(run.seq, run.index): run for run in runs.runs}
        self._answers = {run.answer.seq for run in runs.runs if run.answer}
        self._asked = {run.id: run.asked for run in runs.runs}
        self._lanes: defaultdict[str | None, _Lane] = defaultdict(_Lane)
        self._calls: list[tuple[Call, _Place]] = []  # of this turn
        self._messages: dict[str, tuple[Said, _Place]] = {}
        self._bill = Bill()
        self._billed_at: dict[str, _Place] = {}
        self._last_seq = 0

    def take(self, record: Record, log: LogReader) -> None:
        fields, seq = record.fields, record.fields["seq"]
        if (lost := seq - self._last_seq - 1) > 0:
            self.turns[-1].items.append(Note("damage", f"{plural(lost, 'record')} cannot be read here", seq - 1))
        self._last_seq = seq
        event = self._events.get(seq)
        context = self.state.lane(event.agent_id).ranges(seq) if isinstance(event, ev.ContextSet) else []
        try:
            fold(log, self.state, [record])
        except DamagedLogError:
            event = None
        if event is None:
            self.turns[-1].items.append(Note("damage", "This record's fields do not fit its type", seq))
            return
        if starts_turn(fields):
            self.turns.append(Turn(len(self.turns)))
            self._calls = []
        if event.type in USAGE_TYPES:
            self._bill_for(event, fields)
        if isinstance(event, ev.Message):
            self._say(event)
        elif isinstance(event, ev.ContextSet):
            self._add(event, self._change_context(event, context))
        elif not isinstance(event, ev.Usage | ev.UsageCorrection):
            self._take_other(event, seq)

    def charge(self) -> None:
        """A response, with its corrections, is charged where its message stands, wherever it was recorded."""
        for response in self._bill.responses.values():
            usage, records = response.usage, (response.usage, *response.corrections)
            said, place = self._messages.get(usage.get("message_uuid", ""), (None, self._billed_at[usage["uuid"]]))
            for amount in map(CostTotals.of, filter(is_charged, records)):
                place.turn.cost.add(amount)
                if place.subagent:
                    place.subagent.cost.add(amount)
                if said and said.cost:
                    said.cost.add(amount)
                elif said:
                    said.cost = amount
            is_side_call = "message_uuid" in usage and "agent" in usage and not said
            if "agent_id" not in usage and not is_side_call:
                size = sum(each.get(name, 0) for each in records for name in _PROMPT_COUNTS)
                place.turn.context_sizes += [size] if size > 0 else []

    def _bill_for(self, event: ev.Event, fields: Json) -> None:
        self._bill.apply({"usage_uuid": event.uuid} | fields)  # a correction that names nothing still counts
        place = self._lanes[event.agent_id].place if event.agent_id else None
        self._billed_at[event.uuid] = place if place and place.turn is self.turns[-1] else _Place(self.turns[-1])

    def _say(self, message: ev.Message) -> None:
        seq, lane, place = message.seq or 0, self._lanes[message.agent_id], self._place(message)
        blocks: list[Block] = [ev.Text(text=message.content)] if isinstance(message.content, str) else message.content
        said, made = Said(message, []), 0
        for block in blocks:
            if isinstance(block, ev.ToolCall):
                said.parts.append(self._call(self._runs[seq, made], block.arguments, place))
                made += 1
            else:
                said.parts.append(block)
        if place.turn.number and not place.turn.items:
            place.turn.prompt = said
        place.items.append(said)
        lane.seqs.append(seq)
        lane.said.append(said)
        self._messages[message.uuid] = said, place
        if message.role == "assistant" and not message.synthetic and lane.idle_since and lane.idle_since < message.ts:
            place.turn.spans.append(Span("subagent" if place.subagent else "model", lane.idle_since, message.ts))
        lane.idle_since = message.ts

    def _take_other(self, event: ev.Event, seq: int) -> None:
        if isinstance(event, ev.ToolResult | ev.Approval | ev.InterruptCleared):
            self._lanes[event.agent_id].idle_since = event.ts
        if isinstance(event, ev.ToolResult) and seq in self._answers:
            if run := self._runs.get((seq, 0)):
                self._add(event, self._call(run, None, self._place(event)))
            return
        if isinstance(event, ev.Approval) and self._asked.get(event.tool_call_id) is False:
            return  # nobody was kept waiting, and its call shows the decision
        if isinstance(event, ev.Interrupt):
            for index, pending in enumerate(event.pending_tool_calls):
                if run := self._runs.get((seq, index)):
                    self._add(event, self._call(run, pending.arguments, self._place(event)))
        self._add(event, note_on(event))

    def _add(self, event: ev.Event, item: Item | None) -> None:
        if item:
            self._place(event).items.append(item)
        else:
            self.bookkeeping += 1

    def _call(self, run: ToolRun, arguments: object, place: _Place) -> Call:
        result = self._events[run.answer.seq] if run.answer else None
        call = Call(run, arguments, result if isinstance(result, ev.ToolResult) else None)
        self._calls.append((call, place))
        if call.result and (took := run.timing[0]) is not None:
            end = (call.result.audit and call.result.audit.finished_at) or call.result.ts
            place.turn.spans.append(Span("subagent" if place.subagent else "tool", end - took, end, call.failed))
        return call

    def _change_context(self, event: ev.ContextSet, before: list[Range]) -> Note | None:
        lane, after = self._lanes[event.agent_id], self.state.lane(event.agent_id).ranges(event.seq or 0)
        left = lane.within(without(before, after))
        returned = [said for said in lane.within(without(after, before)) if said.dropped]
        for said in (*left, *returned):
            said.dropped = not said.dropped
        return context_note(event, len(left), len(returned))

    def _place(self, event: ev.Event) -> _Place:
        turn, lane = self.turns[-1], self._lanes[event.agent_id]
        if event.agent_id is None:
            return _Place(turn)
        if not (lane.place and lane.place.turn is turn):
            subagent = Subagent(event.agent_id, self.state.lane(event.agent_id).agent)
            call, outer = self._starter(event) or (None, _Place(turn))
            (call.subagents if call else turn.items).append(subagent)
            lane.place = _Place(turn, subagent, outer.depth + 1)
            lane.idle_since = None
        if lane.place.subagent and event.agent:
            lane.place.subagent.name = lane.place.subagent.name or event.agent
        return lane.place

    def _starter(self, first: ev.Event) -> tuple[Call, _Place] | None:
        """The call that is named by a lane's first record or holds its prompt, else the only one that is running."""
        named, prompt = [first.agent_id], first.text if isinstance(first, ev.Message) else None
        if isinstance(first, ev.Custom) and isinstance(first.data, dict):
            named.append(first.data.get("tool_call_id"))
        prompted, running = [], []
        for call, place in self._calls:
            if place.depth >= _DEEPEST:
                continue
            if call.run.id in named:
                return call, place
            if prompt and isinstance(call.arguments, dict) and prompt in call.arguments.values():
                prompted.append((call, place))
            if not place.subagent and (not call.run.answer or call.run.answer.seq > (first.seq or 0)):
                running.append((call, place))
        if prompted:
            return min(prompted, key=lambda each: len(each[0].subagents))
        return running[0] if len(running) == 1 else None
