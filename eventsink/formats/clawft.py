"""This format reads and writes clawft's session files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from eventsink.events import Image, Message, SessionUpdated, StateSaved, Text, Thinking, ToolCall, ToolResult
from eventsink.events.base import now
from eventsink.events.values import Json, canonical_json
from eventsink.formats.common import chat_files
from eventsink.formats.common.chat_files import CLAWFT, is_consolidation, time_text, to_line
from eventsink.formats.common.chat_names import clawft_name
from eventsink.formats.common.importer import ExportedFiles, ExportFormat, SessionToExport, Source
from eventsink.formats.common.openai_chat import blocks_of
from eventsink.formats.common.reading import Candidate

# The file shows the effect of these events, so they do not count as left out.
_IMPLIED_TYPES = frozenset({"session_started", "session_updated", "context_set", "repair"})
_PLURALS = {
    "usage": "usage records",
    "compaction_boundary": "compaction boundaries",
    "interrupt_cleared": "interrupt clearings",
    "session_finished": "final statuses",
    "state_saved": "saved states",
    "state_deleted": "state deletions",
    "custom": "custom records",
}
_DETAILS = ("goal", "workspace", "model", "provider", "preset", "parent_session_id", "tool_registry_hash")


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for a clawft file, or None for any other file."""
    source = chat_files.recognise(candidate)
    return source if source and source.format == CLAWFT else None


def write(session: SessionToExport) -> ExportedFiles:
    """Return a session's context as a clawft file."""
    lines = [_header(session), *map(_line, session.context)]
    data = "".join(canonical_json(line) + "\n" for line in lines).encode()
    return ExportedFiles({clawft_name(session.meta.id): data}, Counter(_left_out(session)))


def _header(session: SessionToExport) -> Json:
    meta = session.meta
    created, updated = (time_text(moment or now()) for moment in (meta.created_at, meta.updated_at))
    header: Json = {"created_at": created, "updated_at": updated, "last_consolidated": 0}
    for event in session.history:
        if isinstance(event, SessionUpdated) and event.native_format == CLAWFT and isinstance(event.native, dict):
            header |= event.native  # keeps the nanoseconds of clawft's own times
        elif event.native_format != CLAWFT:
            header["updated_at"] = updated
        if isinstance(event, StateSaved) and is_consolidation(vars(event)):
            header["last_consolidated"] = event.value or 0
    return header | {"_type": "metadata", "metadata": meta.metadata}


def _line(event: Message | ToolResult) -> Json:
    """Return a message's line. Content is flattened to text, because clawft replays only strings."""
    line = to_line(event)
    if event.native_format == CLAWFT:
        return line
    role = event.role if isinstance(event, Message) else "tool"
    return line | {"role": role, "content": event.text, "timestamp": time_text(event.ts)}


def _left_out(session: SessionToExport) -> Iterator[str]:
    meta, in_context = session.meta, {event.uuid for event in session.context}
    yield from ["tags"] * len(meta.tags)
    yield from ("session details" for name in _DETAILS if getattr(meta, name))
    if meta.name and not (meta.first_prompt or "").startswith(meta.name):
        yield "session details"
    for event in session.history:
        if not isinstance(event, Message | ToolResult):
            if event.type not in _IMPLIED_TYPES and not is_consolidation(vars(event)):
                yield _PLURALS.get(event.type, event.type.replace("_", " ") + "s")
        elif event.uuid not in in_context:
            yield "subagent messages" if event.agent_id else "messages outside the context"
        elif event.native_format != CLAWFT:
            yield from _left_out_of(event)


def _left_out_of(event: Message | ToolResult) -> Iterator[str]:
    for block in blocks_of(event):
        if isinstance(block, Thinking):
            yield from ["thinking signatures"] * bool(block.signature)
        elif not isinstance(block, Text | ToolCall):
            yield "images" if isinstance(block, Image) else "other content blocks"
    if isinstance(event, ToolResult):
        yield from ["tool audits"] * bool(event.audit) + ["error marks on tool results"] * event.is_error
    else:
        yield from ["models and stop reasons of messages"] * bool(event.model or event.stop_reason)


def _usual_folder() -> Path:
    return Path.home() / ".clawft" / "workspace" / "sessions"


IMPORTER = ExportFormat(
    CLAWFT,
    recognise,
    chat_files.read,
    write=write,
    usual_places=lambda: [_usual_folder()],
    rewrites_files=True,
    related_formats=(chat_files.NANOBOT,),
)
