"""Adding to a session what a foreign source holds and it lacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from itertools import dropwhile, islice

from eventsink.errors import storage_errors
from eventsink.events import ContextSet, SessionUpdated
from eventsink.events.codec import Draft, Redact, from_record, to_draft
from eventsink.events.values import Json, format_time
from eventsink.formats import format_named
from eventsink.formats._format import Format, Source
from eventsink.formats._reading import BadLine, Reading
from eventsink.log.filesystem import FileSystem, LocalFileSystem
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.context import context_backward
from eventsink.session.engine import Engine
from eventsink.session.tombstones import deleted_at

_BATCH = 500
_LATEST_WINS = frozenset(
    {"session_updated", "session_finished", "state_saved", "state_deleted", "interrupt", "interrupt_cleared"}
    | {"compaction_boundary", "context_set"}
)
_HEADER_WITHOUT_TEXT = ("type", "uuid", "workspace", "model", "provider", "parent_session_id", "tags")


@dataclass(frozen=True)
class ImportOptions:
    tags: Mapping[str, str] = field(default_factory=dict)
    redact: Redact | None = None
    zone: tzinfo | None = None
    fs: FileSystem = field(default_factory=LocalFileSystem)  # the source's


@dataclass
class Merged:
    """`withheld` counts the events that a deletion keeps out."""

    added: int = 0
    withheld: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)

    def __add__(self, other: Merged) -> Merged:
        return Merged(self.added + other.added, self.withheld + other.withheld, self.bad_lines + other.bad_lines)


def merge(engine: Engine, source: Source, options: ImportOptions) -> Merged:
    """The caller has the engine to itself. A file that its program rewrites arrives as one batch, all or nothing."""
    format, reading = format_named(source.format), Reading(options.fs, options.zone)
    result = Merged(bad_lines=reading.bad_lines)
    with storage_errors("import", source.files[0]):
        stored = {record.fields["uuid"] for record in engine.log.forward()}
        drafts = _survivors(_timed(format.read(source, reading), source, options.fs), engine, result)
        if format.rewrites_files:
            batches: Iterable[list[Draft]] = [_snapshot(list(drafts), stored, engine, format)]
        else:
            batches = _batches(_unseen(drafts, stored))
        for batch in batches:
            engine.write([_prepared(draft, options) for draft in batch])
            result.added += len(batch)
    _tag(engine, options.tags)
    return result


def _timed(drafts: Iterable[Draft], source: Source, fs: FileSystem) -> Iterator[Draft]:
    """Until the first event with a time, the file's own time serves, and `ts_given` stays false."""
    _, modified = fs.stamp(source.files[0]) or (0, 0)
    latest, is_known = format_time(datetime.fromtimestamp(modified / 1e9, UTC)), False
    for draft in drafts:
        if draft.ts_given:
            latest, is_known = draft.fields["ts"], True
            yield draft
        else:
            yield Draft(draft.fields | {"ts": latest}, is_known)


def _survivors(drafts: Iterator[Draft], engine: Engine, result: Merged) -> Iterator[Draft]:
    """What happened after the session was last deleted. A note on the session alone does not bring it back."""
    if (deleted := deleted_at(engine.folder)) is None:
        yield from drafts
        return
    cutoff, has_begun = format_time(deleted), False
    header: Json = {}
    for draft in drafts:
        fields = draft.fields
        is_later = draft.ts_given and fields["ts"] > cutoff
        if fields["type"] == "session_started":
            header = fields if is_later else {name: fields[name] for name in _HEADER_WITHOUT_TEXT if name in fields}
        elif is_later and (has_begun or fields["type"] in ("message", "tool_result", "usage")):
            if header and engine.is_empty:
                yield Draft({"ts": fields["ts"]} | header, True)
            header, has_begun = {}, True
            yield draft
        else:
            result.withheld += 1


def _unseen(drafts: Iterable[Draft], stored: set[str]) -> Iterator[Draft]:
    for draft in drafts:
        if draft.fields["uuid"] not in stored:
            stored.add(draft.fields["uuid"])
            yield draft


def _snapshot(drafts: list[Draft], stored: set[str], engine: Engine, format: Format) -> list[Draft]:
    """What is new. The context follows the newest copy of the file, and an older copy adds only to the history."""
    new = list(_unseen(drafts, stored))
    if not new or engine.is_empty:
        return new
    newest, family = max(draft.fields["ts"] for draft in drafts), (format.name, *format.kin)
    imported = (r.fields for r in engine.log.forward() if r.fields.get("native_format") in family)
    moved: list[str] = []
    if any(record["ts"] > newest for record in imported):
        new = [draft for draft in new if draft.fields["type"] not in _LATEST_WINS]
        gone = _messages(new)
    else:
        context = context_backward(engine.log, engine.state)
        present = [record["uuid"] for record in context if record.get("native_format") in family][::-1]
        gone, moved = _rearrangement(present + _messages(new), _messages(drafts))
    if gone or moved:
        moment, reason = datetime.fromisoformat(newest), "as in the newest imported file"
        new.append(to_draft(ContextSet(remove=[*gone] or None, append=[*moved] or None, reason=reason, ts=moment)))
    return new


def _messages(drafts: Iterable[Draft]) -> list[str]:
    return [draft.fields["uuid"] for draft in drafts if draft.fields["type"] in MESSAGE_TYPES]


def _rearrangement(present: list[str], in_file: list[str]) -> tuple[list[str], list[str]]:
    """What must leave, and what must move to the end, for `present` to stand in the file's order."""
    kept = set(present) & set(in_file)
    wanted, rest = [uuid for uuid in dict.fromkeys(in_file) if uuid in kept], iter(present)
    return [uuid for uuid in present if uuid not in kept], list(dropwhile(lambda uuid: uuid in rest, wanted))


def _batches(drafts: Iterator[Draft]) -> Iterator[list[Draft]]:
    while batch := list(islice(drafts, _BATCH)):
        yield batch


def _prepared(draft: Draft, options: ImportOptions) -> Draft:
    if options.tags and draft.fields["type"] == "session_started":
        draft = draft._replace(fields=draft.fields | {"tags": draft.fields.get("tags", {}) | dict(options.tags)})
    return to_draft(from_record(draft.fields), options.redact) if options.redact else draft


def _tag(engine: Engine, tags: Mapping[str, str]) -> None:
    meta = engine.state.meta
    if meta.updated_at and not tags.items() <= meta.tags.items():
        engine.write([to_draft(SessionUpdated(tags=dict(tags), ts=meta.updated_at))])
