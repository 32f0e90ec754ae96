"""`LoopState` is what a recorder shares with its recorded requests and calls."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from eventsink.events.values import Json
from eventsink.recording.recorder import RunRecorder
from eventsink.runtimes.loop.apis import ModelApi
from eventsink.runtimes.loop.message_list import MessageList
from eventsink.runtimes.loop.responses import ResponseCounter

if TYPE_CHECKING:
    from eventsink.rerun.matching import Rerun


@dataclass(slots=True)
class LoopState:
    """The loop state lasts until the session is deleted and read again. What began before that keeps the old state.

    Attributes:
        last_sent: The items of the latest request, in which every call is known to have its result.
        rerun: The rerun that is being recorded, if it is one.
    """

    run: RunRecorder
    api: ModelApi
    provider: str | None
    messages: MessageList
    rerun: Rerun | None = None
    counter: ResponseCounter = field(default_factory=ResponseCounter)
    last_sent: list[Json] = field(default_factory=list)


@dataclass(slots=True)
class LoopRerun:
    """This is a rerun that is under way, with the state of each lane and the session that the loop thinks it is in."""

    rerun: Rerun
    lanes: dict[str | None, LoopState] = field(default_factory=dict)
    session_id: str | None = None


current_rerun: ContextVar[LoopRerun | None] = ContextVar("current_rerun", default=None)
