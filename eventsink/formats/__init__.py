"""This package turns other programs' files into events, and sessions back into such files.

Each module or package here defines one `IMPORTER`, except `common`, which holds the code that they share.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from eventsink.diagnostics import warn
from eventsink.errors import InvalidArgumentError

if TYPE_CHECKING:  # the catalog imports `common.response_uuids`, and a report should not wait for the readers to load
    from eventsink.formats.common.importer import Importer

ENTRY_POINT_GROUP = "eventsink.importers"


@cache
def formats() -> dict[str, Importer]:
    """Return every importer by its name: eventsink's own, and then those that other packages have installed."""
    from importlib.metadata import entry_points

    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "common")
    found = {(each := import_module(f"{__name__}.{name}").IMPORTER).name: each for name in names}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found.setdefault((importer := entry_point.load()).name, importer)
        except Exception as error:  # a broken plug-in must not stop the other importers
            warn("an importer could not be loaded", importer=entry_point.value, error=repr(error))
    return found


def format_named(name: str) -> Importer:
    """Return the importer called `name`, or raise `InvalidArgumentError` with the names that exist."""
    if name not in formats():
        from difflib import get_close_matches

        alike = [each for each in formats() if each.startswith(name.lower()) or name.lower().startswith(each)]
        nearest = get_close_matches(name.lower(), alike or formats(), 1, 0 if alike else 0.6)
        guess = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InvalidArgumentError(f"Unknown format {name!r}.{guess} Use one of: {', '.join(formats())}.")
    return formats()[name]
