"""`tagged` says whose work the current code is doing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from eventsink.errors import InvalidArgumentError

_current: ContextVar[Mapping[str, str]] = ContextVar("eventsink_tags")


@contextmanager
def tagged(tags: Mapping[str, str] | None = None, /, **named: str) -> Iterator[None]:
    """Put tags on every response that an adapter records inside the block, and on its session.

    The tags belong to the current thread or task, and to the tasks that it starts. Blocks nest, and the inner one wins.

    Args:
        tags: Tags whose names are not identifiers.
        named: Tags by keyword, such as `tenant="acme"`.
    """
    with tagged_only(current_tags() | checked_tags(tags) | checked_tags(named)):
        yield


@contextmanager
def tagged_only(tags: Mapping[str, str]) -> Iterator[None]:
    """Put these tags in force and no others, to record work that began elsewhere."""
    outer = current_tags()
    _current.set(tags)
    try:
        yield
    finally:
        _current.set(outer)  # not `reset`, which fails if a generator is closed from another task


def current_tags() -> dict[str, str]:
    return dict(_current.get({}))


def checked_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (tags or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise InvalidArgumentError(f"A tag's name and value must be text, and {name!r} is not. Use str().")
    return dict(tags or {})
