"""This module lets an adapter intercept a runtime's object for one run, without changing it for any other."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def overriding(original: T, **members: Any) -> T:
    """Return an object that shares the class and the attributes of `original`, except for `members`."""
    own = {name: property(lambda _, member=member: member) for name, member in members.items()}  # type: ignore[misc]
    twin: T = object.__new__(type(type(original).__name__, (type(original),), own))
    twin.__dict__ = original.__dict__
    return twin
