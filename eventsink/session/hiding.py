"""This module takes a deleted session's id out of what is kept beside the logs."""

from __future__ import annotations

import json
import sqlite3
from contextlib import closing, suppress

from eventsink.disk.filesystem import Folder, names_in
from eventsink.errors import EventSinkError, storage_errors
from eventsink.formats.common.chat_names import base64_stem, percent_stem, underscore_stem
from eventsink.session.uncounted import SET_ASIDE
from eventsink.storage.backend import StoredSession

SHIPPED = "cache/shipped"  # the documents `<place>/<key>` under this say what was exported, or shipped from a database
_OLD_IMPORT_CACHE = "cache/imports.json"  # it has the paths of imported files, where today's has their digests


def hide_id(session: StoredSession) -> None:
    """Hide the id of a session that has been deleted. This can be run again after any failure."""
    documents = session.backend.documents
    documents.remove(_OLD_IMPORT_CACHE)
    if root := session.backend.folder:
        _refuse_old_file(root, session.id)
        _forget_shipping(root, session.key)
    for folder in documents.names(SHIPPED):
        documents.remove(f"{SHIPPED}/{folder}/{session.key}")
    _remove_set_aside_messages(session)
    session.hide_id()


def _refuse_old_file(root: Folder, session_id: str) -> None:
    """Raise if a store that eventsink replaced has left the session's file. Only the plain id keeps that unused."""
    stems = {session_id, underscore_stem(session_id), percent_stem(session_id), base64_stem(session_id)}
    for name in names_in(root.fs, root.path):
        if name.endswith(".jsonl") and name.removesuffix(".jsonl") in stems:
            raise EventSinkError(
                f"The session is deleted, but its id is not hidden: another program's file, {root.path / name}, is "
                "named after it. Remove that file, and hide the id again."
            )


def _forget_shipping(root: Folder, key: str) -> None:
    """Erase the key from each record of what was shipped, or failing that the record, which is only a cache."""
    if not root.is_local:
        return
    for path in (root.path / SHIPPED).glob(f"*/.{key}.????????.tmp"):  # a killed export may have left one
        with storage_errors("remove", path):
            path.unlink(missing_ok=True)
    for path in (root.path / "cache").glob("shipped-*.sqlite"):
        try:
            with closing(sqlite3.connect(path, isolation_level=None)) as database:
                database.execute("DELETE FROM shipped WHERE name = ?", [key])
                database.execute("VACUUM")  # earlier versions of the row may lie in free space
        except sqlite3.Error:
            with storage_errors("remove", path):
                path.unlink(missing_ok=True)


def _remove_set_aside_messages(session: StoredSession) -> None:
    """Remove the malformed messages that a collector has kept from the session's subject."""
    documents = session.backend.documents
    for name in (f"{SET_ASIDE}/{each}" for each in documents.names(SET_ASIDE)):
        with suppress(ValueError, LookupError, TypeError):
            subject = json.loads((documents.read(name) or b"").partition(b"\n")[0])["subject"]
            if subject.partition(".")[2].replace("=", ".") == session.key:
                documents.remove(name)
