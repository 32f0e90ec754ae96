"""This module holds the capabilities of a rerun, which keep an agent from its real tools, keys and store."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic_ai import RunContext, ToolDefinition, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, on_event
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed, UserError
from pydantic_ai.messages import CompactionStartEvent, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import infer_provider_class

from eventsink.events import ToolCall
from eventsink.rerun.matching import Rerun, StandIn
from eventsink.runtimes.pydantic_ai.capability import EventSinkCapability
from eventsink.runtimes.pydantic_ai.payloads import join, payload_of
from eventsink.runtimes.pydantic_ai.recorded_parts import RecordedParts, user_content
from eventsink.runtimes.pydantic_ai.run import CapabilityRun
from eventsink.runtimes.pydantic_ai.served_model import RerunModel
from eventsink.runtimes.pydantic_ai.session import ConversationSession
from eventsink.runtimes.pydantic_ai.translation import tool_call


class ServingCapability(EventSinkCapability):
    """This takes the place of an agent's `own` capability. It records in the rerun's session, and serves the run."""

    def __init__(
        self, rerun: Rerun, parts: RecordedParts, deferring: Collection[str], own: EventSinkCapability
    ) -> None:
        super().__init__(rerun.sink, side_effects=own._side_effects, tags=own._tags)  # noqa: SLF001
        self._rerun, self._parts, self._deferring = rerun, parts, deferring

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        async def serve(args: Any) -> Any:
            asked = tool_call(vars(call), {})
            if not self._rerun.is_tool_live(asked.name):
                self._pause_as_recorded(asked, ctx.tool_call_approved)
            if (stand_in := self._rerun.answer(asked)) is None:
                return await handler(args)
            if isinstance(outcome := outcome_of(stand_in, self._parts), Exception):
                raise outcome
            return outcome

        chosen = serve if self._run else handler
        return await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=chosen)

    async def before_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any) -> Any:
        """Stop before an output function that is not live. It acts like a tool, but its result is not recorded."""
        name = output_context.function_name or "output"  # the functions in a union are not named
        if output_context.has_function and not self._rerun.is_tool_live(name):
            self._rerun.stop(f"the output function {name} would run for real. Name it in tools=[...] to allow that.")
        return output

    @property
    def has_on_event(self) -> bool:
        return False  # or else the listener below would make every request stream

    @on_event(CompactionStartEvent)
    async def _refuse_named_compaction(self, ctx: RunContext[Any], event: CompactionStartEvent) -> None:
        """Stop a compaction that names its capability, since Pydantic AI hands the real model straight to that one."""
        requested = vars(ctx)["_compaction_requests"].requested
        if requested and requested.capabilities:
            names = ", ".join(type(each).__name__ for each in requested.capabilities)
            self._rerun.stop(f"a compaction that names its capability, {names}, cannot be served or recorded.")

    def _pause_as_recorded(self, call: ToolCall, is_approved: bool) -> None:
        """Raise what the tool's own code raised to pause the run. An approval that is simply gone must not pass."""
        if (made := self._rerun.recorded_call(call)) is None:
            return
        is_deferring = call.name in self._deferring
        if made.decision and not is_approved and not is_deferring:
            self._rerun.stop(
                f"{call.name} needed approval in the recording, and is now called without. "
                "If its own code asks for approval, name it in deferring=[...]."
            )
        if is_deferring and not is_approved and (made.decision or not made.results):
            raise ApprovalRequired
        if is_deferring and not any(result.audit for result in made.results):
            raise CallDeferred

    def _note_content(self, run: CapabilityRun, result: object) -> None:
        if not (isinstance(result, ToolReturn) and result.content and self._parts.take_as_prompt(result.content)):
            super()._note_content(run, result)

    def _session(self, conversation_id: str, agent_id: str | None) -> ConversationSession:
        is_source = agent_id or conversation_id == self._rerun.session.meta.parent_session_id
        return super()._session(self._rerun.session_id if is_source else conversation_id, agent_id)

    def _recorded(self, model: Model, run: CapabilityRun, note: str | None = None) -> Model:
        return RerunModel(self._rerun, self._parts, model, run, note)

    def _start(self, ctx: RunContext[Any]) -> CapabilityRun:
        run = super()._start(ctx)
        if run.session.id != self._rerun.session_id:
            name = run.writer.agent or "an agent"
            self._rerun.stop(f"{name} was run outside any tool, in a conversation that the recording does not hold.")
        return run


class KeylessModels(AbstractCapability[Any]):
    """This builds a model that is given by name without its provider's key, for a rerun that sends no request."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def resolve_model_id(self, ctx: Any, *, model_id: str) -> Model | None:
        def provider(name: str) -> Any:
            return infer_provider_class(name)(api_key="unused")  # type: ignore[call-arg]

        with suppress(TypeError, ValueError, UserError):  # Pydantic AI resolves it then, or says why it cannot
            return infer_model(model_id, provider_factory=provider)
        return None


def outcome_of(stand_in: StandIn, parts: RecordedParts) -> Any:
    """Return what a tool returned, or the exception that it raised."""
    if (result := stand_in.result) is None:
        return stand_in.value
    part = join([result.native or payload_of(result)])[0].parts[0]
    outcome, error = getattr(part, "outcome", "retried"), stand_in.error
    if outcome == "retried":
        return ModelRetry(result.text)
    if error and not type(error).__name__.startswith("ToolFailed"):
        return error
    if outcome == "success" and isinstance(part, ToolReturnPart):
        further = parts.further_content.get(result.uuid)
        return ToolReturn(part.content, content=user_content(further) if further else None, metadata=part.metadata)
    return ToolFailed(result.text)
