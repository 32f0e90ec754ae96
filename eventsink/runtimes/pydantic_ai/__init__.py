"""This package records, resumes and reruns runs of Pydantic AI."""

from eventsink.extras import require
from eventsink.recording.abilities import Abilities

require("pydantic_ai", extra="pydantic-ai")

from eventsink.runtimes.pydantic_ai.capability import EventSinkCapability  # noqa: E402
from eventsink.runtimes.pydantic_ai.rerunning import rerun  # noqa: E402
from eventsink.runtimes.pydantic_ai.store import EventSinkConversationStore  # noqa: E402

__all__ = ["ABILITIES", "EventSinkCapability", "EventSinkConversationStore", "rerun"]

ABILITIES = Abilities()
