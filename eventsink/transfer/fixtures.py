"""A fixture is one session in one file, to commit beside tests. It is a line with the log's seal, and then the log."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from eventsink.disk.filesystem import Folder, PathLike, make_dirs, replace_file
from eventsink.disk.lines import chunks
from eventsink.errors import DamagedLogError, InvalidArgumentError, storage_errors
from eventsink.events.codec import Redact
from eventsink.session.backends import as_folder, memory_backend
from eventsink.session.masking import masked_lines
from eventsink.session.reader import SessionReader
from eventsink.session.state import catch_up
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import json_field
from eventsink.storage.ids import session_key
from eventsink.transfer.exporting import ExportReport, write_files

_MARK = "eventsink_fixture"
_START_SHOWN = 40
_EXPORT = "`eventsink export SESSION --format eventsink -o FILE`"


def export_fixture(session: StoredSession, path: PathLike, *, overwrite: bool, redact: Redact | None) -> ExportReport:
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        target /= f"{session_key(session.id)}.jsonl"
    with session.read() as log:
        meta = catch_up(log).meta
        data = b"".join(masked_lines(log, meta, redact) if redact else chunks(log.data, 0, meta.head.offset))
    last = data[data.rfind(b"\n", 0, -1) + 1 :]
    head = {_MARK: 1, "session_id": meta.id, "seq": json_field(last, "seq"), "hash": json_field(last, "hash")}
    write_files({target: json.dumps(head).encode() + b"\n" + data}, overwrite)
    return ExportReport([str(target)], {})


def load_session(path: PathLike) -> SessionReader:
    """Check the file at `path`, which `eventsink export --format eventsink` wrote, and return its session.

    The session is kept in memory, and the file is not changed.

    Raises:
        InvalidArgumentError: The file is missing, or is not such an export.
        DamagedLogError: The file has been edited or cut short.
    """
    return SessionReader(read_fixture(path))


def read_fixture(path: PathLike) -> StoredSession:
    file = Path(path).expanduser()
    with storage_errors("read", file):
        if not file.is_file():
            raise InvalidArgumentError(
                f"There is no fixture at {file.absolute()}. Write one with {_EXPORT}. "
                "In Python, a stored session is `store.session(id)`."
            )
        text = file.read_text("utf-8-sig", "surrogateescape")
    try:
        first, *lines = text.strip().split("\n")
        head = json.loads(first)
        session_id, expected = head["session_id"], (head["seq"], head["hash"])
        is_known = head[_MARK] == 1
    except (ValueError, LookupError, TypeError):
        start = text[:_START_SHOWN]  # this shows a merge conflict, or a pointer of Git LFS
        raise InvalidArgumentError(
            f"{file} is not a session in UTF-8 as {_EXPORT} writes it. It begins with {start!r}."
        ) from None
    if not is_known:
        raise InvalidArgumentError(f"{file} was written by a newer eventsink. Upgrade eventsink.")
    session = memory_backend().session(session_id)
    fs = cast("Folder", session.backend.folder).fs
    make_dirs(fs, as_folder(session.location))
    log_bytes = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
    replace_file(fs, as_folder(session.log_location), log_bytes)
    with _as_damage_of(file, len(first) + 1), session.read() as log:
        end = catch_up(log).meta.head
        if (end.seq, end.hash) != expected or end.offset != log.size:
            raise log.damage_at(end.offset, f"record {end.seq + 1} is missing, changed or added")
    return session


@contextmanager
def _as_damage_of(file: Path, start: int) -> Iterator[None]:
    try:
        yield
    except DamagedLogError as error:
        damage = DamagedLogError(file, error.line + 1, error.offset + start, error.reason)
        advice = "A fixture must not be edited or reformatted. Restore the file, or export the session again."
        damage.args = (f"{file}, line {damage.line}: {error.reason}. {advice}",)
        raise damage from None
