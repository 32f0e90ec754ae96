"""Optional dependencies."""

import sys
from importlib.util import find_spec

from eventsink.errors import EventSinkError


class MissingExtraError(EventSinkError, ImportError):
    pass


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise MissingExtraError(
            f"This needs the {extra} extra. Run: {sys.executable} -m pip install 'eventsink[{extra}]'"
        )
