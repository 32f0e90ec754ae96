"""This module finds other programs' sessions under the paths that a person names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from eventsink.errors import InvalidArgumentError
from eventsink.formats.common.format import Format, Source
from eventsink.formats.common.reading import Candidate

_SUFFIXES = (".jsonl", ".json", ".jsonl.record", ".jsonl.zst")


def find_sources(
    paths: Iterable[Path], formats: Sequence[Format], failures: list[OSError], leave_out: Path | None
) -> list[Source]:
    """Return each source at or under `paths` once, in order of path.

    Errors from unreadable files and folders are added to `failures`. The folder `leave_out` is not searched.
    """
    sources: dict[Source, None] = {}
    claimed: set[Path] = set()
    for path in paths:
        for file in _files(path, failures, leave_out):
            if file not in claimed and (source := _recognise(Candidate(file), formats, failures)):
                sources[source] = None
                claimed.update(source.files)
    return list(sources)


def _recognise(file: Candidate, formats: Sequence[Format], failures: list[OSError]) -> Source | None:
    try:
        return next(filter(None, (each.recognise(file) for each in formats)), None)
    except FileNotFoundError:  # deleted since it was listed
        return None
    except OSError as error:
        failures.append(error)
        return None


def _files(path: Path, failures: list[OSError], leave_out: Path | None) -> Iterator[Path]:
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
            files = (Path(folder, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES))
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
