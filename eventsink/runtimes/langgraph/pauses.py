"""This module records LangGraph's interrupts and resume values as interrupts and approvals."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from langgraph import errors

from eventsink.events import Approval, InterruptCleared, ToolCall, hash_arguments
from eventsink.events.values import Json
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.pause_state import GraphPause
from eventsink.runtimes.langgraph.thread import GraphThread
from eventsink.runtimes.langgraph.values import RUNTIME

EDITED = "edited"

_is_invalid_resume = getattr(errors, "is_invalid_resume", lambda error: False)  # an older LangGraph has no schemas
_INTERRUPT_ID = re.compile("[0-9a-f]{32}")
_DECISIONS: dict[str, Literal["approved", "rejected"]] = {
    "approve": "approved",
    "edit": "approved",
    "reject": "rejected",
    "respond": "rejected",  # a person answers in the tool's place, so it does not run
}


def questions_of(interrupts: Any) -> Json:
    """Return the values of one or more of LangGraph's interrupts, by id."""
    given = interrupts if isinstance(interrupts, list | tuple) else [interrupts]
    return {each.id: each.value for each in given if hasattr(each, "id")}


def questions_in(error: Any, thread: GraphThread) -> Json:
    """Return the questions that a node's error leaves open. An answer that fails its schema leaves the last ones."""
    if isinstance(error, errors.GraphInterrupt):
        return questions_of(error.args[0])
    latest = thread.pauses.latest
    return latest.questions if latest and _is_invalid_resume(error) else {}


def note_questions(batch: ThreadWrite, questions: Json) -> None:
    """Record that a node has interrupted. LangGraph reports no pause if its caller stops reading the stream there."""
    batch.thread.pauses.asked |= questions
    batch.save("asked", {"interrupts": questions})


def pause(batch: ThreadWrite, checkpoint_id: str, asked: Json | None = None, reason: str = "interrupt") -> GraphPause:
    """Record an interrupt in which every unanswered call is pending, and return it.

    Parallel tasks interrupt one by one, so the questions of one checkpoint are added together.
    """
    state, calls = batch.thread.pauses, list(open_calls(batch.thread))
    earlier = state.current.questions if state.current and state.current.checkpoint_id == checkpoint_id else {}
    questions = earlier | state.asked | (asked or {})
    batch.step.pause(
        calls,
        "approval" if any(calls_asked_about(value, calls) for value in questions.values()) else reason,
        state={"checkpoint_id": checkpoint_id, "interrupts": questions},
        native_format=RUNTIME,
    )
    return GraphPause(checkpoint_id, questions, calls)


def end_pause(batch: ThreadWrite, approvals: Iterable[Approval] = (), **fields: Any) -> str:
    """Record that the thread no longer waits, and return the uuid of the `InterruptCleared`, which gets `fields`."""
    step, state = batch.step, batch.step.internals.state
    if state and state.lane(None).interrupt_seq:
        step.resume(decisions=approvals, **fields)
    else:
        step.add(*approvals, InterruptCleared(**fields))
    return step.events[-1].uuid


def abandon(batch: ThreadWrite, **fields: Any) -> None:
    """End the pause without an answer, if there is one."""
    if batch.thread.pauses.is_open or batch.thread.pauses.asked:
        end_pause(batch, **fields)


def question_ids(answer: Any) -> set[str]:
    """Return the ids of the interrupts that a resume value names, if it is a map from them to their answers."""
    is_map = isinstance(answer, dict) and all(isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in answer)
    return set(answer) if is_map else set()


def answer_to(name: str, answer: Any) -> Any:
    """Return the part of a resume value that answers the interrupt with this id."""
    return answer.get(name) if question_ids(answer) else answer


def approvals_in(answer: Any, paused: GraphPause, thread: GraphThread) -> Iterator[Approval]:
    """Yield the decisions that a resume value holds."""
    lanes = {call.tool_call_id: call.agent_id for call in thread.open_calls()}
    for name, question in paused.questions.items():
        for call_id, decision in decisions_in(question, answer_to(name, answer), paused.calls):
            if isinstance(decision, dict) and (verdict := _DECISIONS.get(str(decision.get("type")))):
                reason = EDITED if decision["type"] == "edit" else None
                reason = str(decision.get("message") or "") or reason
                yield Approval(tool_call_id=call_id, decision=verdict, reason=reason, agent_id=lanes.get(call_id))


def open_calls(thread: GraphThread) -> Iterator[ToolCall]:
    """Yield the unanswered calls, with their arguments as they are stored."""
    for call in thread.open_calls():
        made: list[Json] = (thread.entries[call.message_uuid].native or {}).get("tool_calls", [])
        arguments = next((each["args"] for each in made if each["id"] == call.tool_call_id), None)
        yield ToolCall(id=call.tool_call_id, name=call.tool_name, arguments=arguments, side_effect=call.side_effect)


def decisions_in(question: Any, answer: Any, pending: list[ToolCall]) -> Iterable[tuple[str, Any]]:
    """Return the id of each call that an answer decides on, with that decision."""
    if asked := calls_asked_about(question, pending):
        answers = answer.get("decisions", [answer]) if isinstance(answer, dict) else []
        return zip(asked, answers, strict=True) if isinstance(answers, list) and len(answers) == len(asked) else ()
    if isinstance(answer, bool) and len(pending) == 1:
        return [(pending[0].id, {"type": "approve" if answer else "reject"})]
    return ()


def calls_asked_about(question: Any, pending: list[ToolCall]) -> list[str]:
    """Return the ids of the calls that a question from `HumanInTheLoopMiddleware` is about.

    In its batched mode, the middleware gives no ids, so calls are matched by name and arguments.
    """
    if not isinstance(question, dict):
        return []
    if question.get("type") == "tool_approval" and question.get("tool_call_id"):
        return [question["tool_call_id"]]
    left, asked = {call.id: (call.name, hash_arguments(call.arguments)) for call in pending}, []
    for request in question.get("action_requests") or ():
        wanted = (request.get("name"), hash_arguments(request.get("args"))) if isinstance(request, dict) else None
        if call_id := next((each for each in left if left[each] == wanted), None):
            asked.append(call_id)
            del left[call_id]
    return asked
