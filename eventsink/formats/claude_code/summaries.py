"""This module finds `summary` lines. Each gives a title to the session that holds its `leafUuid`, from any file."""

from __future__ import annotations

import json
import re
import time
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from eventsink.disk.filesystem import FileSystem
from eventsink.events.values import Json
from eventsink.formats.common.reading import MALFORMED

_WINDOW = 64 * 1024  # how much of a file's start is searched for summaries, and of its end for the lines that they name
_KEPT_SECONDS = 60  # adding to a file does not change its folder's stamp, so a scan also expires
_UUID_FIELD = re.compile(rb'"uuid": ?"([\w-]+)"')


class Summary(NamedTuple):
    """A summary is a title, with the file that holds it."""

    title: str
    file: Path


def summary_in(line: Json) -> tuple[str, str] | None:
    """Return the uuid that a `summary` line names and its title, or None for any other line."""
    match line:
        case {"type": "summary", "leafUuid": str(leaf), "summary": str(title)} if title:
            return leaf, title
    return None


def summaries_beside(main: Path, fs: FileSystem) -> dict[str, Summary]:
    """Return the summaries at the start of the transcripts in a session's folder, by the uuid that they name."""
    return _scan(cast(Any, fs), main.parent, (fs.stamp(main.parent), time.monotonic() // _KEPT_SECONDS))


def files_with_title_for(main: Path, fs: FileSystem) -> tuple[Path, ...]:
    """Return the other files whose summaries name one of a transcript's last lines."""
    if not (summaries := summaries_beside(main, fs)):
        return ()
    with suppress(OSError), closing(fs.open(main, "read")) as file:
        uuids = map(bytes.decode, _UUID_FIELD.findall(file.read(max(file.stat()[0] - _WINDOW, 0), _WINDOW)))
        return tuple(sorted({summaries[uuid].file for uuid in uuids if uuid in summaries} - {main}))
    return ()


@lru_cache(maxsize=1024)
def _scan(fs: FileSystem, folder: Path, _freshness: object) -> dict[str, Summary]:
    found = {}
    for name in sorted(fs.list_dir(folder)):
        if (
            name.endswith(".jsonl")
            and not name.startswith("agent-")
            and b'"summary"' in (head := _head(fs, folder / name))
        ):
            for line in head.split(b"\n"):
                with suppress(*MALFORMED, RecursionError):
                    if b'"leafUuid"' in line and (summary := summary_in(json.loads(line))):
                        found[summary[0]] = Summary(summary[1], folder / name)
    return found


def _head(fs: FileSystem, path: Path) -> bytes:
    with suppress(OSError):  # the search reports this file when it reaches it
        if (stamp := fs.stamp(path)) and stamp[0]:  # a pipe has no size, and opening it would hang
            with closing(fs.open(path, "read")) as file:
                return file.read(0, _WINDOW)
    return b""
