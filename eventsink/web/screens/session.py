"""This module is the session screen. The page holds a few sections, and its script asks for the others."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from markupsafe import Markup, escape
from starlette.responses import JSONResponse, Response

from eventsink.errors import InvalidArgumentError
from eventsink.index.listing import SessionFilter
from eventsink.index.overview import state_of
from eventsink.render.pages import transcript
from eventsink.render.pages.finding import SHOWN_BY, count_matches, passes
from eventsink.render.pages.turn_groups import figures_of, grouped_turns
from eventsink.render.pages.turns import anchor_of, draw_section, turn_header
from eventsink.render.text import plural
from eventsink.transcript.current import CurrentTranscript, IndexedModel
from eventsink.transcript.items import CallItem
from eventsink.transcript.sections import TurnSection, locate, section_counts, sections_from
from eventsink.transfer.restoring import restore_command, resume_code
from eventsink.web.addresses import address, session_address
from eventsink.web.drawing import templates
from eventsink.web.screens.session_files import download
from eventsink.web.screens.session_reading import open_current
from eventsink.web.screens.session_requests import requests_in, show_requests
from eventsink.web.visit import Visit, screen

FIRST_SECTIONS, OUTLINE_TURNS = 4, 100
_MAX_SECTIONS, _MAX_CHILDREN, _MAX_RANGES = 200, 50, 20
_SCAN_SECONDS = 0.15  # a scan holds the session's lock, so the page asks for it in steps

templates().filters |= transcript.FILTERS


def show_session(visit: Visit) -> Response:
    with open_current(visit) as current:
        model = current.model
        key, target = _wanted_place(visit, model)
        sections = list(islice(sections_from(model, key), FIRST_SECTIONS))
        return visit.page(
            "session.html",
            **_position(current, key, target),
            **_overview(visit, current),
            **_outline(model, sections[0].turn.number if sections else 0),
            sections=_drawn(visit, model, sections),
            watched=visit.session_id,
        )


def show_parts(visit: Visit) -> Response:
    """Draw the sections in `keys`, and the `overview` and the `outline` if asked. `since` leaves out the unchanged."""
    keys = (visit.text("keys") or "").split()
    if len(keys) > _MAX_SECTIONS:
        raise InvalidArgumentError(f"Ask for at most {_MAX_SECTIONS} sections at once.")
    with open_current(visit) as current:
        model, since = current.model, _since(visit, current)
        found = (each for key in keys for each in islice(sections_from(model, key), 1) if each.key == key)
        return visit.page(
            "session_parts.html",
            **_position(current, *_wanted_place(visit, model)),
            **(_overview(visit, current) if visit.text("overview") else {}),
            **(_outline(model, visit.number("outline", 0)) if visit.text("outline") else {}),
            sections=_drawn(visit, model, (each for each in found if each.turn.changed_at > since)),
        )


def scan(visit: Visit) -> Response:
    """Count the matches of `find` in each section, or say whether a filter keeps it. `next` is where to go on."""
    query, show, tool = visit.text("find"), visit.choice("show", SHOWN_BY), visit.text("tool")
    with open_current(visit) as current:
        counts: dict[str, int] = {}
        deadline, following = time.monotonic() + _SCAN_SECONDS, None
        for section in sections_from(current.model, visit.text("from") or "0", _since(visit, current)):
            if counts and time.monotonic() > deadline:
                following = section.key
                break
            items = section.items
            counts[section.key] = count_matches(items, query) if query else int(passes(items, show, tool))
        return JSONResponse({"counts": counts, "next": following})


def _since(visit: Visit, current: CurrentTranscript) -> int:
    return visit.number("since", -1) if visit.text("edition") == current.edition else -1


def _wanted_place(visit: Visit, model: IndexedModel) -> tuple[str, str]:
    """Return the key of the section that the address names, and the id of the element to go to."""
    if (seq := visit.number("at", -1)) >= 0 and (found := locate(model, seq)):
        section, item = found
        return section.key, anchor_of(item) if isinstance(item, CallItem) else f"r{item.seq}"
    turn = min(visit.number("turn", 0), len(model.kept_turns) - 1)
    return str(turn), f"turn-{turn}" if visit.text("turn") else ""


def _position(current: CurrentTranscript, key: str, target: str) -> dict[str, Any]:
    """Return what the page's script must know: what was drawn, which sections there are, and where to go."""
    model = current.model
    drawn = {"edition": current.edition, "since": model.state.meta.head.seq}
    layout = {"turns": len(model.kept_turns), "sections": section_counts(model)}
    return {"position": drawn | layout | {"key": key, "target": target}}


def _overview(visit: Visit, current: CurrentTranscript) -> dict[str, Any]:
    model, whole, session = current.model, current.whole(), current.session
    size, columns = grouped_turns(model)
    tools: Counter[str] = Counter()
    for group, _ in columns:
        tools.update(group.tools)
    state = "waiting" if model.is_waiting else state_of(session, whole.meta)
    return transcript.overview(whole, [figures for _, figures in columns], tools, size) | {
        "zone": visit.zone,
        "first_failure": "first-failure",
        "state": state,
        "request_count": len(model.requests),
        "restore_command": restore_command(visit.store, whole.meta),
        "resume_code": resume_code(whole.meta),
    }


def show_children(visit: Visit) -> Response:
    """List a session's forks and subagents. This waits for the catalog, which the transcript need not do."""
    visit.site.read_sessions()
    wanted = SessionFilter(parent_key=visit.site.backend.session(visit.session_id).key)
    page = visit.page_number
    children, _ = visit.site.catalog.page_of_sessions(wanted, False, _MAX_CHILDREN + 1, (page - 1) * _MAX_CHILDREN)
    has_more = len(children) > _MAX_CHILDREN
    return visit.page("session_children.html", children=children[:_MAX_CHILDREN], page=page, has_more=has_more)


def _outline(model: IndexedModel, around: int) -> dict[str, Any]:
    """Return the turns near one for the outline, and ranges that lead to the others."""
    turns = model.kept_turns
    first = max(min(around - OUTLINE_TURNS // 2, len(turns) - OUTLINE_TURNS - 1), 0)
    stop = first + OUTLINE_TURNS + 1
    step = OUTLINE_TURNS * -(-len(turns) // (OUTLINE_TURNS * _MAX_RANGES))
    return {
        "turns": [figures_of(model, turn) for turn in turns[first:stop]],
        "earlier": [(start, min(start + step, first) - 1) for start in range(1, first, step)],
        "later": [(start, min(start + step, len(turns)) - 1) for start in range(stop, len(turns), step)],
    }


def _drawn(visit: Visit, model: IndexedModel, sections: Iterable[TurnSection]) -> Markup:
    pieces = (draw_section(each.key, _header(visit, model, each), each.items, visit.zone) for each in sections)
    return Markup("".join(map("".join, pieces)))


def _header(visit: Visit, model: IndexedModel, section: TurnSection) -> str:
    turn = section.turn
    if section.part:
        return f'<header class="aside continued"><h2>Turn {turn.number}, continued</h2></header>'
    links, asked = {}, {"turn": turn.number, "tz": visit.text("tz")}
    if turn.cost.requests:
        links[plural(turn.cost.requests, "response")] = address("/cost", session=visit.session_id, **asked)
    if requests_in(model, turn.number):
        links["What was sent"] = session_address(visit.session_id, None, under="/requests", **asked)
    html = " ".join(f'<a href="{escape(target)}">{words}</a>' for words, target in links.items())
    return turn_header(figures_of(model, turn), visit.zone, html)


routes = [
    screen("/sessions/{id:path}", show_session),
    screen("/session-parts/{id:path}", show_parts),
    screen("/session-scan/{id:path}", scan),
    screen("/children/{id:path}", show_children),
    screen("/requests/{id:path}", show_requests),
    screen("/download/{id:path}", download),
]
