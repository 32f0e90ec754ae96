"""This package records, resumes and reruns agents of Google's Agent Development Kit."""

from eventsink.extras import require, require_names
from eventsink.recording.abilities import Abilities

require("google.adk", extra="google-adk")
require_names(
    "google-adk",
    "google.adk.agents.context:Context._invocation_context",
    "google.adk.agents.llm_agent:LlmAgent.canonical_model_async",
    "google.adk.apps.llm_event_summarizer:LlmEventSummarizer._llm",
    "google.adk.flows.llm_flows.tools._error_handler:run_on_tool_error_callbacks",
    "google.adk.workflow.utils._workflow_hitl_utils:confirmation_interrupt_id",
    "google.adk.tools.base_tool:BaseTool._defers_response",
)

from eventsink.runtimes.google_adk.history import confirmation, pending_confirmations  # noqa: E402
from eventsink.runtimes.google_adk.plugin import EventSinkPlugin  # noqa: E402
from eventsink.runtimes.google_adk.rerunning import rerun  # noqa: E402
from eventsink.runtimes.google_adk.sessions import EventSinkSessionService  # noqa: E402

__all__ = ["ABILITIES", "EventSinkPlugin", "EventSinkSessionService", "confirmation", "pending_confirmations", "rerun"]

ABILITIES = Abilities()
