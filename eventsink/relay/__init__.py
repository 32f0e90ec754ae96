"""The relay carries sessions from many hosts to one store, over NATS JetStream."""

from eventsink.extras import require

require("nats", extra="nats")

from eventsink.relay.collecting import collect  # noqa: E402
from eventsink.relay.connection import RelayError, ServerUnreachableError  # noqa: E402
from eventsink.relay.erasing import erase  # noqa: E402
from eventsink.relay.pulling import pull  # noqa: E402
from eventsink.relay.reports import CollectReport, Conflict, EraseReport, MissingRecords, SetAside, ShipReport  # noqa: E402
from eventsink.relay.shipping import ship  # noqa: E402

__all__ = [
    "CollectReport",
    "Conflict",
    "EraseReport",
    "MissingRecords",
    "RelayError",
    "ServerUnreachableError",
    "SetAside",
    "ShipReport",
    "collect",
    "erase",
    "pull",
    "ship",
]
