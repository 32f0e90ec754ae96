"""`LoopState` is what a recorder shares with its recorded requests and calls."""

from __future__ import annotations

from dataclasses import dataclass, field

from eventsink.events.values import Json
from eventsink.recording.recorder import RunRecorder
from eventsink.runtimes.loop.apis import ModelApi
from eventsink.runtimes.loop.message_list import MessageList
from eventsink.runtimes.loop.responses import ResponseCounter


@dataclass(slots=True)
class LoopState:
    """The loop state lasts until the session is deleted and read again. What began before that keeps the old state.

    Attributes:
        last_sent: The items of the latest request, in which every call is known to have its result.
    """

    run: RunRecorder
    api: ModelApi
    provider: str | None
    messages: MessageList
    counter: ResponseCounter = field(default_factory=ResponseCounter)
    last_sent: list[Json] = field(default_factory=list)
