"""This package turns other programs' files into events, and sessions back into such files.

Each module or package here defines one `FORMAT`, except `common`, which holds the code that they share.
"""

from __future__ import annotations

import codecs
import errno
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

from eventsink.errors import InvalidArgumentError

if TYPE_CHECKING:  # the catalog imports `common.response_uuids`, and a report should not wait for the readers to load
    from eventsink.formats.common.format import Format, Source
    from eventsink.formats.common.reading import Candidate


@cache
def formats() -> dict[str, Format]:
    """Return every format by its name."""
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "common")
    found: list[Format] = [import_module(f"{__name__}.{name}").FORMAT for name in names]
    return {each.name: replace(each, recognise=partial(_refusing_utf16, each.recognise)) for each in found}


def format_named(name: str) -> Format:
    """Return the format called `name`, or raise `InvalidArgumentError` with the names that exist."""
    if name not in formats():
        raise InvalidArgumentError(f"Unknown format {name!r}. Use one of: {', '.join(formats())}.")
    return formats()[name]


def _refusing_utf16(recognise: Callable[[Candidate], Source | None], candidate: Candidate) -> Source | None:
    """Call `recognise`, but raise `OSError` for a JSON Lines file in UTF-16.

    Lines are split at newline bytes, so only the first line of such a file could be read.
    """
    if _is_utf16_lines(candidate):
        raise OSError(errno.EILSEQ, "it is UTF-16 text, so save it as UTF-8", str(candidate.path))
    source = recognise(candidate)
    if source and (main := source.files[0]) != candidate.path and candidate.fs.stamp(main):
        return None if _is_utf16_lines(replace(candidate, path=main)) else source  # reported when it is reached
    return source


def _is_utf16_lines(file: Candidate) -> bool:
    starts = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    is_lines = file.path.suffix.lower() == ".jsonl"
    return is_lines and file.first_bytes.startswith(starts) and 0 in file.first_bytes[2:4]  # a BOM, then ASCII
