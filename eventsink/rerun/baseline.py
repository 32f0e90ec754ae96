"""A baseline is the recording that a rerun is compared with."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from eventsink.comparison.behaviour import Behaviour, read_behaviour
from eventsink.comparison.differences import Difference
from eventsink.comparison.sessions import compare_behaviour
from eventsink.comparison.texts import ignoring
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError, RerunStoppedError
from eventsink.events import redact_secrets
from eventsink.rerun.errors import CRASH
from eventsink.rerun.options import RerunOptions
from eventsink.rerun.result import RerunResult
from eventsink.session.masking import was_masked
from eventsink.session.reader import SessionReader, stored_session
from eventsink.transfer.fixtures import load_session


class RerunStop(NamedTuple):
    """This says where and why a rerun has stopped. It `is_early` unless the recording breaks off there too."""

    turn: int
    reason: str
    is_early: bool = True


class Baseline:
    """A baseline opens the recording, and refuses one that is damaged or has only its usage.

    Attributes:
        mask: Takes out of a text what may differ between the two runs.
        served_tools: The tools that did not run, whose subagents are therefore not compared.
        unordered: The turns whose steps are compared in any order.
    """

    def __init__(self, source: SessionReader | PathLike, options: RerunOptions) -> None:
        self._fixture = None
        if isinstance(source, str | os.PathLike):
            self._fixture = Path(source).expanduser().absolute()
            source = load_session(self._fixture)
        elif not isinstance(source, SessionReader):
            raise InvalidArgumentError(
                "rerun takes the agent first, and then the path of a fixture or `store.session(id)`. "
                f"Its second argument was of type {type(source).__name__}."
            )
        self.session = stored_session(source)
        self.redact = options.redact or (redact_secrets if was_masked(self.session) else None)
        self.mask = ignoring(options.ignore)
        self.served_tools, self.unordered = set[str](), set[int]()
        self._behaviour = read_behaviour(self.session, self.redact)

    @property
    def tool_names(self) -> set[str]:
        """These are the names of the tools that the recording offers or calls."""
        return {each.name for turn in self._behaviour.turns for each in turn.actions if each.kind in ("tool", "call")}

    def compare(self, new: SessionReader, stop: RerunStop | None, notes: list[str]) -> RerunResult:
        """Return how the new run differs. `notes` say what else could not be compared."""
        before = read_behaviour(self.session, self.redact, self.unordered) if self.unordered else self._behaviour
        before, skipped = _without_subagents_of(before, self.served_tools)
        after = read_behaviour(stored_session(new), None, self.unordered)
        comparison = compare_behaviour(before, after, self.mask)
        differences = [each for each in comparison.differences if CRASH not in (each.after or "")]
        notes = [
            *(comparison.not_compared if after.has_requests or not stop else ()),  # it stopped before any request
            *(f"The subagents of {name} did not run, since that tool was not live." for name in sorted(skipped)),
            *notes,
        ]
        if stop:
            differences = [each for each in differences if not _follows_from(stop, each)]
            if stop.is_early:
                ending = f"stopped: {stop.reason}"
                differences.append(Difference("ending", "", stop.turn, None, None, ending, None, None))
            else:
                notes.append(f"The recording breaks off in turn {stop.turn}, so the rerun ended there.")
        stopped = stop.reason if stop and stop.is_early else None
        return RerunResult(new, differences, notes, stopped, comparison, self._fixture, self.redact)


def _follows_from(stop: RerunStop, difference: Difference) -> bool:
    """Return whether a difference is only the stop's own error, or something that an early stop left undone."""
    is_undone = stop.is_early and difference.after is None
    is_own_error = RerunStoppedError.__name__ in (difference.after or "")
    turn = max(difference.turn, 1)  # what precedes the first prompt is made in turn 1
    return turn > stop.turn or (turn == stop.turn and (is_undone or is_own_error))


def _without_subagents_of(behaviour: Behaviour, tools: Collection[str]) -> tuple[Behaviour, set[str]]:
    """Leave out what happened inside these tools, and return the names of those that had subagents."""
    lanes = {action.lane for turn in behaviour.turns for action in turn.actions if action.lane}
    inside = {lane: name for lane in lanes for name in reversed(lane.split("/")) if name in tools}
    turns = [
        turn._replace(actions=[each for each in turn.actions if each.lane not in inside]) for turn in behaviour.turns
    ]
    return behaviour._replace(turns=turns), set(inside.values())
