"""This module tells which sessions were imported without their text, or with it masked.

An import that nobody gave options to, as the status line's, must not add what the last one left out.
"""

from __future__ import annotations

from collections.abc import Iterable

from blake3 import blake3

from eventsink.events.redaction import MASK
from eventsink.projections.meta import SessionMeta
from eventsink.storage.backend import Documents
from eventsink.storage.reader import LogReader

_DOCUMENT = "withheld-text.txt"


def note_withheld(documents: Documents, session_ids: Iterable[str], *, is_withheld: bool) -> None:
    """Note whether an import leaves out text of these sessions. Masking may leave no other sign."""
    _change(documents, set(map(_digest, session_ids)), is_withheld=is_withheld)


def copy_notes(originals: Documents, copies: Documents) -> None:
    """Add one store's notes to another's, as the sessions are copied there."""
    _change(copies, _noted(originals), is_withheld=True)


def is_noted_as_withheld(documents: Documents, session_id: str) -> bool:
    return _digest(session_id) in _noted(documents)


def was_stripped(log: LogReader, meta: SessionMeta) -> bool:
    """Return whether a log has lost its text or its secrets since it was stored, or never had any text."""
    has_text = meta.message_count or meta.event_counts.get("custom")
    return "masked_from" in (log.header() or {}) or not has_text


def shows_withholding(log: LogReader) -> bool:
    """Return whether a log has a mask, or the sign of a usage-only import. The first release made no note of either."""
    return any(MASK.encode() in each.line or each.fields["uuid"].endswith(":usage") for each in log.forward())


def _change(documents: Documents, digests: set[bytes], *, is_withheld: bool) -> None:
    before = _noted(documents) if digests else set()
    if (after := before | digests if is_withheld else before - digests) != before:
        documents.write(_DOCUMENT, b"".join(each + b"\n" for each in sorted(after)))


def _noted(documents: Documents) -> set[bytes]:
    return set((documents.read(_DOCUMENT) or b"").split())


def _digest(session_id: str) -> bytes:
    """Return what stands for a session's id, which may have to be hidden later."""
    return blake3(session_id.encode(errors="replace")).hexdigest(8).encode()
