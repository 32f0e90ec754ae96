"""This module recognises the events of a file that was restored from a redacted log.

Some uuids are derived from an entry's content. Redaction changed that, so the same events come back under new uuids.
"""

from __future__ import annotations

from collections.abc import Iterable

from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.formats.common.reading import derived_uuid
from eventsink.projections.context import RANGE_FIELDS
from eventsink.storage.reader import LogReader

_CONTENT = ("type", "ts", "agent_id", "native", "content", "data", "name")
_NAMING_UUIDS = frozenset({"uuid", "message_uuid", "summary_uuid", "last_covered_uuid", "kept_uuids", *RANGE_FIELDS})


class MaskedCopies:
    """This gives such events their stored uuids. It looks only at the `times` at which the log has a mask."""

    def __init__(self, log: LogReader, times: set[str]) -> None:
        self._times, self._renamed = times, dict[str, str]()
        records = (record.fields for record in log.forward()) if times else ()
        self._stored = {fields["uuid"]: _content(fields) for fields in records if self._may_be_copy(fields)}
        self._unmatched: dict[str, dict[str, None]] = {}  # by content, the uuids in order
        for uuid, content in self._stored.items():
            self._unmatched.setdefault(content, {})[uuid] = None

    def under_stored_uuids(self, drafts: Iterable[Draft]) -> Iterable[Draft]:
        return map(self._as_stored, drafts) if self._times else drafts

    def _may_be_copy(self, fields: Json) -> bool:
        """A response goes by its own id, since two of them can be alike in all that is compared here."""
        return fields["ts"] in self._times and fields["type"] != "usage"

    def _as_stored(self, draft: Draft) -> Draft:
        fields, uuid, renamed = draft.fields, draft.fields["uuid"], self._renamed
        if uuid in self._stored:
            self._unmatched[self._stored[uuid]].pop(uuid, None)
        elif uuid not in renamed and self._may_be_copy(fields) and (alike := self._unmatched.get(_content(fields))):
            renamed[uuid] = next(iter(alike))
            del alike[renamed[uuid]]
        names = fields.keys() & _NAMING_UUIDS
        return draft._replace(fields=fields | {name: _replaced(fields[name], renamed) for name in names})


def _content(fields: Json) -> str:
    """An event that keeps an entry is known by that alone, since masking before and after translation can differ."""
    return derived_uuid([fields.get(name) for name in (_CONTENT[:4] if "native" in fields else _CONTENT)])


def _replaced(value: object, renamed: dict[str, str]) -> object:
    if isinstance(value, list):
        return [_replaced(each, renamed) for each in value]
    return renamed.get(value, value) if isinstance(value, str) else value
