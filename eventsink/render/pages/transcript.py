"""This module draws a transcript as an HTML page. `turns` draws what is inside each turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, timedelta, tzinfo
from functools import cache
from pathlib import PurePath
from typing import Any

from jinja2 import Environment
from markupsafe import Markup

from eventsink.render.pages import charts
from eventsink.render.pages.environment import new_environment, render_page
from eventsink.render.pages.turns import anchor_of, draw_turn, money
from eventsink.render.text import gist, heading_of
from eventsink.render.times import minute
from eventsink.transcript.items import ACTIVITIES
from eventsink.transcript.reading import VerifiedTranscript
from eventsink.transcript.voices import typed_words

_TURNS = "<!--turns-->"  # recorded text cannot spell this, since it is escaped
_TITLE_LENGTH = 90

FILTERS: dict[str, Callable[..., Any]] = {
    "file_name": lambda path: PurePath(path).name,  # the page is for sharing, and the reader's folders are not
    "gist": gist,
    "minute": minute,
    "cost_data": lambda cost: Markup(money(cost)),
    "typed_words": typed_words,
}


def transcript_page(transcript: VerifiedTranscript, zone: tzinfo = UTC) -> Iterator[str]:
    """Yield the page in pieces, none longer than one block of a message or one call. Its times are in `zone`."""
    turns = [charts.TurnFigures.of(turn) for turn in transcript.turns]
    for piece in _frame(transcript, turns, zone):
        if _TURNS not in piece:
            yield piece
            continue
        before, after = str(piece).split(_TURNS)
        yield before
        for figures in turns:
            yield from draw_turn(figures.turn, zone, figures)
        yield after


def overview(
    transcript: VerifiedTranscript, turns: Sequence[charts.TurnFigures], tools: Counter[str], turns_per_column: int = 1
) -> dict[str, Any]:
    """Return what the overview's template needs. The charts have a column for each of `turns`."""
    times = {activity: sum((each.time_of(activity) for each in turns), timedelta()) for activity in ACTIVITIES}
    times = {activity: time for activity, time in times.items() if time or activity != "subagent"}
    return {
        "transcript": transcript,
        "meta": transcript.meta,
        "title": gist(heading_of(transcript.meta, transcript.prompts()), _TITLE_LENGTH),
        "tools": tools,
        "failures": sum(each.failures for each in turns),
        "times": times,
        "working_time": sum((each.time for each in turns), timedelta()),
        "largest_context": max((size for each in turns for size in each.turn.context_sizes), default=0),
        "largest_cost": max((each.turn.cost for each in turns), key=lambda cost: cost.cost_usd, default=None),
        "timeline": charts.timeline(turns, list(times)),
        "cost_chart": charts.cost_per_turn(turns),
        "cost_labels": charts.turn_labels(turns, turns_per_column),
        "turns_per_column": turns_per_column,
        "context_chart": charts.context_size(turns),
        "view_box": f"0 0 {charts.WIDTH} {charts.HEIGHT}",
    }


def _frame(transcript: VerifiedTranscript, turns: list[charts.TurnFigures], zone: tzinfo) -> Iterator[str]:
    calls = [call for turn in transcript.turns for call in turn.calls]
    return render_page(
        _environment(),
        "transcript.html",
        styles=["transcript.css"],
        scripts=["theme.js", "find.js", "scrolling.js", "transcript.js"],
        turns=turns,
        zone=zone,
        first_failure=next((anchor_of(call) for call in calls if call.failed), None),
        **overview(transcript, turns, Counter(call.run.tool for call in calls)),
    )


@cache
def _environment() -> Environment:
    return new_environment(**FILTERS)
