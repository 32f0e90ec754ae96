"""`EventSinkSession`: the SDK's `Session`, with everything else that a recorded run needs."""

from __future__ import annotations

import pickle
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Literal, cast

from agents import (
    Agent,
    OpenAIResponsesCompactionSession,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    SessionSettings,
    ToolApprovalItem,
    TResponseInputItem,
)

from eventsink.errors import EventSinkError
from eventsink.events import Approval, CompactionBoundary, ContextSet, Event, Message, SideEffect, ToolResult
from eventsink.events.values import Json
from eventsink.runtimes._channel import Channel, Target
from eventsink.runtimes.openai_agents import items
from eventsink.runtimes.openai_agents.compaction import BilledCompactionSession
from eventsink.runtimes.openai_agents.hooks import RecordingHooks
from eventsink.runtimes.openai_agents.ledger import model_name, requested_tier
from eventsink.runtimes.openai_agents.pause import Pause
from eventsink.runtimes.openai_agents.recorder import Recorder
from eventsink.runtimes.openai_agents.run import Settings
from eventsink.session.reader import SessionReader

Wrapper = RunContextWrapper[Any] | None


class EventSinkSession:
    """One conversation, for one run at a time. Call `run`, or pass `session=` this and `hooks=` its `hooks`.

    `model` names the model for pricing where the agent does not show it: one name, or one per agent name.
    `side_effects` says by tool name which tools are safe to repeat.
    """

    def __init__(
        self,
        session_id: str,
        store: Target = None,
        *,
        model: str | Mapping[str, str] | None = None,
        provider: str | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        session_settings: SessionSettings | None = None,
    ) -> None:
        self.session_id, self.session_settings = session_id, session_settings
        self._channel = Channel(session_id, store)
        self._settings = Settings(model, provider, side_effects or {})
        self._recorder = Recorder(self._channel, self._settings)
        self.hooks: RunHooks[Any] = RecordingHooks(self._recorder)

    @property
    def reader(self) -> SessionReader:
        return self._channel.reader

    def hooks_with(self, hooks: RunHooks[Any] | None) -> RunHooks[Any]:
        """The recording hooks, followed by the application's own."""
        return self.hooks if hooks is self.hooks else RecordingHooks(self._recorder, hooks)

    def with_compaction(self, **options: Any) -> OpenAIResponsesCompactionSession:
        """This session inside the SDK's compacting one, which takes `options`. Pass the result as `session=`."""
        return BilledCompactionSession(self, self._recorder, **options)

    async def run(self, agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        """`Runner.run`, also recording what no hook announces: a pause with its run state, and a failure."""
        async with self._recording(input, options):
            result = await Runner.run(agent, input, **options)
        await self._recorder.end(result)
        return result

    @asynccontextmanager
    async def run_streamed(self, agent: Agent[Any], input: Any, **options: Any) -> AsyncIterator[RunResultStreaming]:
        """`Runner.run_streamed`, recorded like `run`. Read the result's events inside the `async with` block."""
        async with self._recording(input, options):
            result = Runner.run_streamed(agent, input, **options)
            yield result
            async for _ in result.stream_events():
                pass
        await self._recorder.end(result)

    @asynccontextmanager
    async def _recording(self, input: Any, options: dict[str, Any]) -> AsyncIterator[None]:
        """Adds the session and hooks to `options`, and reads from them what hooks cannot see."""
        recorder, config = self._recorder, options.get("run_config") or {}
        config = RunConfig(**config) if isinstance(config, dict) else config
        recorder.settings = replace(
            self._settings,
            model=self._settings.model or (model_name(config.model) if config.model else None),
            tier=requested_tier(config.model_settings) if config.model_settings else None,
        )
        options.update(session=options.get("session", self), hooks=self.hooks_with(options.get("hooks")))
        recorder.will_see_result, recorder.run = True, None
        try:
            if isinstance(input, RunState):
                await recorder.expect(input)
            yield
        except BaseException as error:
            await recorder.fail(error)
            raise
        finally:
            recorder.will_see_result, recorder.settings = False, self._settings

    async def record_result(self, result: RunResult | RunResultStreaming, **state_options: Any) -> None:
        """After a run of your own, streamed or not: store its run state if it paused. See `RunState.to_string`."""
        await self._recorder.end(result, **state_options)

    async def load_state(self, agent: Agent[Any], **options: Any) -> RunState[Any, Agent[Any]]:
        """The paused run, with the decisions that are recorded so far. See `RunState.from_string` for `options`."""
        pause = await self._channel.read(Pause.read)
        if pause is None or pause.run_state is None:
            raise EventSinkError(
                f"Session {self.session_id!r} holds no paused run: it was resumed already or abandoned, or its state "
                "was not stored. Start runs with session.run, or call session.record_result after them."
            )
        state = await RunState.from_string(agent, pause.run_state, **options)
        for item in state.get_interruptions():
            if approval := pause.decisions.get(item.call_id or ""):
                _apply(approval, state, item)
        await self._recorder.expect(state)
        return state

    async def approve(
        self, state: RunState[Any, Any], item: ToolApprovalItem, *, by: str | None = None, reason: str | None = None
    ) -> None:
        await self._decide(state, item, "approved", by, reason)

    async def reject(
        self, state: RunState[Any, Any], item: ToolApprovalItem, *, by: str | None = None, reason: str | None = None
    ) -> None:
        """The model is told `reason`."""
        await self._decide(state, item, "rejected", by, reason)

    async def get_items(self, limit: int | None = None, *, wrapper: Wrapper = None) -> list[TResponseInputItem]:
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        if limit is not None and limit <= 0:
            return []
        in_run = wrapper is not None and wrapper.usage is self._recorder.running_total
        hidden = {early.uuid for early in self._recorder.transcript.unsaved} if in_run else set()
        if limit is None:
            history = await self._channel.read(lambda session: _history(session.context(), hidden)) or []
        else:
            shared = _history(await self._channel.recent_context(limit + len(hidden)), hidden)[-limit:]
            history = pickle.loads(pickle.dumps(shared))  # a deep copy, several times as fast as `deepcopy`
        return cast("list[TResponseInputItem]", history)

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: Wrapper = None) -> None:
        await self._recorder.save(_as_items(items), wrapper and wrapper.usage)

    async def pop_item(self, *, wrapper: Wrapper = None) -> TResponseInputItem | None:
        while context := await self._channel.read(lambda session: session.context(last=1)):
            parts = items.to_items(context[0], {})
            rest = [items.to_event(part, self._settings.side_effects) for part in parts[:-1]]
            await self._channel.emit(ContextSet(remove=[context[0].uuid], reason="pop"), *rest)
            if parts:
                return cast("TResponseInputItem", parts[-1])
        return None

    async def clear_session(self, *, wrapper: Wrapper = None) -> None:
        if await self._channel.read(lambda session: session.context(last=1)):
            pause = await self._channel.read(Pause.read)
            await self._channel.emit(ContextSet(ranges=[], reason="clear"), *(pause.clear() if pause else ()))

    async def _atomic_replace_items(self, replacement: list[TResponseInputItem]) -> bool:
        """The SDK's compacting session prefers this to clear and add, which a crash could split."""
        count = len(await self._channel.read(SessionReader.context) or ())
        events: list[Event] = [items.to_event(item, self._settings.side_effects) for item in _as_items(replacement)]
        events = [event.replace(synthetic=True) if isinstance(event, Message) else event for event in events]
        summary = events[0].uuid if events and events[0].native.get("type") == "compaction" else None
        boundary = CompactionBoundary(compacted_count=count, summary_uuid=summary)
        await self._channel.emit(*self._recorder.unannounced_usage(), boundary, *events)
        return True

    async def _decide(
        self,
        state: RunState[Any, Any],
        item: ToolApprovalItem,
        decision: Literal["approved", "rejected"],
        by: str | None,
        reason: str | None,
    ) -> None:
        pause, call_id = await self._channel.read(Pause.read), item.call_id or ""
        lane = pause.calls.get(call_id) if pause else None
        approval = Approval(tool_call_id=call_id, decision=decision, by=by, reason=reason, agent_id=lane, deferred=True)
        await self._channel.emit(approval)
        if run := self._recorder.run:
            run.pause.decisions[call_id] = approval
        _apply(approval, state, item)


def _apply(approval: Approval, state: RunState[Any, Any], item: ToolApprovalItem) -> None:
    if approval.decision == "approved":
        state.approve(item)
    else:
        state.reject(item, rejection_message=approval.reason)


def _as_items(given: Sequence[Any]) -> list[Json]:
    return [items.as_item(item) for item in given]


def _history(context: Sequence[Message | ToolResult], hidden: set[str]) -> list[Json]:
    call_types: dict[str, str] = {}
    history: list[Json] = []
    for event in context:
        if event.uuid not in hidden:
            parts = items.to_items(event, call_types)
            history += parts
            if not isinstance(event, ToolResult):
                call_types |= {part["call_id"]: part["type"] for part in parts if items.is_call(part)}
    return history
