"""This module implements the SDK's `Session` interface, and adds what else a recorded run needs."""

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
from eventsink.formats.common import openai_responses as items
from eventsink.recording.channel import Channel, Target
from eventsink.runtimes.openai_agents.compaction import BilledCompactionSession
from eventsink.runtimes.openai_agents.hooks import RecordingHooks
from eventsink.runtimes.openai_agents.pause import PausedRun
from eventsink.runtimes.openai_agents.recorder import AgentsRecorder
from eventsink.runtimes.openai_agents.run import RecordingSettings
from eventsink.runtimes.openai_agents.usage import model_name, requested_tier
from eventsink.session.reader import SessionReader

Wrapper = RunContextWrapper[Any] | None


class EventSinkSession:
    """This session stores one conversation of the OpenAI Agents SDK, for one run at a time.

    Call `run`, or pass this object as `session=` and its `hooks` as `hooks=` to your own `Runner` call.

    Args:
        session_id: The session to record in. It is created on the first write.
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, durability, redaction and failure
            policy apply.
        model: The model to price responses as, where the agent does not show it: one name, or one per agent name.
        provider: Who bills for the responses, where the model's name does not tell.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        session_settings: The SDK's settings for a session. Their `limit` is the default for `get_items`.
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
        self._settings = RecordingSettings(model, provider, side_effects or {})
        self._recorder = AgentsRecorder(self._channel, self._settings)
        self.hooks: RunHooks[Any] = RecordingHooks(self._recorder)

    @property
    def reader(self) -> SessionReader:
        """This reader gives access to everything that the session holds."""
        return self._channel.reader

    def hooks_with(self, hooks: RunHooks[Any] | None) -> RunHooks[Any]:
        """Return run hooks that record each step and then call your own `hooks`."""
        return self.hooks if hooks is self.hooks else RecordingHooks(self._recorder, hooks)

    def with_compaction(self, **options: Any) -> OpenAIResponsesCompactionSession:
        """Wrap this session in the SDK's compacting session, which takes `options`. Pass the result as `session=`."""
        return BilledCompactionSession(self, self._recorder, **options)

    async def run(self, agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        """Call `Runner.run` with `agent`, `input` and `options`, and record the run.

        This also records what no hook reports: a pause with its run state, and a failure.
        """
        async with self._recording(input, options):
            result = await Runner.run(agent, input, **options)
        await self._recorder.end(result)
        return result

    @asynccontextmanager
    async def run_streamed(self, agent: Agent[Any], input: Any, **options: Any) -> AsyncIterator[RunResultStreaming]:
        """Call `Runner.run_streamed` with `agent`, `input` and `options`, and record the run as `run` does.

        Use it with `async with`, and read the result's events inside the block.
        """
        async with self._recording(input, options):
            result = Runner.run_streamed(agent, input, **options)
            yield result
            async for _ in result.stream_events():
                pass
        await self._recorder.end(result)

    @asynccontextmanager
    async def _recording(self, input: Any, options: dict[str, Any]) -> AsyncIterator[None]:
        """Add the session and hooks to `options`, take the model and tier from them, and record a failure."""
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
                await recorder.prepare_resume(input)
            yield
        except BaseException as error:
            await recorder.fail(error)
            raise
        finally:
            recorder.will_see_result, recorder.settings = False, self._settings

    async def record_result(self, result: RunResult | RunResultStreaming, **state_options: Any) -> None:
        """Record how a run that you started yourself ended, including its run state if it paused.

        Args:
            result: The result of the run, streamed or not.
            state_options: Options for `RunState.to_string`.
        """
        await self._recorder.end(result, **state_options)

    async def load_state(self, agent: Agent[Any], **options: Any) -> RunState[Any, Agent[Any]]:
        """Return the state of the paused run, with the decisions that are recorded so far.

        Args:
            agent: The agent that the run started with.
            options: Options for `RunState.from_string`.

        Raises:
            EventSinkError: The session holds no paused run.
        """
        pause = await self._channel.read(PausedRun.read)
        if pause is None or pause.run_state is None:
            raise EventSinkError(
                f"Session {self.session_id!r} holds no paused run: it was resumed already or abandoned, or its state "
                "was not stored. Start runs with session.run, or call session.record_result after them."
            )
        state = await RunState.from_string(agent, pause.run_state, **options)
        for item in state.get_interruptions():
            if approval := pause.decisions.get(item.call_id or ""):
                _apply(approval, state, item)
        await self._recorder.prepare_resume(state)
        return state

    async def approve(
        self, state: RunState[Any, Any], item: ToolApprovalItem, *, by: str | None = None, reason: str | None = None
    ) -> None:
        """Approve a call that is waiting, and record the decision.

        Args:
            state: The paused run's state, which is updated.
            item: The call, from `state.get_interruptions()`.
            by: Who decided.
            reason: Why the call was approved.
        """
        await self._decide(state, item, "approved", by, reason)

    async def reject(
        self, state: RunState[Any, Any], item: ToolApprovalItem, *, by: str | None = None, reason: str | None = None
    ) -> None:
        """Reject a call that is waiting, and record the decision.

        Args:
            state: The paused run's state, which is updated.
            item: The call, from `state.get_interruptions()`.
            by: Who decided.
            reason: Why the call was rejected. The model is told this.
        """
        await self._decide(state, item, "rejected", by, reason)

    async def get_items(self, limit: int | None = None, *, wrapper: Wrapper = None) -> list[TResponseInputItem]:
        """Return the context as the SDK's items, oldest first, or only the last `limit` of them.

        The SDK passes its run context as `wrapper`, so that items which the run has not saved yet are left out.
        """
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        if limit is not None and limit <= 0:
            return []
        in_run = wrapper is not None and wrapper.usage is self._recorder.running_total
        hidden = {early.uuid for early in self._recorder.history.unsaved} if in_run else set()
        if limit is None:
            history = await self._channel.read(lambda session: _history(session.context(), hidden)) or []
        else:
            shared = _history(await self._channel.recent_context(limit + len(hidden)), hidden)[-limit:]
            history = pickle.loads(pickle.dumps(shared))  # a deep copy, several times as fast as `deepcopy`
        return cast("list[TResponseInputItem]", history)

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: Wrapper = None) -> None:
        """Add `items` to the context. Those that the hooks have already recorded are not stored again.

        The SDK passes its run context as `wrapper`, which says which run is saving them.
        """
        await self._recorder.save(_as_items(items), wrapper and wrapper.usage)

    async def pop_item(self, *, wrapper: Wrapper = None) -> TResponseInputItem | None:
        """Remove the last item from the context and return it, or None if the context is empty.

        The history keeps the item. `wrapper` is not used.
        """
        while context := await self._channel.read(lambda session: session.context(last=1)):
            parts = items.to_items(context[0], {})
            rest = [items.to_event(part, self._settings.side_effects) for part in parts[:-1]]
            await self._channel.emit(ContextSet(remove=[context[0].uuid], reason="pop"), *rest)
            if parts:
                return cast("TResponseInputItem", parts[-1])
        return None

    async def clear_session(self, *, wrapper: Wrapper = None) -> None:
        """Empty the context, and abandon any paused run. The history stays. `wrapper` is not used."""
        if await self._channel.read(lambda session: session.context(last=1)):
            pause = await self._channel.read(PausedRun.read)
            await self._channel.emit(ContextSet(ranges=[], reason="clear"), *(pause.clear() if pause else ()))

    async def _atomic_replace_items(self, replacement: list[TResponseInputItem]) -> bool:
        """Replace the context with the result of a compaction, in one batch.

        The SDK's compacting session prefers this method to a clear and an add, which a crash could split.
        """
        count = len(await self._channel.read(SessionReader.context) or ())
        events: list[Event] = [items.to_event(item, self._settings.side_effects) for item in _as_items(replacement)]
        events = [event.replace(synthetic=True) if isinstance(event, Message) else event for event in events]
        summary = events[0].uuid if events and events[0].native.get("type") == "compaction" else None
        boundary = CompactionBoundary(compacted_count=count, summary_uuid=summary)
        await self._channel.emit(*self._recorder.unrecorded_usage(), boundary, *events)
        return True

    async def _decide(
        self,
        state: RunState[Any, Any],
        item: ToolApprovalItem,
        decision: Literal["approved", "rejected"],
        by: str | None,
        reason: str | None,
    ) -> None:
        pause, call_id = await self._channel.read(PausedRun.read), item.call_id or ""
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
