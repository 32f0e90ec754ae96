"""eventsink: the flight recorder for AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventsink._api import *  # noqa: F403
else:
    # Names load on first use. What recording needs comes from its own module, since `_api` loads everything.
    _HOMES = {
        "EventBus": "bus",
        "EventStore": "store",
        "SessionPersistenceSink": "sink",
        "SessionReader": "session.reader",
        "SessionWriter": "session.writer",
    }

    def _module_with(name):
        if name in _HOMES:
            return import_module(f"eventsink.{_HOMES[name]}")
        errors = import_module("eventsink.errors")
        if name.endswith(("Error", "Warning")) and hasattr(errors, name):
            return errors
        for module in map(import_module, ("eventsink.events", "eventsink._api")):
            if name in module.__all__:
                return module
        raise AttributeError(f"module 'eventsink' has no attribute {name!r}")

    def __getattr__(name):
        module = import_module("eventsink._api") if name == "__all__" else _module_with(name)
        globals()[name] = value = getattr(module, name)
        return value

    def __dir__():
        return __getattr__("__all__")
