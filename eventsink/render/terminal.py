"""A transcript for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.text import Text

from eventsink import events as ev
from eventsink.events.values import canonical_json
from eventsink.projections.meta import SessionMeta
from eventsink.render.text import cost_label, dollars, duration, one_line, plural, printable

_ROLE_STYLES = {"user": "bold cyan", "assistant": "bold green"}
_FOLDED_LINES, _FOLDED_CHARACTERS = 12, 1200


def heading(meta: SessionMeta) -> Text:
    facts = [meta.status, meta.model, plural(meta.message_count, "message"), cost_label(meta.cost)]
    return Text.assemble((one_line(meta.id), "bold"), "  ", (one_line(" · ".join(filter(None, facts))), "dim"))


def transcript(events: Iterable[ev.Event], *, full: bool = False) -> Iterator[Text]:
    """Lines to print. Tool output and thinking are folded unless `full`."""
    speaker = None
    for event in events:
        indent = "    " if event.agent_id else ""
        if isinstance(event, ev.Message) and speaker != (speaker := (event.role, event.agent, event.agent_id)):
            name = one_line(f"{event.role} ({event.agent})" if event.agent else event.role)
            style = _ROLE_STYLES.get(event.role, "bold magenta")
            yield Text.assemble("\n", indent, (name, style), (f"  {event.ts:%Y-%m-%d %H:%M:%S}", "dim"))
        elif isinstance(event, ev.ToolResult):
            speaker = None
        for text, style in _describe(event, full):
            yield Text("\n".join(f"{indent}  {line}" for line in printable(text).split("\n")), style)


def _describe(event: ev.Event, full: bool) -> Iterator[tuple[str, str]]:
    match event:
        case ev.Message(content=list(blocks)):
            yield from (_block(block, full) for block in blocks)
        case ev.Message():
            yield event.text, ""
        case ev.ToolResult():
            status = (event.audit and event.audit.exit_status) or ("error" if event.is_error else "ok")
            took = f" in {duration(event.audit.duration)}" if event.audit and event.audit.duration is not None else ""
            yield f"← {event.tool_name or event.tool_call_id}: {status}{took}", "red" if event.is_error else "yellow"
            if event.text:
                yield "  " + _fold(event.text, full).replace("\n", "\n  "), "dim"
        case ev.Usage():
            price = "unpriced" if event.cost_usd is None else dollars(event.cost_usd)
            yield f"usage: {event.model}, {event.prompt_tokens:,} in, {event.output_tokens:,} out, {price}", "dim"
        case ev.CompactionBoundary():
            count = "" if event.compacted_count is None else f": {plural(event.compacted_count, 'message')} summarised"
            yield f"── compaction{count} ──", "magenta"
        case ev.Interrupt():
            waiting = ", ".join(call.name for call in event.pending_tool_calls)
            yield f"── interrupt: {event.reason}{f' (waiting: {waiting})' if waiting else ''} ──", "magenta"
        case ev.Approval():
            who, why = f" by {event.by}" if event.by else "", f": {event.reason}" if event.reason else ""
            yield f"{event.tool_call_id} {event.decision}{who}{why}", "magenta"
        case ev.InterruptCleared():
            yield "── resumed ──", "magenta"
        case ev.SessionFinished():
            yield f"── finished: {event.status} ──", "magenta"
        case ev.SessionStarted(goal=goal):
            if goal:
                yield f"goal: {goal}", "dim"
        case _:
            details = event.model_dump(exclude={*ev.Event.model_fields, "tool_hashes"}, exclude_none=True)
            yield one_line(f"{event.type} {canonical_json(details) if details else ''}", None if full else 110), "dim"


def _block(block: ev.Block, full: bool) -> tuple[str, str]:
    match block:
        case ev.Text():
            return block.text, ""
        case ev.Thinking():
            return f"thinking: {_fold(block.thinking, full)}", "dim italic"
        case ev.ToolCall():
            arguments = "" if block.arguments is None else _fold(canonical_json(block.arguments), full)
            return f"→ {block.name}({arguments})", "yellow"
        case ev.Image():
            return f"[image: {one_line(block.url or block.path or block.media_type, 100)}]", "dim"
        case ev.Extension():
            return f"[{block.name}] {_fold(canonical_json(block.data), full)}", "dim"
    return f"[{block.type}]", "dim"


def _fold(text: str, full: bool) -> str:
    shown = text if full else "\n".join(text[:_FOLDED_CHARACTERS].split("\n")[:_FOLDED_LINES])
    return shown if shown == text else f"{shown}\n… {plural(len(text) - len(shown), 'more character')} (--full)"
