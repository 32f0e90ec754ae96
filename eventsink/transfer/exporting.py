"""This module exports a session as the files that another program reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from eventsink.disk.filesystem import LocalFileSystem, PathLike, make_dirs, replace_file
from eventsink.errors import EventSinkError, InvalidArgumentError, storage_errors
from eventsink.events import Message, ToolResult
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.formats import formats
from eventsink.formats.common.importer import ExportedFiles, ExportFormat, SessionToExport
from eventsink.projections.context import select_backward
from eventsink.session.state import empty_state, fold
from eventsink.storage.backend import StoredSession
from eventsink.store import EventStore


@dataclass(frozen=True, slots=True)
class ExportReport:
    """An export report says what an export wrote.

    Attributes:
        files: The paths of the files that were written.
        left_out: How many items of each kind the format could not hold.
    """

    files: list[str]
    left_out: dict[str, int]

    def to_json(self) -> Json:
        """Return the report as a dict of JSON values."""
        return asdict(self)


def writers() -> dict[str, Callable[[SessionToExport], ExportedFiles]]:
    """Return the `write` function of each format that has one, by the format's name."""
    return {name: each.write for name, each in formats().items() if isinstance(each, ExportFormat)}


def export_for_program(
    store: EventStore, session_id: str, format: str, path: PathLike, *, overwrite: bool = False
) -> ExportReport:
    """Write a session in another program's format.

    If `path` is a folder, the files get the names that the program looks for. Otherwise `path` names the main file.
    """
    export = writers()[format](_read_session(store.internals.backend.session(session_id)))
    files = dict(
        zip(_paths(list(export.files), Path(path).expanduser().absolute()), export.files.values(), strict=True)
    )
    write_files(files, overwrite)
    return ExportReport(list(map(str, files)), dict(+export.left_out))


def _read_session(session: StoredSession) -> SessionToExport:
    with session.read() as log:
        records = list(log.forward())
        state = fold(log, empty_state(session.id), records)
    events = {record.fields["seq"]: from_record(record.fields) for record in records}
    main_lane = (record.fields for record in reversed(records) if "agent_id" not in record.fields)
    ranges = state.lane(None).ranges(state.meta.head.seq)
    chosen = [events[fields["seq"]] for fields in select_backward(ranges, main_lane)][::-1]
    context = [event for event in chosen if isinstance(event, Message | ToolResult)]
    return SessionToExport(state.meta, list(events.values()), context, chosen)


def write_files(files: dict[Path, bytes], overwrite: bool) -> None:
    """Write each file atomically, and as privately as a log. Without `overwrite`, none of them may exist."""
    fs = LocalFileSystem()
    if not overwrite:
        refuse_existing(files)
    for path, data in files.items():
        with storage_errors("write", path):
            make_dirs(fs, path.parent)
            replace_file(fs, path, data)


def refuse_existing(paths: Iterable[Path]) -> None:
    """Raise `EventSinkError` if any of `paths` exists."""
    if taken := next(filter(Path.exists, paths), None):
        raise EventSinkError(f"{taken} exists already. Choose another place, or allow it to be overwritten (--force).")


def _paths(names: list[str], target: Path) -> list[Path]:
    main = Path(names[0])
    if target.suffix != main.suffix or target.is_dir():
        return [target / name for name in names]
    if len(main.parts) > 1:
        raise InvalidArgumentError(f"This format is a folder of several files, not {target.name}. Name a folder.")
    return [target.with_name(target.stem + name.removeprefix(main.stem)) for name in names]
