"""This module implements the SDK's `Session` interface, and adds what else a recorded run needs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, cast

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
from eventsink.events import Approval, SideEffect
from eventsink.formats.common.openai_responses import as_item
from eventsink.recording.channel import Target
from eventsink.recording.recorder import RunRecorder
from eventsink.runtimes.openai_agents.compaction import AgentsCompaction, BilledCompactionSession
from eventsink.runtimes.openai_agents.context import copies, without_lone_outputs
from eventsink.runtimes.openai_agents.history import is_only_prompts
from eventsink.runtimes.openai_agents.hooks import RecordingHooks
from eventsink.runtimes.openai_agents.model import RecordingModel
from eventsink.runtimes.openai_agents.paused_run import PROGRAM, Decision, PausedRun
from eventsink.runtimes.openai_agents.pauses import refuse_masked
from eventsink.runtimes.openai_agents.requests import RecordingSettings
from eventsink.runtimes.openai_agents.run import AgentsRun
from eventsink.runtimes.openai_agents.runs import AgentsRuns
from eventsink.session.history import without_surrogates
from eventsink.session.reader import SessionReader
from eventsink.session.recent import WHOLE

Wrapper = RunContextWrapper[Any] | None


class EventSinkSession:
    """This session stores one conversation of the OpenAI Agents SDK, for one run at a time.

    Call `run` or `run_streamed`. You can also pass this object as `session=` and its `hooks` as `hooks=` to your own
    `Runner` call, but hooks do not see a failure, a broken stream or the provider's own response.

    Args:
        session_id: The session to record in. It is created on the first write.
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, budgets, durability, redaction and
            failure policy apply.
        model: The model to price responses as, where the agent does not show it: one name, or one per agent name.
        provider: Who bills for the responses, where the model's name does not tell.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        session_settings: The SDK's settings for a session. Their `limit` is the default for `get_items`.
        tags: Tags for each response and for the session. Those of `tagged` override them.
        repeat_approved: Resume a pause even if another run has resumed it, which runs its approved tools again.
        turns: The default for `get_items`, and so how many whole turns of the history a run is sent.
        clean_surrogates: The default for `get_items`.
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
        tags: Mapping[str, str] | None = None,
        repeat_approved: bool = False,
        turns: int | None = None,
        clean_surrogates: bool = False,
    ) -> None:
        self.session_id, self.session_settings = session_id, session_settings
        self._turns, self._clean_surrogates = turns, clean_surrogates
        self._recorder = RunRecorder(session_id, store, program=PROGRAM, tags=tags, side_effects=side_effects)
        self._channel = self._recorder.internals.channel
        self._runs = AgentsRuns(self._recorder, RecordingSettings(model, provider, repeat_approved))
        self._context, self._compaction = self._runs.context, AgentsCompaction(self._runs)
        self.hooks: RunHooks[Any] = RecordingHooks(self._runs, None)

    @property
    def reader(self) -> SessionReader:
        """This reader gives access to everything that the session holds."""
        return self._channel.reader

    def hooks_with(self, hooks: RunHooks[Any] | None) -> RunHooks[Any]:
        """Return run hooks that record each step and then call your own `hooks`."""
        return self.hooks if hooks is self.hooks else RecordingHooks(self._runs, hooks)

    def with_compaction(self, **options: Any) -> OpenAIResponsesCompactionSession:
        """Wrap this session in the SDK's compacting session, which takes `options`. Pass the result as `session=`."""
        return BilledCompactionSession(self, self._compaction, **options)

    async def run(self, agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        """Call `Runner.run` with `agent`, `input` and `options`, and record the run.

        This also records what no hook reports: each attempt at a request with the provider's own usage, a pause with
        its run state, and a failure.
        """
        async with self._recording(input, options) as run:
            result = await Runner.run(agent, input, **options)
            await run.end(result)
        return result

    @asynccontextmanager
    async def run_streamed(self, agent: Agent[Any], input: Any, **options: Any) -> AsyncIterator[RunResultStreaming]:
        """Call `Runner.run_streamed` with `agent`, `input` and `options`, and record the run as `run` does.

        Use it with `async with`, and read the result's events inside the block. If the block raises, the run is
        cancelled.
        """
        async with self._recording(input, options) as run:
            result = Runner.run_streamed(agent, input, **options)
            try:
                yield result
                async for _ in result.stream_events():
                    pass
            finally:
                if (task := result.run_loop_task) and not task.done():
                    result.cancel()
                    await asyncio.wait([task])
                run.calls.were_cancelled = not task or task.cancelled() or not task.exception()
            await run.end(result)

    @asynccontextmanager
    async def _recording(self, input: Any, options: dict[str, Any]) -> AsyncIterator[AgentsRun]:
        """Start a run, add the session, the hooks and the recording model to `options`, and record a failure."""
        given, hooks = options.get("run_config") or {}, options.get("hooks")
        config = RunConfig(**given) if isinstance(given, dict) else given
        is_resumed = isinstance(input, RunState)
        async with AsyncExitStack() as stack:
            if isinstance(given, dict) and "model_provider" not in given:  # the SDK closes only one that it has made
                stack.push_async_callback(config.model_provider.aclose)
            run = await self._runs.start(_usage_of(input), sees_result=True, is_fresh=not is_resumed)
            stack.callback(setattr, run, "is_over", True)
            if is_resumed:
                await run.pauses.resume(input)
            model = RecordingModel(run, config)
            hooks = RecordingHooks(self._runs, hooks.then if isinstance(hooks, RecordingHooks) else hooks, model)
            options.update(session=options.get("session", self), hooks=hooks, run_config=model.config)
            try:
                yield run
            except BaseException as error:
                await run.fail(error)
                raise

    async def record_result(self, result: RunResult | RunResultStreaming, **state_options: Any) -> None:
        """Record how a run that you started yourself ended, including its run state if it paused.

        Args:
            result: The result of the run, streamed or not.
            state_options: Options for `RunState.to_string`.
        """
        run = await self._runs.run_for(result.context_wrapper.usage)
        await run.end(result, **state_options)

    async def load_state(self, agent: Agent[Any], **options: Any) -> RunState[Any, Agent[Any]]:
        """Return the state of the paused run, with the decisions that are recorded so far.

        Args:
            agent: The agent that the run started with.
            options: Options for `RunState.from_string`.

        Raises:
            EventSinkError: The session holds no paused run.
            MaskedArgumentsError: Redaction has changed the arguments of a call that waits.
        """
        pause = await self._read_pause()
        if pause is None or pause.run_state is None:
            raise EventSinkError(
                f"Session {self.session_id!r} holds no paused run: it was resumed already or abandoned, or its state "
                "was not stored. Start runs with session.run, or call session.record_result after them."
            )
        state = await RunState.from_string(agent, pause.run_state, **options)
        run = await self._runs.start(_usage_of(state))  # a resumed subagent's hooks fire before any of the main run's
        await run.step(partial(refuse_masked, state=state))
        for item in state.get_interruptions():
            if approval := pause.decisions.get(item.call_id or ""):
                _apply(approval, state, item)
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

    async def get_items(
        self,
        limit: int | None = None,
        *,
        wrapper: Wrapper = None,
        turns: int | None = None,
        clean_surrogates: bool | None = None,
    ) -> list[TResponseInputItem]:
        """Return the context as the SDK's items, oldest first.

        Args:
            limit: Return exactly this many items, from the end. Without it, an output that has no call is left out.
            wrapper: The SDK passes its run context, so that items which the run has not saved yet are left out.
            turns: Return only this many whole turns, from the end.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
        """
        count = limit if limit is not None or not self.session_settings else self.session_settings.limit
        if count is not None and count <= 0:
            return []
        run = await self._runs.run_for(wrapper.usage, may_be_new=True) if wrapper else None
        hidden = {early.uuid for early in run.history.unsaved} if run else set()
        if (turns := self._turns if turns is None else turns) is None:
            stored = await self._context.last(count or WHOLE, hidden)
        else:
            stored = (await self._context.last_turns(turns, hidden))[-(count or WHOLE) :]
        items = [item for _, item in (stored if limit else without_lone_outputs(stored))]
        is_cleaned = self._clean_surrogates if clean_surrogates is None else clean_surrogates
        return cast("list[TResponseInputItem]", without_surrogates(items) if is_cleaned else copies(items))

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: Wrapper = None) -> None:
        """Add `items` to the context. Those that the hooks have already recorded are not stored again.

        The SDK passes its run context as `wrapper`, which says which run is saving them.
        """
        saved, run = list(map(as_item, items)), self._runs.current
        if wrapper:
            run = await self._runs.run_for(wrapper.usage)
        elif run and not run.sees_result and is_only_prompts(saved):  # a wrapping session hides which run this is
            run = None
        if run and run.context is self._context:
            await run.save(saved)
        elif saved:
            await self._runs.append(saved)

    async def pop_item(self, *, wrapper: Wrapper = None) -> TResponseInputItem | None:
        """Remove the last item from the context and return it, or None if the context is empty.

        The history keeps the item. `wrapper` is not used.
        """
        item = await self._recorder.next_run().step_async(self._context.pop, strict=True)
        return cast("TResponseInputItem | None", item)

    async def clear_session(self, *, wrapper: Wrapper = None) -> None:
        """Empty the context, and abandon any paused run. The history stays. `wrapper` is not used."""
        await self._recorder.next_run().step_async(self._context.clear, strict=True)

    # The SDK's compacting session prefers the next three methods to a read, a clear and an add.

    async def _read_compaction_items(self, limit: int | None) -> tuple[list[Any], bool]:
        return await self._compaction.read(limit)

    async def _get_compaction_snapshot(self, limit: int, **_: Any) -> Any:
        return await self._compaction.snapshot(limit)

    async def _atomic_replace_items(self, replacement: list[TResponseInputItem]) -> bool:
        await self._compaction.replace(replacement)
        return True  # even if it was dropped, or the SDK would clear the session after all

    async def _read_pause(self) -> PausedRun | None:
        return await self._channel.read(lambda session: PausedRun.read(session, self._runs.settings.repeat_approved))

    async def _decide(
        self, state: RunState[Any, Any], item: ToolApprovalItem, decision: Decision, by: str | None, reason: str | None
    ) -> None:
        pause, call_id = await self._read_pause(), item.call_id or ""
        lane = pause.calls.get(call_id) if pause else None
        approval = Approval(tool_call_id=call_id, decision=decision, by=by, reason=reason, agent_id=lane, deferred=True)
        run = self._runs.current  # after `load_state`, its recorder knows whether the session has been deleted since
        await (run.recorder if run else self._recorder.next_run()).step_async(lambda step: step.add(approval))
        _apply(approval, state, item)


def _usage_of(input: Any) -> Any:
    """Return the usage object of a run state, or None for other input. The SDK has no public way to reach it."""
    return getattr(getattr(input, "_context", None), "usage", None)


def _apply(approval: Approval, state: RunState[Any, Any], item: ToolApprovalItem) -> None:
    if approval.decision == "approved":
        state.approve(item)
    else:
        state.reject(item, rejection_message=approval.reason)
