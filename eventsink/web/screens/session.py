"""This module is the session screen."""

from __future__ import annotations

from starlette.routing import Route

routes: list[Route] = []
