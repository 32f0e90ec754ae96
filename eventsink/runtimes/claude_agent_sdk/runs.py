"""A run is what one process of the SDK's CLI does in one session. This module stores it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from claude_agent_sdk import (
    ClaudeAgentOptions,
    Message,
    ResultMessage,
    SessionListSubkeysKey,
    StreamEvent,
    SystemMessage,
)

from eventsink import events as ev
from eventsink.errors import EventSinkError, MaskedArgumentsError, SessionDeletedError
from eventsink.events.values import Json
from eventsink.formats.claude_code.reader import forked_from
from eventsink.formats.claude_code.responses import running_totals
from eventsink.recording.audit import exit_status
from eventsink.recording.step import Step
from eventsink.recording.tags import tagged
from eventsink.runtimes.claude_agent_sdk.claims import CallClaims
from eventsink.runtimes.claude_agent_sdk.endings import STOPPED, UNSENT, Failure
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.model_calls import LANE, SUBPATH, ModelCallFile
from eventsink.runtimes.claude_agent_sdk.requests import CliRequests
from eventsink.runtimes.claude_agent_sdk.sessions import MirroredRecorder, Plan, SdkSessions
from eventsink.runtimes.claude_agent_sdk.transcripts import EXIT, subpath_added

T = TypeVar("T")


@dataclass(slots=True)
class RunSettings:
    """These are what the caller has said about the runs of one set of options."""

    options: ClaudeAgentOptions
    tags: Mapping[str, str] = field(default_factory=dict)
    repeat_approved: bool = False


class TranscriptRun:
    """A transcript run stores entries alone, which is all that a store gets without eventsink's hooks."""

    def __init__(self, sessions: SdkSessions, key: SessionListSubkeysKey, log_id: str = "") -> None:
        self.key, self._side_effects = key, sessions.side_effects
        self._recorder = MirroredRecorder(sessions, key, log_id)

    async def step(self, plan: Plan[T]) -> T:
        return await self._recorder.step(plan)

    async def peek(self, query: Callable[[SessionMirror], T]) -> T:
        return await self._recorder.peek(query)

    async def append(self, subpath: str | None, entries: list[Json]) -> None:
        if entries:
            await self.step(lambda step, session: step.add(*self._events(session, subpath, entries)))

    def _events(self, session: SessionMirror, subpath: str | None, entries: list[Json]) -> list[ev.Event]:
        lane = session.lane_of(subpath)
        added = [subpath_added(subpath, lane)] if subpath and lane and lane not in session.subpaths else []
        return [*added, *session.events(entries, lane, self._amend)]

    def _amend(self, event: ev.Event) -> ev.Event:
        """Return a transcript's event with what the transcript does not know."""
        if isinstance(event, ev.Message) and event.tool_calls:
            return event.replace(content=[self._with_side_effect(block) for block in event.content])
        return event

    def _with_side_effect(self, block: Any) -> Any:
        if isinstance(block, ev.ToolCall) and block.name in self._side_effects:
            return block.model_copy(update={"side_effect": self._side_effects[block.name]})
        return block


class CliRun(TranscriptRun):
    """A CLI run adds to the entries what the hooks and the SDK's messages tell.

    Attributes:
        outcomes: What the hooks have said of each tool's run, by call id, until its result is in the transcript.
        open_calls: The ids of the calls that the transcript has made, and neither answered nor deferred.
        refusal: Why a hook has stopped the turn, until the caller is told.
        lost_claim: The error, if another run has claimed the deferred call that this one was to resume.
        is_in_turn: Whether a turn has begun whose result has not come.
    """

    def __init__(
        self, sessions: SdkSessions, key: SessionListSubkeysKey, log_id: str, path: str, settings: RunSettings
    ) -> None:
        super().__init__(sessions, key, log_id)
        self._settings, self._model_calls = settings, ModelCallFile(path)
        self.requests, self.claims = CliRequests(settings.options), CallClaims(settings.repeat_approved)
        self.outcomes: dict[str, Json] = {}
        self.open_calls: set[str] = set()
        self.refusal: Exception | None = None
        self.lost_claim: Exception | None = None
        self.is_in_turn = self.has_ended = self._has_failed_to_store = False
        self._calls_from_sdk = 0
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_behind(self) -> bool:
        """This is true while a hook or an append is `busy`, or entries are known to be on their way."""
        return bool(self._calls_from_sdk) or self.requests.awaits_entries

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._calls_from_sdk += 1
        try:
            yield
        finally:
            self._calls_from_sdk -= 1

    async def step(self, plan: Plan[T]) -> T:
        steps: list[Step] = []

        def with_requests(step: Step, session: SessionMirror) -> T:
            steps.append(step)
            with self.requests.during(step, session):
                return plan(step, session)

        try:
            with tagged(self._settings.tags):  # the SDK calls from tasks of its own
                return await super().step(with_requests)
        except Exception as error:
            for step in () if isinstance(error, SessionDeletedError) else steps:  # then the spend was stored
                self.requests.undo(step)
            raise

    async def append(self, subpath: str | None, entries: list[Json]) -> None:
        has_compacted = any(entry.get("subtype") == "compact_boundary" for entry in entries)
        collect = self._model_calls.collect_compaction if has_compacted else self._model_calls.collect
        with self.busy():
            await collect(partial(self._store, SUBPATH))
            await self._store(subpath, entries)
        if any(entry.get("type") == EXIT for entry in entries):
            await self.end()

    async def observe(self, message: Message) -> None:
        """Take one of the SDK's messages. Only a result waits for a write, so that streams stay ahead of entries."""
        if isinstance(message, ResultMessage):
            await self.record_result(message)
        elif isinstance(message, SystemMessage) and message.subtype == "api_retry":
            self.requests.hear_retry()
        elif isinstance(message, StreamEvent) and not message.parent_tool_use_id:
            self.is_in_turn = True
            if self.requests.hear_stream(message.event):
                self._tasks.add(task := asyncio.create_task(self._follow_stream()))
                task.add_done_callback(self._tasks.discard)

    async def record_result(self, message: ResultMessage) -> None:
        """Store the running total at the end of a turn, and why the turn failed if it did."""
        refusal, self.is_in_turn = self.refusal, False
        self.requests.hear_result()

        def end_turn(step: Step, _: SessionMirror) -> None:
            if by_model := running_totals({"modelUsage": message.model_usage or {}}):
                step.add(ev.RunningTotal(by_model=by_model))
            if self._model_calls.is_idle:
                self.requests.fail(LANE, UNSENT)
            if message.subtype.startswith("error_max_"):
                self.requests.fail(None, UNSENT)
            self.requests.free_prompts()
            if refusal:
                step.finish(refusal)
            elif message.is_error and not (message.terminal_reason or "").startswith("aborted"):
                error = "; ".join(message.errors or ()) or message.result or message.subtype
                step.add(ev.SessionFinished(status="failed", error=error))

        await self._model_calls.collect(partial(self._store, SUBPATH))
        if not self.lost_claim:  # the session is the winner's
            await self.step(end_turn)

    async def end(self, error: BaseException | None = None) -> None:
        """Record that nothing more will be heard of the process, because of `error` if that is given."""

        def end_requests(step: Step, _: SessionMirror) -> None:
            failure = Failure(error, "error") if error and exit_status(error) == "error" else STOPPED
            self.requests.fail_all(failure, failure if self.is_in_turn or self._has_failed_to_store else UNSENT)
            self.requests.free_prompts()
            if error and self.is_in_turn:
                self.is_in_turn = False
                step.finish(error)

        self.has_ended = True
        try:
            await self.step(end_requests)
        except EventSinkError:
            self._recorder.give_up_requests()
        self.claims.release_all()

    async def _follow_stream(self) -> None:
        with suppress(EventSinkError):  # the next hook or entry meets the same error, and can report it
            await self.step(lambda *_: None)

    async def _store(self, subpath: str | None, entries: list[Json]) -> None:
        def add(step: Step, session: SessionMirror) -> list[ev.Event]:
            events, options = self._events(session, subpath, entries), self._settings.options
            if options.fork_session and options.resume and any(event.inherited for event in events):
                link = forked_from(options.resume)  # the CLI's copies do not name their parent
                events += [link] if session.is_new(link.uuid) else []
            self.requests.add(events)
            return events

        try:
            for event in await self.step(add) if entries else ():
                self._note_stored(event)
        except SessionDeletedError as error:  # the SDK would only try again, and the next hook stops the run
            self.refusal = error
        except Exception:
            self._has_failed_to_store = True
            raise

    def _note_stored(self, event: ev.Event) -> None:
        if isinstance(event, ev.Message):
            self.open_calls.update(call.id for call in event.tool_calls)
        elif isinstance(event, ev.Interrupt):
            deferred = [call.id for call in event.pending_tool_calls]
            self.open_calls.difference_update(deferred)
            self.claims.release(*deferred)
        elif isinstance(event, ev.ToolResult):
            self.open_calls.discard(event.tool_call_id)
            self.outcomes.pop(event.tool_call_id, None)
            self.claims.release(event.tool_call_id)
            if isinstance(self.refusal, MaskedArgumentsError):  # the caller's own hook has rejected the call
                self.refusal = None

    def _amend(self, event: ev.Event) -> ev.Event:
        if not (isinstance(event, ev.ToolResult) and event.audit):
            return super()._amend(event)
        outcome = self.outcomes.get(event.tool_call_id, {})
        changes: Json = {"error": outcome.get("error")}
        if (duration := outcome.get("duration_ms")) is not None:
            changes |= {"started_at": event.ts - timedelta(milliseconds=duration), "finished_at": event.ts}
        if outcome.get("is_interrupt"):
            changes["exit_status"] = "interrupted"
        return event.replace(audit=event.audit.model_copy(update=changes))
