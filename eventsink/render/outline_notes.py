"""The words for records that are neither messages nor results."""

from __future__ import annotations

from typing import Any

from eventsink import events as ev
from eventsink.render.outline import Note, NoteKind
from eventsink.render.text import plural

_OWN_NAMESPACES = ("claude-agent-sdk", "chat")  # where adapters keep their state, if not as a native payload


def note_on(event: ev.Event) -> Note | None:
    """None for bookkeeping."""

    def note(kind: NoteKind, text: str, detail: Any = None) -> Note:
        return Note(kind, text, event.seq or 0, detail, bool(event.inherited))

    match event:
        case ev.CompactionBoundary():
            return note("compaction", _compaction(event))
        case ev.Interrupt():
            waiting = ", ".join(call.name for call in event.pending_tool_calls)
            return note("interrupt", f"Interrupted: {event.reason}" + (f" (waiting: {waiting})" if waiting else ""))
        case ev.InterruptCleared():
            return note("change", "Resumed" + (f" by {event.by}" if event.by else ""))
        case ev.Approval():
            return note("approval", f"Call {event.tool_call_id} {decided(event.decision, event.by, event.reason)}")
        case ev.ToolResult():
            return note("data", f"An earlier result of {event.tool_name or event.tool_call_id}", event.text)
        case ev.ModelChange():
            return note("change", f"Model changed to {event.to_model}")
        case ev.ThinkingLevelChange():
            return note("change", f"Thinking level changed to {event.to_level}")
        case ev.SessionFinished() if event.status != "completed":
            return note("interrupt", f"Session ended: {event.status}")
        case ev.Label():
            return note("label", f"Label: {event.text}")
        case ev.Repair():
            return note("change", f"The log was repaired: readers step over {plural(len(event.gaps), 'gap')}")
        case ev.Custom() if event.data is not None:
            return note("data", event.name, event.data)
        case ev.StateSaved() if not (event.native_format or event.namespace.partition(".")[0] in _OWN_NAMESPACES):
            return note("data", f"State saved: {'/'.join(filter(None, (event.namespace, event.key)))}", event.value)
        case ev.UnknownEvent():
            return note("data", f"A record of type {event.type} that this version cannot read", event.model_extra)
    return None


def context_note(event: ev.ContextSet, left: int, returned: int) -> Note | None:
    """None if the context holds the same messages as before."""
    moves = {"left the context": left, "came back": returned}
    if not (what := ", ".join(f"{plural(count, 'message')} {move}" for move, count in moves.items() if count)):
        return None
    title = "Rewound" if event.reason == "rewind" else "Context changed" + _bracketed(event.reason)
    return Note("rewind", f"{title}: {what}", event.seq or 0, inherited=bool(event.inherited))


def decided(decision: str, by: str | None, reason: str | None) -> str:
    return decision + (f" by {by}" if by else "") + _bracketed(reason)


def _bracketed(words: str | None) -> str:
    return f" ({words})" if words else ""


def _compaction(boundary: ev.CompactionBoundary) -> str:
    count, before, after = boundary.compacted_count, boundary.tokens_before, boundary.tokens_after
    facts = [f"{plural(count, 'message')} summarised"] if count else []
    if before is not None:
        facts.append(f"from {before:,}{'' if after is None else f' to {after:,}'} tokens")
    return "Context compacted" + (f": {', '.join(facts)}" if facts else "")
