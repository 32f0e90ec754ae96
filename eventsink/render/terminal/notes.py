"""Words for the records that are neither messages nor tool results."""

from __future__ import annotations

from collections.abc import Sequence

from eventsink import events as ev
from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals
from eventsink.events.values import Json
from eventsink.render.terminal.content import as_json
from eventsink.render.text import cost_label, dollars, plural

_BOOKKEEPING = frozenset({"session_started", "session_updated", "running_total"})
_MOST_RANGES = 6


def is_bookkeeping(record: Json) -> bool:
    """Runtimes keep their state in `native` or under a namespace. What an application saves is shown."""
    if record["type"] in ("state_saved", "state_deleted"):
        return bool(record.get("namespace")) or "native" in record
    if record["type"] == "custom":
        return record.get("data") is None
    return record["type"] in _BOOKKEEPING


def facts(*parts: object) -> str:
    return " · ".join(str(part) for part in parts if part)


def landmark(event: ev.Event) -> tuple[str, str] | None:
    """The words and style of a record that is drawn as a rule across the page."""
    match event:
        case ev.CompactionBoundary(compacted_count=count, tokens_before=before, tokens_after=after):
            sizes = before is not None and after is not None and f"{before:,} → {after:,} tokens"
            return facts("compaction", count and f"{plural(count, 'message')} summarised", sizes), "magenta"
        case ev.ContextSet():
            name = "rewind" if event.reason == "rewind" else facts("context changed", event.reason)
            kept = event.ranges is not None and f"keeps {_ranges(event.ranges) or 'nothing'}"
            dropped = event.remove and f"drops {_ranges(event.remove)}"
            return facts(name, kept, dropped, event.append and f"ends with {_ranges(event.append)}"), "magenta"
        case ev.Interrupt():
            waiting = ", ".join(call.name for call in event.pending_tool_calls)
            return facts(f"interrupt: {event.reason}", waiting and f"waiting: {waiting}"), "yellow"
        case ev.InterruptCleared():
            return f"resumed by {event.by}" if event.by else "resumed", "yellow"
        case ev.SessionFinished():
            return f"finished: {event.status}", "green" if event.status == "completed" else "red"
        case ev.Repair():
            return f"repair: {plural(len(event.gaps), 'damaged place')} stepped over", "red"
    return None


def charge(event: ev.Usage | ev.UsageCorrection, record: Json, total: CostTotals) -> str:
    """`total` includes this record, unless it is inherited."""
    running = "inherited, not charged" if event.inherited else f"total {cost_label(total)}"
    model = event.model or UNKNOWN_MODEL
    if isinstance(event, ev.Usage):
        tokens = f"{event.prompt_tokens:,} in, {event.output_tokens:,} out"
        return facts(model, tokens, cost_label(CostTotals.of(record)), running)
    change = "unpriced" if event.cost_usd is None else ("+" if event.cost_usd >= 0 else "") + dollars(event.cost_usd)
    return facts("correction", model, event.reason, change, running)


def note(event: ev.Event) -> str:
    match event:
        case ev.ModelChange():
            return f"model: {event.from_model + ' → ' if event.from_model else ''}{event.to_model}"
        case ev.ThinkingLevelChange():
            return f"thinking level: {event.from_level + ' → ' if event.from_level else ''}{event.to_level}"
        case ev.Label():
            return f"label: {event.text}"
        case ev.Custom():
            return event.name if event.data is None else f"{event.name}: {as_json(event.data)}"
    details = event.model_dump(exclude={*ev.Event.model_fields, "tool_hashes"}, exclude_none=True)
    return f"{event.type} {as_json(details)}" if details else event.type


def _ranges(ranges: Sequence[tuple[int, int] | str]) -> str:
    words = [each if isinstance(each, str) else "#" + "-".join(map(str, dict.fromkeys(each))) for each in ranges]
    more = len(words) - _MOST_RANGES
    return ", ".join(words[:_MOST_RANGES]) + (f" and {more:,} more" if more > 0 else "")
