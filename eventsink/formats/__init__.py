"""Other programs' files into events, and back.

A format is one module here with a `FORMAT`. Modules whose names begin with an underscore are what they share.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from eventsink.errors import InvalidArgumentError
from eventsink.formats._format import Format


@cache
def formats() -> dict[str, Format]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    found: list[Format] = [import_module(f"{__name__}.{name}").FORMAT for name in names]
    return {each.name: each for each in found}


def format_named(name: str) -> Format:
    if name not in formats():
        raise InvalidArgumentError(f"Unknown format {name!r}. Use one of: {', '.join(formats())}.")
    return formats()[name]
