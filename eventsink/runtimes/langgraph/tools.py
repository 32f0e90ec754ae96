"""This module records a tool's run: its call before it starts, and its result with an audit."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from eventsink.errors import EventSinkError
from eventsink.events import Audit, Message, ToolCall, ToolResult, hash_arguments, new_uuid
from eventsink.recording.pauses import already_resumed, refuse_masked
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.commands import record_command
from eventsink.runtimes.langgraph.messages import duplicate
from eventsink.runtimes.langgraph.thread import GraphThread, LaneCallKey
from eventsink.session.orphans import INTERRUPTED


class ToolAlreadyStartedError(EventSinkError):
    """The handler raises this error when resuming a graph would run a tool that an earlier run had started."""


def refuse_repeat(batch: ThreadWrite, calls: Iterable[LaneCallKey]) -> None:
    """Raise if a run has started any of these calls and it is not safe to repeat."""
    for key in calls:
        call = batch.thread.started.get(key)
        if call and batch.side_effects.get(call["name"]) != "read_only":
            raise ToolAlreadyStartedError(
                f"In session {batch.thread.session_id!r}, tool {call['name']!r} was started by a run that did not end, "
                "and may have taken effect. Call the handler's close_orphans(graph, config) to go on without it, "
                "or pass rerun_tools=True."
            )


def refuse_started_since(batch: ThreadWrite, call_id: str | None, seq: int) -> None:
    """Raise if another run has started a call since this one claimed it, when the log ended at `seq`."""
    if any(key[1] == call_id and at > seq for key, at in batch.thread.started_at.items()):
        raise already_resumed(batch.thread.session_id)


def check_arguments(thread: GraphThread, call: ToolCall) -> None:
    """Raise if a call has arguments that redaction has masked. A call that has failed may run again, so it counts."""
    if stored := thread.masked_calls.get(call.id):
        refuse_masked(stored, call)


def start(
    batch: ThreadWrite, lane: str | None, call_id: str | None, name: str, arguments: Any, *, is_in_graph: bool
) -> tuple[LaneCallKey, RunningTool]:
    """Record that a tool is starting, and return its call's key and the running tool.

    A tool without a call id answers the open call that has its name and arguments. If there is no such call, or this is
    a retry, a synthetic call is recorded.
    """
    thread, digest, side_effect = batch.thread, hash_arguments(arguments), batch.side_effects.get(name)
    calls = [
        (call.agent_id, call.tool_call_id)
        for call in thread.open_calls()
        if call.tool_call_id == call_id or (not call_id and (call.tool_name, call.args_hash) == (name, digest))
    ]
    calls = [key for key in calls if call_id or key not in thread.started]
    key = next((key for key in calls if key[0] == lane), calls[0] if calls else (lane, call_id or new_uuid()))
    check_arguments(thread, call := ToolCall(id=key[1], name=name, arguments=arguments, side_effect=side_effect))
    if record_failure(batch, key) or not calls:
        batch.step.add(Message(role="assistant", content=[call], synthetic=True, agent_id=key[0], agent=batch.agent))
    if is_in_graph:
        batch.save("tool_started", {"id": key[1], "name": name}, agent_id=key[0])
    return key, RunningTool(call, None, is_listed=False)


def finish(batch: ThreadWrite, key: LaneCallKey, audit: Audit, output: Any, written: list[BaseMessage]) -> None:
    """Record a tool's result: the message that it gave for this call, or else its bare output."""
    lane, call_id = key
    record_command(batch, key, audit.step_id, output)
    answers = (each for each in (output, *written) if isinstance(each, ToolMessage) and each.tool_call_id == call_id)
    if answer := next(answers, None):
        failed = answer.status == "error"
        batch.record(answer, lane, audit=audit.model_copy(update={"exit_status": "error"}) if failed else audit)
    else:
        batch.step.add(ToolResult(tool_call_id=call_id, content=output, audit=audit, agent_id=lane, agent=batch.agent))


def record_failure(batch: ThreadWrite, key: LaneCallKey) -> bool:
    """Record a tool's error as its result unless the graph has made a message of it, and return whether it did."""
    if audit := batch.thread.failures.pop(key, None):
        text = INTERRUPTED if audit.exit_status == "interrupted" else audit.error or ""
        batch.record(ToolMessage(text, tool_call_id=key[1], status="error"), key[0], audit=audit)
    return audit is not None


def close_orphans(batch: ThreadWrite, known: list[BaseMessage]) -> list[BaseMessage]:
    """Answer each open call as interrupted, and return the messages that a graph which holds `known` lacks."""
    thread = batch.thread
    for call in thread.open_calls():
        if call.tool_call_id not in thread.state.awaiting_approval:
            answer = ToolMessage(INTERRUPTED, tool_call_id=call.tool_call_id, name=call.tool_name, status="error")
            batch.record(answer, call.agent_id, audit=Audit(exit_status="interrupted"))
    same, rest = batch.find(known, None, whole=True)
    held = {version.entry for version in (*same, *(version for _, version in rest)) if version}
    newer = list(takewhile(lambda entry: entry not in held, reversed(thread.lanes[None].context)))
    return [duplicate(thread.message(thread.version(e.uuid), batch.values)) for e in reversed(newer) if e.native]
