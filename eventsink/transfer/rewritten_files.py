"""This module imports files that their program rewrites. The session's context follows the newest copy of the file."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from itertools import dropwhile

from eventsink.events import ContextSet
from eventsink.events.codec import Draft, to_draft
from eventsink.formats.common.importer import Importer
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.context import context_backward
from eventsink.session.engine import Engine

_LATEST_WINS = frozenset(
    {"session_updated", "session_finished", "state_saved", "state_deleted", "interrupt", "interrupt_cleared"}
    | {"compaction_boundary", "context_set"}
)


def batch_for_rewritten_file(drafts: list[Draft], new: list[Draft], engine: Engine, format: Importer) -> list[Draft]:
    """Return the batch to store for a file whose events are `drafts`, of which `new` are not yet stored.

    The batch ends with a `ContextSet` if the context would otherwise differ from the file. An older copy of the file
    adds only to the history.
    """
    if not new or engine.is_empty:
        return new
    newest, family = max(draft.fields["ts"] for draft in drafts), (format.name, *format.related_formats)
    imported = (r.fields for r in engine.log.forward() if r.fields.get("native_format") in family)
    moved: list[str] = []
    if any(record["ts"] > newest for record in imported):
        new = [draft for draft in new if draft.fields["type"] not in _LATEST_WINS]
        gone = _messages(new)
    else:
        context = context_backward(engine.log, engine.state)
        present = [record["uuid"] for record in context if record.get("native_format") in family][::-1]
        gone, moved = _rearrangement(present + _messages(new), _messages(drafts))
        if any("kept_uuids" in draft.fields for draft in drafts):
            moved = []  # what a compaction keeps comes after its summary in the context, and before it in the file
    if gone or moved:
        moment, reason = datetime.fromisoformat(newest), "as in the newest imported file"
        new.append(to_draft(ContextSet(remove=[*gone] or None, append=[*moved] or None, reason=reason, ts=moment)))
    return new


def _messages(drafts: Iterable[Draft]) -> list[str]:
    return [draft.fields["uuid"] for draft in drafts if draft.fields["type"] in MESSAGE_TYPES]


def _rearrangement(present: list[str], in_file: list[str]) -> tuple[list[str], list[str]]:
    """Return the uuids to remove, and those to move to the end, so that `present` has the order of the file."""
    kept = set(present) & set(in_file)
    wanted, rest = [uuid for uuid in dict.fromkeys(in_file) if uuid in kept], iter(present)
    return [uuid for uuid in present if uuid not in kept], list(dropwhile(lambda uuid: uuid in rest, wanted))
