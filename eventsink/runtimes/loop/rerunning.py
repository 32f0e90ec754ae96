"""This module drives a hand-written loop through a recorded session."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from eventsink.disk.filesystem import PathLike
from eventsink.events import Approval, Message
from eventsink.events.codec import Redact
from eventsink.formats.common import anthropic, gemini, openai_chat, openai_responses
from eventsink.rerun.driver import RunTurn, drive, setting
from eventsink.rerun.options import Mode, RerunOptions
from eventsink.runtimes.loop.state import LoopRerun, current_rerun
from eventsink.session.reader import SessionReader
from eventsink.store import EventStore
from eventsink.threads import in_thread

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from eventsink.comparison.texts import Ignore
    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn

_NATIVE_FORMATS = [
    gemini.REST_FORMAT,
    *(api.NATIVE_FORMAT for api in (anthropic, gemini, openai_chat, openai_responses)),
]


async def rerun(
    agent: Callable[[Any], object],
    session: SessionReader | PathLike,
    *,
    model: Mode = "recorded",
    tools: Mode | Collection[str] = "recorded",
    resume: Callable[[list[Approval]], object] | None = None,
    live_from_turn: int | None = None,
    answers: Mapping[str, Any] | None = None,
    ignore: Ignore = (),
    redact: Redact | None = None,
    store: EventStore | None = None,
) -> RerunResult:
    """Run a loop again through the turns of a recorded session, and compare the two runs.

    Only what goes through a recorder's `send`, `run_tool` and `audited` is served from the recording. Any other code
    runs for real. Meanwhile each `EventSinkRecorder` records in the new session, whatever store it was given.

    Args:
        agent: A function, plain or async, that runs one turn. It gets the prompt's text, or its content blocks.
        session: The recording: a stored session, or the path of a fixture.
        model: `"recorded"` serves the recorded responses, and `"live"` asks the real model.
        tools: `"recorded"` serves the recorded results, `"live"` runs every tool, and a list runs those that it names.
        resume: A function, plain or async, that resumes the paused loop. It gets the recorded decisions.
        live_from_turn: Serve the recording before this turn, and from it on use the real model and the live `tools`.
        answers: By a tool's name, the result of any call that the recording lacks, or a function of its arguments.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that the recording was stored with. A redacted fixture needs none.
        store: Where to keep the new run. By default it is kept in memory.

    Raises:
        InvalidArgumentError: The session is from another runtime, or holds only its usage.
        DamagedLogError: The session is damaged.
    """
    choices = RerunOptions(model, tools, live_from_turn, answers, ignore, redact, store)
    return await drive(partial(_driver, agent, resume), session, "loop", _NATIVE_FORMATS, choices)


@asynccontextmanager
async def _driver(
    agent: Callable[[Any], object], resume: Callable[[list[Approval]], object] | None, run: Rerun
) -> AsyncIterator[RunTurn]:
    async def run_turn(turn: ScriptedTurn) -> None:
        await _call(agent, _as_prompt(turn.prompt))
        await _resume_as_recorded(run, resume)

    with setting(current_rerun, LoopRerun(run)):
        yield run_turn


async def _resume_as_recorded(run: Rerun, resume: Callable[[list[Approval]], object] | None) -> None:
    answered = None
    while (pause := await in_thread(lambda: run.session.pending_interrupt())) and pause.pending_tool_calls:
        if (decisions := run.decisions(pause.pending_tool_calls)) is None:
            return
        if resume is None or pause.uuid == answered:
            run.stop("the loop waits for an approval. Give rerun a resume= function that calls recorder.resume.")
        answered = pause.uuid
        await _call(resume, decisions)


async def _call(function: Callable[[Any], object], argument: object) -> None:
    if inspect.isawaitable(result := await in_thread(function, argument)):
        await result


def _as_prompt(prompt: Message) -> Any:
    """Return a prompt as the loop was given it: its text, or else its blocks in the provider's own form."""
    if isinstance(prompt.content, str) or not isinstance(native := prompt.native, dict):
        return prompt.text
    parts = native.get("content") or native.get("parts")
    return prompt.text if parts == [{"text": prompt.text}] else parts
