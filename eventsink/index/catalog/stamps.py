"""What an unchanged session costs a query: a `stat` of its log and one of its `meta.json`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from eventsink.log.filesystem import LocalFileSystem
from eventsink.log.paths import Root

UNKNOWN = "0 0 0 0/"  # no row has it, so the session is read


def read_stamps(root: Root, names: Iterable[str]) -> dict[str, str]:
    """By folder name. Folders that hold no session are left out."""
    if type(root.fs) is not LocalFileSystem:
        return {name: UNKNOWN for name in names if root.folder_named(name).exists()}
    stamps, sessions = {}, str(root.sessions)  # a Path takes longer to build than its file takes to stat
    for name in names:
        if log := _stamp(f"{sessions}/{name}/events.jsonl"):
            stamps[name] = f"{log}/{_stamp(f'{sessions}/{name}/meta.json')}"
        elif root.folder_named(name).exists():  # reading it will name the cause
            stamps[name] = UNKNOWN
    return stamps


def log_size(stamp: str) -> int:
    return int(stamp.partition(" ")[0])


def has_only_grown(then: str, now: str) -> bool:
    """Whether the log is the same file, and either longer or untouched."""
    old, new = (stamp.partition("/")[0].split() for stamp in (then, now))
    return old == new or (old[1] == new[1] and log_size(then) < log_size(now))


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
