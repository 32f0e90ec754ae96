"""Deleting a session, or only its text."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from eventsink.errors import EventSinkError
from eventsink.events import SessionStarted, SessionUpdated, Usage, UsageCorrection
from eventsink.events.codec import to_draft
from eventsink.events.lifecycle import FORMAT, Head
from eventsink.events.values import Json
from eventsink.log.chain import encode_line
from eventsink.log.filesystem import FileSystem, rename, write_all
from eventsink.log.locks import maintaining
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.projections.meta import SessionMeta
from eventsink.projections.totals import BILL_TYPES
from eventsink.session.derived import catch_up, rebuild_derived, remove_derived
from eventsink.session.tombstones import write_tombstone

_FREE_TEXT = {"native", "native_format", "note", "reason", "altered", "lookup_keys"}
_BILL_FIELDS = {*Usage.model_fields, *UsageCorrection.model_fields, "by_model"} - _FREE_TEXT - {"seq", "hash"}


def delete(folder: SessionFolder) -> None:
    """Works on a damaged session too. The tombstone comes first, so a crash half way leaves one to delete again."""
    with maintaining(folder, "delete"):
        log_id = None
        with suppress(EventSinkError), open_log(folder) as log:
            log_id = next((record.fields["hash"] for record in log.forward()), None)
        write_tombstone(folder, log_id, kept_usage=False)
        _remove_all_but_the_log(folder)
        _remove(folder.fs, folder.path)
        folder.fs.sync_dir(folder.root.sessions)


def delete_text(folder: SessionFolder) -> None:
    """Replace the log, in one step, with one of usage, tags and times that names the old head."""
    fs, replacement = folder.fs, folder.path / ".events.jsonl.tmp"
    with maintaining(folder, "delete the text of"):
        with open_log(folder) as log:
            meta = catch_up(log, None).meta
            if loss := log.shortfall(meta.head):
                raise loss
            _remove_all_but_the_log(folder, keep=folder.meta)
            with closing(fs.open(replacement, "append")) as file:
                previous = ""
                for seq, fields in enumerate(_bill(log, meta), 1):
                    line, previous = encode_line({"seq": seq} | fields, previous)
                    write_all(file, 0, line)
                file.sync()
        write_tombstone(folder, meta.log_id, kept_usage=True)
        remove_derived(folder, folder.meta)
        rename(fs, replacement, folder.log)
        fs.sync_dir(folder.path)
        with open_log(folder) as log:
            rebuild_derived(log)


def without_text(billed: Json) -> Json:
    """A usage, a correction or a running total, less all that could hold words."""
    return {name: value for name, value in billed.items() if name in _BILL_FIELDS}


def _bill(log: Log, meta: SessionMeta) -> Iterator[Json]:
    earlier: list[Any] = next((record.fields.get("replaces", []) for record in log.forward()), [])
    times: list[Json] = [{"ts": moment} if moment else {} for moment in (meta.created_at, meta.updated_at)]
    details = {name: getattr(meta, name) for name in ("workspace", "model", "provider", "tags", "parent_session_id")}
    head = Head(log_id=meta.log_id, seq=meta.head.seq, hash=meta.head.hash)
    header = SessionStarted(session_id=meta.id, format=FORMAT, replaces=[*earlier, head], **details | times[0])
    yield to_draft(header).fields
    for fields, _, _ in log.forward():
        if fields["type"] in BILL_TYPES:
            yield without_text(fields)
    yield to_draft(SessionUpdated.model_validate({"status": meta.status} | times[1])).fields


def _remove_all_but_the_log(folder: SessionFolder, keep: Path | None = None) -> None:
    for name in folder.fs.list_dir(folder.path):
        if (path := folder.path / name) not in (folder.log, keep):
            _remove(folder.fs, path)
    folder.fs.sync_dir(folder.path)
    with suppress(FileNotFoundError):
        _remove(folder.fs, folder.root.held / folder.name)


def _remove(fs: FileSystem, path: Path) -> None:
    try:
        fs.remove(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        for name in fs.list_dir(path):
            _remove(fs, path / name)
        fs.remove(path)
