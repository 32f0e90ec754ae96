"""A `Step` turns what a runtime has just done into the events of one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from eventsink.errors import (
    AlreadyResumedError,
    BudgetExceededError,
    EventSinkError,
    InvalidArgumentError,
    StorageError,
)
from eventsink.events import (
    Approval,
    Audit,
    Event,
    Interrupt,
    InterruptCleared,
    Message,
    ModelRequest,
    RequestDetails,
    SessionFinished,
    ToolCall,
    ToolResult,
    Usage,
    new_uuid,
)
from eventsink.events.usage_reading import NOT_RECORDED
from eventsink.events.values import Json
from eventsink.projections.state import SessionState
from eventsink.recording import pauses
from eventsink.recording.audit import SESSION_STATUS, describe, exit_status
from eventsink.recording.conversation import Conversation
from eventsink.recording.failures import causes, request_status
from eventsink.recording.items import CallKey
from eventsink.recording.registry import registry_update
from eventsink.recording.request_fields import Sent, context_field, settings_field, tools_field
from eventsink.recording.requests import RunningRequest
from eventsink.recording.run import RunState
from eventsink.recording.tools import RunningTool, free_call
from eventsink.session.engine import Engine
from eventsink.session.orphans import INTERRUPTED


@dataclass(slots=True)
class StepInternals:
    """These are a step's parts that only eventsink's own modules use.

    Attributes:
        engine: The session, or None if a lenient sink could not lock it.
        lane: The `agent_id` and `agent` of the step's events.
        tools: The calls that the step has marked as running.
        started_tools: The tools whose time counts from when the step has been stored.
        is_claim: Whether the batch claims a pause, and so must be synced before any tool runs.
        reports_failure: Whether the step ends the run with an error, so that it need raise none of its own.
    """

    run: RunState
    engine: Engine | None
    lane: Json
    list_in_memory: Conversation | None
    save_progress: Callable[[RunningRequest], None]
    started: list[RunningRequest] = field(default_factory=list)
    ended: list[RunningRequest] = field(default_factory=list)
    tools: list[CallKey] = field(default_factory=list)
    started_tools: list[RunningTool] = field(default_factory=list)
    claimed: set[str] = field(default_factory=set)
    is_claim: bool = False
    reports_failure: bool = False

    @property
    def state(self) -> SessionState | None:
        return self.engine.state if self.engine else None

    @property
    def conversation(self) -> Conversation:
        if self.list_in_memory is None:
            raise InvalidArgumentError("This needs a codec. Give the RunRecorder one, or add the events yourself.")
        return self.list_in_memory

    def start_timers(self) -> None:
        for tool in self.started_tools:
            tool.internals.restart()


class Step:
    """A step collects the events of one batch, while no other writer can change the session.

    Get one from `RunRecorder.step`. Wherever a method takes `fields`, they are fields of the event that it makes, such
    as another lane's `agent_id`.

    Attributes:
        events: The events so far.
    """

    def __init__(self, internals: StepInternals) -> None:
        """Use `RunRecorder.step`."""
        self.events: list[Event] = []
        self.internals, self._run, self._lane = internals, internals.run, internals.lane

    def add(self, *events: Event) -> None:
        """Add `events` of any type as they are."""
        self.events += events

    def set_messages(
        self, items: Sequence[Json], *, fields_at: Mapping[int, Json] | None = None, **fields: Any
    ) -> list[Message | ToolResult]:
        """Make the context equal to the runtime's list of `items`, and return the events of those that are new.

        The recorder keeps the items, so pass copies of any that the runtime will change. New events get `fields`,
        and whatever `fields_at` has for their position in the list.
        """
        conversation, shared = self.internals.conversation, self._lane | fields

        def make(at: int, **own: Any) -> Message | ToolResult:
            return conversation.codec.to_event(items[at], **shared | (fields_at or {}).get(at, {}) | own)

        self.add(*(events := conversation.set_items(items, conversation.match(items), make)))
        return [event for event in events if isinstance(event, Message | ToolResult)]

    def add_message(self, item: Json, **fields: Any) -> Message | ToolResult:
        """Add one `item` to the end of the context, and return its event, which gets `fields`."""
        conversation = self.internals.conversation
        self.add(event := conversation.add(conversation.codec.to_event(item, **self._lane | fields), item))
        return event

    def set_tools(self, tools: Iterable[Any]) -> None:
        """Record the hashes of the agent's `tools`, for `EventStore.resume` to check, unless the session has them."""
        state = self.internals.state
        self.add(*registry_update(tools, state.meta.tool_registry_hash if state else None))

    def check_budgets(self) -> None:
        """Raise `BudgetExceededError` if a budget on the sink's bus refuses more. The step is still stored."""
        channel, state = self._run.channel, self.internals.state
        if (signal := channel.sink.bus.request_signal).receivers:
            signal.send(channel.session_id, tags=(state.meta.tags if state else {}) | self._run.tags)

    def start_request(
        self,
        model: str | None,
        *,
        settings: Mapping[str, Any] | None = None,
        tools: Iterable[Any] = (),
        sent: Iterable[Sent] | None = None,
        check_budgets: bool = True,
        **fields: Any,
    ) -> RunningRequest:
        """Put a model request on record. Send it only after the step, and end it in a later one.

        Args:
            model: The model that is asked for.
            settings: The request's other parameters. Keys and passwords among them are masked.
            tools: The tools that the model is offered, in any form that `ToolSpec.of` reads.
            sent: What the model is sent, if that is not the lane's context: ranges of positions in the context, and
                events for the messages that it lacks. `range(-2, 0)` is the context's last two.
            check_budgets: Pass False if the request cannot be stopped.
            fields: Other fields of the `ModelRequest`, such as `provider` and `instructions`.

        Raises:
            BudgetExceededError: A budget refuses the request.
        """
        if check_budgets:
            self.check_budgets()
        parts: Json = {
            "settings": settings_field(settings),
            "tools": tools_field(tools),
            "context": context_field(sent),
        }
        parts |= {"tags": self._run.tags or None} | self._lane | fields
        event = ModelRequest(model=model, **parts)
        mark = None
        with suppress(StorageError):  # without its mark, a report takes the request for lost until it is answered
            mark = self._run.channel.delivery.mark_request_running(event.uuid)
        self.add(event)
        self.internals.started.append(request := RunningRequest(event, mark, self.internals.save_progress))
        return request

    def describe_request(
        self,
        request: RunningRequest,
        *,
        settings: Mapping[str, Any] | None = None,
        tools: Iterable[Any] = (),
        **fields: Any,
    ) -> None:
        """Add what the runtime has said of a request since it was sent. The request may have ended.

        Args:
            request: The request.
            settings: Its parameters, as for `start_request`.
            tools: Its tools, as for `start_request`.
            fields: Other fields of the `RequestDetails`, such as `instructions` and `has_context`.
        """
        parts: Json = {"settings": settings_field(settings), "tools": tools_field(tools)}
        self.add(RequestDetails(**parts | request.internals.link | fields))

    def finish_request(
        self, request: RunningRequest, usage: Sequence[Usage] | None, message_uuids: Sequence[str] = ()
    ) -> None:
        """Record that a request was answered. A request that has already ended is left alone.

        Args:
            request: The request.
            usage: What it used. None means that the provider did not say, which makes reports incomplete. An empty list
                means that it was free, as an answer from a local cache is.
            message_uuids: The uuids of the messages that the response became.
        """
        if self._end(request):
            self.add(*request.internals.response_events(usage, message_uuids))

    def fail_request(
        self,
        request: RunningRequest,
        error: BaseException | str,
        *,
        usage: Sequence[Usage] | None = None,
        status: Literal["refused", "error", "interrupted"] | None = None,
    ) -> None:
        """Record that a request did not complete. Unless it was refused, its progress counts as a lower bound.

        Args:
            request: The request. One that has already ended is left alone.
            error: What was raised, or a description of it.
            usage: What it used, if that is known in spite of the failure.
            status: How it ended. By default this is worked out from `error`.
        """
        if self._end(request):
            state, is_raised = request.internals, isinstance(error, BaseException)
            found = request_status(error, state.has_output or bool(usage)) if is_raised else "error"  # type: ignore[arg-type]
            self.add(*state.failure_events(status or found, _text_of(error), usage))

    def mark_unrecorded(self, what: str, **fields: Any) -> None:
        """Mark the session's cost as a lower bound, for a request that is billed and cannot be recorded.

        Args:
            what: What made the request, such as `"the title"`. The note has it, and it must not quote the conversation.
            fields: Fields of the `Usage`, such as its `model`.
        """
        note = f"The adapter for {self._run.program or 'this program'} {NOT_RECORDED} {what}"
        self.add(Usage(lower_bound=True, note=note, **self._lane | fields))

    def start_tool(self, call: ToolCall, *, is_listed: bool = False, **fields: Any) -> RunningTool:
        """Make sure that a tool's call is on record. Run the tool only after the step, from whose end its time counts.

        Args:
            call: The call, with the arguments that the tool will get.
            is_listed: Whether a call that is not stored yet belongs in the context. If not, it is only audited.
            fields: Fields for the message of such a call.

        Raises:
            MaskedArgumentsError: The call was read back from a log in which redaction had changed its arguments.
        """
        self.internals.started_tools.append(tool := self._store_call(call, is_listed, fields))
        return tool

    def _store_call(self, call: ToolCall, is_listed: bool, fields: Json) -> RunningTool:
        self.check_arguments(call)
        call = call.model_copy(update={"side_effect": call.side_effect or self._run.side_effects.get(call.name)})
        conversation, state, fields = self.internals.list_in_memory, self.internals.state, self._lane | fields
        if conversation:
            caller = conversation.caller_of(call.id)
            if caller and free_call(conversation, [(caller, call.id)]):
                conversation.running.add((caller, call.id))
                self.internals.tools.append((caller, call.id))
                return RunningTool(call, caller, True)
        elif state is None or state.open_calls.answered_by(fields | {"tool_call_id": call.id}):
            return RunningTool(call, None, True)
        message = Message(role="assistant", content=[call], synthetic=not is_listed or None, **fields)
        self.add(
            conversation.add(message, conversation.codec.to_item(message)) if conversation and is_listed else message
        )
        return RunningTool(call, message.uuid, is_listed)

    def check_arguments(self, call: ToolCall) -> None:
        """Raise `MaskedArgumentsError` if `call` has arguments that redaction put in the place of the real ones."""
        if engine := self.internals.engine:
            pauses.check_arguments(engine.log, engine.state, call)

    def finish_tool(self, tool: RunningTool, audit: Audit, content: Any = None, **fields: Any) -> ToolResult:
        """Record the result of a tool, and return it. It replaces the result of an earlier attempt in the context.

        Args:
            tool: The tool that has ended.
            audit: How it ended, from `tool.audit`.
            content: What the model is told. For a tool that raised, the default is its error.
            fields: Other fields of the result.
        """
        if content is None and audit.exit_status != "ok":
            content = INTERRUPTED if audit.exit_status == "interrupted" else audit.error
        fields = self._lane | {"is_error": audit.exit_status != "ok", "call_message_uuid": tool.message_uuid} | fields
        result = ToolResult(tool_call_id=tool.call.id, content=content, audit=audit, **fields)
        conversation = self.internals.list_in_memory
        if conversation and tool.is_listed:
            conversation.running.discard((tool.message_uuid, tool.call.id))
            self.add(*conversation.add_result(result, conversation.codec.to_item(result)))
        else:
            self.add(result)
        return result

    def pause(self, calls: Iterable[ToolCall], reason: str = "approval", **fields: Any) -> None:
        """Record that the run has stopped for `reason`, with `calls` waiting. Put what resumes it in `fields`."""
        pending = list(calls)
        self._run.claimed.difference_update(call.id for call in pending)
        self.add(Interrupt(reason=reason, pending_tool_calls=pending, **self._lane | fields))

    def resume(
        self, call_ids: Iterable[str] = (), decisions: Iterable[Approval] = (), *, repeat: bool = False, **fields: Any
    ) -> None:
        """Claim the pause that some calls wait in, so that no other run can. Without calls, abandon the lane's pause.

        The step is then synced whatever the sink's policy, and raises if that fails. Run the tools only after it.

        Args:
            call_ids: The ids of the waiting calls that this run is about to answer.
            decisions: The approvals and rejections to record with the claim.
            repeat: Go on even if another run has claimed these calls.
            fields: Fields for the `InterruptCleared`.

        Raises:
            AlreadyResumedError: Another run has claimed the pause, or it was abandoned.
        """
        internals, fields = self.internals, self._lane | fields
        asked = set(call_ids)
        wanted, engine = asked - self._run.claimed - internals.claimed, internals.engine
        if wanted:
            self._check_can_claim()
        self.add(*decisions)
        if engine is None or (asked and not wanted):
            return
        log, state = engine.log, engine.state
        if not repeat and pauses.were_paused(log, state, wanted - state.awaiting_approval.keys()):
            raise pauses.already_resumed(engine.session.id)
        lanes = {state.awaiting_approval[id_] for id_ in wanted & state.awaiting_approval.keys()}
        internals.claimed |= wanted
        for interrupt in pauses.open_interrupts(log, state, lanes if asked else [fields["agent_id"]]):
            uuid = f"{interrupt['uuid'][:1000]}:cleared"  # an older eventsink that claims it too then gets a conflict
            if all(event.uuid != uuid for event in self.events):
                own: Json = {"by": f"run {new_uuid()}"} | fields | {"agent_id": interrupt.get("agent_id")}
                self.add(InterruptCleared(uuid=uuid, **own))
                internals.claimed.update(call["id"] for call in interrupt.get("pending_tool_calls", ()) if asked)
                internals.is_claim |= bool(asked)

    def claim(self, interrupt: Interrupt, decisions: Iterable[Approval] = (), *, repeat: bool = False) -> None:
        """Claim the pause `interrupt`, as `resume` would with `decisions` and `repeat`.

        Use this where the interrupt is at hand: a later pause whose calls have the same ids is not taken for it.
        """
        self._check_can_claim()
        engine, lane = self.internals.engine, interrupt.agent_id
        waiting = pauses.open_interrupts(engine.log, engine.state, [lane]) if engine else []
        if any(each["uuid"] == interrupt.uuid for each in waiting):
            self.resume(decisions=decisions, agent_id=lane)
        elif repeat or engine is None:
            self.add(*decisions)
        else:
            raise pauses.already_resumed(engine.session.id)
        self.internals.is_claim = True

    def finish(self, error: BaseException | str | None = None, *, status: str | None = None) -> None:
        """Record the end of the run, and fail any of its requests that are still open. A subagent's end sets no status.

        Args:
            error: What the run raised, or a description of it.
            status: The session's status. By default `error` makes it `completed`, `crashed` or `interrupted`.
        """
        is_main = self._lane["agent_id"] is None
        for request in list(self._run.requests.values()):
            if is_main or request.internals.event.agent_id == self._lane["agent_id"]:
                self.fail_request(request, error or "the run ended first", status=None if error else "interrupted")
        self.internals.reports_failure = error is not None
        raised = list(causes(error)) if isinstance(error, BaseException) else []
        if is_main and not any(isinstance(each, AlreadyResumedError) for each in raised):  # the winner goes on
            outcomes = [exit_status(each) for each in raised] or ["error" if error else "ok"]
            outcome = "interrupted" if any(isinstance(each, BudgetExceededError) for each in raised) else outcomes[0]
            self.add(
                SessionFinished(status=status or SESSION_STATUS[outcome], error=_text_of(error) if error else None)
            )

    def _check_can_claim(self) -> None:
        channel = self._run.channel
        if self.internals.engine is None and not channel.sink.bus.batch_signal.is_muted:
            raise EventSinkError(
                f"Session {channel.session_id!r} cannot be written now, so its pause was not claimed and no tool was "
                "run. Try again."
            )

    def _end(self, request: RunningRequest) -> bool:
        is_open = request.is_open and request not in self.internals.ended
        if is_open:
            self.internals.ended.append(request)
        return is_open


def _text_of(error: BaseException | str) -> str:
    return error if isinstance(error, str) else describe(error)
