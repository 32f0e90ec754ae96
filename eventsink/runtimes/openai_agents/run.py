"""This module records one run, its subagents included, from what its model, its hooks and its session each report."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

from agents import Agent, AgentsException, ModelResponse, RunResult, RunResultStreaming, Tool, ToolApprovalItem
from agents.tool_context import ToolContext

from eventsink.errors import SessionDeletedError
from eventsink.events import Custom, Event, Message, ToolCall
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import as_item, is_call, to_event, tool_call
from eventsink.recording.audit import ToolTimer
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.openai_agents.calls import AgentCall, AgentCalls, named_call, output_item
from eventsink.runtimes.openai_agents.context import AgentsContext
from eventsink.runtimes.openai_agents.history import HistorySync, is_only_prompts
from eventsink.runtimes.openai_agents.patches import was_estimated, watch_for_estimate
from eventsink.runtimes.openai_agents.pauses import AgentsPauses
from eventsink.runtimes.openai_agents.requests import AgentsRequest, RecordingSettings, model_name, subagent_of
from eventsink.runtimes.openai_agents.unseen import UnseenSpend
from eventsink.session.history import ContextEvent

T = TypeVar("T")

CALLER_RAISED = "caller_raised"  # the custom event for an error of the code that read a run's stream

# A run shares one usage object with its subagents, so that object's identity says which run a hook belongs to.
_runs: dict[int, AgentsRun] = {}


def find_run(running_total: object) -> AgentsRun | None:
    return _runs.get(id(running_total))


def note_tool_error(context: ToolContext[Any], error: Exception) -> None:
    """Keep the exception that the SDK has turned into a tool's result, for the audit."""
    if run := find_run(context.usage):
        calls = [each for each in run.calls.open if each.call.id == context.tool_call_id and not each.audit]
        for call in [each for each in calls if not each.error][:1]:
            call.error = error


def _forget(key: int) -> None:
    """Drop a run that the SDK has let go of. A request that it left open, unseen by any hook, then counts as lost."""
    if run := _runs.pop(key, None):
        run.spend.awaited.clear()
        run.recorder.internals.requests.clear()


class AgentsRun:
    """An agents run follows one call of `Runner.run`.

    Attributes:
        sees_result: Whether the session started it, and so will learn how it ends.
        has_answer: Whether the main agent has given its final output.
        is_over: Whether its end or its pause is on record.
    """

    def __init__(
        self, recorder: RunRecorder, context: AgentsContext, settings: RecordingSettings, sees_result: bool
    ) -> None:
        self.recorder, self.context, self.settings, self.sees_result = recorder, context, settings, sees_result
        self._side_effects = recorder.internals.side_effects
        self.history, self.calls, self.spend = HistorySync(), AgentCalls(self._side_effects), UnseenSpend(settings)
        self.has_answer = self.is_over = False
        self.pauses = AgentsPauses(recorder, self.calls, self.history, self.spend, settings.repeat_approved)
        self._latest: Json = {}  # the main lane's model and system prompt
        self._replies: tuple[list[ContextEvent], Sequence[Any]] = [], ()  # its last response, and the tools on offer

    def bind(self, running_total: Any) -> None:
        """Say which usage object the SDK has given this run."""
        self.spend.watch(running_total)
        if id(running_total) not in _runs:
            weakref.finalize(running_total, _forget, id(running_total))
        _runs[id(running_total)] = self

    async def step(self, work: Callable[[Step], T]) -> T:
        try:
            return await self.recorder.step_async(work)
        except SessionDeletedError:  # with only hooks nothing else ends the run, and later saves are not its own
            self.is_over = self.is_over or not self.sees_result
            raise

    async def start_request(
        self,
        lane: str | None,
        agent: Agent[Any],
        model: Any,
        instructions: str | None,
        sent: Any,
        settings: Json,
        tools: Sequence[Any],
    ) -> AgentsRequest:
        watch_for_estimate()
        given: list[Any] = [{"content": sent, "role": "user"}] if isinstance(sent, str) else sent
        items = [item if type(item) is dict else as_item(item) for item in given]
        priced_as, provider = self.settings.model_for(agent.name), self.settings.provider
        request = AgentsRequest(lane, agent.name, model_name(model), priced_as, provider, instructions, settings, tools)
        events = await self._subagent_input(lane, agent.name, items) if lane else []
        is_first = not (lane or self._latest or self.pauses.is_resumed)
        if lane is None:
            self._latest = {"model": priced_as or request.model, "system_prompt": instructions}

        def work(step: Step) -> None:
            if is_first:
                self.pauses.abandon(step)
                step.set_tools(agent.tools)
            step.add(*events)
            request.start(step, self.context.sent(step, lane, items))

        await self.step(work)
        return request

    async def finish_request(self, request: AgentsRequest, response: ModelResponse, is_accepted: bool = False) -> None:
        """Bill a response. The main agent's is held back until the SDK has accepted it, as it may still refuse it."""
        served = request.running.internals.served
        usage = served.usage if served else None if was_estimated() else request.usage(response)
        model = request.priced_as or request.model
        replies = [self._event(as_item(item), request.lane, request.agent) for item in response.to_input_items()]
        replies = [event.replace(model=model) if isinstance(event, Message) else event for event in replies]
        request.has_ended = True
        self.spend.add_recorded(response.usage)
        if request.lane is None:
            self.history.hold(replies)
            self._replies = replies, request.tools
            events = self._accepted_replies() if is_accepted else []
        else:
            self.calls.add(events := replies, request.tools)

        def work(step: Step) -> None:
            step.add(*events)
            step.finish_request(request.running, usage, [event.uuid for event in replies])

        await self.step(work)

    async def fail_request(self, request: AgentsRequest, error: BaseException | str, reported: Any = None) -> None:
        """Record that a request did not complete, unless it has ended. The SDK may have `reported` its final counts."""
        if not request.has_ended:
            request.has_ended = True
            usage = request.usage_of_failure(reported)
            if reported:
                self.spend.add_recorded(reported)
            await self.step(lambda step: step.fail_request(request.running, error, usage=usage))

    async def accept_response(self) -> None:
        if events := self._accepted_replies():
            await self.step(lambda step: step.add(*events))

    async def start_tool(self, context: object, agent: Agent[Any], tool: Tool) -> None:
        named, found = named_call(context, tool), self.calls.of_hook(context, agent.name, tool, started=False)
        if named and not (found and not found[0].is_paused):
            await self.pauses.claim([named], {named.id: "approved"})
            if not (found := self.calls.of_hook(context, agent.name, tool, started=False)):
                self.calls.open += (found := [AgentCall(named, None, agent.name)])
        elif paused := [each.call for each in found if each.is_paused]:
            await self.pauses.claim(paused, {paused[0].id: "approved"} if len(found) == 1 else {})
        if len(found) == 1:
            call = found[0]
            call.timer, call.agent = ToolTimer(), agent.name
            self.spend.expect(call.call.id, tool)
            running = await self.step(
                lambda step: step.start_tool(named or call.call, agent_id=call.lane, agent=call.agent)
            )
            call.timer, call.message_uuid = ToolTimer(), running.message_uuid or call.message_uuid

    async def finish_tool(self, context: object, agent: Agent[Any], tool: Tool, result: object) -> None:
        if len(found := self.calls.of_hook(context, agent.name, tool, started=True)) != 1:
            return
        call, events = found[0], []
        if call.is_paused:
            await self.pauses.claim([call.call], {})
        call.stop(result)
        if call.call.id not in self.calls.lanes:
            self.spend.expect(call.call.id, tool)
        events += self._close_lane(call.call.id, call.error)
        if item := output_item(context, tool, result):
            events.append(event := self.calls.result(item, call))
            self.history.record_early([event] if call.lane is None else [])

        def work(step: Step) -> None:
            if not self.calls.any_is_running:
                self.spend.reconcile(step)
            step.add(*events)
            self._settle_paused_subagents(step)

        await self.step(work)

    async def pause_subagent(self, call_id: str, waiting: Sequence[ToolApprovalItem]) -> None:
        """Note that the subagent which a call runs has paused. A run that sees its result learns it from that."""
        if not self.sees_result and (call := self.calls.running(call_id)):
            call.waits_for = self._calls_of(waiting)
            await self.step(self._settle_paused_subagents)

    async def resume_subagent(
        self, named: ToolCall, agent: Agent[Any], tool: Tool, waiting: Sequence[ToolApprovalItem]
    ) -> None:
        """Claim the pause of the subagent that a call runs, since the subagent may have no hooks to do so."""
        await self.pauses.claim_subagent(named.id, self._calls_of(waiting))
        if self.sees_result:
            return
        if not (call := self.calls.running(named.id)):  # no hook saw the pause
            subagent = getattr(subagent_of(tool), "name", "")
            self.calls.open.append(call := AgentCall(named, None, agent.name, subagent=subagent, timer=ToolTimer()))
        call.was_resumed = True
        if named.id not in self.calls.lanes:
            self.spend.expect(named.id, tool)

    async def save(self, saved: Sequence[Json]) -> None:
        """Record the items that the SDK is saving to the session, and the pause or the end that they imply."""
        if not self.sees_result:
            await self.pauses.claim_rejected(saved, None)
        events = self.history.save(saved, lambda item: self._event(item, None, None))
        calls = {item["call_id"] for item in saved if is_call(item)}

        def work(step: Step) -> None:
            if is_prompt := is_only_prompts(saved):
                self.pauses.abandon(step)
            step.add(*events)
            if self.sees_result or self.is_over or is_prompt:
                return
            if not self.calls.any_is_running:
                self.spend.reconcile(step)
            if any(each.call.id in calls for each in self.calls.open):  # only a pause leaves a saved call unanswered
                self._pause(step, [each.call for each in self.calls.open if not each.timer])
            elif self.has_answer:
                self._finish(step)

        if events or not self.sees_result:
            await self.step(work)

    async def end(self, result: RunResult | RunResultStreaming, **state_options: Any) -> None:
        """Record how the run ended: with a pause, with its answer, or because it was cancelled."""
        asked = self._calls_of(result.interruptions)
        run_state = result.to_state().to_string(**state_options) if asked else None

        def work(step: Step) -> None:
            self.spend.reconcile(step)
            step.add(*self.history.withheld())
            if asked:
                self._pause(step, asked, run_state, agent=result.last_agent.name)
            elif not self.is_over and (self.has_answer or result.final_output is not None):
                self._finish(step)
            elif not self.is_over:
                step.add(*self._close_lane(None, CancelledError()))
                self._finish(step, status="interrupted")

        await self.step(work)

    async def fail(self, error: BaseException) -> None:
        def work(step: Step) -> None:
            if not self.is_over:  # as it is if only the wait for its last step was cancelled
                step.add(*self.history.withheld(), *self._close_lane(None, error))
                self.spend.reconcile(step)
                is_foreign = isinstance(error, Exception) and not isinstance(error, AgentsException)
                if is_foreign and self.calls.were_cancelled:
                    step.add(Custom(name=CALLER_RAISED))
                self._finish(step, error)

        await self.step(work)

    async def let_go(self) -> None:
        """Record what is left of a run that raised where no hook could see it: its reply, or its open requests."""

        def work(step: Step) -> None:
            step.add(*events)
            self.spend.reconcile(step)

        if (events := self.history.withheld()) or self.spend.awaited:
            with suppress(SessionDeletedError):
                await self.step(work)

    def _calls_of(self, waiting: Sequence[ToolApprovalItem]) -> list[ToolCall]:
        return [tool_call(as_item(each.raw_item), self._side_effects) for each in waiting]

    def _settle_paused_subagents(self, step: Step) -> None:
        """Once only paused subagents are left, bill them. If they paused again, no save of the SDK's will show it."""
        running = [each for each in self.calls.open if each.is_running and each.lane is None]
        if self.is_over or not running or not all(each.waits_for for each in running):
            return
        self.spend.reconcile(step)
        has_more_to_start = any(each.agent and not each.lane and not each.timer for each in self.calls.open)
        if all(each.was_resumed for each in running) and not has_more_to_start:
            self._pause(step, [call for each in running for call in each.waits_for])

    def _event(self, item: Json, lane: str | None, agent: str | None) -> ContextEvent:
        if call := self.calls.answered_by(item, lane):
            return self.calls.result(item, call)
        return to_event(item, self._side_effects, agent_id=lane, agent=agent)

    def _accepted_replies(self) -> list[ContextEvent]:
        """Return the main agent's response if it makes calls. A final answer waits, as a guardrail may yet block it."""
        (replies, tools), self._replies = self._replies, ([], ())
        if not any(getattr(event, "tool_calls", None) for event in replies):
            return []
        self.history.release(replies)
        self.calls.add(replies, tools)
        return replies

    async def _subagent_input(self, lane: str, agent: str, sent: list[Json]) -> list[ContextEvent]:
        """Return what is new in a subagent's request. It has no session, so results that no hook saw show only here."""
        self.spend.was_seen(lane)
        if lane not in self.calls.lanes:
            self.calls.lanes.add(lane)
            return [self._event(item, lane, agent) for item in sent]
        if not self.sees_result:
            await self.pauses.claim_rejected(sent, lane)
        return [self.calls.result(item, call) for item in sent if (call := self.calls.answered_by(item, lane))]

    def _close_lane(self, lane: str | None, error: BaseException | None) -> list[Event]:
        """Return results for the calls that a lane and its subagents leave open, except in an unclaimed pause."""
        claimed, events = self.recorder.internals.claimed, []
        calls = [each for each in self.calls.open if each.lane == lane and each.agent and each.call.id != lane]
        calls = [each for each in calls if each.call.id in claimed or not each.is_paused]
        self.calls.lanes.discard(lane)
        self.spend.blame(lane, error)
        for call, result in zip(calls, self.calls.close(calls, error), strict=True):
            events += [*self._close_lane(call.call.id, error), *self.history.restore(call.message_uuid), result]
        return events

    def _finish(self, step: Step, error: BaseException | None = None, status: str | None = None) -> None:
        self.is_over = True
        step.finish(error, status=status)

    def _pause(self, step: Step, asked: list[ToolCall], run_state: str | None = None, **fields: Any) -> None:
        self.is_over = True
        self.pauses.record(step, asked, run_state, **self._latest | fields)
