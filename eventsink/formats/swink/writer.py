"""This module writes a session as Swink's files, adding the header, the state and the interrupt to its entries."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from pydantic_core import to_json

from eventsink.errors import InvalidEventError
from eventsink.events import (
    Event,
    Interrupt,
    Message,
    SessionUpdated,
    StateDeleted,
    StateSaved,
    ToolResult,
    UnknownEvent,
)
from eventsink.events.codec import parse_event
from eventsink.events.values import Json, format_time
from eventsink.formats.common.importer import ExportedFiles, SessionToExport
from eventsink.formats.common.reading import derived_uuid
from eventsink.formats.common.transcripts import STATE_KEY, STATE_NAMESPACE, TRANSCRIPT_TYPES, transcript_meta
from eventsink.formats.swink.lines import LineWriter, model_spec, native_of, seconds
from eventsink.projections.meta import was_reshaped

_NOT_IN_AN_ID = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f]|\.(?=\.|\Z)')
_MAX_ID_BYTES = 200
_LOST = {"approval": "approvals", "compaction_boundary": "compaction boundaries", "session_finished": "final statuses"}


def write(session: SessionToExport) -> ExportedFiles:
    """Return a session's file, and its interrupt file if it is interrupted."""
    if not was_reshaped(session.meta):
        # The context starts at the first message, which would leave out any notes before it.
        session = replace(session, context_with_notes=[event for event in session.history if not event.agent_id])
    export, session_id = ExportedFiles(), _valid_id(session.meta.id)
    writer = LineWriter(session, export.left_out)
    lines = [_header(session, session_id), *writer.lines(), *_state(session, export.left_out)]
    export.files[f"{session_id}.jsonl"] = b"".join(to_json(line) + b"\n" for line in lines)
    pauses = [e for e in session.history if e.type in ("interrupt", "interrupt_cleared") and not e.agent_id]
    if pauses and isinstance(pauses[-1], Interrupt):
        state = _interrupt(pauses[-1], session, writer, export.left_out)
        export.files[f"{session_id}.interrupt.json"] = to_json(state, indent=2)
    export.left_out.update(_lost(session))
    return export


def _valid_id(session_id: str) -> str:
    name = _NOT_IN_AN_ID.sub(lambda match: f"%{ord(match[0]):02X}", session_id)
    return name if len(name.encode()) <= _MAX_ID_BYTES else f"{name[:40]}_{derived_uuid(session_id)}"


def _header(session: SessionToExport, session_id: str) -> Json:
    meta = transcript_meta(session.meta)
    imported = (native_of(event) for event in reversed(session.history) if isinstance(event, SessionUpdated))
    header = next(filter(None, imported), {}) | {"id": session_id, "title": meta.title}
    for name, moment in (("created_at", meta.created_at), ("updated_at", meta.updated_at)):
        if moment and not _is_written_as(header.get(name), moment):
            header[name] = format_time(moment)
    return header | {"version": meta.version, "sequence": meta.sequence}


def _is_written_as(text: object, moment: datetime) -> bool:
    """Return whether `text` already states `moment`. Such text is kept, because Swink's has nanoseconds."""
    return isinstance(text, str) and datetime.fromisoformat(text) == moment


def _state(session: SessionToExport, left_out: Counter[str]) -> list[Json]:
    latest = {(e.namespace, e.key): e for e in session.history if isinstance(e, StateSaved | StateDeleted)}
    own = latest.pop((STATE_NAMESPACE, STATE_KEY), None)
    left_out["states saved under other keys"] += sum(isinstance(event, StateSaved) for event in latest.values())
    return [{"_state": True, "data": own.value}] if isinstance(own, StateSaved) else []


def _interrupt(event: Interrupt, session: SessionToExport, writer: LineWriter, left_out: Counter[str]) -> Json:
    native = native_of(event)
    left_out["runtime states of interrupts"] += event.state is not None
    calls = [{"tool_call_id": c.id, "tool_name": c.name, "arguments": c.arguments} for c in event.pending_tool_calls]
    if "context_snapshot" in native:
        snapshot = native["context_snapshot"]
    else:
        snapshot = list(filter(None, map(writer.message, _snapshot(event, session, left_out))))
    return native | {
        "interrupted_at": seconds(event),
        "pending_tool_calls": calls,
        "context_snapshot": snapshot,
        "system_prompt": event.system_prompt or "",
        "model": native.get("model") or model_spec(event.model or session.meta.model, session.meta.provider),
    }


def _snapshot(event: Interrupt, session: SessionToExport, left_out: Counter[str]) -> list[Message | ToolResult]:
    """Return the interrupt's snapshot if it is a list of messages, and otherwise the session's context."""
    if event.context_snapshot is not None:
        with suppress(InvalidEventError, TypeError):
            events = [parse_event({"type": "message", "ts": event.ts} | each) for each in event.context_snapshot]
            return [each for each in events if isinstance(each, Message | ToolResult)]
        left_out["context snapshots of other programs"] += 1
    return session.context


def _lost(session: SessionToExport) -> Iterator[str]:
    chosen = {event.uuid for event in session.context_with_notes}
    yield from ("tags" for _ in session.meta.tags)
    for event in session.history:
        if event.type in TRANSCRIPT_TYPES and event.uuid not in chosen:
            yield _outside(event)
        elif event.type in _LOST:
            yield _LOST[event.type]
        elif isinstance(event, UnknownEvent):
            yield "events of unknown types"


def _outside(event: Event) -> str:
    noun = "messages" if isinstance(event, Message | ToolResult) else "notes"
    return f"subagent {noun}" if event.agent_id else f"{noun} no longer in the context"
