"""This module defines what an importer must provide, and the values that it receives and returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from eventsink.events import Event, Message, ToolResult
from eventsink.events.codec import Draft
from eventsink.formats.common.reading import Candidate, SourceReader
from eventsink.formats.common.restoring import RestorePlan, SessionToRestore
from eventsink.projections.meta import SessionMeta


@dataclass(frozen=True)
class Source:
    """A source is the set of files that hold one session of another program.

    Attributes:
        format: The name of the format that reads the files.
        session_id: The id that the session gets in the store.
        files: The main file, followed by side files, which may be absent.
        depends_on: Files of other sessions that are read too. A change to one of them makes an import read this source
            again.
        key: The session's own id within a file that holds many, such as a database.
        revision: For such a file, text that changes whenever this session does. An import then skips the others.
            Without a `key`, it stands for whatever else than the files would make the session read differently.
    """

    format: str
    session_id: str
    files: tuple[Path, ...]
    depends_on: tuple[Path, ...] = ()
    key: str = ""
    revision: str = ""


@dataclass(frozen=True)
class SessionToExport:
    """This is a whole session, as a format's `write` function receives it.

    Attributes:
        meta: The session's summary.
        history: Every event, in the order of the log.
        context: The messages and tool results in the main lane's context.
        context_with_notes: The context, together with the other events of the main lane that lie within it.
    """

    meta: SessionMeta
    history: list[Event]
    context: list[Message | ToolResult]
    context_with_notes: list[Event]


@dataclass
class ExportedFiles:
    """This is what a format's `write` function returns.

    Attributes:
        files: Each file's content by its path under the program's sessions folder. The main file comes first.
        left_out: How many items of each kind the format cannot hold.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Importer:
    """An importer tells an import how to find and read one program's files.

    Attributes:
        name: The value of `--format`.
        recognise: Returns the source that a file belongs to, a list of them if it holds several sessions, or None if
            the file is not of this format.
        read: Yields a session's events. Pass the `read` of your `Translator` class. The events' uuids must be the same
            on every read, because that is how an import knows what is new.
        usual_places: Returns the files or folders in which the program may keep its sessions on this machine.
        rewrites_files: Whether the program rewrites its files instead of only appending. If so, a message that has left
            the file leaves the context too.
        related_formats: The formats of other programs that continue the same files.
        version: Raise it when the importer learns to read more, or to count better. Every source is then read again.
        suffixes: The endings of the names of the files that `recognise` is shown.
        restore: Turns the entries that a log keeps back into the program's files, for `eventsink restore`.
    """

    name: str
    recognise: Callable[[Candidate], Source | Sequence[Source] | None]
    read: Callable[[Source, SourceReader], Iterable[Draft]]
    _: KW_ONLY
    usual_places: Callable[[], Sequence[Path]] = list
    rewrites_files: bool = False
    related_formats: tuple[str, ...] = ()
    version: int = 1
    suffixes: tuple[str, ...] = (".jsonl", ".json")
    restore: Callable[[SessionToRestore], RestorePlan] | None = None


@dataclass(frozen=True, kw_only=True)
class ExportFormat(Importer):
    """An export format is an importer that can also `write` any session as its program's files."""

    write: Callable[[SessionToExport], ExportedFiles]
