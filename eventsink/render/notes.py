"""This module has the words for every record that is neither a message nor a tool call's result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from eventsink import events as ev
from eventsink.render.text import as_json, facts, plural
from eventsink.transcript.entries import asks_for_approval
from eventsink.transcript.items import DamageItem, NoteItem

NoteKind = Literal["compaction", "rewind", "interrupt", "approval", "damage", "change", "label", "data"]

_MAX_RANGES = 6
_PLAIN_REASONS = ("approval", "tool_approval")  # these add nothing to "approval asked"
_REQUEST_ENDINGS = {"refused": "was refused", "error": "failed", "interrupted": "was cancelled", "lost": "was lost"}


class Wording(NamedTuple):
    """A wording describes one record.

    Attributes:
        sentence: The words for a document. `detail` is a JSON value to show beneath them.
        line: The shorter words for a terminal. Without them, a terminal lists the record's fields.
        rule_style: The colour of the rule that a terminal draws the line in, if it is a landmark.
        body: Text for a terminal to show beneath the line.
    """

    kind: NoteKind
    sentence: str
    line: str = ""
    rule_style: str = ""
    detail: Any = None
    body: str | None = None


def describe_item(item: NoteItem | DamageItem) -> Wording:
    if isinstance(item, NoteItem):
        return describe(item.event, item.moved, item.tool)
    if item.lost:
        return Wording("damage", f"{plural(item.lost, 'record')} cannot be read here")
    return Wording("damage", "This record's fields do not fit its type")


def describe(event: ev.Event, moved: tuple[int, int] = (0, 0), tool: str | None = None) -> Wording:
    """Return the words for an event. `moved` and `tool` are as a `NoteItem` has them."""
    match event:
        case ev.CompactionBoundary():
            return _compaction(event)
        case ev.ContextSet():
            return _context_change(event, moved)
        case ev.Interrupt(reason=reason) if asks_for_approval(event):
            tools = ", ".join(call.name for call in event.pending_tool_calls)
            why = "" if reason in _PLAIN_REASONS else _bracketed(reason)
            return _both("approval", f"approval asked for {tools}{why}", "yellow")
        case ev.Interrupt(reason=reason):
            return Wording("interrupt", f"Interrupted: {reason}", f"interrupt: {reason}", "yellow")
        case ev.InterruptCleared():
            return _both("change", decided("resumed", event.by), "yellow")
        case ev.Approval():
            call = f"Call to {tool}" if tool else f"Call {event.tool_call_id}"
            return Wording("approval", f"{call} {decided(event.decision, event.by, event.reason)}")
        case ev.ToolResult():
            return Wording("data", f"An earlier result of {event.tool_name or event.tool_call_id}", detail=event.text)
        case ev.ModelChange():
            return _change("model", event.from_model, event.to_model)
        case ev.ThinkingLevelChange():
            return _change("thinking level", event.from_level, event.to_level)
        case ev.SessionFinished(status=status, error=error):
            style = "green" if status == "completed" else "red"
            sentence = f"Session ended: {status}{_bracketed(error)}"
            return Wording("interrupt", sentence, f"finished: {status}", style, body=error)
        case ev.RequestFinished(status=status, error=error, text=text) if status != "ok":
            what = f"the request {_REQUEST_ENDINGS[status]}"
            body = "\n".join(filter(None, (error, text and f"It had given: {text}")))
            return Wording("interrupt", what.capitalize() + _bracketed(error), what, "red", text, body)
        case ev.Label():
            return _both("label", f"label: {event.text}")
        case ev.Repair(gaps=gaps):
            line = f"repair: {plural(len(gaps), 'damaged place')} stepped over"
            return Wording("change", f"The log was repaired: readers step over {plural(len(gaps), 'gap')}", line, "red")
        case ev.Custom(data={"file": str(file), "text": str(text)}) if event.name.endswith(".tool-output"):
            return Wording("data", f"Full tool output ({file})", f"full tool output: {file}", detail=text, body=text)
        case ev.Custom(name=name, data=data):
            return Wording("data", name, name if data is None else f"{name}: {as_json(data)}", detail=data)
        case ev.StateSaved():
            return Wording("data", f"State saved: {_state_name(event)}", detail=event.value)
        case ev.StateDeleted():
            return Wording("data", f"State deleted: {_state_name(event)}")
        case ev.ModelRequest() | ev.RequestDetails() | ev.RequestPart() | ev.RequestProgress() | ev.RequestFinished():
            return Wording("data", event.type.replace("_", " ").capitalize())
    return Wording("data", f"A record of type {event.type} that this version cannot read", detail=event.model_extra)


def decided(decision: str, by: str | None, reason: str | None = None) -> str:
    return decision + (f" by {by}" if by else "") + _bracketed(reason)


def _both(kind: NoteKind, line: str, rule_style: str = "") -> Wording:
    return Wording(kind, line[0].upper() + line[1:], line, rule_style)


def _change(what: str, old: str | None, new: str) -> Wording:
    return Wording("change", f"{what.capitalize()} changed to {new}", f"{what}: {old + ' → ' if old else ''}{new}")


def _state_name(event: ev.StateSaved | ev.StateDeleted) -> str:
    return "/".join(filter(None, (event.namespace, event.key)))


def _bracketed(words: str | None) -> str:
    return f" ({words})" if words else ""


def _compaction(boundary: ev.CompactionBoundary) -> Wording:
    count, before, after = boundary.compacted_count, boundary.tokens_before, boundary.tokens_after
    summarised = f"{plural(count, 'message')} summarised" if count else ""
    sizes = "" if before is None else f"from {before:,}{'' if after is None else f' to {after:,}'} tokens"
    details = ", ".join(filter(None, (summarised, sizes)))
    line = facts(
        "compaction", summarised, before is not None and after is not None and f"{before:,} → {after:,} tokens"
    )
    return Wording("compaction", "Context compacted" + (details and f": {details}"), line, "magenta")


def _context_change(event: ev.ContextSet, moved: tuple[int, int]) -> Wording:
    moves = zip(moved, ("left the context", "came back"), strict=True)
    what = ", ".join(f"{plural(count, 'message')} {move}" for count, move in moves if count)
    is_rewind = event.reason == "rewind"
    line = facts(
        "rewind" if is_rewind else facts("context changed", event.reason),
        event.ranges is not None and f"keeps {_ranges(event.ranges) or 'nothing'}",
        event.remove and f"drops {_ranges(event.remove)}",
        event.append and f"ends with {_ranges(event.append)}",
    )
    title = "Rewound" if is_rewind else "Context changed" + _bracketed(event.reason)
    return Wording("rewind", f"{title}: {what}", line, "magenta")


def _ranges(ranges: Sequence[tuple[int, int] | str]) -> str:
    words = [each if isinstance(each, str) else "#" + "-".join(map(str, dict.fromkeys(each))) for each in ranges]
    more = len(words) - _MAX_RANGES
    return ", ".join(words[:_MAX_RANGES]) + (f" and {more:,} more" if more > 0 else "")
