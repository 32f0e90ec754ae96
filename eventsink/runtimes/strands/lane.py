"""An `AgentLane` keeps one agent's messages, state and pause equal to those of a lane of its session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from strands import Agent

from eventsink.errors import SessionNotFoundError
from eventsink.events import Approval, Interrupt, StateSaved
from eventsink.events.values import Json
from eventsink.recording.items import common_length
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.strands.messages import PROGRAM, MessageSplitter, answered_call, calls_of, join, split
from eventsink.runtimes.strands.unseen import InvocationTotals

if TYPE_CHECKING:
    from eventsink.rerun.matching import Rerun

T = TypeVar("T")

_STATE: list[Any] = ["state", "conversation_manager_state", "model_state"]


class AgentLane:
    """An agent lane lasts as long as its agent, or for one invocation of a subagent.

    Attributes:
        inherited: How many of a subagent's items came before this lane.
        counted_calls: The ids of calls that are on record in another form than Strands' list has them.
        sent_list: The splitter for the messages that the agent's requests are sent.
    """

    def __init__(
        self, agent: Agent, run: RunRecorder, lane_id: str | None = None, *, repeat: bool, rerun: Rerun | None = None
    ) -> None:
        self.agent, self.run, self.id, self.repeat, self.rerun = agent, run, lane_id, repeat, rerun
        self.initial = agent.take_snapshot(preset="session")
        self.inherited, self.counted_calls = len(split(agent.messages)) if lane_id else 0, set[str]()
        self.pause: Interrupt | None = None
        self.totals = InvocationTotals(None)
        self.is_running = self._expects_prompt = self._must_claim = False
        self._own_list, self.sent_list = MessageSplitter(), MessageSplitter()
        self._stored_items: list[Json] = []
        self._stored_state: Json | None = None

    def restore(self) -> None:
        """Give the agent what the session holds. If that is nothing, it gets what it was built with."""
        snapshot, self._stored_state = self.agent.take_snapshot(include=["state"]), None
        self._stored_items, items, self.pause = self.run.messages(mend=False), self.run.messages(), None
        with suppress(SessionNotFoundError):
            self.pause, saved = self.run.reader.pending_interrupt(), self.run.reader.saved_state("agent", PROGRAM)
            self._stored_state = saved.value if saved else None
        snapshot.data = self.initial.data | (self._stored_state or {})
        if self.pause and self.pause.native_format == PROGRAM:
            snapshot.data["interrupt_state"] = self.pause.native
            while self.pause.pending_tool_calls and items and answered_call(items[-1]):
                items.pop()  # Strands keeps these results in its pause until the whole batch is done
        self.agent.load_snapshot(snapshot)
        self.agent.messages = join(items) or self.agent.messages

    async def begin(self, invocation_context: Any) -> None:
        """Begin an invocation, from the stored session if anyone else has changed or deleted that."""
        is_resumed = self._interrupt_state()["activated"]
        if self.id is None:
            log_id, self.run = self.run.internals.log_id, self.run.next_run()
            if is_resumed:
                self.run.internals.log_id = log_id  # the pause must not outlive its log
            elif await self.run.step_async(self._is_stale):
                await asyncio.to_thread(self.restore)
        elif is_resumed:
            self.pause = await asyncio.to_thread(self.run.reader.pending_interrupt, self.id)
        self.is_running, self._expects_prompt, self._must_claim = True, not is_resumed, bool(self.pause)
        self._claiming = asyncio.Lock()
        await self._mark_unseen_models()  # work in the background may have outlasted the last invocation
        self.totals = InvocationTotals(invocation_context)

    async def end(self, error: BaseException | None) -> None:
        """End an invocation. One that failed before it could claim its pause leaves the pause to others."""
        state = self._interrupt_state()
        self.is_running = False
        await self._mark_unseen_models()
        if not (error and self._must_claim):
            self.pause = await self.step(lambda step: self._finish(step, error, state)) or (
                self.pause if error else None
            )
        self._must_claim = False
        if error and state["activated"] and self.id is None:
            await asyncio.to_thread(self.restore)

    async def step(self, work: Callable[[Step], T]) -> T:
        """Store a step. The first one of a resumed run claims the pause, so a refused step leaves that open."""

        def claim_and_work(step: Step) -> tuple[T, list[Json]]:
            if self._must_claim and self.pause:
                step.claim(self.pause, repeat=self.repeat)
            return work(step), list(step.internals.conversation.items)

        async with self._claiming if self._must_claim else nullcontext():
            try:
                result, self._stored_items = await self.run.step_async(claim_and_work)
            except BaseException:
                self._stored_state = None
                raise
            self._must_claim = False
        return result

    def save_between_runs(self) -> None:
        """Store what has changed. During an invocation, its next step does that without blocking the event loop."""
        if not self.is_running:
            with self.run.step() as step:
                items = self.save(step)
            self._stored_items = items

    def save(self, step: Step) -> list[Json]:
        """Store what has changed in the agent's messages and state, and return its items."""
        items, stored = self._own_list.split(self.agent.messages), step.internals.conversation
        open_calls = [(stored.caller_of(call.id), call.id) for call in calls_of(items[-1])] if items else []
        items += [stored.results[key].item for key in open_calls if key in stored.results]
        for item in islice((each for each in reversed(items) if each["role"] == "assistant"), 1):
            callers = {call.id: stored.callers[call.id].item for call in calls_of(item) if call.id in stored.callers}
            if any(old != item and old.get("tracking_id") == item.get("tracking_id") for old in callers.values()):
                self.counted_calls.update(callers)  # a hook has edited the arguments in place
        changed = range(common_length(items, stored.items), len(items))
        step.set_messages(items, fields_at={at: self._fields(at, items[at]) for at in changed})
        self._expects_prompt = False
        if self.id is None and (state := self.agent.take_snapshot(include=_STATE).data) != self._stored_state:
            step.add(StateSaved(namespace=PROGRAM, key="agent", value=state, internal=True, rewinds=True))
            self._stored_state = state
        return items

    def decide(self, step: Step, call_id: str, decision: Any, reason: str | None = None) -> None:
        """Record what came of the answers to a call's interrupts, if it has waited. Any value can be an answer."""
        if self.pause and any(call.id == call_id for call in self.pause.pending_tool_calls):
            interrupts = self._interrupt_state()["interrupts"].values()
            answers = [each for each in interrupts if each["response"] is not None and concerns(each["id"], call_id)]
            fields: Json = step.internals.lane | {"native": answers, "native_format": PROGRAM}
            step.add(*[Approval(tool_call_id=call_id, decision=decision, reason=reason, **fields)] if answers else [])

    async def _mark_unseen_models(self) -> None:
        """Mark the cost if Strands has counted more than is on record, as for a model that a plugin holds."""

        def mark(step: Step) -> None:
            for model in models:
                step.mark_unrecorded("a model that was not wrapped with recorded()", model=model)

        if models := self.totals.take_unseen_models():
            await self.run.step_async(mark)

    def _fields(self, at: int, item: Json) -> Json:
        ids = [answered_call(item), *(call.id for call in calls_of(item))] if self.counted_calls else []
        if at < self.inherited or not self.counted_calls.isdisjoint(ids):
            return {"inherited": True}
        is_strands_own = not self._expects_prompt and item["role"] == "user" and not answered_call(item)
        return {"synthetic": True} if is_strands_own else {}  # such as a summary

    def _finish(self, step: Step, error: BaseException | None, state: Json) -> Interrupt | None:
        self.save(step)
        if error or not state["activated"]:
            step.finish(error)
            return None
        batch = state.get("pending_tool_execution") or {}
        done = {result["toolUseId"] for result in batch.get("completed_tool_results", ())}
        waiting = [call for call in calls_of(batch["assistant_message"]) if call.id not in done] if batch else []
        step.pause(waiting, native=state, native_format=PROGRAM)
        return step.events[-1]  # type: ignore[return-value]

    def _is_stale(self, step: Step) -> bool:
        return step.internals.engine is not None and step.internals.conversation.items != self._stored_items

    def _interrupt_state(self) -> Json:
        state: Json = self.agent.take_snapshot(include=["interrupt_state"]).data["interrupt_state"]
        return state


def concerns(interrupt_id: str, call_id: str) -> bool:
    """Return whether an interrupt was raised for this call, or for its whole batch."""
    is_named = f":{call_id}:" in interrupt_id or f":{quote(call_id, safe='')}:" in interrupt_id
    return is_named or interrupt_id.startswith("v1:before_tools:")
