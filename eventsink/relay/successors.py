"""This module stores the logs that a deletion, on a host or here, keeps from being copied byte for byte.

Their records are recorded again, with new numbers and hashes. A log that follows a deleted one becomes a session of its
own. What `rm --keep-usage` leaves goes into the same session as the log that it replaces, and a session takes each uuid
once, so the usage that both logs hold is charged once.
"""

from __future__ import annotations

from bisect import bisect_right
from contextlib import suppress
from operator import itemgetter
from typing import Literal

from eventsink.billing.repricings import overruling
from eventsink.billing.totals import BILL_TYPES
from eventsink.errors import DamagedLogError, RecordTooLargeError, SessionNotFoundError
from eventsink.events.codec import Draft
from eventsink.events.lifecycle import FORMAT
from eventsink.events.values import Json
from eventsink.projections.context import RANGE_FIELDS
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.relay.copies import UNWRITABLE_ERRORS, Appended, CopyWriter
from eventsink.relay.wire import MalformedError, Segment
from eventsink.session.deletion import dropped_tags, spend_only, without_tags
from eventsink.session.engine import Engine
from eventsink.session.fill import as_update
from eventsink.session.lineage import KnownLog, Lineage, merge_lineages, read_lineage, save_lineage, suffix_for
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, Record, encode_record
from eventsink.storage.reader import ignore_lost_tail

_Kept = Literal["all", "spend", "nothing"]

# A log that replaces another says how these stood at the end. A late one must not change that, or reopen a request.
_RESTATED = {"session_started", "session_updated", "session_finished", "model_change"}
_RESTATED |= {"model_request", "request_progress"}


class SuccessorWriter:
    """A successor writer appends checked segments, and passes on to `copies` those that can be copied as they are."""

    def __init__(self, copies: CopyWriter) -> None:
        self._copies = copies
        self._unsaved: dict[StoredSession, Lineage] = {}

    def has_deletions(self, session: StoredSession) -> bool:
        """Return whether any log of this id is known to have been deleted, on its host or here."""
        return bool(session in self._unsaved or session.deleted_at() or read_lineage(session))

    def is_deleted(self, session: StoredSession, log_id: str) -> bool:
        """Return whether nothing of a log is to be kept, because of a deletion here."""
        with suppress(*UNWRITABLE_ERRORS):  # `append` raises them
            if self.has_deletions(session):
                return _kept(session, self._logs(session, _header_of(session)), log_id) == "nothing"
        return False

    def last_seq(self, session: StoredSession, log_id: str) -> int:
        """Return how far a log has been recorded again, or 0 if it has not been."""
        with suppress(*UNWRITABLE_ERRORS):
            if self.has_deletions(session):
                return self._logs(session, _header_of(session)).get(log_id, KnownLog()).seq
        return 0

    def append(self, session: StoredSession, segment: Segment, data: bytes, records: list[Record]) -> Appended | None:
        """Append the segment's new records. Return None if it must wait for earlier ones."""
        if segment.start != START and not self.has_deletions(session):
            return self._copies.append(session, segment, data, records)
        logs = self._logs(session, own := _header_of(session))
        log = logs.get(segment.log_id, KnownLog())
        if segment.start == START and not log.stored_in:
            is_copied = not _place(session, own, logs, records[0].fields)
        else:
            is_copied = not log.seq and (log.stored_in in ("", segment.log_id))
        if is_copied:
            return self._copies.append(session, segment, data, records)
        if logs[segment.log_id].is_dropped:
            self._unsaved[session] = logs
            return Appended(session.id, 0)
        if segment.start.seq > log.seq:
            return None
        if segment.start == START:
            _add_header(logs, records[0].fields)  # again, in case a crash came between `_place` and `sync`
        with self._copies.open(logs[segment.log_id].session(session)) as engine:
            try:
                count = _record_again(engine, session, logs, segment.log_id, records)
            except (DamagedLogError, RecordTooLargeError) as error:
                if isinstance(error, DamagedLogError) and engine.head:  # the session is damaged, and not the segment
                    raise
                raise MalformedError("its records do not fit the session that holds their log") from None
            self._copies.mark_unsynced(engine.session)
        self._unsaved[session] = logs
        return Appended(engine.session.id, count)

    def sync(self) -> None:
        """Sync the logs, and only then store how far each has come."""
        self._copies.sync()
        for session, logs in list(self._unsaved.items()):
            save_lineage(session, logs)
            del self._unsaved[session]

    def _logs(self, session: StoredSession, header: Json | None) -> Lineage:
        """Return the session's lineage, with all that its own `header` says."""
        logs = merge_lineages(read_lineage(session), self._unsaved.get(session, {}))
        if header:
            erased = [head for head in _replaced_heads(header) if session.deleted_at(head["log_id"])]
            for head in erased:  # each was copied until its text was deleted here
                if not (log := logs.setdefault(head["log_id"], KnownLog())).seq:
                    log.stored_in, log.seq = head["log_id"], head["seq"]
            by_host = [head for head in _replaced_heads(header) if head not in erased]
            _add_header(logs, header | {"replaces": by_host}).stored_in = header["hash"]
        return logs


def _add_header(logs: Lineage, header: Json) -> KnownLog:
    """Note the logs that a header names, and return its own."""
    for log_id in (*header.get("follows", ()), *_replaced(header)):
        log = logs.setdefault(log_id, KnownLog())
        log.named_by = log.named_by or header["hash"]
    for head in _replaced_heads(header):
        logs[head["log_id"]].replaced_at = head["seq"]
    return logs.setdefault(header["hash"], KnownLog())


def _place(session: StoredSession, own: Json | None, logs: Lineage, header: Json) -> bool:
    """Choose the session of a log that has just arrived, and return whether it must be recorded again there."""
    first = _first_log(header)
    if any(_is_usage_deleted(session, logs, log_id) for log_id in _replaced(header)):
        _add_header(logs, header).is_dropped = True  # it is the same session, with that log's usage and tags
        return True
    # A masked log has the text of the logs that it was made from, so their deletion here holds for it too.
    sources = [log_id for log_id in header.get("masked_from") or () if _kept(session, logs, log_id) != "all"]
    is_spend_only = bool(sources) or _kept(session, logs, header["hash"]) == "spend"
    dropped = _tags_to_drop(session, logs, header, is_spend_only=is_spend_only)
    if own and not (is_spend_only or dropped) and _is_rival(session, own, logs, header):
        return False
    log = _add_header(logs, header)
    if sources:  # its numbers are those of its source, whose requests must not be opened again
        log.seq = logs.get(sources[-1], log).seq
    log.is_spend_only, log.dropped_tags = is_spend_only, dropped
    log.suffix = "" if own and _first_log(own) == first else suffix_for(first)
    if own or is_spend_only or dropped or log.session(session).exists():
        return True
    log.suffix, log.stored_in = "", header["hash"]
    if header.get("follows") or header.get("replaces"):  # a deletion here must not make the earlier logs unknown
        save_lineage(session, {log_id: each for log_id, each in logs.items() if not each.seq})
    return False


def _is_rival(session: StoredSession, own: Json, logs: Lineage, header: Json) -> bool:
    """Return whether a log is from another host than the one with the header `own`, which has used the same id."""
    first = logs.get(_first_log(header), KnownLog())
    # What `--keep-usage` left here of an empty log is no host's.
    was_empty = own.get("replaces") and not own["replaces"][0]["log_id"] and session.deleted_at()
    return not (header.get("follows") or first.stored_in or first.named_by or was_empty)


def _tags_to_drop(session: StoredSession, logs: Lineage, header: Json, *, is_spend_only: bool) -> list[str]:
    """Return the names of the tags that a log which has just arrived may have, though they were deleted here."""
    log = logs.get(header["hash"], KnownLog())
    names = {name for log_id in _replaced(header) for name in logs.get(log_id, log).dropped_tags}
    if not is_spend_only:
        return sorted(names.difference(header.get("dropped_tags") or ()))
    if later := logs.get(log.named_by):
        names.update((_header_of(later.session(session)) or {}).get("dropped_tags", ()))
    return sorted(names.union(log.dropped_tags))


def _kept(session: StoredSession, logs: Lineage, log_id: str) -> _Kept:
    """Return what the deletions here leave of a log. One that has yet to arrive goes the way of its successor."""
    log = logs.get(log_id, KnownLog())
    if log.is_dropped or (not log.stored_in and session.deleted_at(log_id)):
        return "nothing"
    if not log.stored_in:
        later = logs.get(log.named_by, log)
        kept = _kept(session, logs, log.named_by) if later.stored_in or later.is_dropped else "all"
        return "spend" if kept == "all" and log.is_spend_only else kept
    if not (holder := log.session(session)).deleted_at(log.stored_in):
        return "spend" if log.is_spend_only else "all"
    header = _header_of(holder)
    return "spend" if header and log.stored_in in (header["hash"], *_replaced(header)) else "nothing"


def _is_usage_deleted(session: StoredSession, logs: Lineage, log_id: str) -> bool:
    """Return whether a log was deleted here with its usage. One that no session held may be refused for its text."""
    log = logs.get(log_id, KnownLog())
    is_refused_for_text = log.is_spend_only and not (log.stored_in or log.is_dropped)
    return not is_refused_for_text and _kept(session, logs, log_id) == "nothing"


def _record_again(engine: Engine, session: StoredSession, logs: Lineage, log_id: str, records: list[Record]) -> int:
    """Append the records that the engine's session lacks and may keep, and return how many there were."""
    log, meta, kept = logs[log_id], engine.state.meta, _kept(session, logs, log_id)
    if kept == "nothing":  # deleted just now
        return 0
    before = meta.head.seq
    if (copied := logs.get(meta.log_id)) and not copied.seq:  # from here on it differs from its host's log
        copied.seq = before
        engine.flush()
        save_lineage(session, {meta.log_id: copied})
    for seq, fields in _allowed(engine, log_id, log, records, kept):
        arrived = _new_event(engine, _renumbered(fields, log), log_id, is_restated=seq <= log.replaced_at)
        for event in overruling(arrived, engine.find):
            if not (stored := engine.find(event["uuid"])):
                head = engine.state.meta.head
                new = encode_record(stored := {"seq": head.seq + 1} | event, head)
                if not log.stored_in:  # first, so that a deletion of the id finds the session
                    log.stored_in = meta.log_id or new.end.hash
                    save_lineage(session, {each: it for each, it in logs.items() if not it.seq})
                engine.copy([new])
            if seq > log.seq and (seq == 1 or fields["type"] in MESSAGE_TYPES) and _moved(seq, log) != stored["seq"]:
                log.shifts.append((seq, stored["seq"] - seq))
    log.stored_in = log.stored_in or meta.log_id
    log.seq = max(log.seq, records[-1].fields["seq"])
    return engine.state.meta.head.seq - before


def _allowed(engine: Engine, log_id: str, log: KnownLog, records: list[Record], kept: _Kept) -> list[tuple[int, Json]]:
    """Return the `seq` of each record and what the deletions leave of it, where that is anything."""
    events = [record.fields for record in records]
    if kept == "spend":  # the earlier records have mostly been erased, so their uuids do not show them to be repeats
        news = (Draft(each, True) for each in events if each["seq"] > log.seq or each["type"] in BILL_TYPES)
        seqs = {each["uuid"]: each["seq"] for each in events}
        events = [each | {"seq": seqs[each["uuid"]]} for each, _ in spend_only(news, engine.session)]
    dropped = [*log.dropped_tags, *(() if log_id == engine.state.meta.log_id else dropped_tags(engine.log))]
    return [(each["seq"], without_tags(each, dropped)) for each in events]


def _new_event(engine: Engine, fields: Json, log_id: str, *, is_restated: bool) -> Json:
    """Return a record of a host's log as an event for the engine's session. A repeat has a uuid that is stored."""
    event, kind = {name: value for name, value in fields.items() if name not in ("seq", "more", "hash")}, fields["type"]
    if engine.state.meta.head == START:
        return event | {"type": "session_started", "session_id": engine.session.id, "format": FORMAT}
    other_uuid = f"{event['uuid'][:1000]}@{log_id[:12]}"
    if stored := engine.find(event["uuid"]):
        if kind in BILL_TYPES or stored["ts"] == event["ts"]:
            return event
        event["uuid"] = other_uuid  # its host has used the uuid again since the deletion
    if is_restated and kind in _RESTATED:
        return {"type": "custom", "uuid": other_uuid, "ts": event["ts"], "name": kind, "data": event}
    if kind == "session_started":
        return as_update(event)
    return event | {"inherited": True} if kind == "repair" else event  # its offsets belong to another log


def _renumbered(fields: Json, log: KnownLog) -> Json:
    """Return a record that names other records by the numbers that they have here."""
    if fields["type"] not in ("context_set", "compaction_boundary"):
        return fields
    ranges = (name for name in (*RANGE_FIELDS, "kept_ranges") if name in fields)
    moved = {name: [[_moved(seq, log) for seq in pair] for pair in fields[name]] for name in ranges}
    seqs = {name: _moved(fields[name], log) for name in ("summary_seq", "last_covered_seq") if name in fields}
    return fields | moved | seqs


def _moved(seq: int, log: KnownLog) -> int:
    """Return the number here of a log's record. One that was left out comes before the next that was stored."""
    index = bisect_right(log.shifts, seq, key=itemgetter(0))
    moved = seq + (log.shifts[index - 1][1] if index else 0)
    return min(moved, sum(log.shifts[index]) - 1) if index < len(log.shifts) else moved


def _header_of(session: StoredSession) -> Json | None:
    if session.exists():  # this is much quicker than a failed read
        with suppress(SessionNotFoundError), session.read(ignore_lost_tail) as log:
            return log.header()
    return None


def _replaced_heads(header: Json) -> list[Json]:
    return [head for head in header.get("replaces", ()) if head["log_id"]]  # an empty log has no id


def _replaced(header: Json) -> list[str]:
    return [head["log_id"] for head in _replaced_heads(header)]


def _first_log(header: Json) -> str:
    """Return the id of the log that first held this one's usage."""
    return str([*_replaced(header), header["hash"]][0])
