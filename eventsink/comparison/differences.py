"""A `Difference` is one place where two sessions part, and can describe itself with a short diff."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass

from eventsink.comparison.alignment import align
from eventsink.comparison.behaviour import Kind

_MAX_LINES, _WIDTH, _LEAD = 12, 160, 40
SUBJECTS: dict[Kind, str] = {
    "turn": "the turn",
    "model": "the model",
    "settings": "the model's settings",
    "instructions": "the instructions",
    "tool": "the definition of tool {}",
    "context": "what the model was sent",
    "message": "the {} message",
    "call": "the call to {}",
    "approval": "the decision on {}",
    "result": "the result of {}",
    "failure": "a request's failure",
    "compaction": "a compaction",
    "pause": "a pause",
    "ending": "the ending",
}


@dataclass(frozen=True, slots=True)
class Difference:
    """A difference is something that the second of two sessions did otherwise. `str` describes it with a short diff.

    Attributes:
        kind: What differs: a whole `turn`; a request's `model`, `settings`, `instructions`, `tool` or `context`; or a
            `message`, `call`, `approval`, `result`, `failure`, `compaction`, `pause` or `ending`.
        name: The message's role or the tool's name, if it has one.
        turn: The turn in the first session, or in the second if only that has it.
        lane: None for the main agent. A subagent is named after the tool that started it.
        before: The text in the first session, or None if it has no such thing.
        after: The same in the second session.
        before_seq: The `seq` of the record in the first session.
        after_seq: The same in the second session.
        repeats: How many later requests differ in just the same way. Those are not listed.
    """

    kind: Kind
    name: str
    turn: int
    lane: str | None
    before: str | None
    after: str | None
    before_seq: int | None
    after_seq: int | None
    repeats: int = 0

    def __str__(self) -> str:
        lane = f"subagent {self.lane}" if self.lane else "main agent"
        records = " and ".join(str(seq) for seq in (self.before_seq, self.after_seq) if seq is not None)
        change = "new" if self.before is None else "missing" if self.after is None else "changed"
        again = f", as in {self.repeats:,} later request{'s' * (self.repeats > 1)}" if self.repeats else ""
        place = f"Turn {self.turn}, {lane}" + (records and f", record{'s' * (change == 'changed')} {records}")
        heading = f"{place}: {change}: {SUBJECTS[self.kind].format(self.name)}{again}"
        return "\n  ".join([heading, *_diff(self.before, self.after)])


def _diff(before: str | None, after: str | None) -> list[str]:
    """Return the lines that differ, after the last one that does not."""
    old, new = lines_of(before), lines_of(after)
    if old == new and before and after:  # they differ only in how they are spelt
        old, new = [ascii(before)], [ascii(after)]
    lines: list[str] = []
    same = None
    for a, b in align(old, new, str, lambda _: None):
        if a == b:
            same = a
            continue
        start = max(shared_start(a or "", b or "") - _LEAD, 0) if max(len(a or ""), len(b or "")) > _WIDTH else 0
        lines += [f"  {_cut(same, 0)}"] if same else []
        lines += [f"{sign} {_cut(line, start)}" for sign, line in (("-", a), ("+", b)) if line is not None]
        same = None
    return lines if len(lines) <= _MAX_LINES else [*lines[:_MAX_LINES], f"… and {len(lines) - _MAX_LINES:,} more lines"]


def shared_start(a: str, b: str) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def lines_of(text: str | None) -> list[str]:
    if text and len(text) > _LEAD and text[0] in "[{":
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(text), indent=1, ensure_ascii=False)
    return [] if text is None else text.split("\n")


def _cut(line: str, start: int) -> str:
    return f"{'…' * bool(start)}{line[start : start + _WIDTH]}{'…' * (len(line) > start + _WIDTH)}"
