"""Adding to a session what a source holds and it lacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from eventsink.errors import storage_errors
from eventsink.events import SessionUpdated
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.formats import eventsink_root, format_named
from eventsink.formats.common.format import Source
from eventsink.formats.common.reading import SourceReader
from eventsink.session.engine import Engine
from eventsink.transfer.copying import copy_log
from eventsink.transfer.deduplication import Deduplicator
from eventsink.transfer.filters import only_usage, survivors, timed
from eventsink.transfer.options import ImportOptions, Merged
from eventsink.transfer.snapshot import snapshot

_BATCH_EVENTS, _BATCH_BYTES = 500, 8 * 1024 * 1024


def merge(engine: Engine, source: Source, options: ImportOptions) -> Merged:
    """The caller has the engine to itself. A file that its program rewrites arrives as one batch, all or nothing."""
    with storage_errors("import", source.files[0]):
        result = copy_log(engine, source, options) if source.format == eventsink_root.NAME else None
        result = result or _merge_events(engine, source, options)
    _tag(engine, options.tags)
    return result


def _merge_events(engine: Engine, source: Source, options: ImportOptions) -> Merged:
    format, reading = format_named(source.format), SourceReader(options.fs, options.zone)
    result, known = Merged(bad_lines=reading.bad_lines), Deduplicator(engine)
    _, modified = next(filter(None, map(options.fs.stamp, source.files)), (0, 0))
    drafts = survivors(timed(format.read(source, reading), modified), engine, result)
    if options.usage_only:
        batches = _batches(known.new_events(only_usage(drafts)), reading)
    elif format.rewrites_files:
        whole = list(drafts)
        batches = iter([snapshot(whole, list(known.new_events(whole)), engine, format)])
    else:
        batches = _batches(known.new_events(drafts), reading)
    for batch in batches:
        engine.write([_prepared(draft, options) for draft in batch] if options.tags or options.redact else batch)
        result.added += len(batch)
    engine.write(corrections := known.corrections(engine.prices))
    result.added += len(corrections)
    return result


def _batches(drafts: Iterable[Draft], reading: SourceReader) -> Iterator[list[Draft]]:
    batch: list[Draft] = []
    start = reading.bytes_read
    for draft in drafts:
        batch.append(draft)
        if len(batch) == _BATCH_EVENTS or reading.bytes_read - start > _BATCH_BYTES:
            yield batch
            batch, start = [], reading.bytes_read
    yield batch


def _prepared(draft: Draft, options: ImportOptions) -> Draft:
    if options.tags and draft.fields["type"] == "session_started":
        draft = draft._replace(fields=draft.fields | {"tags": draft.fields.get("tags", {}) | dict(options.tags)})
    return to_draft(from_record(draft.fields), options.redact) if options.redact else draft


def _tag(engine: Engine, tags: Mapping[str, str]) -> None:
    meta = engine.state.meta
    if meta.updated_at and not tags.items() <= meta.tags.items():
        engine.write([to_draft(SessionUpdated(tags=dict(tags), ts=meta.updated_at))])
