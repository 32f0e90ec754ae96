"""This module explains on screen why a request could not be answered."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from eventsink import errors
from eventsink.web.drawing import draw
from eventsink.web.jobs import StillWorkingError

_PROBLEMS: list[tuple[type[Exception], int, str]] = [
    (errors.SessionNotFoundError, 404, "No such session"),
    (errors.InvalidArgumentError, 400, "That cannot be shown"),
    (errors.DamagedLogError, 409, "This session is damaged"),
    (errors.StorageUnavailableError, 503, "The store cannot be reached"),
    (errors.EventSinkError, 500, "The store could not be read"),
]


def problem_page(status: int, heading: str, sentence: str) -> Response:
    return HTMLResponse(draw("problem.html", visit=None, heading=heading, sentence=sentence, status=status), status)


def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, StillWorkingError):
        return HTMLResponse(draw("working.html", visit=None, work=error), 202, {"refresh": "1"})
    if isinstance(error, HTTPException):
        sentence = "There is no such page." if error.status_code == 404 else "This server only shows what is stored."
        return problem_page(error.status_code, error.detail, sentence)
    for kind, status, heading in _PROBLEMS:
        if isinstance(error, kind):
            return problem_page(status, heading, str(error))
    return problem_page(500, "Something went wrong", "The terminal that runs `eventsink serve` has the details.")
