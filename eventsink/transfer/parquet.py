"""This module exports sessions as Parquet tables, for DuckDB, Spark or a warehouse."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import LocalFileSystem, PathLike, make_dirs, rename
from eventsink.errors import InvalidArgumentError, storage_errors
from eventsink.events.values import Json
from eventsink.extras import require
from eventsink.session.many import Names, SkippedSession, chosen_sessions, from_each
from eventsink.store import EventStore
from eventsink.transfer.exporting import ExportReport, refuse_existing
from eventsink.transfer.parquet_rows import COLUMNS, DIGITS, PLACES, session_rows

ROW_GROUP_BYTES = 24 * 1024 * 1024
_ROW_BYTES = 800  # the memory that a row takes, besides its text


@dataclass(frozen=True, slots=True)
class ParquetReport(ExportReport):
    """A Parquet report says what `export_parquet` wrote.

    Attributes:
        files: The paths of the three tables.
        left_out: How many amounts and counts their columns could not hold exactly, by reason.
        rows: The number of rows in each table.
        skipped_sessions: The sessions that could not be read, which are in none of the tables.
    """

    rows: dict[str, int]
    skipped_sessions: list[SkippedSession]

    def to_json(self) -> Json:
        """Return the report as a dict of JSON values, with the skipped sessions as ids."""
        return ExportReport.to_json(self) | {"skipped_sessions": [each.session_id for each in self.skipped_sessions]}


def export_parquet(
    store: EventStore,
    folder: PathLike,
    sessions: Names = None,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ParquetReport:
    """Write sessions as the tables `usage.parquet`, `events.parquet` and `sessions.parquet`.

    No table is put in place until all three are complete. This needs the `parquet` extra.

    Args:
        store: The store to export from.
        folder: The folder for the tables. It is created if need be.
        sessions: The sessions to export. The default is all of them.
        overwrite: Whether to replace existing tables. Otherwise they cause an error.
        progress: A function that is called with the number of sessions done so far and the total.
    """
    arrow, fs, target = _pyarrow(), LocalFileSystem(), Path(folder).expanduser().absolute()
    chosen = chosen_sessions(store.internals.backend, sessions)
    paths = {name: target / f"{name}.parquet" for name in COLUMNS}
    if target.is_file():
        raise InvalidArgumentError(f"{target} is a file, and a Parquet export is a folder of three. Name a folder.")
    if not overwrite:
        refuse_existing(paths.values())
    skipped: list[SkippedSession] = []
    left_out: Counter[str] = Counter()
    with storage_errors("write", target), ExitStack() as stack:
        make_dirs(fs, target)
        tables = {
            name: stack.enter_context(closing(_TableWriter(arrow, path, COLUMNS[name]))) for name, path in paths.items()
        }
        for name, row, size in from_each(chosen, lambda each: session_rows(each, left_out), skipped, progress):
            tables[name].add(row, size)
        for table in tables.values():
            table.finish()
        for name, table in tables.items():
            rename(fs, table.temporary, paths[name])
        fs.sync_dir(target)
    rows = {name: table.rows for name, table in tables.items()}
    return ParquetReport(list(map(str, paths.values())), dict(left_out), rows, skipped)


class _TableWriter:
    """A table writer fills a private, hidden file one row group at a time. `close` removes it unless it was renamed."""

    def __init__(self, arrow: Any, path: Path, columns: dict[str, str]) -> None:
        types = {
            "text": arrow.string(),
            "long text": arrow.string(),
            "int": arrow.int64(),
            "bool": arrow.bool_(),
            "time": arrow.timestamp("us", "UTC"),
            "dollars": arrow.decimal128(DIGITS, PLACES),
            "map": arrow.map_(arrow.string(), arrow.string()),
        }
        self._arrow, self._schema = arrow, arrow.schema({name: types[kind] for name, kind in columns.items()})
        self._waiting: list[Json] = []
        self.rows = self._bytes = 0
        descriptor, name = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
        self.temporary, self._file = Path(name), os.fdopen(descriptor, "wb")
        short = [name for name, kind in columns.items() if kind != "long text"]
        self._writer = arrow.parquet.ParquetWriter(
            self._file, self._schema, compression="zstd", use_dictionary=short, write_statistics=short
        )

    def add(self, row: Json, size: int) -> None:
        """Add a row whose text takes about `size` bytes."""
        self._waiting.append(row)
        self.rows += 1
        self._bytes += size + _ROW_BYTES
        if self._bytes >= ROW_GROUP_BYTES:
            self._write_group()

    def finish(self) -> None:
        """Write the remaining rows and sync the file."""
        if self._waiting:
            self._write_group()
        self._writer.close()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()

    def close(self) -> None:
        """Release the file, and remove it if it still has its temporary name."""
        for part in (self._writer, self._file):
            with suppress(OSError):  # only after another failure, which is the one to report
                part.close()
        self.temporary.unlink(missing_ok=True)

    def _write_group(self) -> None:
        self._writer.write_table(self._arrow.Table.from_pylist(self._waiting, self._schema))
        self._waiting, self._bytes = [], 0


def _pyarrow() -> Any:
    require("pyarrow", extra="parquet")
    import pyarrow.parquet

    return pyarrow
