"""This module checks, with the log's own reader, that a segment's bytes are the records that its headers claim."""

from __future__ import annotations

from typing import NamedTuple

from eventsink.errors import DamagedLogError, UnsupportedFormatError
from eventsink.events import SessionStarted
from eventsink.relay.wire import MalformedError, Segment
from eventsink.session.state import empty_state, fold, state_adapter
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, Record
from eventsink.storage.reader import LogReader, ignore_lost_tail


class _PartialLog(NamedTuple):
    """This stands for a log of which only the bytes from `start` on are known."""

    start: int
    data: bytes

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset - self.start : offset - self.start + size] if offset >= self.start else b""

    @property
    def size(self) -> int:
        return self.start + len(self.data)


def checked_records(segment: Segment, data: bytes, session: StoredSession) -> list[Record]:
    """Return the records in a segment's `data`. Raises `MalformedError` if they cannot be the session's."""
    log = LogReader(session, _PartialLog(segment.start.offset, data), segment.end, on_lost_tail=ignore_lost_tail)
    try:
        records = list(log.forward(segment.start))
        _check_foldable(log, records)
    except DamagedLogError as error:
        raise MalformedError(f"at offset {error.offset} of the log, {error.reason}") from None
    except UnsupportedFormatError:
        raise MalformedError("its log is from a newer eventsink") from None
    except Exception:  # a valid chain can hold anything, and the error's own text might quote it
        raise MalformedError("a record's fields do not fit its type") from None
    if not records or records[-1].end != segment.end or "more" in records[-1].fields:
        raise MalformedError("its records do not end where its headers say")
    if segment.start == START and records[0].fields["hash"] != segment.log_id:
        raise MalformedError("its first record is not that of the log which its headers name")
    return records


def _check_foldable(log: LogReader, records: list[Record]) -> None:
    """Raise unless the records fold to a state that saves and loads. Any others would break the session's readers."""
    if records and records[0].offset == 0:
        log.check_header(records[0].line, header := records[0].fields)
        earlier_logs = header.keys() & {"follows", "replaces", "masked_from", "dropped_tags"}
        SessionStarted.model_validate({name: header[name] for name in earlier_logs})
    state = fold(log, empty_state(log.session.id), records)
    state_adapter().validate_json(state_adapter().dump_json(state, warnings=False))
