"""This module checks for optional dependencies."""

import sys
from importlib.util import find_spec

from eventsink.errors import EventSinkError


class MissingExtraError(EventSinkError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> None:
    """Raise an error that says how to install `extra`, unless `module` can be imported."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"This needs the {extra} extra. Run: {sys.executable} -m pip install 'eventsink[{extra}]'"
        )
