"""This module records a realtime session, in which Pydantic AI calls no hook for a request or a response."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import AgentStreamEvent, RealtimeTurnCompleteEvent

from eventsink.runtimes.pydantic_ai.run import CapabilityRun


@dataclass
class RealtimeCapability(AbstractCapability[Any]):
    """This capability passes on the hooks that a realtime session calls, and stores the messages after each turn.

    It is a class of its own because a capability that listens to events makes an ordinary run stream.
    """

    recorder: AbstractCapability[Any]
    current_run: Callable[[], CapabilityRun | None]

    def get_ordering(self) -> CapabilityOrdering | None:
        return self.recorder.get_ordering()

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        return await self.recorder.wrap_run(ctx, handler=handler)

    async def wrap_tool_execute(self, ctx: RunContext[Any], **arguments: Any) -> Any:
        return await self.recorder.wrap_tool_execute(ctx, **arguments)

    async def on_event(self, ctx: RunContext[Any], *, event: AgentStreamEvent) -> None:
        if isinstance(event, RealtimeTurnCompleteEvent) and ctx.realtime_session and (run := self.current_run()):
            await run.store_turn(ctx.realtime_session.all_messages())
