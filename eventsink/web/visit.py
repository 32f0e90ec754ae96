"""A visit is one request for a screen: what its address asks for, and the means to draw the answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, tzinfo
from functools import cached_property
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from eventsink.errors import InvalidArgumentError
from eventsink.index.scope import parse_tags, parse_zone
from eventsink.store import EventStore
from eventsink.web.addresses import address
from eventsink.web.drawing import draw
from eventsink.web.site import Site

Choice = TypeVar("Choice", bound=str)

_MAX_DIGITS = 15


class Visit:
    """A visit reads the query of its address. A parameter that is empty, as a form sends it, counts as absent."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.site: Site = request.app.state.site
        self.store: EventStore = self.site.store
        self.change_count = self.site.feed.count  # taken before any reading, so that no later change is missed

    def all(self, name: str) -> list[str]:
        return [value for value in self.request.query_params.getlist(name) if value]

    def text(self, name: str) -> str | None:
        return next(reversed(self.all(name)), None)

    def number(self, name: str, default: int) -> int:
        if (text := self.text(name)) is None:
            return default
        if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
            raise InvalidArgumentError(f"{name} must be a whole number, not {text!r}.")
        return int(text)

    def choice(self, name: str, choices: Iterable[Choice]) -> Choice:
        """Return a parameter that must be one of `choices`. The first is the default."""
        known = list(choices)
        if (text := self.text(name) or known[0]) not in known:
            raise InvalidArgumentError(f"{name} must be one of {', '.join(filter(None, known))}, not {text!r}.")
        return text

    @property
    def page_number(self) -> int:
        return max(self.number("page", 1), 1)

    @property
    def session_id(self) -> str:
        """This is the id in a route's `{id:path}`. `session_address` puts one that no path can hold in the query."""
        return self.request.path_params["id"] or self.text("id") or ""

    @cached_property
    def zone(self) -> tzinfo:
        """This is the zone that the address names, or else the browser's, which `zone.js` puts in a cookie."""
        if name := self.text("tz"):
            return parse_zone(name)
        with suppress(InvalidArgumentError):
            return parse_zone(self.request.cookies.get("eventsink-zone", "UTC"))
        return UTC

    @property
    def filters(self) -> dict[str, Any]:
        """These are the filters that every screen takes, as arguments for the store's queries."""
        names = {"programs": "program", "projects": "project", "branches": "branch"}
        return {argument: self.all(name) or None for argument, name in names.items()} | {
            "tags": parse_tags(self.all("tag")),
            "since": self.text("since"),
            "until": self.text("until"),
            "tz": self.zone,
        }

    def link(self, path: str | None = None, /, **changes: object) -> str:
        """Return this address with some parameters changed, or removed by None. It begins at the first page again."""
        kept = {name: self.all(name) for name in self.request.query_params if name != "page"}
        return address(path or self.request.scope["raw_path"].decode("latin-1"), **kept | changes)

    def page(self, template: str, status: int = 200, /, **values: object) -> Response:
        """Draw a whole template now, so that a slow client keeps no log or transaction open."""
        return HTMLResponse(draw(template, visit=self, **values), status)


def screen(path: str, show: Callable[[Visit], Response]) -> Route:
    """Return the route that answers GET on a worker thread. No route takes any other method."""
    return Route(path, lambda request: show(Visit(request)), methods=["GET"], name=show.__name__)
