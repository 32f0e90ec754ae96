"""This module tracks the model requests that have no answer yet, and what each has cost at least."""

from __future__ import annotations

from dataclasses import dataclass, field

from eventsink.events.usage_reading import NO_ANSWER
from eventsink.events.values import Json

REQUEST_TYPES = frozenset({"model_request", "request_progress", "request_finished", "usage"})

_FROM_REQUEST = ("ts", "model", "provider", "agent_id", "agent", "tags")


@dataclass(slots=True)
class OpenRequest:
    """An open request is the record `seq`. `usage` is the usage record that it counts as once its process is dead."""

    seq: int
    usage: Json


@dataclass(slots=True)
class OpenRequests:
    """This projection holds a session's unanswered requests. One that a fork inherited is its parent's to answer."""

    by_uuid: dict[str, OpenRequest] = field(default_factory=dict)

    def apply(self, record: Json, seq: int) -> None:
        """Apply a record of one of the `REQUEST_TYPES`."""
        if record["type"] == "model_request":
            if not record.get("inherited"):
                self.by_uuid[record["uuid"]] = OpenRequest(seq, _unanswered(record))
        elif "request_uuid" not in record:  # an import may bring the usage of a response that was cut off
            if self.by_uuid:
                self.by_uuid = {uuid: it for uuid, it in self.by_uuid.items() if it.usage["uuid"] != record["uuid"]}
        elif record["type"] != "request_progress":
            self.by_uuid.pop(record["request_uuid"], None)
        elif "usage" in record and (request := self.by_uuid.get(record["request_uuid"])):
            known = {name: value for name, value in request.usage.items() if name in _FROM_REQUEST}
            request.usage = known | record["usage"] | _marks(record["request_uuid"])
            request.usage["uuid"] = record.get("usage_uuid", request.usage["uuid"])


def lost_usage_uuid(request_uuid: str) -> str:
    """Return the uuid of the usage that a lost request is settled with, unless its stream had named its response."""
    return f"{request_uuid[:1000]}:lost"


def _unanswered(request: Json) -> Json:
    known = {name: request[name] for name in _FROM_REQUEST if name in request}
    return known | _marks(request["uuid"]) | {"price_note": NO_ANSWER}


def _marks(uuid: str) -> Json:
    return {
        "type": "usage",
        "uuid": lost_usage_uuid(uuid),
        "request_uuid": uuid,
        "lower_bound": True,
        "note": NO_ANSWER,
    }
