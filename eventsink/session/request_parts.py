"""This module takes the repeated parts out of a model request, so that a session stores each of them once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from eventsink.events.codec import Draft
from eventsink.events.values import Json, hash_arguments
from eventsink.session.fill import Find

PART_FIELDS = ("settings", "instructions", "tools")

_DIGEST_LENGTH = 24
_GROUP = 8  # this many entries of a context make one part


def with_parts_split_off(drafts: Iterable[Draft], find: Find) -> Iterator[Draft]:
    """Yield the drafts, with each request after those of its parts that the session lacks.

    The drafts have been redacted already, so a part's digest tells nothing of a secret.
    """
    for draft in drafts:
        if draft.fields["type"] in ("model_request", "request_details"):
            parts = _PartCollector(draft.fields, find)
            request = parts.split_off()
            yield from parts.new
            yield Draft(request, draft.ts_given)
        else:
            yield draft


class _PartCollector:
    def __init__(self, request: Json, find: Find) -> None:
        self._request, self._find = request, find
        self.new: list[Draft] = []

    def split_off(self) -> Json:
        """Return the request with uuids in place of its parts, and put the parts that are not stored in `new`."""
        request = self._request.copy()
        for name in PART_FIELDS:
            if value := request.pop(name, None):
                request[f"{name}_uuid"] = self._uuid_of(name, value)
        if "context" in request:
            entries = [
                self._uuid_of("message", each) if isinstance(each, dict) else each for each in request["context"]
            ]
            request["context"] = self._grouped(entries)
        return request

    def _grouped(self, entries: list[Any]) -> list[Any]:
        """Put the beginning of a long context into parts that later requests share, so that a log grows linearly."""
        if len(entries) <= 2 * _GROUP:
            return entries
        end = (len(entries) - 1) // _GROUP * _GROUP
        groups = [self._uuid_of("context", entries[at : at + _GROUP]) for at in range(0, end, _GROUP)]
        return [*self._grouped(groups), *entries[end:]]

    def _uuid_of(self, kind: str, value: Any) -> str:
        uuid = f"{kind}:{hash_arguments(value)[:_DIGEST_LENGTH]}"
        if self._find(uuid) is None:
            value = [self._uuid_of("tool", tool) for tool in value] if kind == "tools" else value
            part = {"type": "request_part", "uuid": uuid, "ts": self._request["ts"], "kind": kind, "value": value}
            self.new.append(Draft(part, False))
        return uuid
