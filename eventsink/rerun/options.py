"""`RerunOptions` holds the arguments that every runtime's `rerun` takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from eventsink.errors import InvalidArgumentError

if TYPE_CHECKING:
    from eventsink.comparison.texts import Ignore
    from eventsink.events.codec import Redact
    from eventsink.store import EventStore

Mode = Literal["recorded", "live"]


class RerunOptions(NamedTuple):
    """These options say what is live in a rerun, and how it is compared and kept. `docs/rerun.md` explains each."""

    model: Mode
    tools: Mode | Collection[str]
    live_from_turn: int | None
    answers: Mapping[str, Any] | None
    ignore: Ignore
    redact: Redact | None
    store: EventStore | None

    def check_modes(self) -> None:
        modes = ("recorded", "live")
        if self.model not in modes:
            raise InvalidArgumentError(f'model must be "recorded" or "live", not {self.model!r}.')
        if self.tools not in modes and not _are_names(self.tools):
            raise InvalidArgumentError(
                f'tools must be "recorded", "live" or a list of the live tools\' names, not {self.tools!r}.'
            )

    def check_turn(self, turn_count: int) -> None:
        if self.live_from_turn is not None and not 1 <= self.live_from_turn <= turn_count:
            raise InvalidArgumentError(f"live_from_turn must be one of the session's turns, 1 to {turn_count}.")

    def is_model_live(self, turn: int) -> bool:
        return turn >= self.live_from_turn if self.live_from_turn else self.model == "live"

    def is_tool_live(self, name: str, turn: int) -> bool:
        is_chosen = self.tools == "live" if isinstance(self.tools, str) else name in self.tools
        return is_chosen and turn >= (self.live_from_turn or 1)


def _are_names(tools: object) -> bool:
    return isinstance(tools, Collection) and not isinstance(tools, str) and all(isinstance(name, str) for name in tools)
