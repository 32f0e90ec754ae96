"""This format imports the sessions of another eventsink root."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from eventsink.billing.bill import Bill
from eventsink.errors import UnreadableSourceError
from eventsink.events.base import LOG_FIELDS
from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate, SourceReader
from eventsink.formats.common.response_uuids import is_response_uuid
from eventsink.projections.context import RANGE_FIELDS
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.files.backend import FileSession
from eventsink.storage.files.paths import PACKED_LOG, SessionFolder
from eventsink.storage.reader import LogReader

NAME = "eventsink"


@dataclass(frozen=True, kw_only=True)
class StoredSource(Source):
    """This source is a `session` of a store without files. Its one path is its key, which names it in messages."""

    session: StoredSession


def sources_in(backend: Backend) -> list[Source]:
    versions = backend.changes().versions
    return [
        StoredSource(NAME, each.id, (Path(each.key),), key=each.key, revision=str(versions[each.key]), session=each)
        for each in map(backend.session_by_key, sorted(versions))
    ]


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for a file that is an eventsink log, or None for any other file."""
    if candidate.path.name == PACKED_LOG:
        named = unquote(candidate.path.parent.name)
        stated = SessionFolder.around(candidate.path, NAME, candidate.fs).stated_id()
        return Source(NAME, stated or named, (candidate.path,))
    match candidate.first_lines:
        case [{"seq": 1, "type": "session_started", "session_id": str(session_id), "hash": str()}, *_]:
            return Source(NAME, session_id, (candidate.path,))
        case [{"seq": int(), "uuid": str(), "hash": str()}, *_] if candidate.path.name == "events.jsonl":
            damaged = unquote(candidate.path.parent.name)  # the header is lost, and the import must report that
            return Source(NAME, damaged, (candidate.path,))
    return None


@contextmanager
def open_log(source: Source, reader: SourceReader) -> Iterator[LogReader]:
    """Open the other root's log. A lost tail is added to `reader.errors`, so that the rest is still imported."""
    if isinstance(source, StoredSource):
        session = source.session
    else:
        session = FileSession(SessionFolder.around(source.files[0], source.session_id, reader.fs))
    with session.read(on_lost_tail=reader.errors.append) as log:
        if log.data.read(0, len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
            raise UnreadableSourceError(
                "It begins with a byte-order mark, so a program has saved it again and its hashes do not hold. "
                "Copy the original byte for byte."
            )
        yield log


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield a log's records as events, for a log that may number them differently.

    Each root corrects an imported response for itself. A correction to such a response is therefore passed on as the
    corrected usage, so that it cannot be applied twice.
    """
    uuids: dict[int, str] = {}
    bill = Bill()
    with open_log(source, reader) as log:
        for record in log.forward():
            fields = {name: value for name, value in record.fields.items() if name not in LOG_FIELDS}
            uuids[record.fields["seq"]] = fields["uuid"]
            reader.bytes_read += len(record.line)
            if is_response_uuid(fields.get("usage_uuid", fields["uuid"])):
                bill.apply(fields)
                if fields["type"] == "usage_correction":
                    response = bill.responses[fields["usage_uuid"]]
                    if response.usage["type"] != "usage" or response.totals.requests == 0:
                        continue
                    fields = response.corrected()
            yield Draft(_by_uuid(fields, uuids) if fields["type"] == "context_set" else fields, True)


def _by_uuid(context_set: Json, uuids: dict[int, str]) -> Json:
    """Return a `context_set` that names its records by uuid, because their numbers hold only in their own log."""
    last_seq = next(reversed(uuids))
    return context_set | {
        name: [
            uuids[seq]
            for first, last in context_set[name]
            for seq in range(first, min(last, last_seq) + 1)
            if seq in uuids
        ]
        for name in RANGE_FIELDS
        if name in context_set
    }


IMPORTER = Importer(NAME, recognise, read, suffixes=(".jsonl", ".json", ".jsonl.zst"))
