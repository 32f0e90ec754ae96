"""This module puts the lines of subagents' files among the main file's, so that each falls in the turn that ran it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from operator import itemgetter

from eventsink.events.values import Json
from eventsink.formats.common.reading import MALFORMED, SourceLine

_TimeOf = Callable[[Json], datetime | None]


def interleaved(
    main: Iterable[SourceLine], subagents: Iterable[Iterable[SourceLine]], time_of: _TimeOf
) -> Iterator[SourceLine]:
    """Yield all the lines by their times, with each agent's still in their own order."""
    lanes = []
    for lines in subagents:  # each is read whole, because there may be more of them than files can be open
        timed = list(_timed(lines, time_of))
        start = next((time for time, _ in timed if time > -math.inf), math.inf)
        lanes.append([(max(time, start), line) for time, line in timed])
    return (line for _, line in heapq.merge(_timed(main, time_of), *lanes, key=itemgetter(0)))


def _timed(lines: Iterable[SourceLine], time_of: _TimeOf) -> Iterator[tuple[float, SourceLine]]:
    """Pair each line with its time, or else with that of the line before."""
    seconds = -math.inf
    for line in lines:
        with suppress(*MALFORMED):  # the translator reports such a line
            if time := time_of(line.value):
                seconds = time.timestamp()
        yield seconds, line
