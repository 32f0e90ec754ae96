"""`Rerun` decides, for any runtime, what each request and each tool call of a rerun gets."""

from __future__ import annotations

import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from eventsink.comparison.texts import arguments_text
from eventsink.disk.filesystem import PathLike
from eventsink.errors import RerunStoppedError
from eventsink.events import Approval, Event, Message, ModelRequest, SessionStarted, ToolCall, ToolResult, Usage
from eventsink.events.base import now
from eventsink.events.redaction import MASK
from eventsink.garbage import collecting_seldom
from eventsink.recording.audit import describe
from eventsink.recording.channel import only_sink
from eventsink.recording.failures import causes
from eventsink.recording.requests import RunningRequest, ServedBill
from eventsink.rerun.baseline import Baseline, RerunStop
from eventsink.rerun.errors import CRASH, RecordedError, recorded_exception
from eventsink.rerun.options import RerunOptions
from eventsink.rerun.result import RerunResult
from eventsink.rerun.script import Script, ScriptedCall, ScriptedResponse, ScriptedTurn
from eventsink.session.backends import memory_backend
from eventsink.session.reader import SessionReader
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore

_LINKS = dict.fromkeys(("seq", "hash", "parent_uuid", "request_uuid", "message_uuid", "agent_id", "agent", "tags"))
_ARGUMENTS_SHOWN = 200


class StandIn(NamedTuple):
    """This is what stands in for a tool that does not run: its recorded `result`, or else the caller's own `value`."""

    result: ToolResult | None
    value: Any = None

    @property
    def error(self) -> Exception | None:
        """This is the exception to raise in the tool's place, if it raised one."""
        audit = self.result and self.result.audit
        return recorded_exception(audit.error) if audit and audit.error else None


class Rerun:
    """A rerun is one pass of an agent through a recording.

    A runtime's driver records the agent in `session_id` through `sink`. Its stand-in model asks `response`, and its
    tool hook asks `answer`. Each returns None where the real one is to be used. Once the rerun has stopped, both always
    raise, so a runtime that swallows the error gets no further. `notes` takes what a driver could not compare.
    """

    def __init__(
        self, source: SessionReader | PathLike, program: str, native_formats: Collection[str], options: RerunOptions
    ) -> None:
        options.check_modes()
        with collecting_seldom():
            self._baseline = Baseline(source, options)
            recorded, self._redact, self._mask = self._baseline.session, self._baseline.redact, self._baseline.mask
            self._script = Script(recorded, program, native_formats)
        options.check_turn(len(self._script.turns))
        self._options, self._answers = options, options.answers or {}
        self._calls: defaultdict[tuple[str, str], list[ScriptedCall]] = defaultdict(list)
        for each in self._script.calls:
            self._calls[self._key(each.call)].append(each)
        self._mutex, self._turn = threading.RLock(), self._script.turns[0]
        self._lanes: dict[str | None, str | None] = {None: None}  # the recorded lane of each new one, in this turn
        self._asked_about: set[str] = set()
        self._stopped: RerunStop | None = None
        self.notes: list[str] = []
        self.session_id = f"{recorded.id[:900]}-rerun-{os.urandom(4).hex()}"
        store = options.store or EventStore(memory_backend())
        self.sink = SessionPersistenceSink(store, strict=True, redact=self._redact)
        self.sink.internals.may_wait = options.store is not None
        self.sink.bus.emit(self.session_id, SessionStarted(parent_session_id=recorded.id, program=program))

    @property
    def session(self) -> SessionReader:
        return self.sink.store.session(self.session_id)

    @property
    def recorded_events(self) -> list[Event]:
        return self._script.events

    def turns(self) -> Iterator[ScriptedTurn]:
        """Yield the turns to run, until the rerun stops. A turn whose prompt the agent itself has added is skipped."""
        while not self._stopped:
            yield self._turn
            if self._stopped or self._turn is self._script.turns[-1]:
                return
            self._begin(self._turn.number + 1)

    def serve_opening(self) -> None:
        """Serve the requests that came before the first prompt, too. The driver makes them at the start of turn 1."""
        for lane, responses in self._script.opening.responses.items():
            self._script.turns[0].responses[lane][:0] = [each for each in responses if each.request]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the agent in this block. No other sink may be written, and an error that is new stops the rerun."""
        token = only_sink.set(self.sink)
        try:
            yield
        except Exception as error:
            is_known = any(isinstance(each, RecordedError) for each in causes(error))
            if not is_known and self._mask(describe(error)) != self._mask(self._turn.error or ""):
                self._stopped = self._stopped or RerunStop(self._turn.number, f"the agent raised {describe(error)}")
        finally:
            only_sink.reset(token)

    def stop(self, reason: str) -> NoReturn:
        self._stopped = self._stopped or RerunStop(self._turn.number, reason)
        raise RerunStoppedError(f"The rerun has stopped: {self._stopped.reason}")

    def is_model_live(self) -> bool:
        self._check_running()
        return self._options.is_model_live(self._turn.number)

    def is_tool_live(self, name: str) -> bool:
        self._check_running()
        self._asked_about.add(name)
        return self._options.is_tool_live(name, self._turn.number)

    def require_live(self, name: str, danger: str) -> None:
        """Stop before something that cannot be served, unless `tools` has its name. `danger` says what it would do."""
        if not self.is_tool_live(name):
            self.stop(f"{danger} for real. Remove it, or name {name!r} in tools=[...].")

    def set_aside(self, results: Collection[str]) -> None:
        """Serve no tool the results with these uuids, since the driver sends them as the application did."""
        for made in self._script.calls:
            made.results = [each for each in made.results if each.uuid not in results]

    def response(
        self, request: RunningRequest, hosted_tools: Iterable[str], *, is_parallel: bool = False
    ) -> ScriptedResponse | None:
        """Return the next recorded response for a request that has just been stored, which then costs nothing.

        Args:
            request: The request.
            hosted_tools: The names of the tools that its provider would run. A live model gets only live ones.
            is_parallel: Whether a lane's requests can run side by side. It then gets the response to one like it.
        """
        state = request.internals
        state.served = ServedBill([], "refused")  # in case the rerun stops here
        if response := self._next_response(state.event, is_parallel):
            state.served = ServedBill(_free_usage(response), response.failure.status if response.failure else None)
            return response
        if hosted := [name for name in hosted_tools if not self.is_tool_live(name)]:
            self.stop(f"the provider would run {', '.join(hosted)} for real. Remove that, or name it in tools=[...].")
        state.served = None
        return None

    def answer(self, call: ToolCall) -> StandIn | None:
        """Return what stands in for the tool of a call, which has the arguments that the model gave."""
        with self._mutex:
            made = self._find(call, lambda each: each.served < len(each.results))
            if self.is_tool_live(call.name):
                if (made and made.call.masked) or (self._redact and MASK in arguments_text(call.arguments)):
                    self.stop(f"{call.name} is live, and redaction has changed the arguments of its call.")
                return None
            self._baseline.served_tools.add(call.name)
            if made:
                made.served += 1
                return StandIn(made.results[made.served - 1])
        if call.name in self._answers:
            given = self._answers[call.name]
            return StandIn(None, given(call.arguments) if callable(given) else given)
        if self._find(call, lambda each: each.turn == self._turn.number and not each.results):
            self._reach_the_end()
        return self._stop_at_unknown(call)

    def enters_subagent(self, call: ToolCall) -> bool:
        """Return whether to run a call's subagent with its own model and tools served, or else to ask `answer`.

        This is for a runtime that names a subagent's lane after its call.
        """
        if self.is_tool_live(call.name):
            return True
        if made := self._find(call, lambda _: True):
            return made.call.id in self._script.turns[made.turn - 1].responses
        return call.name not in self._answers

    def recorded_call(self, call: ToolCall) -> ScriptedCall | None:
        """Return the recorded call that `answer` would serve next, or else one that has no result."""
        return self._find(call, lambda each: each.served < max(len(each.results), 1))

    def decisions(self, calls: Iterable[ToolCall]) -> list[Approval] | None:
        """Return the recorded decision on each waiting call, or None if the recording left them waiting too."""
        decided = []
        for call in calls:
            made = self._undecided(call)
            if made and made.decision:
                if self.is_tool_live(call.name) and made.was_edited:
                    self.stop(f"{call.name} is live, and was approved with other arguments than the model gave.")
                made.decided_for = call.id
                decided.append(
                    Approval(tool_call_id=call.id, **made.decision.model_dump(include={"decision", "by", "reason"}))
                )
            elif made and not made.results:
                return None
            elif (made or call.name in self._answers) and not self.is_tool_live(call.name):
                decided.append(Approval(tool_call_id=call.id, decision="approved"))  # no tool runs on this
            else:
                self.stop(f"the call to {call.name} waits for a decision that the recording lacks.")
        return decided

    def was_decided(self, call: ToolCall) -> bool:
        """Return whether the recording has a decision on a waiting call."""
        made = self._undecided(call)
        return bool(made and made.decision)

    def decision_on(self, call_id: str) -> Approval | None:
        """Return the recorded decision that `decisions` has given to a call."""
        given = (each for each in self._script.calls if each.decided_for == call_id and not each.served)
        made = min(given, key=lambda each: each.turn != self._turn.number, default=None)
        return made.decision if made else None

    def rejection_text(self, call_id: str) -> str | None:
        """Return what the recording told the model of a call that `decisions` has rejected."""
        for each in self._script.calls:
            if each.decided_for == call_id and each.decision and each.decision.decision == "rejected" and each.results:
                return each.results[0].text
        return None

    def ignore_order(self) -> None:
        """Compare this turn whatever the order of its steps, since one conversation has had parallel branches."""
        self._baseline.unordered.add(self._turn.number)

    def result(self) -> RerunResult:
        """End the rerun, and compare it with the recording."""
        self.sink.close()
        unused = () if isinstance(named := self._options.tools, str) else sorted(set(named) - self._asked_about)
        notes = [f"{name} was named as live, but was never called." for name in unused]
        if unknown := sorted(set(unused) - self._baseline.tool_names):  # a typo would make a test pass on nothing
            warnings.warn(f"tools= names {', '.join(unknown)}, which the recording does not know.", stacklevel=1)
        with collecting_seldom():
            return self._baseline.compare(self.session, self._stopped, notes + self.notes)

    def _next_response(self, request: ModelRequest, is_parallel: bool) -> ScriptedResponse | None:
        with self._mutex:
            if request.agent_id is None:
                self._follow_own_prompt()
            if self.is_model_live():
                return None
            if not (waiting := self._turn.responses[self._recorded_lane(request.agent_id)]):
                self.stop('the agent made a request that the recording lacks. Only model="live" can answer it.')
            if (response := waiting.pop(self._first_alike(waiting, request) if is_parallel else 0)).is_lost:
                self._reach_the_end()
            return response

    def _begin(self, number: int) -> None:
        self._turn, self._lanes = self._script.turns[number - 1], {None: None}

    def _check_running(self) -> None:
        if self._stopped:
            self.stop(self._stopped.reason)

    def _reach_the_end(self) -> NoReturn:
        """Go on at the next turn where a crash ended this one, as the recording did, or else end the rerun."""
        if self._turn is not self._script.turns[-1]:
            raise RecordedError(CRASH)
        self._stopped = self._stopped or RerunStop(self._turn.number, "the recording breaks off here.", is_early=False)
        self.stop(self._stopped.reason)

    def _stop_at_unknown(self, call: ToolCall) -> NoReturn:
        arguments = self._key(call)[1][:_ARGUMENTS_SHOWN]
        self.stop(
            f"the recording has no call to {call.name} with {arguments}. Supply one with answers={{{call.name!r}: …}}."
        )

    def _follow_own_prompt(self) -> None:
        """Move on if this turn has no response left and the agent has added the next turn's prompt by itself."""
        if not self._turn.responses[None] and self._turn is not self._script.turns[-1]:
            last, added = (
                self.session.context(last=1),
                self._script.turns[self._turn.number : self.session.meta.turn_count],
            )
            following = next((turn for turn in added if turn.responses[None]), added[-1] if added else None)
            if following and last and self._mask(last[0].text) == self._mask(following.prompt.text):
                self._begin(following.number)

    def _recorded_lane(self, agent_id: str | None) -> str | None:
        """Pair a new subagent with the recorded one that began with the same message, or else with the next."""
        if agent_id not in self._lanes:
            free = [lane for lane in self._turn.responses if lane not in self._lanes.values()]
            opening = [self._mask(each.text) for each in self.session.context(agent_id)[:1]]
            alike = [lane for lane in free if [self._mask(self._turn.openings.get(lane, ""))] == opening]
            if not free:
                self.stop("the agent started a subagent that the recording lacks.")
            self._lanes[agent_id] = (alike or free)[0]
        return self._lanes[agent_id]

    def _undecided(self, call: ToolCall) -> ScriptedCall | None:
        """Return the recorded call whose decision this one may have. One approval never serves two calls."""
        return self._find(call, lambda each: each.decided_for in (None, call.id) and not each.served)

    def _find(self, call: ToolCall, is_wanted: Callable[[ScriptedCall], bool]) -> ScriptedCall | None:
        """Return a recorded call like this one: if possible of this turn, and with its decision or else its id."""
        alike = filter(is_wanted, self._calls.get(self._key(call), ()))
        return min(
            alike,
            key=lambda each: (each.turn != self._turn.number, each.decided_for != call.id, each.call.id != call.id),
            default=None,
        )

    def _first_alike(self, waiting: list[ScriptedResponse], request: ModelRequest) -> int:
        """Return the position of the first response to a request from the same place in the agent, or like this one."""
        if len(waiting) == 1:
            return 0
        wanted, best = self._request_key(request), (False, False, 0)
        for at, each in enumerate(waiting):
            if each.request:
                each.key = each.key or self._request_key(each.request)
                best = max(best, (each.request.native == request.native, each.key == wanted, -at))
            if best[0] and best[1]:
                break
        return -best[2]

    def _request_key(self, request: ModelRequest) -> str:
        """Return what tells apart the requests of one conversation: the model, and the text that only this one has."""
        own = [entry.get("content") for entry in request.context or () if isinstance(entry, dict)]
        return self._mask(arguments_text([request.model, request.instructions, own, request.tools or []]))

    def _key(self, call: ToolCall) -> tuple[str, str]:
        if self._redact and isinstance(message := self._redact(Message(role="assistant", content=[call])), Message):
            (call,) = message.tool_calls
        return call.name, self._mask(arguments_text(call.arguments))


def _free_usage(response: ScriptedResponse) -> list[Usage]:
    """Return a response's usage as copies that add to no total, since the recording's session has paid for it."""
    return [usage.model_copy(update=_LINKS | {"inherited": True, "ts": now()}) for usage in response.usage]
