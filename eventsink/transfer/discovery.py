"""This module finds other programs' sessions under the paths that a person names."""

from __future__ import annotations

import codecs
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from eventsink.errors import InvalidArgumentError
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate


def find_sources(
    paths: Iterable[Path], importers: Sequence[Importer], failures: list[OSError], leave_out: Path | None
) -> list[Source]:
    """Return each source at or under `paths` once, in order of path.

    Errors from unreadable files and folders are added to `failures`. The folder `leave_out` is not searched.
    """
    sources: dict[Source, None] = {}
    claimed: set[Path] = set()
    for path in paths:
        for file in _files(path, tuple({each for one in importers for each in one.suffixes}), failures, leave_out):
            if file in claimed:
                continue
            name = file.name.lower()
            shown_to = [each for each in importers if name.endswith(each.suffixes)] or importers
            try:
                for source in recognise(Candidate(file), shown_to):
                    sources[source] = None
                    claimed.update(source.files)
            except FileNotFoundError:  # deleted since it was listed
                continue
            except OSError as error:
                failures.append(error)
    return list(sources)


def recognise(file: Candidate, importers: Iterable[Importer]) -> Sequence[Source]:
    """Return the sources of the first importer that knows a file. Raises `OSError` for JSON Lines in UTF-16.

    Lines are split at newline bytes, so only the first line of such a file could be read.
    """
    if _is_utf16_lines(file):
        raise OSError(errno.EILSEQ, "it is UTF-16 text, so save it as UTF-8", str(file.path))
    found = next(filter(None, (each.recognise(file) for each in importers)), ())
    if not isinstance(found, Source):
        return found
    is_side_file = (main := found.files[0]) != file.path and file.fs.stamp(main)
    return () if is_side_file and _is_utf16_lines(Candidate(main, file.fs)) else [found]  # reported when it is reached


def _is_utf16_lines(file: Candidate) -> bool:
    starts = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    is_lines = file.path.suffix.lower() == ".jsonl"
    return is_lines and file.first_bytes.startswith(starts) and 0 in file.first_bytes[2:4]  # a BOM, then ASCII


def _files(path: Path, suffixes: tuple[str, ...], failures: list[OSError], leave_out: Path | None) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        seen: set[tuple[int, int]] = set()
        _is_first_visit(str(leave_out), seen)
        for folder, subfolders, names in os.walk(path, onerror=failures.append, followlinks=True):
            if not _is_first_visit(folder, seen):  # links can form a cycle
                subfolders.clear()
                continue
            subfolders.sort()
            files = (Path(folder, name) for name in sorted(names) if name.lower().endswith(suffixes))
            yield from filter(Path.is_file, files)  # reading a pipe would hang
    else:
        raise InvalidArgumentError(f"{path} is not a file or a folder. Check the path.")


def _is_first_visit(folder: str, seen: set[tuple[int, int]]) -> bool:
    with suppress(OSError):
        status = Path(folder).stat()
        if (identity := (status.st_dev, status.st_ino)) not in seen:
            seen.add(identity)
            return True
    return False
