"""This module defines what an importer's `restore` function receives and returns."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from eventsink.errors import EventSinkError
from eventsink.events import Custom
from eventsink.events.values import Json
from eventsink.formats.common.output_files import TOOL_OUTPUT
from eventsink.formats.common.reading import is_mac_metadata
from eventsink.projections.meta import SessionMeta

_SAFE_NAME = re.compile(r"\w[\w.:@-]{0,199}", re.ASCII)


class KeptEntry(NamedTuple):
    """This is an entry that an event keeps as `native`, with that event's lane and whether it is inherited."""

    value: Json
    agent_id: str | None
    inherited: bool


@dataclass(frozen=True)
class SessionToRestore:
    """This is what the log keeps of a program's session.

    Attributes:
        meta: The session's summary.
        entries: The program's entries, in the order of the log.
        notes: The `Custom` events that keep no entry, such as those that hold a side file.
        folder: The program's folder, which is the first of its usual places. It may not exist.
    """

    meta: SessionMeta
    entries: list[KeptEntry]
    notes: list[Custom]
    folder: Path

    def existing(self, pattern: str) -> str | None:
        """Return the path under `folder` of the first file that matches the glob `pattern`, if there is one."""
        paths = (path for path in self.folder.glob(pattern) if not is_mac_metadata(path.name))
        return min((path.relative_to(self.folder).as_posix() for path in paths), default=None)


@dataclass
class RestorePlan:
    """A restore plan says which files a program needs in order to resume a session.

    Attributes:
        files: Each file's content by its path under the program's folder, with `/` between names.
        command: The arguments of the command that resumes the session in its workspace.
        is_subagent: Whether the session is a subagent's, and so is restored together with its parent.
        continues: The ids of the sessions whose files hold the start of this one's history.
        warnings: What the user should know before resuming.
    """

    files: dict[str, bytes]
    command: list[str]
    is_subagent: bool = False
    continues: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def tool_outputs(session: SessionToRestore, under: str) -> dict[str, bytes]:
    """Return the files that hold large tool output, each by its path if it lay in the folder `under`."""
    outputs = {}
    for note in session.notes:
        if note.name.endswith(TOOL_OUTPUT):
            content = note.native if isinstance(note.native, bytes) else note.data["text"].encode()
            outputs[f"{under}/{note.data['file']}"] = content
    return outputs


def safe_name(name: object) -> str:
    """Return an id or a time from the log, if it can be part of a file's name, a glob pattern and a command."""
    if not (isinstance(name, str) and _SAFE_NAME.fullmatch(name)):
        raise EventSinkError(f"Nothing was restored, because {name!r} cannot be part of a file's name.")
    return name


def lacks_header(session: SessionToRestore) -> EventSinkError:
    """Return the error for a log that has some of a file's entries, but not the one that names this session."""
    return EventSinkError(
        f"Session {session.meta.id!r} cannot be restored: its log lacks the first line of the program's file."
    )


def json_lines(entries: Iterable[Json]) -> bytes:
    """Return entries as JSON Lines, spelt as Rust spells them, because Codex refers to its lines by byte offset."""
    return b"".join(_spelt(entry) + b"\n" for entry in entries)


def _spelt(entry: Json) -> bytes:
    try:
        return to_json(entry)
    except PydanticSerializationError:  # a lone surrogate, which JavaScript writes as an escape
        return json.dumps(entry, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
