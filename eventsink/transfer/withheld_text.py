"""This module tells which sessions were imported without their text, or with it masked.

An import that nobody gave options to, as the status line's, must not add what the last one left out.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from blake3 import blake3

from eventsink.events.redaction import MASK
from eventsink.projections.meta import SessionMeta
from eventsink.storage.backend import Documents
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader

_FOLDER = "withheld-text"
_ALL_TEXT = "\0usage-only"  # after an id, it makes a second note, that the text was left out and not only masked


def note_withheld(
    documents: Documents, session_ids: Collection[str], *, usage_only: bool, is_masked: bool, may_clear: bool
) -> None:
    """Note whether an import leaves out text of these sessions. Masking may leave no other sign."""
    for ending, is_withheld in ("", usage_only or is_masked), (_ALL_TEXT, usage_only):
        if is_withheld or may_clear:
            _change(documents, {_digest(each + ending) for each in session_ids}, is_withheld=is_withheld)


def copy_notes(originals: Documents, copies: Documents) -> None:
    """Add one store's notes to another's, as the sessions are copied there."""
    _change(copies, _read(originals)[1], is_withheld=True)


def noted_among(documents: Documents, session_ids: Iterable[str], *, only_usage: bool = False) -> set[str]:
    """Return the sessions whose text was withheld, or with `only_usage`, those for which that was more than masking."""
    _, noted = _read(documents)
    return {each for each in session_ids if _digest(each + _ALL_TEXT * only_usage) in noted}


def was_stripped(log: LogReader, meta: SessionMeta) -> bool:
    """Return whether a log has lost its text or its secrets since it was stored, or never had any text."""
    has_text = meta.message_count or meta.event_counts.get("custom")
    return "masked_from" in (log.header() or {}) or not has_text


def shows_withholding(log: LogReader) -> bool:
    """Return whether a log has a mask, or the sign of a usage-only import. The first release made no note of either."""
    return any(_has_mask(each) or _is_without_text(each) for each in log.forward())


def shows_usage_only(log: LogReader) -> bool:
    """Return whether a usage-only import has left its sign since the last message, and no full import followed it."""
    bare: set[str] = set()
    whole: set[str] = set()
    for record in log.forward():
        if record.fields["type"] == "message":
            bare.clear()
        (bare if _is_without_text(record) else whole).add(record.fields["uuid"].removesuffix(":usage"))
    return bool(bare - whole)


def shows_mask(log: LogReader) -> bool:
    return any(map(_has_mask, log.forward()))


def _has_mask(record: Record) -> bool:
    return MASK.encode() in record.line


def _is_without_text(record: Record) -> bool:
    return bool(record.fields["uuid"].endswith(":usage"))


def _change(documents: Documents, digests: set[bytes], *, is_withheld: bool) -> None:
    """Replace the documents that were read by one with a new name, so that no other import's notes are written over."""
    if not digests:
        return
    names, before = _read(documents)
    if (after := before | digests if is_withheld else before - digests) != before:
        documents.write(f"{_FOLDER}/{os.urandom(8).hex()}.txt", b"".join(each + b"\n" for each in sorted(after)))
        for name in names:
            documents.remove(name)


def _read(documents: Documents) -> tuple[list[str], set[bytes]]:
    """Return the names of the documents, and all their digests."""
    while True:
        names = [f"{_FOLDER}/{name}" for name in documents.names(_FOLDER) if name.endswith(".txt")]
        contents = [content for name in names if (content := documents.read(name)) is not None]
        if len(contents) == len(names):  # else another import has just replaced one
            return names, {digest for content in contents for digest in content.split()}


def _digest(session_id: str) -> bytes:
    """Return what stands for a session's id, which may have to be hidden later."""
    return blake3(session_id.encode(errors="replace")).hexdigest(8).encode()
