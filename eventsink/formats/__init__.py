"""Other programs' files into events, and back.

A format is one module here with a `FORMAT`. Modules whose names begin with an underscore are what they share.
"""

from __future__ import annotations

import codecs
import errno
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module

from eventsink.errors import InvalidArgumentError
from eventsink.formats.common.format import Format, Source
from eventsink.formats.common.reading import Candidate


@cache
def formats() -> dict[str, Format]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "common")
    found: list[Format] = [import_module(f"{__name__}.{name}").FORMAT for name in names]
    return {each.name: replace(each, recognise=partial(_refusing_utf16, each.recognise)) for each in found}


def format_named(name: str) -> Format:
    if name not in formats():
        raise InvalidArgumentError(f"Unknown format {name!r}. Use one of: {', '.join(formats())}.")
    return formats()[name]


def _refusing_utf16(recognise: Callable[[Candidate], Source | None], candidate: Candidate) -> Source | None:
    """Lines are found by their bytes, so of UTF-16 only the first would be read. Such a file is refused whole."""
    if _is_utf16_lines(candidate):
        raise OSError(errno.EILSEQ, "it is UTF-16 text, so save it as UTF-8", str(candidate.path))
    source = recognise(candidate)
    if source and (main := source.files[0]) != candidate.path and candidate.fs.stamp(main):
        return None if _is_utf16_lines(Candidate(main, candidate.fs)) else source  # `main` is named in its own turn
    return source


def _is_utf16_lines(file: Candidate) -> bool:
    starts = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    is_lines = file.path.suffix.lower() == ".jsonl"
    return is_lines and file.first_bytes.startswith(starts) and 0 in file.first_bytes[2:4]  # a mark, then ASCII
