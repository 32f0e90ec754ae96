"""`EventSinkSessionManager` is the session manager that records a Strands agent and resumes it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from strands import Agent
from strands.interrupt import Interrupt
from strands.models import Model
from strands.session import SessionManager
from strands.types.content import Message

from eventsink.errors import InvalidArgumentError, SessionNotFoundError
from eventsink.events import SideEffect
from eventsink.recording.channel import Target
from eventsink.recording.recorder import RunRecorder
from eventsink.runtimes.strands.hooks import AgentHooks
from eventsink.runtimes.strands.lane import AgentLane
from eventsink.runtimes.strands.messages import CODEC, PROGRAM, join
from eventsink.runtimes.strands.requests import auxiliary_model, mark_unseen


class EventSinkSessionManager(SessionManager):
    """This session manager records one agent, and gives it back its messages, state and interrupts.

    Args:
        session_id: The session to record in and resume from.
        store: An `EventStore`, a root folder, a resumed `SessionWriter` or a `SessionPersistenceSink`.
        tags: Tags for each response and for the session.
        side_effects: The side effect of each tool, by tool name.
        repeat_approved: Run the calls of a pause even if another run has resumed it.
    """

    def __init__(
        self,
        session_id: str,
        store: Target = None,
        *,
        tags: Mapping[str, str] | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        repeat_approved: bool = False,
    ) -> None:
        self.session_id, self._repeat = session_id, repeat_approved
        self._run = RunRecorder(session_id, store, program=PROGRAM, codec=CODEC, tags=tags, side_effects=side_effects)
        self._hooks: AgentHooks | None = None

    def messages(self, *, turns: int | None = None, clean_surrogates: bool = False) -> list[Message]:
        """Return the stored messages: only the last `turns` if given, and with `clean_surrogates` no lone ones."""
        return join(self._run.next_run().messages(turns=turns, clean_surrogates=clean_surrogates))

    def pending_interrupts(self) -> list[Interrupt]:
        """Return the interrupts that the session waits at, as the paused run's `result.interrupts` had them."""
        with suppress(SessionNotFoundError):
            if (pause := self._run.reader.pending_interrupt()) and pause.native_format == PROGRAM:
                return [Interrupt(**each) for each in pause.native["interrupts"].values() if each["response"] is None]
        return []

    def recorded(self, model: Model) -> Model:
        """Return `model` such that its streamed requests are billed in this session, as for a plugin."""
        return auxiliary_model(self._lane, model)

    def _lane(self) -> AgentLane:
        if not (self._hooks and self._hooks.lane):
            raise InvalidArgumentError("Give this session manager to an agent before its recorded model is used.")
        return self._hooks.lane

    def _mark_structured_output(self, agent: Agent) -> None:
        ask = agent.structured_output_async

        async def marked(*arguments: Any, **options: Any) -> Any:
            await mark_unseen(self._lane(), "structured_output()")
            return await ask(*arguments, **options)

        vars(agent)["structured_output_async"] = marked

    def initialize(self, agent: Agent, **kwargs: Any) -> None:
        """Restore `agent` and begin to record it. Strands calls this, and `kwargs` are ignored."""
        if not isinstance(agent, Agent):
            raise InvalidArgumentError(f"eventsink records Strands' Agent, and cannot record a {type(agent).__name__}.")
        if self._hooks:
            raise InvalidArgumentError("This session manager has an agent already. Make one for each agent.")
        self._hooks = hooks = AgentHooks.of(agent.hooks)
        hooks.lane = hooks.own_lane = AgentLane(agent, self._run.next_run(agent.name), repeat=self._repeat)
        hooks.lane.restore()
        self._mark_structured_output(agent)

    def sync_agent(self, agent: Agent, **kwargs: Any) -> None:
        """Store any change that was made to `agent` between its invocations. `kwargs` are ignored."""
        if self._hooks and self._hooks.lane:
            self._hooks.lane.save_between_runs()

    def append_message(self, message: Message, agent: Agent, **kwargs: Any) -> None:
        """Store the `message` that Strands has added to `agent`. `kwargs` are ignored."""
        self.sync_agent(agent)

    def redact_latest_message(self, redact_message: Message, agent: Agent, **kwargs: Any) -> None:
        """Put a guardrail's `redact_message` in the stored context of `agent`. `kwargs` are ignored."""
        self.sync_agent(agent)
