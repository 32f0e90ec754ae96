"""This module is the compare screen."""

from __future__ import annotations

from starlette.routing import Route

routes: list[Route] = []
