"""This module wraps two private methods of the SDK, for what no hook, session or setting is told of.

With the application's own `Runner` call, eventsink has no object in their way. A run that is not recorded behaves as
it did.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from agents.agent_tool_state import peek_agent_tool_run_result
from agents.run_internal.tool_execution import _FunctionToolBatchExecutor

from eventsink.extras import require_names
from eventsink.recording.litellm_streams import has_estimated_usage

_LITELLM_MODULE = "agents.extensions.models.litellm_model"  # slow to import, and only there with LiteLLM

# This holds a list because a hook runs in a copy of the model's context, and must be able to empty it.
_litellm_streams: ContextVar[list[Any]] = ContextVar("eventsink_litellm_streams")


@cache
def report_subagent_pauses(hooks_class: Any) -> None:
    """Have hooks of this class told when a subagent pauses, and before it goes on to run its approved tools."""
    execute = _FunctionToolBatchExecutor._execute_single_tool_body  # noqa: SLF001

    @wraps(execute)
    async def execute_and_report(executor: Any, **named: Any) -> Any:
        def waiting_calls() -> Any:
            call, scope = named["task_state"].tool_run.tool_call, executor.tool_state_scope_id
            return getattr(peek_agent_tool_run_result(call, scope_id=scope), "interruptions", None)

        if not isinstance(hooks := executor.hooks, hooks_class):
            return await execute(executor, **named)
        if waiting := waiting_calls():
            await hooks.on_subagent_resume(named["tool_context"], executor.public_agent, named["func_tool"], waiting)
        result = await execute(executor, **named)
        if waiting := waiting_calls():
            await hooks.on_subagent_pause(named["tool_context"], waiting)
        return result

    _FunctionToolBatchExecutor._execute_single_tool_body = execute_and_report  # type: ignore[assignment]  # noqa: SLF001


def watch_for_estimate() -> None:
    """Prepare `was_estimated` for the request that is about to be sent."""
    _litellm_streams.get([]).clear()
    if model_class := getattr(sys.modules.get(_LITELLM_MODULE), "LitellmModel", None):
        _keep_streams(model_class)


def was_estimated() -> bool:
    """Return whether LiteLLM has made up the counts of the response that has just come."""
    return any(map(has_estimated_usage, _litellm_streams.get([])))


@cache
def _keep_streams(model_class: Any) -> None:
    require_names("openai-agents", f"{_LITELLM_MODULE}:LitellmModel._fetch_response")
    fetch = model_class._fetch_response  # noqa: SLF001

    @wraps(fetch)
    async def fetch_and_keep(*arguments: Any, **named: Any) -> Any:
        fetched = await fetch(*arguments, **named)
        _litellm_streams.set([fetched[1]] if isinstance(fetched, tuple) else [])
        return fetched

    model_class._fetch_response = fetch_and_keep  # noqa: SLF001
