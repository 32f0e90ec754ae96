"""`RunRecorder` stores the steps of one run."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, Self, TypeVar

from eventsink.delivery import HeldSession, StepEvents
from eventsink.errors import BudgetExceededError, EventSinkError, InvalidArgumentError, SessionNotFoundError
from eventsink.events import Event, SideEffect
from eventsink.events.codec import from_record, to_draft
from eventsink.projections.meta import is_prompt
from eventsink.projections.state import SessionState
from eventsink.recording.channel import Channel, Target
from eventsink.recording.conversation import Conversation
from eventsink.recording.items import Codec, ItemList
from eventsink.recording.requests import RunningRequest
from eventsink.recording.run import RunState
from eventsink.recording.step import Step, StepInternals
from eventsink.recording.tags import checked_tags, tagged
from eventsink.recording.tools import RunningTool
from eventsink.session.context import context_backward
from eventsink.session.deletion import spend_only
from eventsink.session.history import last_turns, sendable, without_surrogates, without_synthetic_calls
from eventsink.session.lost_requests import settling_events
from eventsink.session.orphans import unanswered_calls
from eventsink.session.reader import SessionReader
from eventsink.session.state import load_state
from eventsink.storage.reader import warn_of_lost_tail
from eventsink.threads import in_thread

T = TypeVar("T")


class RunRecorder:
    """A run recorder stores one run of an agent: its messages, requests, tools, pauses and end.

    An adapter opens a step in each of its runtime's hooks, and says there what has happened. The recorder does the
    rest: locking, tags, budgets, lost requests and deletions. Threads and tasks may share it.

    Args:
        session_id: The session to record in. It is created on the first write.
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, budgets, durability, redaction and
            failure policy apply.
        program: The name of the runtime, which becomes the session's `meta.program`.
        codec: How to convert the runtime's messages. Without one, a step takes only finished events.
        tags: Tags for each response and for the session. Those of `tagged` override them.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        agent_id: The subagent lane to record in, or None for the main lane.
        agent: The agent's name, which is put on each event.
    """

    def __init__(
        self,
        session_id: str,
        store: Target = None,
        *,
        program: str | None = None,
        codec: Codec | None = None,
        tags: Mapping[str, str] | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        agent_id: str | None = None,
        agent: str | None = None,
    ) -> None:
        self.internals = RunState(Channel(session_id, store), program, checked_tags(tags), side_effects or {})
        self._channel, self._codec = self.internals.channel, codec
        self._open_lane(agent_id, agent)

    @property
    def session_id(self) -> str:
        """This is the id of the session that is being recorded."""
        return self._channel.session_id

    @property
    def reader(self) -> SessionReader:
        """This reader gives access to everything that the session holds."""
        return self._channel.reader

    def subagent(self, agent_id: str, agent: str | None = None) -> Self:
        """Return a recorder for the lane `agent_id` of the same run, whose agent has the name `agent`."""
        recorder = copy(self)
        recorder._open_lane(agent_id, agent)  # noqa: SLF001 - this class's own
        return recorder

    def next_run(self, agent: str | None = None) -> Self:
        """Return a recorder for a later run in the same lane, by `agent` if given. The context stays in memory."""
        recorder, run = copy(self), self.internals
        recorder.internals = RunState(run.channel, run.program, run.own_tags, run.side_effects)
        recorder._lane = self._lane | {"agent": agent or self._lane["agent"]}  # noqa: SLF001 - this class's own
        return recorder

    def messages(self, *, turns: int | None = None, clean_surrogates: bool = False, mend: bool = True) -> list[Any]:
        """Return the context as the codec's items, fit to send to a model.

        A call that has no result and awaits no approval is answered as interrupted, and a result without a call is left
        out.

        Args:
            turns: Return only this many whole turns, from the end.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
            mend: Pass False to leave calls and results as they are stored.
        """
        if self._codec is None:
            raise InvalidArgumentError("This needs a codec. Give the RunRecorder one, or use reader.context().")

        self._channel.flush_backlog()
        context: list[Event] = []
        waiting: list[str] = []
        with suppress(SessionNotFoundError), self._channel.stored.read(warn_of_lost_tail) as log:
            state = load_state(log)
            self.internals.log_id = self.internals.log_id or state.meta.log_id
            records = context_backward(log, state, self._lane["agent_id"])
            context += map(from_record, [*records][::-1] if turns is None else last_turns(records, is_prompt, turns))
            if mend and state.awaiting_approval:
                open_ids = (call.tool_call_id for call in unanswered_calls(log, state))
                waiting += (call_id for call_id in open_ids if call_id in state.awaiting_approval)
        items = list(map(self._codec.to_item, sendable(context, waiting) if mend else without_synthetic_calls(context)))
        return without_surrogates(items) if clean_surrogates else items

    @contextmanager
    def step(self, *, strict: bool = False) -> Iterator[Step]:
        """Lock the session and yield a `Step`. Its events are stored as one batch, unless the block raises.

        With `strict`, a failed write raises whatever the sink's policy is.

        Raises:
            SessionDeletedError: The session was deleted during the run. A lenient sink only reports that.
        """
        unsent: list[StepEvents] = []
        with self._mutex:
            try:
                with self._step(strict, unsent) as step:
                    yield step
            finally:
                for each in unsent:
                    self._channel.emit_now(each)
                self.internals.release_marks()
        step.internals.start_timers()

    async def step_async(self, work: Callable[[Step], T], *, strict: bool = False) -> T:
        """Call `work` with a `Step` on a worker thread, as `step` would with `strict`, and return its result.

        Steps keep their order. A step is stored even if the calling task is cancelled meanwhile.
        """
        unsent: list[StepEvents] = []
        stored_steps: list[StepInternals] = []

        def work_in_step() -> T:
            with self._mutex, self._step(strict, unsent) as step:
                result = work(step)
            stored_steps.append(step.internals)
            return result

        async def store() -> T:
            async with self._channel.order_lock():
                try:
                    return await self._channel.without_blocking(work_in_step)
                finally:
                    for each in unsent:
                        await self._channel.emit(each)
                    self.internals.release_marks()

        stored = asyncio.ensure_future(store())
        try:
            result = await asyncio.shield(stored)
        except asyncio.CancelledError:
            stored.add_done_callback(lambda _: self._abandon(*stored_steps) if stored_steps else None)
            raise
        stored_steps[0].start_timers()
        return result

    def release_tool(self, tool: RunningTool) -> None:
        """Say that `tool` has stopped without a result, as one does that pauses, so that its call may be run again."""
        if self._conversation:
            self._conversation.running.discard((tool.message_uuid, tool.call.id))

    def _open_lane(self, agent_id: str | None, agent: str | None) -> None:
        self._lane, self._mutex = {"agent_id": agent_id, "agent": agent}, threading.RLock()
        codec, side_effects = self._codec, self.internals.side_effects
        self._conversation = Conversation(self._channel, agent_id, codec, side_effects) if codec else None

    @contextmanager
    def _step(self, strict: bool, unsent: list[StepEvents]) -> Iterator[Step]:
        """Yield a step and store it. What must still be emitted once the session is unlocked goes into `unsent`."""
        with self._channel.hold(strict=strict) as held:
            engine = held and held.engine
            step = Step(StepInternals(self.internals, engine, self._lane, self._conversation, self._save_progress))
            if engine:
                self.internals.has_read = True
            if self._conversation:
                self._conversation.catch_up(engine)
            try:
                try:
                    yield step
                except BudgetExceededError:  # the prompt is kept, so that the run can be resumed
                    self._store(step, held, strict, unsent)
                    raise
                self._store(step, held, strict, unsent)
            except BaseException:
                self._let_go(step.internals.started)
                self._free_tools(step.internals)
                raise

    def _store(self, step: Step, held: HeldSession | None, strict: bool, unsent: list[StepEvents]) -> None:
        run, internals = self.internals, step.internals
        meta, events = held.engine.state.meta if held else None, run.stamped(step.events)
        # A deletion takes away the pause and any earlier claim of it, so a run that answers its calls must not go on.
        must_stop = strict or self._channel.delivery.strict or internals.is_claim or bool(internals.claimed)
        if is_deleted := run.is_deleted(meta):
            events = self._spend_in(events, held, will_send=not must_stop)
        elif events:
            start = int(events[0].type == "session_started")  # a header must stay first
            events[start:start] = [*run.label(meta), *self._lost_requests(held)]
        is_claim = internals.is_claim and not is_deleted
        try:
            is_stored = held is not None and self._channel.write(held, events, strict=strict or is_claim, sync=is_claim)
        except BaseException:
            run.labelled_with = None
            raise
        if events and (self._channel.has_other_listeners or not is_stored):
            unsent.append(StepEvents(events, is_stored, "" if is_deleted else run.log_id))
        run.claimed |= internals.claimed
        run.requests |= {request.uuid: request for request in internals.started}
        self._let_go(internals.ended)
        if is_deleted:
            return self._report_deletion(internals, must_stop)
        state = internals.state if is_stored else None
        run.log_id = state.meta.log_id if state else run.log_id
        if self._conversation:
            self._conversation.note_written(state)
            if held and held.after_write is not None:
                held.after_write.add(self._conversation.note_written)
        return None

    def _spend_in(self, events: Sequence[Event], held: HeldSession | None, *, will_send: bool) -> list[Event]:
        """Return what a deleted run may store of its events, which is nothing unless the usage was kept."""
        stored = self._channel.stored
        if not (held.engine.state.meta.text_deleted if held else stored.exists()):
            return []
        return [from_record(each.fields) for each in spend_only(map(to_draft, events), stored, will_send=will_send)]

    def _lost_requests(self, held: HeldSession | None) -> Sequence[Event]:
        """Return, for a run's first batch, the endings of the requests that dead processes have left open."""
        if not held or self.internals.has_begun:
            return ()
        self.internals.has_begun = True
        return settling_events(held.engine.log, held.engine.state)

    def _report_deletion(self, step: StepInternals, must_stop: bool) -> None:
        run = self.internals
        if must_stop and not step.reports_failure:
            raise run.deletion_error()
        if not (run.was_told_of_deletion or must_stop):
            run.was_told_of_deletion = True
            self._channel.delivery.report(self.session_id, run.deletion_error())

    def _let_go(self, requests: Sequence[RunningRequest]) -> None:
        for request in requests:
            request.is_open = False
            self.internals.requests.pop(request.uuid, None)
            self.internals.ended_marks += request.internals.take_mark()

    def _save_progress(self, request: RunningRequest) -> None:
        # A secret that is split between two records would escape redaction, so then only counts are saved.
        with suppress(EventSinkError), tagged(request.internals.event.tags), self.step() as step:
            if request.is_open:
                step.add(*request.internals.progress_events(with_text=not self._channel.redactions))

    def _free_tools(self, step: StepInternals) -> None:
        """Let the calls of tools that will not run after all be answered by another attempt."""
        if self._conversation:
            self._conversation.running.difference_update(step.tools)

    def _abandon(self, step: StepInternals) -> None:
        """Undo what a stored step began, since the task that was to go on with it has been cancelled."""
        self._free_tools(step)
        if step.started:
            in_thread(self._withdraw, step.started)

    def _withdraw(self, requests: Sequence[RunningRequest]) -> None:
        with suppress(EventSinkError), self.step() as step:
            for request in requests:
                step.fail_request(request, "cancelled before it was sent", status="refused")


def start_lane_from(recorder: RunRecorder, context: ItemList, state: SessionState) -> None:
    """Give a new `recorder` its lane's `context` as it was at `state`. Unlike `next_run`, this shares no list."""
    if conversation := recorder._conversation:  # noqa: SLF001 - this module's own, and no part of the public class
        conversation.start_from(context, state)
