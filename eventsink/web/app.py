"""This module puts the screens together as one ASGI application."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp

from eventsink.errors import EventSinkError
from eventsink.web.access import AccessGuard, WebAccess
from eventsink.web.drawing import static_file
from eventsink.web.jobs import StillWorkingError
from eventsink.web.problems import explain, problem_page
from eventsink.web.screens import compare, cost, search, session, sessions, tools
from eventsink.web.site import Site


def new_app(site: Site, access: WebAccess) -> ASGIApp:
    routes = [route for screen in (sessions, session, compare, search, cost, tools) for route in screen.routes]
    app = Starlette(
        routes=[*routes, Route("/static/{name}", static_file), WebSocketRoute("/live", site.feed.serve)],
        exception_handlers=dict.fromkeys((EventSinkError, StillWorkingError, HTTPException, Exception), explain),
    )
    app.router.redirect_slashes = False
    app.state.site = site
    return AccessGuard(app, access, problem_page)
