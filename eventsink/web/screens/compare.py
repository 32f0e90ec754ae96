"""This screen shows two sessions side by side, or offers sessions to compare one with."""

from __future__ import annotations

from collections.abc import Iterable

from starlette.responses import Response

from eventsink.comparison.sessions import compare_behaviour, paired_turns, read_both
from eventsink.comparison.texts import ignoring
from eventsink.errors import InvalidArgumentError
from eventsink.garbage import collecting_seldom
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import ANY_NAME, ExactNames
from eventsink.projections.meta import SessionMeta
from eventsink.render.comparison import figure_rows
from eventsink.render.side_by_side import paired_steps
from eventsink.storage.ids import session_key
from eventsink.web.visit import Visit, screen

PAGE_SIZE = 100
_MAX_OFFERED = 15
# An address chooses among these, since a regular expression of its own could run for hours.
_IGNORABLE = {
    "times": r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?|\b\d\d?:\d\d:\d\d(?:\.\d{1,9})?",
    "ids": r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b|\b[0-9a-f]{7,64}\b",
    "numbers": r"\d+(?:\.\d+)?",
}


def show_comparison(visit: Visit) -> Response:
    a, b = visit.text("a"), visit.text("b")
    if not (a and b):
        return _offer_sessions(visit, a or b)
    page, only_differences = visit.page_number, visit.choice("show", ("all", "differences")) != "all"
    if unknown := set(ignored := visit.all("ignore")) - _IGNORABLE.keys():
        raise InvalidArgumentError(f"ignore must be one of {', '.join(_IGNORABLE)}, not {min(unknown)!r}.")
    mask = ignoring(pattern for name, pattern in _IGNORABLE.items() if name in ignored)
    sessions = visit.store.session(a), visit.store.session(b)
    with collecting_seldom():
        behaviours = read_both(*sessions)
        comparison = compare_behaviour(*behaviours, mask)
        steps = [
            each for each in paired_steps(paired_turns(*behaviours, mask)) if not (only_differences and each.is_same)
        ]
    differing = [place for place, each in enumerate(steps) if not each.is_same]
    start, stop = (page - 1) * PAGE_SIZE, page * PAGE_SIZE

    def link_to(place: int | None) -> str | None:
        return None if place is None else f"{visit.link(page=place // PAGE_SIZE + 1)}#step-{steps[place].number}"

    return visit.page(
        "compare.html",
        metas=[each.meta for each in sessions],
        comparison=comparison,
        figures=figure_rows(comparison.before, comparison.after),
        steps=steps[start:stop],
        first=steps[differing[0]] if differing else None,
        first_link=link_to(next(iter(differing), None)),
        next_link=link_to(next((place for place in differing if place >= stop), None)),
        only_differences=only_differences,
        ignorable=_IGNORABLE,
        page=page,
        has_more=len(steps) > stop,
    )


def _offer_sessions(visit: Visit, session_id: str | None) -> Response:
    meta = visit.store.session(session_id).meta if session_id else None
    visit.site.read_sessions()
    groups: dict[str, list[SessionMeta]] = {}
    seen = {session_id}
    for heading, wanted in _related(meta):
        found, _ = visit.site.catalog.page_of_sessions(wanted, False, _MAX_OFFERED + len(seen), 0)
        groups[heading] = [each for each in found if each.id not in seen][:_MAX_OFFERED]
        seen.update(each.id for each in groups[heading])
    return visit.page("compare_choice.html", meta=meta, groups=groups)


def _related(meta: SessionMeta | None) -> Iterable[tuple[str, SessionFilter]]:
    if meta:
        yield "Its forks and reruns", SessionFilter(parent_key=session_key(meta.id))
    if meta and meta.parent_session_id:
        parent = session_key(meta.parent_session_id)
        yield "Its parent", SessionFilter([parent])
        yield "Other forks and reruns of its parent", SessionFilter(parent_key=parent)
    project = meta and meta.project
    heading = f"Recent sessions of {project}" if project else "Recent sessions"
    yield heading, SessionFilter(projects=ExactNames(project) if project else ANY_NAME)


routes = [screen("/compare", show_comparison)]
