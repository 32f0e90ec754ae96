"""This module makes a recorded error into an exception again, so that the agent's own handlers catch it."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

CRASH = "the recorded process ended here"


class RecordedError(Exception):
    """Every exception that stands for a recorded one has this class, besides the one whose name it has."""


def recorded_exception(description: str) -> Exception:
    """Return an exception that is described as the recorded one was. It has none of the original's attributes."""
    name, _, message = description.partition(": ")
    if not name.isidentifier():
        return RecordedError(description)
    error = _class_named(name)()
    error.args = (message,) if message else ()
    return error


def _class_named(name: str) -> type[Exception]:
    """Return a subclass of every exception class with this name that the program has loaded."""
    found, waiting = [], [Exception]
    while waiting:
        if not issubclass(each := waiting.pop(), RecordedError):
            found += [each] if each.__name__ == name else []
            waiting += each.__subclasses__()
    return _subclass(name, tuple(dict.fromkeys(found)))


@cache
def _subclass(name: str, bases: tuple[type[Exception], ...]) -> type[Exception]:
    members = {"__init__": lambda *_: None, "__str__": Exception.__str__}
    for chosen in (bases, bases[-1:]):  # classes that only share a name may not combine
        with suppress(TypeError):
            made = type(name, (RecordedError, *(each for each in chosen if each is not Exception)), members)
            made.__name__ = name  # a base class may rename its subclasses
            return made
    return type(name, (RecordedError,), members)
