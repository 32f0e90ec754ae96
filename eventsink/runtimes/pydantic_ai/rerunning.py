"""This module drives a Pydantic AI agent through a recorded session."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessage

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events import Message
from eventsink.events.codec import Redact
from eventsink.extras import require_names
from eventsink.rerun.driver import RunTurn, drive, setting
from eventsink.rerun.options import Mode, RerunOptions
from eventsink.runtimes.pydantic_ai.capability import EventSinkCapability, stand_in_for
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME
from eventsink.runtimes.pydantic_ai.recorded_parts import RecordedParts, user_content
from eventsink.runtimes.pydantic_ai.recorded_turns import RecordedTurns
from eventsink.runtimes.pydantic_ai.translation import tool_call
from eventsink.session.reader import SessionReader
from eventsink.store import EventStore
from eventsink.threads import in_thread

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from eventsink.comparison.texts import Ignore
    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn


async def rerun(
    agent: AbstractAgent[Any, Any] | Sequence[AbstractAgent[Any, Any]],
    session: SessionReader | PathLike,
    *,
    model: Mode = "recorded",
    tools: Mode | Collection[str] = "recorded",
    live_from_turn: int | None = None,
    answers: Mapping[str, Any] | None = None,
    ignore: Ignore = (),
    redact: Redact | None = None,
    store: EventStore | None = None,
    deferring: Collection[str] = (),
    history_turns: int | None = None,
    stream: bool = False,
    **options: Any,
) -> RerunResult:
    """Run an agent again through the turns of a recorded session, and compare the two runs.

    The model and tools of the agent, and of each subagent that has an `EventSinkCapability`, are served from the
    recording. Any other code runs for real. Meanwhile each such capability records in the new session.

    Args:
        agent: The agent. Of several that took turns, each turn goes to the one with the recorded name.
        session: The recording: a stored session, or the path of a fixture.
        model: `"recorded"` serves the recorded responses, and `"live"` asks the real model.
        tools: `"recorded"` serves the recorded results, `"live"` runs every tool, and a list runs those that it names.
        live_from_turn: Serve the recording before this turn, and from it on use the real model and the live `tools`.
        answers: By a tool's name, the result of any call that the recording lacks, or a function of its arguments.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that the recording was stored with. A redacted fixture needs none.
        store: Where to keep the new run. By default it is kept in memory.
        deferring: The tools whose own code or toolset raises `ApprovalRequired` or `CallDeferred`.
        history_turns: Give each run only this many earlier turns, if the application does. By default it gets all.
        stream: Whether to stream the responses.
        options: Further arguments for `agent.run`, such as `deps`.

    Raises:
        InvalidArgumentError: The session is from another runtime, or holds only its usage.
        DamagedLogError: The session is damaged.
    """
    from eventsink.runtimes.pydantic_ai.serving import KeylessModels

    require_names(
        "pydantic-ai-slim",
        "pydantic_ai:RunContext._compaction_requests",
        "pydantic_ai._compaction_requests:CompactionRequests.requested",
    )
    if history_turns is not None and history_turns < 0:
        raise InvalidArgumentError(f"history_turns must be 0 or more, not {history_turns}.")
    keyless = [KeylessModels()] if model == "recorded" and live_from_turn is None else []
    options["capabilities"] = [*(options.get("capabilities") or ()), *keyless]
    if stream:
        options.setdefault("event_stream_handler", _read_to_the_end)
    choices = RerunOptions(model, tools, live_from_turn, answers, ignore, redact, store)
    return await drive(partial(_driver, agent, deferring, history_turns, options), session, RUNTIME, [RUNTIME], choices)


@asynccontextmanager
async def _driver(
    agent: AbstractAgent[Any, Any] | Sequence[AbstractAgent[Any, Any]],
    deferring: Collection[str],
    history_turns: int | None,
    options: dict[str, Any],
    run: Rerun,
) -> AsyncIterator[RunTurn]:
    from eventsink.runtimes.pydantic_ai.serving import ServingCapability

    parts, turns = RecordedParts(run.recorded_events), RecordedTurns(run.recorded_events)
    from_tools = {message.uuid for message in parts.further_content.values()}
    options["capabilities"].insert(0, recorder := EventSinkCapability(run.sink))
    history: list[ModelMessage] | None = []
    if numbers := ", ".join(map(str, turns.given)):
        run.notes.append(f"Turns that have no recorded request were given as history, and not run: {numbers}.")

    async def run_turn(turn: ScriptedTurn) -> None:
        nonlocal history
        if turn.prompt.uuid in from_tools:
            return
        if given := turns.given.get(turn.number):
            for event in given:
                await in_thread(run.sink.bus.emit, run.session_id, event)
            history = None
            return
        for prompt in [user_content(turn.prompt), *[None] * turns.retries[turn.number]]:
            with run.running():
                run.is_model_live()  # this raises if the last attempt stopped the rerun
                if history is None or history_turns is not None:  # a run that fails leaves its messages only in the log
                    tail = None if prompt is None else history_turns
                    history = await recorder.message_history(run.session_id, turns=tail)
                messages, history = history, None
                chosen = _agent_for(turn.prompt, agent, run)
                ask = partial(chosen.run, conversation_id=run.session_id, infer_name=False, **options)
                ended = await ask(prompt, message_history=messages)
                while results := _results(run, parts, ended.output):
                    ended = await ask(message_history=ended.all_messages(), deferred_tool_results=results)
                history = ended.all_messages()
                return

    with setting(stand_in_for, partial(ServingCapability, run, parts, deferring)):
        yield run_turn


def _agent_for(
    prompt: Message, agents: AbstractAgent[Any, Any] | Sequence[AbstractAgent[Any, Any]], run: Rerun
) -> AbstractAgent[Any, Any]:
    if isinstance(agents, AbstractAgent):
        return agents
    named = next((each for each in agents if each.name == prompt.agent), None)
    return named or run.stop(f"none of the agents has the recorded name {prompt.agent!r}.")


def _results(run: Rerun, parts: RecordedParts, requests: object) -> DeferredToolResults | None:
    """Return the recorded answers to a run's output, or None if that is no pause or was left waiting."""
    from eventsink.runtimes.pydantic_ai.serving import outcome_of

    if not isinstance(requests, DeferredToolRequests):
        return None
    external = [tool_call(vars(part), {}) for part in requests.calls]
    decisions = run.decisions([tool_call(vars(part), {}) for part in requests.approvals])
    if decisions is None or any((made := run.recorded_call(call)) and not made.results for call in external):
        return None
    results = DeferredToolResults()
    for each in decisions:
        denial = ToolDenied(each.reason) if each.reason else ToolDenied()
        results.approvals[each.tool_call_id] = ToolApproved() if each.decision == "approved" else denial
        if each.by:
            results.answered_by[each.tool_call_id] = each.by
    for call in external:
        stand_in = run.answer(call) or run.stop(f"{call.name} is answered outside the agent, so it cannot be live.")
        results.calls[call.id] = outcome_of(stand_in, parts)
    return results


async def _read_to_the_end(ctx: object, events: AsyncIterable[object]) -> None:
    async for _ in events:
        pass
