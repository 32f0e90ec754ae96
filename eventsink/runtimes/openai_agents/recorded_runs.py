"""This module finds the calls of `Runner.run` in a recording, and cancels a rerun where its recording was cancelled."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from agents import AgentsException

from eventsink.errors import EventSinkError
from eventsink.events import Audit, Custom, Event, Message, ModelRequest, RequestFinished, SessionFinished, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import to_items
from eventsink.rerun.errors import recorded_exception
from eventsink.runtimes.openai_agents.model import FAILURE_EVENTS
from eventsink.runtimes.openai_agents.pauses import STANDING_DECISION
from eventsink.runtimes.openai_agents.run import CALLER_RAISED

PATIENCE = 1.0  # seconds


@dataclass(slots=True)
class RecordedRun:
    """A recorded run lasts from its input to its end, through any pauses.

    Attributes:
        requests: How many of the main lane's requests have yet to be made.
        standing: The ids of the calls that were decided with `always_approve` or `always_reject`.
        needs_stream: Whether a request failed in a way that only a stream can.
        was_cut: Whether a request or a tool was interrupted.
        caller_raised: Whether the run's error came from the code that read its stream.
        lost_reply: Whether the SDK never saved the last reply.
        cancel: Cancels the new run.
    """

    input: list[Json] = field(default_factory=list)
    has_begun: bool = False
    requests: int = 0
    standing: set[str] = field(default_factory=set)
    hosted_decisions: dict[str, Json] = field(default_factory=dict)
    needs_stream: bool = False
    was_cut: bool = False
    caller_raised: bool = False
    tool_errors: set[str | None] = field(default_factory=set)
    lost_reply: bool = False
    ending: SessionFinished | None = None
    cancel: Callable[[], object] = bool

    @property
    def error(self) -> Exception | None:
        return recorded_exception(self.ending.error) if self.ending and self.ending.error else None

    @property
    def was_cancelled(self) -> bool:
        """This is true if the caller ended the run. What a guardrail or a tool cuts short, it will cut short again."""
        is_cut = self.ending and (self.ending.status == "interrupted" or self.was_cut or self.caller_raised)
        return bool(is_cut) and not isinstance(self.error, AgentsException | EventSinkError)

    async def cancel_here(self) -> NoReturn:
        self.cancel()
        await asyncio.sleep(PATIENCE)  # the cancellation arrives here, unless the SDK shields this task
        raise asyncio.CancelledError

    def was_cancelled_in(self, audit: Audit) -> bool:
        """Return whether the caller ended the run during a tool."""
        return self.was_cancelled and audit.exit_status == "interrupted"

    def note_hosted_decision(self, event: Event) -> bool:
        """Keep an answer to a hosted MCP server's request for approval, and return whether the event is one."""
        item: Json = (event.native if isinstance(event, Message) else None) or {}
        if is_answer := item.get("type") == "mcp_approval_response":
            self.hosted_decisions[item["approval_request_id"]] = item
        return is_answer

    def note(self, event: Event) -> None:
        match event:
            case ModelRequest(agent_id=None):
                self.requests += 1
            case RequestFinished():
                self.was_cut |= event.status == "interrupted"
                self.needs_stream |= bool(event.text) or (event.error or "").partition(": ")[0] in FAILURE_EVENTS
            case ToolResult() if event.audit:
                self.was_cut |= event.audit.exit_status == "interrupted"
                self.tool_errors.add(event.audit.error)
            case Custom(name="withheld_output"):
                self.lost_reply = True
            case Custom() if event.name == STANDING_DECISION:
                self.standing.add(event.data["tool_call_id"])
            case Custom() if event.name == CALLER_RAISED:
                self.caller_raised = True
            case SessionFinished():
                self.ending = event
                self.was_cut |= bool(event.error) and event.error in self.tool_errors


def recorded_runs(events: Iterable[Event]) -> dict[int, list[RecordedRun]]:
    """Return the runs by the turn of their last prompt. The very last may hold only input that was never sent."""
    runs: defaultdict[int, list[RecordedRun]] = defaultdict(list)
    run, turn, has_requests = RecordedRun(), 0, False
    for event in events:
        has_requests |= isinstance(event, ModelRequest)
        is_answer = run.has_begun and not run.ending and run.note_hosted_decision(event)
        turn += isinstance(event, Message) and event.role == "user" and not (event.synthetic or event.agent_id)
        if not is_answer and _is_input(event, is_between_runs=bool(run.ending) or not run.has_begun):
            assert isinstance(event, Message | ToolResult)
            if run.has_begun:
                run = RecordedRun()
            run.input += to_items(event, {})
            continue
        if run.ending and _begins_without_input(event):
            run = RecordedRun()
        is_reply = isinstance(event, Message) and event.model and not has_requests
        if not run.has_begun and (is_reply or isinstance(event, ModelRequest | SessionFinished)):
            run.has_begun = True
            runs[max(turn, 1)].append(run)
        run.note(event)
    if not run.has_begun:
        runs[turn].append(run)
    return runs


def _begins_without_input(event: Event) -> bool:
    """Return whether an event after a run's end is another's: one that retries it, or was cancelled as it started."""
    if isinstance(event, ModelRequest):
        return bool(event.agent)  # a compaction has none
    return isinstance(event, SessionFinished) and event.status == "interrupted"


def _is_input(event: Event, is_between_runs: bool) -> bool:
    """Return whether the caller gave an item. What a model or a tool gave names that model or its agent."""
    if not isinstance(event, Message | ToolResult) or event.agent_id or getattr(event, "synthetic", None):
        return False
    if isinstance(event, Message) and event.role in ("user", "system", "developer"):
        return True
    made_by = event.model if isinstance(event, Message) else event.audit
    return is_between_runs and not (
        made_by or event.agent or event.inherited
    )  # a compaction repeats calls as inherited
