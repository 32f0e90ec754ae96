"""This package records, resumes and reruns agents of Strands."""

from eventsink.extras import require, require_names
from eventsink.recording.abilities import Abilities

require("strands", extra="strands")
require_names(
    "strands-agents",
    "strands:Agent._aux_model",
    "strands:Agent.add_middleware",
    "strands.agent.invocation_context:InvocationContext.usage_by_model",
    "strands.models._provider_name:_model_key",
)

from eventsink.runtimes.strands.hooks import EventSinkSubagent  # noqa: E402
from eventsink.runtimes.strands.rerunning import rerun  # noqa: E402
from eventsink.runtimes.strands.session import EventSinkSessionManager  # noqa: E402

__all__ = ["ABILITIES", "EventSinkSessionManager", "EventSinkSubagent", "rerun"]

ABILITIES = Abilities()
