"""This module records LangGraph's interrupts and resume values as interrupts and approvals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from eventsink.events import Approval, Interrupt, InterruptCleared, ToolCall, hash_arguments
from eventsink.events.values import Json
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.thread import RUNTIME, GraphThread

_DECISIONS: dict[str, Literal["approved", "rejected"]] = {
    "approve": "approved",
    "edit": "approved",
    "reject": "rejected",
    "respond": "rejected",  # a person answers in the tool's place, so it does not run
}


def pause(batch: ThreadWrite, checkpoint_id: str, interrupts: Iterable[Any], reason: str = "interrupt") -> None:
    """Record an interrupt in which every unanswered call is pending.

    Parallel tasks interrupt one by one, so the questions of one checkpoint are added together.
    """
    earlier = (batch.thread.interrupt or {}).get("state", {})
    questions = earlier["interrupts"] if earlier.get("checkpoint_id") == checkpoint_id else {}
    questions = questions | {each.id: each.value for each in interrupts}
    pending = list(_open_calls(batch.thread))
    batch.events.append(
        Interrupt(
            reason="approval" if any(_asked(value, pending) for value in questions.values()) else reason,
            pending_tool_calls=pending,
            state={"checkpoint_id": checkpoint_id, "interrupts": questions},
            native_format=RUNTIME,
        )
    )


def resume(batch: ThreadWrite, answer: Any = None) -> None:
    """End the pause, if there is one, and record the decisions that `answer` holds."""
    if (interrupt := batch.thread.interrupt) is None:
        return
    questions, pending = interrupt["state"]["interrupts"], [ToolCall(**c) for c in interrupt["pending_tool_calls"]]
    by_id = isinstance(answer, dict) and answer and answer.keys() <= questions.keys()
    lanes = {call.tool_call_id: call.agent_id for call in batch.thread.open_calls()}
    for name, value in (answer if by_id else dict.fromkeys(questions, answer)).items():
        for call_id, decision in _decisions(questions[name], value, pending):
            if isinstance(decision, dict) and (verdict := _DECISIONS.get(str(decision.get("type")))):
                reason = str(decision.get("message") or "") or ("edited" if decision["type"] == "edit" else None)
                batch.events.append(
                    Approval(tool_call_id=call_id, decision=verdict, reason=reason, agent_id=lanes.get(call_id))
                )
    batch.events.append(InterruptCleared(native=answer, native_format=None if answer is None else RUNTIME))


def _decisions(question: Any, answer: Any, pending: list[ToolCall]) -> Iterable[tuple[str, Any]]:
    if asked := _asked(question, pending):
        answers = answer.get("decisions", [answer]) if isinstance(answer, dict) else []
        return zip(asked, answers, strict=True) if isinstance(answers, list) and len(answers) == len(asked) else ()
    if isinstance(answer, bool) and len(pending) == 1:
        return [(pending[0].id, {"type": "approve" if answer else "reject"})]
    return ()


def _asked(question: Any, pending: list[ToolCall]) -> list[str]:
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


def _open_calls(thread: GraphThread) -> Iterator[ToolCall]:
    for call in thread.open_calls():
        made: list[Json] = (thread.entries[call.message_uuid].native or {}).get("tool_calls", [])
        arguments = next((each["args"] for each in made if each["id"] == call.tool_call_id), None)
        yield ToolCall(id=call.tool_call_id, name=call.tool_name, arguments=arguments, side_effect=call.side_effect)
