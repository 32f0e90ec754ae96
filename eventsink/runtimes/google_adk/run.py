"""`AdkRun` stores the events, tools and pauses of one invocation."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from google.adk.events import Event as AdkEvent
from google.adk.sessions import Session
from google.adk.tools.tool_confirmation import ToolConfirmation

from eventsink.events import Approval, Message, ToolCall, ToolResult
from eventsink.events.provider_usage.common import marked, unpriced_fee
from eventsink.events.values import Json
from eventsink.recording.pauses import already_resumed, open_interrupts
from eventsink.recording.recorder import RunRecorder, start_lane_from
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.google_adk.history import CODEC, OF_A_NODE, pieces_of, requested_calls, saved
from eventsink.runtimes.google_adk.sent import SentContents
from eventsink.runtimes.google_adk.usage import usage_of
from eventsink.runtimes.google_adk.view import AdkView

if TYPE_CHECKING:
    from eventsink.runtimes.google_adk.serving import AdkRerun

_LIVE_FEES = unpriced_fee("a live run's searches and transcription")  # ADK reports them apart from the counts


@dataclass(eq=False)
class AdkRun:
    """A run belongs to the `Session` object that ADK has loaded for it.

    Attributes:
        early: The replies and results that are stored, and that ADK has yet to make events of, by agent or call id.
        subagents: The runs inside this one's tools, by the ids of their own ADK sessions.
        has_begun: Whether the plugin has seen the run begin. Without the plugin, usage is taken from the events.
        is_live: Whether this is a `run_live`, which has many prompts and makes no requests that the plugin sees.
        billed_summaries: The ids of the compactions' events whose requests are on record.
    """

    recorder: RunRecorder
    repeat_approved: bool = False
    serving: AdkRerun | None = None
    lane: str | None = None
    has_begun: bool = False
    has_ended: bool = False
    is_live: bool = False
    billed_summaries: set[str] = field(default_factory=set)
    tools: dict[str, RunningTool] = field(default_factory=dict)
    early: dict[tuple[str | None, ...], list[Message | ToolResult]] = field(default_factory=dict)
    subagents: dict[str, AdkRun] = field(default_factory=dict)
    sent: SentContents = field(default_factory=SentContents)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of the session belongs to the same run

    def start_from(self, view: AdkView) -> None:
        """Give the run what `view` has read, so that it need not read the context again."""
        run = self.recorder.internals
        run.log_id, run.has_read, self.sent = view.state.meta.log_id, True, view.sent
        start_lane_from(self.recorder, view.context, view.state)

    def store_event(self, step: Step, event: AdkEvent, session: Session) -> None:
        is_prompt = event.author == "user" and (self.is_live or not self.has_begun)
        if not self.lane:
            self._resume(step, event, session, is_prompt)
        waiting = {*event.actions.requested_tool_confirmations, *event.actions.requested_auth_configs}
        pieces = pieces_of(event.content, waiting)
        parts = [self._store_item(step, piece, event, is_prompt) if is_item else piece for piece, is_item in pieces]
        if not self._is_billed(event):
            step.add(*usage_of(event, None, **marked(step.internals.lane, [_LIVE_FEES] if self.is_live else [])))
        if not self.lane:
            envelope = event.model_dump(mode="json", exclude_defaults=True, exclude_none=True, exclude={"content"})
            step.add(saved("event", envelope | {"role": event.content and event.content.role, "parts": parts}))
            if calls := requested_calls([event]):
                for call in (call for key, call in calls.items() if key.startswith(OF_A_NODE)):  # no model made it
                    step.add_message(CODEC.to_item(Message(role="assistant", content=[call])), agent=event.author)
                step.pause([*_waiting_calls(step), *calls.values()], agent=event.author)

    def finish(self, step: Step, error: BaseException | None = None) -> None:
        if error or not (self.has_ended or _waiting_calls(step)):
            step.finish(error)
        self.has_ended = True

    def _is_billed(self, event: AdkEvent) -> bool:
        """Return whether the request that gave an event is on record already."""
        return event.id in self.billed_summaries if event.actions.compaction else self.has_begun and not self.is_live

    def _store_item(self, step: Step, item: Json, event: AdkEvent, is_prompt: bool) -> str:
        """Return the uuid of an item's record. If a callback has changed the item, it replaces the early record."""
        call_id, conversation = CODEC.answered_call(item), step.internals.conversation
        fields: Json = {} if event.author == "user" else {"agent": event.author}
        if item.get("role") == "user" and not is_prompt:
            fields["synthetic"] = True
        elif early := self.early.get((call_id,) if call_id else (event.author, event.branch)):
            uuid, entries = early.pop(0).uuid, conversation.entries
            at = next((at for at in reversed(range(len(entries))) if entries[at].event.uuid == uuid), None)
            if at is not None:
                if entries[at].item != item:
                    step.set_messages([*conversation.items[:at], item, *conversation.items[at + 1 :]], **fields)
                return conversation.entries[at].event.uuid
        if call_id and (tool := self.tools.pop(call_id, None)):  # another plugin has kept its end from ours
            fields["audit"] = tool.audit()
        return step.add_message(item, **fields).uuid

    def _resume(self, step: Step, event: AdkEvent, session: Session, is_prompt: bool) -> None:
        """Claim the calls that an event confirms or rejects. A new prompt abandons the pause."""
        responses = event.get_function_responses()
        if is_prompt and event.content and not responses:
            step.resume()
        answers = {each.id: each.response for each in responses if each.response}
        decisions = []
        for request_id, call in requested_calls(session.events if answers else ()).items():
            if request_id in answers:
                answer = ToolConfirmation.from_response_dict(answers[request_id])
                if answer.confirmed:
                    step.check_arguments(call)
                decision: Any = "approved" if answer.confirmed else "rejected"
                decisions.append(Approval(tool_call_id=call.id, decision=decision, native=answer.payload))
        if not decisions:
            return
        if (answered_at := _earlier_answer(session, answers)) is not None:
            if not self.repeat_approved:  # even if the same call waits again, that is for another answer
                raise already_resumed(session.id)
            del session.events[answered_at:]  # ADK repeats a call only if it has not seen it answered
        decided, waiting = {each.tool_call_id for each in decisions}, _waiting_calls(step)
        step.resume(decided, decisions, repeat=self.repeat_approved)
        if undecided := [call for call in waiting if call.id not in decided]:
            step.pause(undecided)


def _earlier_answer(session: Session, request_ids: Collection[str | None]) -> int | None:
    """Return the position of the first event that has answered any of these requests since it was last made."""
    places: dict[str | None, int] = {}
    for at, event in enumerate(session.events):
        for call in event.get_function_calls():
            places.pop(call.id, None)
        for response in event.get_function_responses():
            places.setdefault(response.id, at)
    return min((places[key] for key in request_ids if key in places), default=None)


def _waiting_calls(step: Step) -> list[ToolCall]:
    engine = step.internals.engine
    pauses = open_interrupts(engine.log, engine.state, [None]) if engine else []
    return [ToolCall(**call) for pause in pauses for call in pause.get("pending_tool_calls", ())]
