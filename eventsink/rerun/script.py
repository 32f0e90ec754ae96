"""A script is a recorded session in the form that a rerun serves it: turns, responses and tool results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from eventsink.errors import InvalidArgumentError
from eventsink.events import (
    Approval,
    Event,
    Message,
    ModelRequest,
    RequestFinished,
    SessionFinished,
    ToolCall,
    ToolResult,
    Usage,
    hash_arguments,
)
from eventsink.events.codec import from_record
from eventsink.projections.meta import named_program, starts_turn
from eventsink.rerun.errors import recorded_exception
from eventsink.session.exchanges import ExchangeReader
from eventsink.session.state import empty_state, fold
from eventsink.storage.backend import StoredSession


@dataclass(slots=True, eq=False)
class ScriptedResponse:
    """This is what came of one request. `failure` says how it failed, and `is_lost` that the recording stops at it."""

    replies: list[Message] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)
    failure: RequestFinished | None = None
    is_lost: bool = False
    request: ModelRequest | None = None
    key: str | None = None  # the request's key for matching, once that has been worked out

    @property
    def error(self) -> Exception | None:
        """This is the exception to raise in the model's place, if the request failed."""
        return recorded_exception(self.failure.error or self.failure.status) if self.failure else None


@dataclass(slots=True, eq=False)
class ScriptedCall:
    """This is a call with the decision on it, and a result for each time that its tool ran."""

    turn: int
    call: ToolCall
    decision: Approval | None = None
    results: list[ToolResult] = field(default_factory=list)
    served: int = 0
    decided_for: str | None = None  # the id of the new call that has been given the decision

    @property
    def was_edited(self) -> bool:
        """This is true if the tool ran on other arguments than the call has, as after an approval that changed them."""
        hashes = {each.audit.args_hash for each in self.results if each.audit}
        return not self.call.masked and not hashes <= {None, hash_arguments(self.call.arguments)}


@dataclass(slots=True)
class ScriptedTurn:
    """This is a prompt with the responses that followed it and the first message, both by lane, and its run's error."""

    number: int
    prompt: Message
    responses: defaultdict[str | None, list[ScriptedResponse]] = field(default_factory=lambda: defaultdict(list))
    openings: dict[str | None, str] = field(default_factory=dict)
    error: str | None = None
    results: set[str] = field(default_factory=set)  # the uuids of the tool results that came in this turn


class Script:
    """A script reads the session of one `program`. One that predates programs may have only these `native_formats`."""

    def __init__(self, session: StoredSession, program: str, native_formats: Collection[str]) -> None:
        self.turns: list[ScriptedTurn] = []
        self.opening = ScriptedTurn(1, Message(role="user", content=""))  # what came before the first prompt
        self.calls: list[ScriptedCall] = []
        self._by_id: dict[str, ScriptedCall] = {}
        self._requests: dict[str, ScriptedResponse] = {}
        self._last_in_lane: dict[str | None, Event] = {}
        state, reader, formats = empty_state(session.id), ExchangeReader(), set[str | None]()
        with session.read() as log:
            events = []
            for record in log.forward():
                reader.apply(event := from_record(record.fields), fold(log, state, [record]))
                events.append((event, starts_turn(record.fields)))
                formats.add(event.native_format if isinstance(event, Message) else None)
        self.events = [event for event, _ in events]
        other = named_program(state.meta) or min(filter(None, formats.difference(native_formats)), default=program)
        if other != program:
            raise InvalidArgumentError(
                f"Session {session.id!r} was recorded by {other}, so it cannot be rerun on {program}. "
                "`eventsink diff` compares any two sessions."
            )
        for exchange in reader.exchanges():
            status = exchange.finished.status if exchange.finished else "ok" if exchange.usage else "lost"
            failure = None if status == "ok" else exchange.finished
            response = ScriptedResponse(exchange.replies, exchange.usage, failure, status == "lost", exchange.request)
            self._requests[exchange.request.uuid] = response
        for event, is_prompt in events:
            if is_prompt and isinstance(event, Message):
                self.turns.append(ScriptedTurn(len(self.turns) + 1, event))
            self._apply(event, self.turns[-1] if self.turns else self.opening)
        if not self.turns:
            raise InvalidArgumentError(f"Session {session.id!r} holds no prompt, so there is nothing to rerun.")

    def _apply(self, event: Event, turn: ScriptedTurn) -> None:
        match event:
            case ModelRequest():
                turn.responses[event.agent_id].append(self._requests[event.uuid])
            case Message():
                turn.openings.setdefault(event.agent_id, event.text)
                for call in event.tool_calls:
                    self._by_id[call.id] = ScriptedCall(turn.number, call)
                    self.calls.append(self._by_id[call.id])
                if not self._requests:
                    self._add_without_request(event, turn)
            case ToolResult() if made := self._by_id.get(event.tool_call_id):
                turn.results.add(event.uuid)
                # A runtime's own wording of a result is stored with the same audit, and is no second run.
                if not (made.results and _run_id(made.results[-1]) == _run_id(event)):
                    made.results.append(event)
            case Approval() if made := self._by_id.get(event.tool_call_id):
                made.decision = event
            case Usage() if not self._requests and (responses := turn.responses.get(event.agent_id)):
                responses[-1].usage.append(event)
            case SessionFinished():
                turn.error = event.error
        if isinstance(event, Message | ToolResult | Usage):
            self._last_in_lane[event.agent_id] = event

    def _add_without_request(self, message: Message, turn: ScriptedTurn) -> None:
        """Take the model's messages that follow one another for one response, in a session that has no requests."""
        if message.role == "assistant" and not message.synthetic:
            last, responses = self._last_in_lane.get(message.agent_id), turn.responses[message.agent_id]
            if not (responses and responses[-1].replies[-1] is last):
                responses.append(ScriptedResponse())
            responses[-1].replies.append(message)


def _run_id(result: ToolResult) -> str | None:
    return result.audit.step_id if result.audit else None
