"""This module checks session ids, makes new ones, and encodes them as keys."""

from __future__ import annotations

import os
import re
import unicodedata
from pathlib import Path

from blake3 import blake3

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidSessionIdError
from eventsink.events.base import now
from eventsink.events.values import is_encodable

MAX_ID_LENGTH = 1024
_MAX_KEY_LENGTH = 200
# Capitals would collide on case-insensitive disks. Windows drops a final dot and reserves device names.
_UNSAFE = re.compile(r"[^a-z0-9_.-]|\A\.|\.\Z|\A(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).")


def session_key(session_id: str) -> str:
    """Encode a session id as short ASCII text that is safe in a path, a message subject or a database column.

    No two ids have the same key. A key that holds `~` was shortened, so the id cannot be decoded from it.
    """
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_ID_LENGTH or not is_encodable(session_id):
        raise InvalidSessionIdError(
            f"A session id must be valid text of 1 to {MAX_ID_LENGTH} characters. Choose another."
        )
    key = _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), session_id)
    if len(key) > _MAX_KEY_LENGTH:
        return f"{key[: _MAX_KEY_LENGTH - 33]}~{blake3(session_id.encode()).hexdigest(16)}"
    return key


def hidden_key(key: str) -> str:
    """Return the digest that stands for a key once its id is hidden. No session's own key begins with `~`."""
    return f"~{blake3(key.encode(errors='replace')).hexdigest(16)}"


def new_session_id(workspace: PathLike | None = None) -> str:
    """Make an id of the form `<UTC time>-<workspace name>-<random>`."""
    name = unicodedata.normalize("NFKD", Path(workspace or "").name).encode("ascii", "ignore").decode()
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "session"
    return f"{now():%Y%m%d-%H%M%S}-{slug}-{os.urandom(4).hex()}"
