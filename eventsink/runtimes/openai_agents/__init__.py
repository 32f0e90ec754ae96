"""This package records and resumes runs of the OpenAI Agents SDK."""

from eventsink.extras import require, require_names

require("agents", extra="openai-agents")
require_names(
    "openai-agents",
    "agents:FunctionTool._agent_instance",
    "agents:Model._cleanup_on_run_end",
    "agents:ModelBehaviorError._terminal_usage",
    "agents:OpenAIResponsesModel._supports_default_prompt_cache_key",
    "agents:RunContextWrapper._approval_records_for_key",
    "agents:RunContextWrapper._resolve_approval_keys",
    "agents:RunState._context",
    "agents:RunState._find_nested_approval_state",
    "agents.agent_tool_state:peek_agent_tool_run_result",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor._execute_single_tool_body(func_tool)",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor._execute_single_tool_body(task_state)",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor._execute_single_tool_body(tool_context)",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor.hooks",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor.public_agent",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor.tool_state_scope_id",
    "agents.run_internal.turn_preparation:get_model",
    "agents.run_internal.turn_preparation:get_model_settings",
    "agents.tool:_FailureHandlingFunctionToolInvoker._on_handled_error",
    "agents.usage:_extract_raw_usage_snapshot",
    "agents.usage:_response_usage_to_usage",
)

from eventsink.recording.abilities import Abilities  # noqa: E402
from eventsink.runtimes.openai_agents.hooks import subagent_hooks  # noqa: E402
from eventsink.runtimes.openai_agents.rerunning import rerun  # noqa: E402
from eventsink.runtimes.openai_agents.session import EventSinkSession  # noqa: E402

ABILITIES = Abilities()  # with `session.run` or `session.run_streamed`

__all__ = ["ABILITIES", "EventSinkSession", "rerun", "subagent_hooks"]
