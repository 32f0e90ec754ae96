"""This module fills the web app's templates, and serves their styles and scripts.

Both are looked for here first, and then among those of the exported pages.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path

from blake3 import blake3
from jinja2 import Environment, FileSystemLoader
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from eventsink.render.pages.cost_shares import plural_of
from eventsink.render.pages.environment import TEMPLATES, new_environment
from eventsink.render.text import decimal_places, gist, title_of
from eventsink.render.times import minute
from eventsink.web.addresses import address, session_address

_HERE = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}


def draw(template: str, /, **values: object) -> str:
    return templates().get_template(template).render(values)


@cache
def templates() -> Environment:
    """Return the environment of all screens. A screen may add filters to it when its module is loaded."""
    environment = new_environment(decimal_places=decimal_places, gist=gist, minute=minute, title_of=title_of)
    environment.filters |= {"plural_of": plural_of, "zip": zip, "values_in": lambda name, visit: visit.all(name)}
    environment.loader = FileSystemLoader([_HERE / "templates", TEMPLATES])
    environment.globals |= {"address": address, "session_address": session_address, "static": _static_address}
    return environment


async def static_file(request: Request) -> Response:
    """Answer with a style sheet or a script. The name is only ever a key, never a path."""
    if (content := _static_files().get(name := request.path_params["name"])) is None:
        raise HTTPException(404)
    headers = {"cache-control": "max-age=31536000, immutable"}
    return Response(content, media_type=_MEDIA_TYPES[Path(name).suffix], headers=headers)


@cache
def _static_files() -> dict[str, bytes]:
    paths = [*TEMPLATES.iterdir(), *(_HERE / "static").iterdir()]
    return {path.name: path.read_bytes() for path in paths if path.suffix in _MEDIA_TYPES}


@cache
def _static_address(name: str) -> str:
    return f"/static/{name}?v={blake3(_static_files()[name]).hexdigest(6)}"
