"""This module adds to a session whatever a source holds and the session lacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from eventsink.errors import storage_errors
from eventsink.events import SessionUpdated
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.formats import eventsink_root
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import SourceReader
from eventsink.session.deletion import dropped_tags
from eventsink.session.engine import Engine
from eventsink.session.masking import needs_masking
from eventsink.transfer.copying import copy_log
from eventsink.transfer.deduplication import Deduplicator
from eventsink.transfer.filters import after_deletion, only_usage, with_times
from eventsink.transfer.options import ImportOptions, MergeResult
from eventsink.transfer.rewritten_files import batch_for_rewritten_file
from eventsink.transfer.watching import ImportWatch, OpenReading, stamps_of

_BATCH_EVENTS, _BATCH_BYTES = 500, 8 * 1024 * 1024


def merge(engine: Engine, source: Source, options: ImportOptions, watch: ImportWatch | None = None) -> MergeResult:
    """Import one source into the session of `engine`, which nobody else may use meanwhile.

    A source that is a log is copied byte for byte, unless the logs have diverged or events must be changed or left out.
    A file that its program rewrites is stored as one batch, so that all of it arrives or none.
    With a `watch`, the reading carries on from the last one if it can, and is left open for the next.
    """
    if not options.tags.items() <= engine.state.meta.tags.items():  # otherwise the log's start need not be read
        options = replace(options, tags=tags_not_dropped(engine, options.tags))
    with storage_errors("import", source.files[0]):
        stamps, reading = (stamps_of(source, options.fs), watch.take(source)) if watch else ({}, None)
        if reading and reading.can_continue(source, stamps, engine):
            reader, deduplicator = reading.reader, reading.deduplicator
            result = _merge_events(engine, source, reader.next_pass(), reader, deduplicator, options)
            result.added += _correct(engine, deduplicator)
        else:
            reader, deduplicator = SourceReader(options.fs, options.zone, is_watched=watch is not None), None
            result = _merge_whole(engine, source, reader, options)
    add_tags(engine, options.tags)
    if watch and reader.read_on and not result.was_unmasked:
        deduplicator = deduplicator or Deduplicator(engine, options.importer_of(source))
        watch.keep(OpenReading(source, stamps, reader, deduplicator))
    result.bad_lines, result.errors = reader.bad_lines, list(map(str, reader.errors))
    return result


def _merge_whole(engine: Engine, source: Source, reader: SourceReader, options: ImportOptions) -> MergeResult:
    format = options.importer_of(source)
    is_changed = options.redact or options.usage_only or engine.session.deleted_at()
    if format is eventsink_root.IMPORTER and not is_changed:
        with eventsink_root.open_log(source, reader) as log:
            if copied := copy_log(engine, log):
                return copied
    was_unmasked = bool(options.redact and needs_masking(engine.log, options.redact))
    deduplicator = Deduplicator(engine, format)
    result = _merge_events(engine, source, format.read(source, reader), reader, deduplicator, options)
    if not reader.errors and all(line.unfinished for line in reader.bad_lines):
        engine.write(revisions := deduplicator.revisions())
        result.added += len(revisions)
    result.added += _correct(engine, deduplicator)
    result.was_unmasked = was_unmasked
    return result


def _merge_events(
    engine: Engine,
    source: Source,
    read: Iterable[Draft],
    reader: SourceReader,
    deduplicator: Deduplicator,
    options: ImportOptions,
) -> MergeResult:
    result, format = MergeResult(), options.importer_of(source)
    _, modified = next(filter(None, map(options.fs.stamp, source.files)), (0, 0))
    drafts = after_deletion(deduplicator.noting(with_times(read, modified)), engine, result)
    if options.usage_only:
        batches = _batches(deduplicator.new_events(only_usage(drafts, engine)), reader)
    elif format.rewrites_files:
        whole = list(drafts)
        batches = iter([batch_for_rewritten_file(whole, list(deduplicator.new_events(whole)), engine, format)])
    else:
        batches = _batches(deduplicator.new_events(drafts), reader)
    for batch in batches:
        engine.write([_prepared(draft, options) for draft in batch] if options.tags or options.redact else batch)
        result.added += len(batch)
    return result


def _correct(engine: Engine, deduplicator: Deduplicator) -> int:
    engine.write(fuller := deduplicator.corrections(engine.prices))
    engine.write(priced := deduplicator.corrections_from_total())
    return len(fuller) + len(priced)


def _batches(drafts: Iterable[Draft], reader: SourceReader) -> Iterator[list[Draft]]:
    batch: list[Draft] = []
    start = reader.bytes_read
    for draft in drafts:
        batch.append(draft)
        if len(batch) == _BATCH_EVENTS or reader.bytes_read - start > _BATCH_BYTES:
            yield batch
            batch, start = [], reader.bytes_read
    yield batch


def _prepared(draft: Draft, options: ImportOptions) -> Draft:
    if options.tags and draft.fields["type"] == "session_started":
        draft = draft._replace(fields=draft.fields | {"tags": draft.fields.get("tags", {}) | dict(options.tags)})
    return to_draft(from_record(draft.fields), options.redact) if options.redact else draft


def tags_not_dropped(engine: Engine, tags: Mapping[str, str]) -> dict[str, str]:
    dropped = dropped_tags(engine.log)
    return {name: value for name, value in tags.items() if name not in dropped}


def add_tags(engine: Engine, tags: Mapping[str, str]) -> None:
    meta = engine.state.meta
    if meta.updated_at and not tags.items() <= meta.tags.items():
        engine.write([to_draft(SessionUpdated(tags=dict(tags), ts=meta.updated_at))])
