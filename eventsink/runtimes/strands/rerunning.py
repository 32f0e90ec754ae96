"""This module drives a Strands agent through a recorded session."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from strands import Agent

from eventsink.disk.filesystem import PathLike
from eventsink.events.codec import Redact
from eventsink.extras import require_names
from eventsink.recording.recorder import RunRecorder
from eventsink.rerun.driver import RunTurn, drive
from eventsink.rerun.options import Mode, RerunOptions
from eventsink.runtimes.strands.hooks import AgentHooks
from eventsink.runtimes.strands.lane import AgentLane, concerns
from eventsink.runtimes.strands.messages import CODEC, PROGRAM, split, to_item
from eventsink.runtimes.strands.serving import check_agent
from eventsink.session.reader import SessionReader
from eventsink.store import EventStore

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from eventsink.comparison.texts import Ignore
    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn


async def rerun(
    agent: Agent,
    session: SessionReader | PathLike,
    *,
    model: Mode = "recorded",
    tools: Mode | Collection[str] = "recorded",
    live_from_turn: int | None = None,
    answers: Mapping[str, Any] | None = None,
    ignore: Ignore = (),
    redact: Redact | None = None,
    store: EventStore | None = None,
) -> RerunResult:
    """Run an agent again through the turns of a recorded session, and compare the two runs.

    Args:
        agent: The agent. It begins with the messages and state that it was built with, and is put back afterwards.
        session: The recording: a stored session, or the path of a fixture.
        model: `"recorded"` serves the recorded responses, and `"live"` asks the real model.
        tools: `"recorded"` serves the recorded results, `"live"` runs every tool, and a list runs those that it names.
        live_from_turn: Serve the recording before this turn, and from it on use the real model and the live `tools`.
        answers: By a tool's name, the result of any call that the recording lacks, or a function of its arguments.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that the recording was stored with. A redacted fixture needs none.
        store: Where to keep the new run. By default it is kept in memory.

    Raises:
        InvalidArgumentError: The session is from another runtime, or holds only its usage.
        DamagedLogError: The session is damaged.
    """
    require_names("strands-agents", "strands:Agent._background_tasks")
    choices = RerunOptions(model, tools, live_from_turn, answers, ignore, redact, store)
    return await drive(partial(_driver, agent), session, PROGRAM, [PROGRAM], choices)


@asynccontextmanager
async def _driver(agent: Agent, run: Rerun) -> AsyncIterator[RunTurn]:
    hooks, before = AgentHooks.of(agent.hooks), agent.take_snapshot(preset="session")
    if own_lane := hooks.own_lane:
        agent.load_snapshot(own_lane.initial)
    recorder = RunRecorder(run.session_id, run.sink, program=PROGRAM, codec=CODEC, agent=agent.name)
    lane = hooks.lane = hooks.own_lane = AgentLane(agent, recorder, repeat=False, rerun=run)

    async def run_turn(turn: ScriptedTurn) -> None:
        check_agent(run, agent)
        prompt = split([to_item(turn.prompt)])[0]["content"]
        while prompt:
            prompt = _responses(run, lane, (await agent.invoke_async(prompt)).interrupts or ())

    try:
        yield run_turn
    finally:
        hooks.lane = hooks.own_lane = own_lane
        agent.load_snapshot(before)


def _responses(run: Rerun, lane: AgentLane, interrupts: Any) -> list[Any]:
    """Return the recorded answers to the interrupts, or none if the recording left them waiting too."""
    calls = lane.pause.pending_tool_calls if lane.pause else []
    calls = [call for call in calls if any(concerns(each.id, call.id) for each in interrupts)]
    if run.decisions(calls) is None:
        return []
    responses = []
    for interrupt in interrupts:
        decisions = [run.decision_on(call.id) for call in calls if concerns(interrupt.id, call.id)]
        given = {answer["name"]: answer["response"] for each in decisions if each for answer in each.native or ()}
        if interrupt.name not in given:
            run.stop(f"the interrupt {interrupt.name} waits for an answer that the recording lacks.")
        responses.append({"interruptResponse": {"interruptId": interrupt.id, "response": given[interrupt.name]}})
    return responses
