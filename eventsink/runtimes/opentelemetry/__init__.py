"""This package records agents from the GenAI spans of OpenTelemetry."""

from eventsink.extras import require

require("opentelemetry", extra="opentelemetry")
require("opentelemetry.sdk", extra="opentelemetry")  # other packages bring in the API alone

from eventsink.runtimes.opentelemetry.logs import EventSinkLogProcessor  # noqa: E402
from eventsink.runtimes.opentelemetry.processor import EventSinkSpanProcessor  # noqa: E402

__all__ = ["EventSinkLogProcessor", "EventSinkSpanProcessor"]
