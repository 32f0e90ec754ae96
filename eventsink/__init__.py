"""eventsink: the flight recorder for AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventsink._api import *  # noqa: F403
else:
    # Loaded on first use, so that the command line pays only for what a command needs.
    def __getattr__(name):
        api = import_module("eventsink._api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'eventsink' has no attribute {name!r}")
        globals()[name] = value = getattr(api, name)
        return value

    def __dir__():
        return __getattr__("__all__")
