"""The relay carries sessions from many hosts to one store, over NATS JetStream."""

from eventsink.extras import require

require("nats", extra="nats")

from eventsink.relay.collecting import collect, pull  # noqa: E402
from eventsink.relay.connection import RelayError, ServerUnreachableError  # noqa: E402
from eventsink.relay.reports import CollectReport, Conflict, MissingRecords, SetAside, ShipReport  # noqa: E402
from eventsink.relay.shipping import ship  # noqa: E402

__all__ = [
    "CollectReport",
    "Conflict",
    "MissingRecords",
    "RelayError",
    "ServerUnreachableError",
    "SetAside",
    "ShipReport",
    "collect",
    "pull",
    "ship",
]
