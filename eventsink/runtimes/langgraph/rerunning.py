"""This module drives a graph through a recorded session."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events import Approval, Interrupt, ToolCall
from eventsink.events.codec import Redact
from eventsink.events.values import Json
from eventsink.rerun.driver import RunTurn, drive, setting
from eventsink.rerun.options import Mode, RerunOptions
from eventsink.runtimes.langgraph.messages import CHANNEL, FORMAT
from eventsink.runtimes.langgraph.pauses import EDITED, calls_asked_about
from eventsink.runtimes.langgraph.values import RUNTIME
from eventsink.session.reader import SessionReader
from eventsink.store import EventStore

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from eventsink.comparison.texts import Ignore
    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn
    from eventsink.runtimes.langgraph.recorded import ToolQuestion
    from eventsink.runtimes.langgraph.serving import ServingHandler

_ADVICE = "Give rerun a resume= function that answers the interrupt."


async def rerun(
    agent: Any,
    session: SessionReader | PathLike,
    *,
    model: Mode = "recorded",
    tools: Mode | Collection[str] = "recorded",
    live_from_turn: int | None = None,
    answers: Mapping[str, Any] | None = None,
    ignore: Ignore = (),
    redact: Redact | None = None,
    store: EventStore | None = None,
    inputs: Callable[[BaseMessage], Any] | None = None,
    resume: Callable[[Any], Any] | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
    graph_store: BaseStore | None = None,
) -> RerunResult:
    """Run a graph again through the turns of a recorded session, and compare the two runs.

    Only LangChain's chat models and tools are served from the recording. Any other code runs for real. The graph's own
    checkpointer, store, cache and `EventSinkCallbackHandler` are set aside.

    Args:
        agent: A compiled graph, such as one from `create_agent`.
        session: The recording: a stored session, or the path of a fixture.
        model: `"recorded"` serves the recorded responses, and `"live"` asks the real model.
        tools: `"recorded"` serves the recorded results, `"live"` runs every tool, and a list runs those that it names.
        live_from_turn: Serve the recording before this turn, and from it on use the real model and the live `tools`.
        answers: By a tool's name, the result of any call that the recording lacks, or a function of its arguments.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that the recording was stored with. A redacted fixture needs none.
        store: Where to keep the new run. By default it is kept in memory.
        inputs: A function that makes the graph's input of a turn's prompt. The default gives `{"messages": [prompt]}`.
        resume: A function that gets an interrupt's value and returns its answer, in place of the recorded decisions.
        config: The config of each run. Its `thread_id` is replaced.
        context: The runtime context of each run.
        graph_store: What stands in for the graph's long-term store. By default that is an empty one in memory.

    Raises:
        InvalidArgumentError: `agent` is not a graph, or the session is from another runtime or holds only its usage.
        DamagedLogError: The session is damaged.
    """
    from langgraph.pregel import Pregel

    from eventsink.runtimes.langgraph.interception import current_handler, install, refuse_what_escapes
    from eventsink.runtimes.langgraph.serving import ServingHandler

    if not isinstance(agent, Pregel):
        raise InvalidArgumentError(f"rerun needs a compiled graph, and got a {type(agent).__name__}.")
    install()

    @asynccontextmanager
    async def driver(run: Rerun) -> AsyncIterator[RunTurn]:
        saver = InMemorySaver()
        handler = ServingHandler(run, saver, graph_store or InMemoryStore())
        graph = agent.copy({"checkpointer": saver, "store": graph_store or agent.store})
        graph = graph.with_config(config).with_config(callbacks=[handler])
        thread: RunnableConfig = {"configurable": {"thread_id": run.session_id}}
        # Checkpoints in memory would not outlive a crash, so only the last of each run is made.
        invoke = partial(graph.ainvoke, config=thread, context=context, durability="exit")

        async def run_turn(turn: ScriptedTurn) -> None:
            prompt = handler.message(turn.prompt)
            await invoke(inputs(prompt) if inputs else {CHANNEL: [prompt]})
            while pause := await handler.without_blocking(handler.pause):
                questions = {each.id: each.value for each in (await graph.aget_state(thread)).interrupts}
                if (given := _answers(run, handler, turn, pause, questions, resume)) is None:
                    break
                await invoke(Command(resume=given) if given else None)

        with setting(current_handler, handler):
            with run.running():
                refuse_what_escapes(run, agent)
            yield run_turn

    choices = RerunOptions(model, tools, live_from_turn, answers, ignore, redact, store)
    return await drive(driver, session, RUNTIME, [FORMAT], choices)


def _answers(
    run: Rerun,
    handler: ServingHandler,
    turn: ScriptedTurn,
    pause: Interrupt,
    questions: Json,
    resume: Callable[[Any], Any] | None,
) -> Json | None:
    """Return the answer to each question, by id, or None if the recording left the graph waiting too."""
    pending = list(pause.pending_tool_calls)
    if not questions:  # it is a breakpoint
        goes_on = run.decisions(pending) is not None if pending else any(turn.responses.values())
        return {} if goes_on else None
    of_tools, handler.tool_questions = handler.tool_questions, {}
    if resume:
        return {name: resume(question) for name, question in questions.items()}
    given = {
        name: _answer_to_tool(of_tools[name]) if name in of_tools else _recorded_answer(run, handler, question, pending)
        for name, question in questions.items()
    }
    return {name: answer for name, answer in given.items() if answer is not None} or None


def _answer_to_tool(question: ToolQuestion) -> Any:
    """Return the recorded answer. If only other questions were answered, any will do, since the tool asks again."""
    return "" if question.answer is None and question.is_resumed else question.answer


def _recorded_answer(run: Rerun, handler: ServingHandler, question: Any, pending: list[ToolCall]) -> Json | bool | None:
    by_id = {call.id: call for call in pending}
    asked = [by_id[call_id] for call_id in calls_asked_about(question, pending)]
    if (decisions := run.decisions(asked or pending)) is None:
        return None
    if asked:
        made = [_as_decision(run, handler, each) for each in decisions]
        return made[0] if question.get("type") == "tool_approval" else {"decisions": made}
    if len(pending) != 1 or not run.was_decided(pending[0]):  # a node's own code acts on this, so it is never guessed
        run.stop(f"the graph asks {question!r:.200}, and the recording has no decision on that. {_ADVICE}")
    return decisions[0].decision == "approved"


def _as_decision(run: Rerun, handler: ServingHandler, approval: Approval) -> Json:
    """Return a reviewer's decision as it was given, with any edit or response."""
    recorded = run.decision_on(approval.tool_call_id)
    if not (decision := recorded and handler.recording.decisions.get(recorded.uuid)):
        if approval.reason == EDITED:
            run.stop(f"a reviewer edited a call, and the recording does not say how. {_ADVICE}")
        if approval.decision == "approved":
            return {"type": "approve"}
        return {"type": "reject"} | ({"message": approval.reason} if approval.reason else {})
    if decision["type"] == "edit" and run.is_tool_live(name := decision["edited_action"]["name"]):
        run.stop(f"{name} is live, and was approved with other arguments than the model gave.")
    return decision
