"""These classes are the parts of a transcript: turns of messages, calls with their results, and subagents.

An item holds the offset of its record and loads the text when it is asked, so a long transcript stays small.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, cast

from eventsink import events as ev
from eventsink.billing.totals import CostTotals, is_charged
from eventsink.projections.tool_runs import FAILED_OUTCOMES, ToolRun
from eventsink.transcript.entries import ParsedRecord

Activity = Literal["model", "tool", "subagent"]
ACTIVITIES: tuple[Activity, ...] = ("model", "tool", "subagent")
LoadRecord = Callable[[int], ParsedRecord]  # takes the record's offset


@dataclass(slots=True, eq=False)
class BilledResponse:
    """A billed response is a usage record and its corrections, which are at `offsets`.

    `is_side_call` marks a request outside the main conversation, whose `prompt_tokens` are not the context's size.
    """

    load: LoadRecord
    turn: TranscriptTurn
    place: Place
    is_side_call: bool = False
    offsets: tuple[int, ...] = ()
    prompt_tokens: int = 0


@dataclass(slots=True, eq=False)
class CallItem:
    """A call item is a tool call. Its `run` has the tool's name, the outcome, the timing and the decision on it.

    `steps` are what came between the call and its result: the request for approval, the decision and the resumption.
    """

    load: LoadRecord
    place: Place
    run: ToolRun
    result_offset: int | None = None
    finished_at: datetime | None = None
    subagents: tuple[SubagentItem, ...] = ()
    steps: tuple[NoteItem, ...] = ()

    @property
    def seq(self) -> int:
        return self.run.seq

    @property
    def arguments(self) -> Any:
        match self.load(self.run.offset).event:
            case ev.Message(tool_calls=calls) | ev.Interrupt(pending_tool_calls=calls):
                return calls[self.run.index].arguments
        return None

    @property
    def result(self) -> ev.ToolResult | None:
        return None if self.result_offset is None else cast("ev.ToolResult", self.load(self.result_offset).event)

    @property
    def failed(self) -> bool:
        """A call has failed if it ended in an error or was interrupted. One without a result may still be running."""
        return self.run.outcome in FAILED_OUTCOMES


@dataclass(slots=True, eq=False)
class MessageItem:
    """A message item is a message, with the calls that it makes and the responses that name it.

    Attributes:
        began_at: For a model's reply, the time of the lane's previous record, which estimates when the model began.
        dropped: Whether a rewind or a similar change took it out of the context. Compaction does not set this.
    """

    load: LoadRecord
    place: Place
    seq: int
    offset: int
    ts: datetime
    began_at: datetime | None = None
    calls: tuple[CallItem, ...] = ()
    responses: tuple[BilledResponse, ...] = ()
    dropped: bool = False

    @property
    def message(self) -> ev.Message:
        return cast("ev.Message", self.load(self.offset).event)

    @property
    def parts(self) -> list[ev.Block | CallItem]:
        """The parts are the message's blocks. A string becomes one `Text`, and each `ToolCall` its `CallItem`."""
        content, calls = self.message.content, iter(self.calls)
        if isinstance(content, str):
            return [ev.Text(text=content)]
        return [next(calls) if isinstance(block, ev.ToolCall) else block for block in content]

    @property
    def cost(self) -> CostTotals | None:
        """This is what the session paid for the message, or None if it was charged nothing."""
        return cost_of(self.responses)


@dataclass(slots=True, eq=False)
class NoteItem:
    """A note item is any other record that a reader should see.

    Attributes:
        moved: For a change of context, how many messages left the context and how many came back.
        tool: For an approval, the name of the tool.
        summary: For a compaction, its summary, if that is stored in the same turn.
    """

    load: LoadRecord
    seq: int
    offset: int
    moved: tuple[int, int] = (0, 0)
    tool: str | None = None
    summary: MessageItem | None = None

    @property
    def event(self) -> ev.Event:
        return self.load(self.offset).event


@dataclass(slots=True, eq=False)
class DamageItem:
    """A damage item stands for `lost` records that cannot be read. If none is lost, record `seq` is invalid."""

    seq: int
    lost: int = 0


@dataclass(slots=True, eq=False)
class SubagentItem:
    """A subagent item holds what one lane did in one turn. `depth` is 1 unless another subagent started it."""

    seq: int
    agent_id: str
    name: str | None
    depth: int
    items: list[TranscriptItem] = field(default_factory=list)
    responses: list[BilledResponse] = field(default_factory=list)

    @property
    def cost(self) -> CostTotals:
        """The cost leaves out the subagents that this one started."""
        return cost_of(self.responses) or CostTotals()

    @property
    def calls(self) -> list[CallItem]:
        return [item for item in walk(self.items) if isinstance(item, CallItem)]


class BusySpan(NamedTuple):
    """A busy span is a time in which the model, a tool or a subagent was working."""

    start: datetime
    end: datetime
    activity: Activity
    failed: bool = False


@dataclass(slots=True, eq=False)
class TranscriptTurn:
    """A turn is a prompt and all that follows it. Turn 0 is all that comes before the first prompt.

    Attributes:
        prompt: The prompt, which is also the first of `items`.
        cost: What is charged to the turn, subagents included. The turns' costs add up to `meta.cost`.
        responses: The responses that are charged to the turn and to none of its subagents.
        changed_at: The `seq` of the last record that may have changed the turn.
    """

    number: int
    prompt: MessageItem | None = None
    items: list[TranscriptItem] = field(default_factory=list)
    cost: CostTotals = field(default_factory=CostTotals)
    responses: list[BilledResponse] = field(default_factory=list)
    changed_at: int = 0

    @property
    def inherited(self) -> bool:
        return bool(self.prompt and self.prompt.message.inherited)

    @property
    def calls(self) -> list[CallItem]:
        return [item for item in walk(self.items) if isinstance(item, CallItem)]

    @property
    def context_sizes(self) -> list[int]:
        """The context sizes are the prompt tokens of the main agent's responses."""
        return [each.prompt_tokens for each in self.responses if each.prompt_tokens > 0 and not each.is_side_call]

    def spans(self) -> Iterator[BusySpan]:
        for item in walk(self.items):
            if isinstance(item, MessageItem) and item.began_at:
                yield BusySpan(item.began_at, item.ts, "model" if item.place is self else "subagent")
            elif (
                isinstance(item, CallItem) and (end := item.finished_at) and (took := item.run.working_time) is not None
            ):
                yield BusySpan(end - took, end, "tool" if item.place is self else "subagent", item.failed)


Place = TranscriptTurn | SubagentItem
# A call stands alone if no message made it, and a subagent if no call started it.
TranscriptItem = MessageItem | CallItem | NoteItem | DamageItem | SubagentItem


def walk(items: Iterable[TranscriptItem]) -> Iterator[TranscriptItem]:
    """Yield every item in reading order, at any depth."""
    for item in items:
        yield item
        if isinstance(item, MessageItem) and item.calls:
            yield from walk(item.calls)
        elif isinstance(item, CallItem) and (item.steps or item.subagents):
            yield from walk((*item.steps, *item.subagents))
        elif isinstance(item, NoteItem) and item.summary:
            yield item.summary
        elif isinstance(item, SubagentItem):
            yield from walk(item.items)


def busy_periods(spans: Iterable[BusySpan]) -> Iterator[tuple[datetime, datetime]]:
    """Yield the periods that the spans cover, in order and without overlap."""
    period = None
    for start, end, _, _ in sorted(spans):
        if period and start > period[1]:
            yield period
            period = None
        period = (period[0], max(period[1], end)) if period else (start, end)
    if period:
        yield period


def busy_time(spans: Iterable[BusySpan]) -> timedelta:
    """Return how long any of the spans lasted. Work that ran side by side counts once."""
    return sum((end - start for start, end in busy_periods(spans)), timedelta())


def cost_of(responses: Iterable[BilledResponse]) -> CostTotals | None:
    """Return what the session paid for some responses, or None if it was charged for none of them."""
    records = (response.load(offset).fields for response in responses for offset in response.offsets)
    amounts = map(CostTotals.of, filter(is_charged, records))
    if total := next(amounts, None):
        for amount in amounts:
            total.add(amount)
    return total
