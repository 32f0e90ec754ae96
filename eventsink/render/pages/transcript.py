"""This module draws a transcript as an HTML page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import PurePath
from typing import Any

from jinja2 import Environment
from markupsafe import Markup

from eventsink.events import Image, ToolResult
from eventsink.events.base import Model
from eventsink.events.values import format_decimal
from eventsink.projections.meta import SessionMeta
from eventsink.render.notes import decided, describe_item
from eventsink.render.pages import charts
from eventsink.render.pages.arguments import lay_out, readable
from eventsink.render.pages.content import image_source, markdown
from eventsink.render.pages.environment import new_environment, render_page
from eventsink.render.text import duration
from eventsink.transcript.items import ACTIVITIES, CallItem, MessageItem, SubagentItem, TranscriptItem
from eventsink.transcript.reading import VerifiedTranscript

_GIST_LENGTH = 160
_SUBAGENT_ITEMS = "<!--items-->"  # recorded text cannot spell this, since it is escaped


def transcript_page(transcript: VerifiedTranscript) -> Iterator[str]:
    """Yield the page in pieces, none longer than one message with its calls."""
    turns = [charts.TurnFigures.of(turn) for turn in transcript.turns]
    tools = Counter(call.run.tool for turn in transcript.turns for call in turn.calls)
    times = {activity: sum((each.time_of(activity) for each in turns), timedelta()) for activity in ACTIVITIES}
    times = {activity: time for activity, time in times.items() if time or activity != "subagent"}
    return render_page(
        _environment(),
        "transcript.html",
        styles=["transcript.css"],
        scripts=["find.js", "transcript.js"],
        transcript=transcript,
        turns=turns,
        draw_items=draw_items,
        meta=transcript.meta,
        title=_title(transcript.meta),
        tools=tools,
        failures=sum(each.failures for each in turns),
        times=times,
        working_time=sum((each.time for each in turns), timedelta()),
        largest_context=max((size for turn in transcript.turns for size in turn.context_sizes), default=0),
        timeline=charts.timeline(turns, list(times)),
        cost_chart=charts.cost_per_turn(turns),
        context_chart=charts.context_size(turns),
        view_box=f"0 0 {charts.WIDTH} {charts.HEIGHT}",
    )


def draw_items(items: Iterable[TranscriptItem]) -> Iterator[Markup]:
    """Yield the HTML of a turn's items.

    A template's macro builds its whole output in memory, so the macros leave a mark where a subagent's items belong,
    and those are streamed in here.
    """
    draw, before = vars(_environment().get_template("transcript_items.html").module)["any_item"], None
    for item in items:
        first, *rest = str(draw(item, before)).split(_SUBAGENT_ITEMS)
        yield Markup(first)
        for subagent, after in zip(_subagents_of(item), rest, strict=True):
            yield from draw_items(subagent.items)
            yield Markup(after)
        before = item if isinstance(item, MessageItem) else None


def _subagents_of(item: TranscriptItem) -> Iterable[SubagentItem]:
    if isinstance(item, MessageItem):
        return [subagent for call in item.calls for subagent in call.subagents]
    return item.subagents if isinstance(item, CallItem) else [item] if isinstance(item, SubagentItem) else []


def _title(meta: SessionMeta) -> str:
    name = _gist(meta.name or meta.goal or "") or meta.id
    is_cut = meta.name and meta.first_prompt != meta.name and (meta.first_prompt or "").startswith(meta.name)
    return name + "…" if is_cut else name  # an unnamed session is called by the start of its first prompt


def _gist(text: str) -> str:
    line = " ".join(text[: 4 * _GIST_LENGTH].split())
    return line if len(line) <= _GIST_LENGTH else line[: _GIST_LENGTH - 1] + "…"


def _utc(moment: datetime) -> str:
    return (moment.astimezone(UTC) if moment.utcoffset() else moment).isoformat(" ")


def _took(call: CallItem) -> str:
    span, is_estimate = call.run.timing
    return "" if span is None else ("~" if is_estimate else "") + duration(span)


def _output(result: ToolResult) -> list[str | Image]:
    content = result.content
    if isinstance(content, list) and content and all(isinstance(block, Model) for block in content):
        return [block if isinstance(block, Image) else readable(_substance(block)) for block in content]
    return [] if content in (None, "") else [readable(content)]


def _substance(block: Any) -> Any:
    return block.text if block.type == "text" else block.model_dump(exclude={"type"}, exclude_none=True)


@cache
def _environment() -> Environment:
    return new_environment(
        clock=lambda moment: _utc(moment)[11:19],
        decided=decided,
        describe=describe_item,
        exact=format_decimal,
        file_name=lambda path: PurePath(path).name,  # the page is for sharing, and the reader's folders are not
        gist=_gist,
        image_source=image_source,
        kind=lambda item: type(item).__name__,
        lay_out=lay_out,
        markdown=markdown,
        minute=lambda moment: _utc(moment)[:16],
        output=_output,
        readable=readable,
        substance=_substance,
        took=_took,
    )
