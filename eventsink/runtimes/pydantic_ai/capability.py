"""This module holds the capability through which Pydantic AI reports each step of a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from typing import Any, cast

import anyio
from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext, ToolDefinition, ToolReturn
from pydantic_ai.agent import CallToolsNode, ModelRequestNode, UserPromptNode
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CompactionRequest, DurableTraits
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    SkipToolExecution,
    ToolFailed,
    ToolFailedError,
    ToolRetryError,
)
from pydantic_ai.messages import ModelMessage, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model, ModelRequestContext

from eventsink.events import SideEffect, new_uuid
from eventsink.recording.audit import exit_status
from eventsink.recording.channel import Target, as_sink
from eventsink.recording.tags import checked_tags
from eventsink.runtimes.pydantic_ai.history import clean_in_place, message_history
from eventsink.runtimes.pydantic_ai.lane import LaneWriter
from eventsink.runtimes.pydantic_ai.models import RecordedModel
from eventsink.runtimes.pydantic_ai.pause import check_unanswered, pending_requests
from eventsink.runtimes.pydantic_ai.payloads import content_digest
from eventsink.runtimes.pydantic_ai.realtime import RealtimeCapability
from eventsink.runtimes.pydantic_ai.run import CapabilityRun
from eventsink.runtimes.pydantic_ai.session import ConversationSession
from eventsink.runtimes.pydantic_ai.view import ConversationView
from eventsink.session.orphans import INTERRUPTED

# By backend, the run and the call whose tool the current code is running in.
_callers: ContextVar[Mapping[object, tuple[CapabilityRun, str]]] = ContextVar("eventsink_pydantic_ai_callers")
# By backend, the run that last began a compaction here.
_compacting: ContextVar[Mapping[object, CapabilityRun]] = ContextVar("eventsink_pydantic_ai_compacting")
# These runs are being recorded. If an agent and its run both have the capability, one of the two stands by.
_recorded_runs: set[object] = set()
# During a rerun, this returns what takes the place of a capability, so that its own store is left alone.
stand_in_for: ContextVar[Callable[[EventSinkCapability], EventSinkCapability] | None] = ContextVar(
    "eventsink_pydantic_ai_stand_in", default=None
)


class EventSinkCapability(AbstractCapability[Any]):
    """This capability records each run in the session that the run's `conversation_id` names.

    One capability serves any number of agents and runs. A run that begins inside a recorded tool becomes a lane of the
    caller's session. Pydantic AI calls all methods itself, except `message_history` and `deferred_tool_requests`.

    Args:
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, budgets, durability, redaction and
            failure policy apply.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        tags: Tags for each response and for the session. Those of `eventsink.tagged` override them.
        repeat_approved: Run approved calls even if another run has already resumed their pause.
    """

    _run: CapabilityRun | None = None

    def __init__(
        self,
        store: Target = None,
        *,
        side_effects: Mapping[str, SideEffect] | None = None,
        tags: Mapping[str, str] | None = None,
        repeat_approved: bool = False,
    ) -> None:
        super().__init__()
        self._sink, self._side_effects, self._tags = as_sink(store), side_effects, checked_tags(tags)
        self._backend, self._repeat_approved = self._sink.store.internals.backend, repeat_approved

    async def message_history(
        self,
        conversation_id: str,
        *,
        agent_id: str | None = None,
        turns: int | None = None,
        clean_surrogates: bool = False,
    ) -> list[ModelMessage]:
        """Return the messages to carry on from. A call that a crash left unanswered is answered as interrupted.

        Args:
            conversation_id: The conversation. One that is not stored has no messages.
            agent_id: A subagent's lane, or None for the main lane.
            turns: Return only this many whole turns, from the end.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
        """

        def read(view: ConversationView) -> list[ModelMessage]:
            messages = message_history(view, agent_id, turns)
            clean_in_place(messages if clean_surrogates else ())
            return messages

        return await self._copy()._session(conversation_id, agent_id).read(read)  # noqa: SLF001

    async def deferred_tool_requests(
        self, conversation_id: str, *, agent_id: str | None = None
    ) -> DeferredToolRequests | None:
        """Return the approvals and external calls that a paused conversation waits for, or None if it is not paused.

        Args:
            conversation_id: The conversation.
            agent_id: A subagent's lane, or None for the main lane.
        """
        session = self._copy()._session(conversation_id, agent_id)  # noqa: SLF001
        return await session.read(lambda view: pending_requests(view, agent_id))

    @classmethod
    def get_serialization_name(cls) -> None:
        """Return None, because this capability cannot be built from an agent spec."""

    def get_ordering(self) -> CapabilityOrdering:
        """Ask to be outermost, to see a prompt before other capabilities trim it and a result after they change it."""
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        """Return a copy of this capability to hold the state of the run that `ctx` describes."""
        own = self._copy()
        return RealtimeCapability(own, lambda: own._run) if ctx.realtime else own  # noqa: SLF001

    def durable_traits(self) -> DurableTraits:
        """Say that a durable run may add this capability. Its responses are then charged as they become messages."""
        return DurableTraits(safe_at_runtime=True)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        """Await `handler`, which does the run that `ctx` describes, and record how the run ends."""
        if (key := (self._backend, ctx.conversation_id, ctx.run_id, id(ctx.usage))) in _recorded_runs:
            return cast("AgentRunResult[Any]", await handler())
        self._run = run = self._start(ctx)
        _recorded_runs.add(key)
        run.reconcilers[0].runs += 1
        try:
            result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await run.fail(error)
            raise
        else:
            await run.complete(result.all_messages(), result.output)
            return result
        finally:
            run.reconcilers[0].runs -= 1
            _recorded_runs.discard(key)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Record the new messages in `ctx` and the tools in `request_context`, which is returned unchanged."""
        if self._run:
            await self._run.before_request(ctx, request_context)
        return request_context

    def get_wrapper_model(self, model: Model) -> Model | None:
        """Return `model` in a wrapper that puts each request on record, and asks the budgets, before it is sent."""
        if self._run is None:
            return None
        self._run.is_compacting = False
        if isinstance(model, RecordedModel) and model.run.session.channel.stored.backend == self._backend:
            model = model.wrapped  # a summarising agent has been lent its caller's model
        return self._recorded(model, self._run)

    @property
    def _has_compact_history(self) -> bool:
        return False  # this one only listens, so a run must not take it for a capability that can compact

    async def compact_history(self, ctx: RunContext[Any], request: CompactionRequest) -> None:
        """Have the model in `request` recorded, and leave the compaction to other capabilities. `ctx` is not used."""
        if run := self._run:
            model = self._recorded(request.conversation_request.model, run, "compaction")
            request.conversation_request, run.is_compacting = replace(request.conversation_request, model=model), True
            _compacting.set({**_compacting.get({}), self._backend: run})

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Claim the pause and record the approvals, if `node` resumes the run in `ctx`. The node is not changed."""
        if self._run and isinstance(node, CallToolsNode):
            for answer in (node.tool_call_results or {}).values():
                self._note_content(self._run, answer)
            await self._run.before_tools(ctx, node)
        elif (
            self._run and isinstance(node, UserPromptNode) and node.deferred_tool_results and not self._repeat_approved
        ):
            check_unanswered(self._run.session.id, node.deferred_tool_results, ctx.messages)
        return node

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        """Record the response in `ctx` if `node` has asked the model. The `result` is not changed."""
        if self._run and isinstance(node, ModelRequestNode):
            await self._run.store_messages(ctx)
        return result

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
        if (run := self._run) is None:
            return await handler(args)
        tool = await run.before_tool(ctx, call)
        outer = _callers.set({**_callers.get({}), self._backend: (run, call.tool_call_id)})
        try:
            value = await handler(args)
        except (ApprovalRequired, CallDeferred, SkipToolExecution):
            raise  # the answer comes from elsewhere
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await run.after_tool(tool, _failure(call, error), tool.audit(error))
            raise
        finally:
            _callers.reset(outer)
        self._note_content(run, value)
        content = value.return_value if isinstance(value, ToolReturn) else value
        await run.after_tool(tool, ToolReturnPart(call.tool_name, content, call.tool_call_id), tool.audit())
        return value

    def _note_content(self, run: CapabilityRun, result: object) -> None:
        """Have the further `content` of a tool's result stored as the runtime's message, so that it is no turn."""
        if isinstance(result, ToolReturn) and result.content:
            with suppress(ValueError):  # the run itself refuses such content, once the result is on record
                run.writer.tool_content[content_digest(result.content)] += 1

    def _copy(self) -> EventSinkCapability:
        return (stand_in_for.get() or copy)(self)

    def _session(self, conversation_id: str, agent_id: str | None) -> ConversationSession:
        return ConversationSession(conversation_id, self._sink)

    def _recorded(self, model: Model, run: CapabilityRun, note: str | None = None) -> Model:
        return RecordedModel(model, run, note)

    def _start(self, ctx: RunContext[Any]) -> CapabilityRun:
        session_id, agent = ctx.conversation_id or new_uuid(), ctx.agent.name if ctx.agent else None
        parent, call_id = _callers.get({}).get(self._backend, (None, None))
        if (compacted := _compacting.get({}).get(self._backend)) and compacted.is_compacting:
            parent, call_id = compacted, None
        lane, tags = None, self._tags
        if parent:
            # A subagent that is handed its caller's history takes the caller's conversation id with it.
            lane = ctx.run_id if session_id in (parent.session.id, parent.writer.lane) else session_id
            session_id, tags = parent.session.id, {**parent.session.state.own_tags, **tags}
        # A subagent has its own recorder, since its capability may have another sink, and it may outlive its caller.
        session = ConversationSession(
            session_id, self._sink, side_effects=self._side_effects, tags=tags, agent_id=lane, agent=agent
        )
        run = CapabilityRun(ctx, LaneWriter(session, lane, agent, ctx.run_id), repeat_approved=self._repeat_approved)
        if parent:
            run.started_by, callers = call_id, parent.session.state
            session.state.log_id, session.state.has_erased_history = callers.log_id, callers.has_erased_history
            if call_id is None and parent.reconcilers[0] not in run.reconcilers:
                run.reconcilers.append(parent.reconcilers[0])  # the summary's usage will be added to that total
        return run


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
