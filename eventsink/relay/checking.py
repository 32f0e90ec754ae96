"""Whether a span's bytes are the records that it claims, judged by the log's own reader."""

from __future__ import annotations

from typing import NamedTuple

from eventsink.errors import DamagedLogError, UnsupportedFormatError
from eventsink.relay.wire import MalformedError, Span
from eventsink.session.state import empty_state, fold, state_adapter
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, Record
from eventsink.storage.reader import LogReader, ignore_lost_tail


class _Window(NamedTuple):
    """A file of which only the bytes from `start` are known."""

    start: int
    data: bytes

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset - self.start : offset - self.start + size] if offset >= self.start else b""

    @property
    def size(self) -> int:
        return self.start + len(self.data)


def records_of(span: Span, data: bytes, session: StoredSession) -> list[Record]:
    log = LogReader(session, _Window(span.start.offset, data), span.end, on_lost_tail=ignore_lost_tail)
    try:
        records = list(log.forward(span.start))
        _try_out(log, records)
    except DamagedLogError as error:
        raise MalformedError(f"at offset {error.offset} of the log, {error.reason}") from None
    except UnsupportedFormatError:
        raise MalformedError("its log is from a newer eventsink") from None
    except Exception:  # anyone can make a chain, and the error might quote it
        raise MalformedError("a record's fields do not fit its type") from None
    if not records or records[-1].end != span.end or "more" in records[-1].fields:
        raise MalformedError("its records do not end where its headers say")
    if span.start == START and records[0].fields["hash"] != span.log_id:
        raise MalformedError("its first record is not that of the log which its headers name")
    return records


def _try_out(log: LogReader, records: list[Record]) -> None:
    """Once appended, a record whose fold cannot be saved and read back would stop every reader of its session."""
    if records and records[0].offset == 0:
        log.check_header(records[0].line, records[0].fields)
    state = fold(log, empty_state(log.session.id), records)
    state_adapter().validate_json(state_adapter().dump_json(state, warnings=False))
