"""A session as a person reads it: turns of messages, each call with its result, and subagents under their calls.

`outline_reading.read_outline` makes one. All text here is as it was recorded, so a view must make it safe.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from eventsink.billing.totals import CostTotals
from eventsink.events import Message, ToolResult
from eventsink.events.blocks import Block
from eventsink.projections.meta import SessionMeta
from eventsink.projections.tool_runs import ToolRun
from eventsink.session.verify import Verification

NoteKind = Literal["compaction", "rewind", "interrupt", "approval", "damage", "change", "label", "data"]
Activity = Literal["model", "tool", "subagent"]


@dataclass(slots=True, eq=False)
class Call:
    """`run` has the tool's name, outcome, timing and the decision on it."""

    run: ToolRun
    arguments: Any
    result: ToolResult | None
    subagents: list[Subagent] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.run.outcome not in ("ok", "awaiting_approval")


@dataclass(slots=True, eq=False)
class Said:
    """A message. In `parts`, a string has become one `Text`, and each `ToolCall` a `Call`.

    `cost` is what this session paid for it, if a response names it. `dropped` means that a rewind or the like took it
    out of the context; compaction does not set it.
    """

    message: Message
    parts: list[Block | Call]
    cost: CostTotals | None = None
    dropped: bool = False


@dataclass(slots=True, eq=False)
class Note:
    """Any other record that a reader should see, in a sentence. `detail` is a JSON value to fold beneath it."""

    kind: NoteKind
    text: str
    seq: int
    detail: Any = None
    inherited: bool = False


@dataclass(slots=True, eq=False)
class Subagent:
    """What one lane did in one turn. `cost` leaves out the subagents that it started."""

    agent_id: str
    name: str | None
    items: list[Item] = field(default_factory=list)
    cost: CostTotals = field(default_factory=CostTotals)


Item = Said | Call | Note | Subagent  # a `Call` stands alone if no message made it, and a `Subagent` if no call did


@dataclass(frozen=True, slots=True)
class Span:
    """A model's time is estimated: it runs from the lane's previous record to the reply."""

    activity: Activity
    start: datetime
    end: datetime
    failed: bool = False


@dataclass(slots=True, eq=False)
class Turn:
    """Turn 0 is what came before the first prompt. `cost` includes subagents, and the turns add up to `meta.cost`.

    `context_sizes` are the prompt tokens of the main agent's responses.
    """

    number: int
    prompt: Said | None = None  # also the first of `items`
    items: list[Item] = field(default_factory=list)
    cost: CostTotals = field(default_factory=CostTotals)
    spans: list[Span] = field(default_factory=list)
    context_sizes: list[int] = field(default_factory=list)

    @property
    def inherited(self) -> bool:
        return bool(self.prompt and self.prompt.message.inherited)

    @property
    def calls(self) -> list[Call]:
        return [item for item in walk(self.items) if isinstance(item, Call)]

    def time(self, *activities: Activity) -> timedelta:
        """How long any of these, or anything at all, was going on. What ran side by side counts once."""
        spans = [span for span in self.spans if span.activity in activities] if activities else self.spans
        return sum((end - start for start, end in stretches(spans)), timedelta())


@dataclass(slots=True)
class Outline:
    """`meta` covers the records that could be read. `bookkeeping` counts those that are left out as of no interest."""

    meta: SessionMeta
    turns: list[Turn]
    verification: Verification
    bookkeeping: int = 0


def walk(items: Iterable[Item]) -> Iterator[Item]:
    """Every item in reading order, at any depth."""
    for item in items:
        yield item
        if isinstance(item, Said):
            yield from walk(part for part in item.parts if isinstance(part, Call))
        elif isinstance(item, Call):
            yield from walk(item.subagents)
        elif isinstance(item, Subagent):
            yield from walk(item.items)


def stretches(spans: Iterable[Span]) -> list[tuple[datetime, datetime]]:
    """The times that the spans cover, in order and without overlap."""
    covered: list[tuple[datetime, datetime]] = []
    for start, end in sorted((span.start, span.end) for span in spans):
        if covered and start <= covered[-1][1]:
            start, end = covered[-1][0], max(end, covered.pop()[1])
        covered.append((start, end))
    return covered
