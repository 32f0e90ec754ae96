"""This module lets only one run resume a pause, while a step that failed can still be tried again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from langgraph.types import Command

from eventsink.events import Approval, Message
from eventsink.recording.pauses import already_resumed
from eventsink.runtimes.langgraph import pauses, tools
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import written_by
from eventsink.runtimes.langgraph.pause_state import GraphPause
from eventsink.runtimes.langgraph.thread import GraphThread
from eventsink.runtimes.langgraph.threads import ThreadRun
from eventsink.runtimes.langgraph.values import RUNTIME, ValueCodec
from eventsink.storage.backend import Lock


class ResumingRun(NamedTuple):
    """A resuming run is one that carries on from a checkpoint.

    Attributes:
        command: The graph's input.
        checkpoint_id: The checkpoint that its config names, if any.
        repeat: Whether it may resume a pause that has been claimed.
        has_handler: Whether a handler will see its tools start and the run end. The saver sees neither.
    """

    command: Command[Any] | None
    checkpoint_id: str | None
    repeat: bool
    has_handler: bool

    @property
    def answer(self) -> Any:
        return self.command.resume if self.command else None


def resumes(graph_input: Any) -> bool:
    return graph_input is None or isinstance(graph_input, Command)


def claim(run: ThreadRun, values: ValueCodec, resuming: ResumingRun) -> Lock | None:
    """Claim the thread's pause, if it has one, and record the decisions in the answer.

    With a handler, this returns a lock that must be held until the run ends, so that no other run resumes beside it.

    Raises:
        AlreadyResumedError: Another run has claimed the pause.
        MaskedArgumentsError: A call that would run has arguments that redaction has changed.
    """
    with run.read() as thread:
        if not (thread.pauses.latest or thread.pauses.asked):
            _check_arguments(thread, resuming, [])
            return None
    with ExitStack() as undo:
        with run.write(values, strict=not run.channel.sink.bus.batch_signal.is_muted) as batch:
            uuid, backend = _claim(batch, resuming), run.channel.stored.backend
            if mark := backend.mark_request_running(uuid) if uuid and resuming.has_handler else None:
                undo.callback(mark.close)
        undo.pop_all()
    return mark


def _claim(batch: ThreadWrite, resuming: ResumingRun) -> str | None:
    thread, state, answer = batch.thread, batch.thread.pauses, resuming.answer
    is_waiting = state.is_open or bool(state.asked)
    if not resuming.repeat and (
        _names_an_old_pause(thread, resuming) or not (is_waiting or _may_go_on(batch, resuming))
    ):
        raise already_resumed(thread.session_id)
    paused = pauses.pause(batch, thread.latest_checkpoint()) if state.asked and not state.is_open else state.latest
    if paused is None or not (is_waiting or state.may_retry or answer is not None):
        _check_arguments(thread, resuming, [])
        return None
    if not resuming.has_handler and _is_ambiguous(answer, paused):
        return None  # LangGraph is about to raise, of which the saver would hear nothing
    is_repeat = resuming.repeat and not is_waiting
    approvals = list(pauses.approvals_in(answer, paused, thread))
    _check_arguments(thread, resuming, approvals)
    open_ids = {call.tool_call_id for call in thread.open_calls()}
    if is_repeat and not resuming.has_handler:  # the handler records each further run of a call as it starts
        again = [call for call in paused.calls if call.id not in open_ids]
        batch.step.add(*[Message(role="assistant", content=[*again], synthetic=True)] if again else ())
    batch.step.internals.is_claim = True
    decided = [each for each in approvals if each.tool_call_id in open_ids]
    return pauses.end_pause(batch, decided, native=answer, native_format=None if answer is None else RUNTIME)


def _names_an_old_pause(thread: GraphThread, resuming: ResumingRun) -> bool:
    """Return whether an answer is meant for a pause that has ended, though a later one may be waiting."""
    state, named = thread.pauses, pauses.question_ids(resuming.answer)
    current = {*state.asked, *(state.latest.names if state.latest and (state.is_open or state.may_retry) else ())}
    old = state.ended - current
    is_replayed = bool(resuming.checkpoint_id) and resuming.checkpoint_id in old
    return resuming.answer is not None and (is_replayed or (bool(named & old) and not named & current))


def _may_go_on(batch: ThreadWrite, resuming: ResumingRun) -> bool:
    """Return whether a run may resume a thread whose pause has been claimed.

    No run may while the claimant lives. After that, an answer is taken only if it retries a run that failed, and cannot
    make any approved call run again.
    """
    thread, state = batch.thread, batch.thread.pauses
    if state.claim and batch.step.internals.run.channel.stored.backend.is_request_running(state.claim):
        return False
    if resuming.answer is None or state.latest is None:
        return True
    if not state.may_retry or state.unfinished:
        return False
    if resuming.checkpoint_id == state.latest.checkpoint_id and (state.began or not state.latest.calls):
        return False  # this would replay all that has come since
    open_ids = (call.tool_call_id for call in thread.open_calls())  # the saver cannot tell whether these have run
    return resuming.has_handler or {call.id for call in state.latest.calls}.isdisjoint(open_ids)


def _is_ambiguous(answer: Any, paused: GraphPause) -> bool:
    named = pauses.question_ids(answer)
    return named.isdisjoint(paused.questions) if named else answer is not None and len(paused.questions) > 1


def _check_arguments(thread: GraphThread, resuming: ResumingRun, approvals: Sequence[Approval]) -> None:
    """Raise if the graph would read masked arguments from the log and run a tool on them.

    A handler checks each tool as it starts too, so it refuses here only what is sure to run, to keep the pause open.
    """
    state = thread.pauses
    asks_again = state.current and state.current.questions and resuming.answer is None
    if not thread.masked_calls or not thread.checkpoints.get("") or asks_again or written_by(resuming.command):
        return
    as_it_is = {each.tool_call_id: each.decision == "approved" and each.reason != pauses.EDITED for each in approvals}
    for call in pauses.open_calls(thread):
        if as_it_is.get(call.id, not resuming.has_handler):
            tools.check_arguments(thread, call)
