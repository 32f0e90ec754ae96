"""What a format must provide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from eventsink.events import Event, Message, ToolResult
from eventsink.events.codec import Draft
from eventsink.formats.common.reading import Candidate, SourceReader
from eventsink.projections.meta import SessionMeta
from eventsink.storage.reader import LogReader


@dataclass(frozen=True)
class Source:
    """One session of another program. It is read from `files`: the main one, then others that may be absent.

    `depends_on` are files of other sessions that it reads too.
    """

    format: str
    session_id: str
    files: tuple[Path, ...]
    depends_on: tuple[Path, ...] = ()


@dataclass(frozen=True)
class SessionToExport:
    """A session to be exported. `context` is the main lane's, and `chosen` adds the notes that stand within it."""

    meta: SessionMeta
    history: list[Event]
    context: list[Message | ToolResult]
    context_with_notes: list[Event]


@dataclass
class ExportedFiles:
    """Files by their path under the program's sessions folder, the main one first, and what they have no room for."""

    files: dict[str, bytes] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Format:
    """`read` yields a session's events, a `SessionStarted` first.

    Their uuids must be the same on every reading, for that is how an import knows what is new. An event that is given
    no time takes that of the one before it. A usage with a `SHARED_PREFIX` may come again with higher counts, which
    corrects it.
    """

    name: str
    recognise: Callable[[Candidate], Source | None]
    read: Callable[[Source, SourceReader], Iterable[Draft]]
    write: Callable[[SessionToExport], ExportedFiles] | None = None
    usual_folder: Callable[[], Path] | None = None
    rewrites_files: bool = False
    related_formats: tuple[str, ...] = ()
    open_log: Callable[[Source, SourceReader], AbstractContextManager[LogReader]] | None = None
