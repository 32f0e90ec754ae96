"""This package records agents from the GenAI spans of OpenTelemetry."""

from eventsink.extras import require

require("opentelemetry", extra="opentelemetry")
require("opentelemetry.sdk", extra="opentelemetry")  # other packages bring in the API alone

from eventsink.recording.abilities import Abilities  # noqa: E402
from eventsink.runtimes.opentelemetry.logs import EventSinkLogProcessor  # noqa: E402
from eventsink.runtimes.opentelemetry.processor import EventSinkSpanProcessor  # noqa: E402

ABILITIES = Abilities(sees_partial_responses=False, stops_requests=False, stops_tools=False, resumes=False)

__all__ = ["ABILITIES", "EventSinkLogProcessor", "EventSinkSpanProcessor"]
