"""This module holds the capability through which Pydantic AI reports each step of a run."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from copy import copy
from typing import Any

import anyio
from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition, ToolReturn
from pydantic_ai.agent import CallToolsNode
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    RunCancelled,
    SkipToolExecution,
    ToolFailed,
    ToolFailedError,
    ToolRetryError,
)
from pydantic_ai.messages import ModelMessage, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext

from eventsink.events import SideEffect, new_uuid
from eventsink.recording.audit import ToolTimer, exit_status
from eventsink.recording.channel import Target, as_sink
from eventsink.runtimes.pydantic_ai.history import message_history
from eventsink.runtimes.pydantic_ai.lane import LaneWriter
from eventsink.runtimes.pydantic_ai.pause import pending_requests
from eventsink.runtimes.pydantic_ai.run import CapabilityRun
from eventsink.runtimes.pydantic_ai.session import ConversationSession
from eventsink.session.orphans import INTERRUPTED

# By backend, the run and the call whose tool the current code is running in.
_callers: ContextVar[Mapping[object, tuple[CapabilityRun, str]]] = ContextVar("eventsink_pydantic_ai_callers")


class EventSinkCapability(AbstractCapability[Any]):
    """This capability records each run in the session that the run's `conversation_id` names.

    One capability serves any number of agents and runs. A run that begins inside a recorded tool becomes a lane of the
    caller's session. Pydantic AI calls all methods itself, except `message_history` and `deferred_tool_requests`.

    Args:
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, durability, redaction and failure
            policy apply.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
    """

    _run: CapabilityRun

    def __init__(self, store: Target = None, *, side_effects: Mapping[str, SideEffect] | None = None) -> None:
        super().__init__()
        self._sink, self._side_effects = as_sink(store), side_effects or {}

    async def message_history(self, conversation_id: str, *, agent_id: str | None = None) -> list[ModelMessage]:
        """Return the messages to carry on from. A call that a crash left unanswered is answered as interrupted.

        Args:
            conversation_id: The conversation. One that is not stored has no messages.
            agent_id: A subagent's lane, or None for the main lane.
        """
        return await ConversationSession(conversation_id, self._sink).read(lambda view: message_history(view, agent_id))

    async def deferred_tool_requests(
        self, conversation_id: str, *, agent_id: str | None = None
    ) -> DeferredToolRequests | None:
        """Return the approvals and external calls that a paused conversation waits for, or None if it is not paused.

        Args:
            conversation_id: The conversation.
            agent_id: A subagent's lane, or None for the main lane.
        """
        session = ConversationSession(conversation_id, self._sink)
        return await session.read(lambda view: pending_requests(view, agent_id))

    @classmethod
    def get_serialization_name(cls) -> None:
        """Return None, because this capability cannot be built from an agent spec."""

    def get_ordering(self) -> CapabilityOrdering:
        """Ask to be outermost, to see a prompt before other capabilities trim it and a result after they change it."""
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> EventSinkCapability:
        """Return a copy of this capability to hold the state of one run. `ctx` is not used."""
        return copy(self)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        """Await `handler`, which does the run that `ctx` describes, and record how the run ends."""
        self._run = run = self._start(ctx)
        run.reconciler.runs += 1
        try:
            result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            has_failed = exit_status(error) == "error" and not isinstance(error, RunCancelled)
            with anyio.CancelScope(shield=True):
                await run.end("crashed" if has_failed else "interrupted")
            raise
        else:
            await run.end("completed", result.all_messages(), result.output)
            return result
        finally:
            run.reconciler.runs -= 1

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Record the new messages in `ctx` and the tools in `request_context`, which is returned unchanged."""
        await self._run.before_request(ctx, request_context.model_request_parameters.function_tools)
        return request_context

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Record the response in `ctx` and any approvals if `node` is about to call tools. The node is not changed."""
        if isinstance(node, CallToolsNode):
            await self._run.before_tools(ctx, node)
        return node

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        """Run a tool, and record its result with an audit as soon as it returns or raises.

        Args:
            ctx: The run's context.
            call: The call that the tool answers.
            tool_def: The tool's definition, which is not used.
            args: The validated arguments.
            handler: The function that runs the tool on `args`.
        """
        await self._run.before_tool(ctx, call)
        outer = _callers.set({**_callers.get({}), self._sink.store.internals.backend: (self._run, call.tool_call_id)})
        timer = ToolTimer()
        try:
            value = await handler(args)
        except (ApprovalRequired, CallDeferred, SkipToolExecution):
            raise  # the answer comes from elsewhere
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await self._run.after_tool(call, _failure(call, error), timer.finish(error))
            raise
        finally:
            _callers.reset(outer)
        content = value.return_value if isinstance(value, ToolReturn) else value
        await self._run.after_tool(call, ToolReturnPart(call.tool_name, content, call.tool_call_id), timer.finish())
        return value

    def _start(self, ctx: RunContext[Any]) -> CapabilityRun:
        conversation_id, agent = ctx.conversation_id or new_uuid(), ctx.agent.name if ctx.agent else None
        if (caller := _callers.get({}).get(self._sink.store.internals.backend)) is None:
            session = ConversationSession(conversation_id, self._sink)
            return CapabilityRun(ctx, LaneWriter(session, self._side_effects, None, agent, ctx.run_id), None)
        parent, call_id = caller
        # A subagent that is handed its caller's history takes the caller's conversation id with it.
        lane = ctx.run_id if conversation_id in (parent.session.id, parent.writer.lane) else conversation_id
        session = ConversationSession(parent.session.id, self._sink)
        return CapabilityRun(ctx, LaneWriter(session, self._side_effects, lane, agent, ctx.run_id), call_id)


def _failure(call: ToolCallPart, error: BaseException) -> ToolReturnPart:
    """Return what the model is told about a tool that raised. An unexpected error's text goes only in the audit."""
    outcome: Any
    match error:
        case ToolRetryError(tool_retry=ToolReturnPart() as part) | ToolFailedError(tool_failed=part):
            return part
        case ModelRetry() | ToolFailed():
            content, outcome = error.message, "retried" if isinstance(error, ModelRetry) else "failed"
        case _ if exit_status(error) == "error":
            content, outcome = f"The tool failed with {type(error).__name__}.", "failed"
        case _:
            content, outcome = INTERRUPTED, "interrupted"
    return ToolReturnPart(call.tool_name, content, call.tool_call_id, outcome=outcome)
