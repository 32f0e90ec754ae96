"""The transcript page."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import PurePath
from typing import Any

from eventsink.events import Image, ToolResult
from eventsink.events.base import Model
from eventsink.events.values import format_decimal
from eventsink.projections.meta import SessionMeta
from eventsink.render.outline import Activity, Call, Outline, walk
from eventsink.render.outline_notes import decided
from eventsink.render.pages import charts
from eventsink.render.pages.arguments import lay_out, readable
from eventsink.render.pages.content import image_source, markdown
from eventsink.render.pages.environment import environment, render_page
from eventsink.render.text import duration

_ACTIVITIES: tuple[Activity, ...] = ("model", "tool", "subagent")
_GIST_LENGTH = 160


def transcript_page(outline: Outline) -> str:
    turns = outline.turns
    calls = [call for turn in turns for call in turn.calls]
    times = {activity: sum((turn.time(activity) for turn in turns), timedelta()) for activity in _ACTIVITIES}
    times = {activity: time for activity, time in times.items() if time or activity != "subagent"}
    environment().filters |= _FILTERS
    return render_page(
        "transcript.html",
        styles=["transcript.css"],
        scripts=["find.js", "transcript.js"],
        outline=outline,
        meta=outline.meta,
        title=_title(outline.meta),
        calls=calls,
        tools=Counter(call.run.tool for call in calls).most_common(),
        times=times,
        working_time=sum((turn.time() for turn in turns), timedelta()),
        largest_context=max((size for turn in turns for size in turn.context_sizes), default=0),
        timeline=charts.timeline(turns, list(times)),
        cost_chart=charts.cost_per_turn(turns),
        context_chart=charts.context_size(turns),
        view_box=f"0 0 {charts.WIDTH} {charts.HEIGHT}",
    )


def _title(meta: SessionMeta) -> str:
    name = _gist(meta.name or meta.goal or "") or meta.id
    is_cut = meta.name and meta.first_prompt != meta.name and (meta.first_prompt or "").startswith(meta.name)
    return name + "…" if is_cut else name  # an unnamed session is called by the start of its first prompt


def _gist(text: str) -> str:
    line = " ".join(text[: 4 * _GIST_LENGTH].split())
    return line if len(line) <= _GIST_LENGTH else line[: _GIST_LENGTH - 1] + "…"


def _utc(moment: datetime) -> str:
    return (moment.astimezone(UTC) if moment.utcoffset() else moment).isoformat(" ")


def _took(call: Call) -> str:
    span, is_estimate = call.run.timing
    return "" if span is None else ("~" if is_estimate else "") + duration(span)


def _output(result: ToolResult) -> list[str | Image]:
    content = result.content
    if isinstance(content, list) and content and all(isinstance(block, Model) for block in content):
        return [block if isinstance(block, Image) else readable(_substance(block)) for block in content]
    return [] if content in (None, "") else [readable(content)]


def _substance(block: Any) -> Any:
    return block.text if block.type == "text" else block.model_dump(exclude={"type"}, exclude_none=True)


_FILTERS: dict[str, Any] = {
    "calls_under": lambda subagent: [item for item in walk(subagent.items) if isinstance(item, Call)],
    "clock": lambda moment: _utc(moment)[11:19],
    "decided": decided,
    "exact": format_decimal,
    "file_name": lambda path: PurePath(path).name,  # the page is for sharing, and the reader's folders are not
    "gist": _gist,
    "image_source": image_source,
    "kind": lambda item: type(item).__name__,
    "lay_out": lay_out,
    "markdown": markdown,
    "minute": lambda moment: _utc(moment)[:16],
    "output": _output,
    "readable": readable,
    "substance": _substance,
    "took": _took,
}
