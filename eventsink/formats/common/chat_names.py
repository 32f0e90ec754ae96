"""This module converts between chat keys, such as `telegram:42`, and the file names of clawft and nanobot."""

from __future__ import annotations

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from blake3 import blake3

from eventsink.errors import InvalidSessionIdError
from eventsink.events.values import Json, is_encodable

SUFFIX = ".jsonl"

_MAX_KEY_BYTES = 256
_MAX_STEM_LENGTH = 240  # a name has 255 bytes, and a temporary file's is longer than the final one
_FORBIDDEN = re.compile(r"\.\.|[/\\\x00-\x08\x0a-\x1f]")
_ESCAPE = re.compile("%[0-9A-Fa-f]{2}")


class FileKey(NamedTuple):
    """This is the key of the session in a file. It `is_guess` if an underscore in the name may stand for a colon."""

    key: str
    is_guess: bool = False


def is_valid_key(key: object) -> bool:
    """Return whether clawft would accept `key`."""
    if not isinstance(key, str) or not is_encodable(key):
        return False
    return 0 < len(key.encode()) <= _MAX_KEY_BYTES and not _FORBIDDEN.search(key)


def check_key(key: str) -> None:
    """Raise `InvalidSessionIdError` unless `key` is valid."""
    if not is_valid_key(key):
        raise InvalidSessionIdError(
            f"A chat key must be text of 1 to {_MAX_KEY_BYTES} UTF-8 bytes, without '..', '/', '\\' or a control "
            "character other than tab. Use one such as 'telegram:42'."
        )


def is_session_file(name: str) -> bool:
    """Return whether a file of this name could hold a chat session."""
    return name.lower().endswith(SUFFIX) and not name.startswith(".")


def percent_stem(key: str) -> str:
    """Return the file stem that percent-encodes `key`, as clawft does."""
    return "".join(chr(byte) if bytes([byte]).isalnum() else f"%{byte:02X}" for byte in key.encode())


def base64_stem(key: str) -> str:
    """Return the file stem that encodes `key` in URL-safe base64."""
    return urlsafe_b64encode(key.encode()).decode().rstrip("=")


def underscore_stem(key: str) -> str:
    """Return the file stem that has an underscore for each unsafe character of `key`."""
    return re.sub(r'[<>:"/\\|?*]', "_", key).strip()


def clawft_name(session_id: str) -> str:
    """Return the file name under which clawft finds a session.

    An id that clawft would refuse, or that is too long for a file name, is cleaned up and made unique with a hash.
    """
    if is_valid_key(session_id) and len(stem := percent_stem(session_id)) <= _MAX_STEM_LENGTH:
        return stem + SUFFIX
    key, mark = _FORBIDDEN.sub("_", session_id)[:_MAX_STEM_LENGTH], "-" + blake3(session_id.encode()).hexdigest(4)
    while len(stem := percent_stem(key + mark)) > _MAX_STEM_LENGTH:
        key = key[:-1]
    return stem + SUFFIX


def key_of(stem: str, header: Json) -> FileKey | None:
    """Return the key of the session in a file, from its name and header, or None if neither gives one.

    A name that clawft made wins over the header, because clawft may have copied that from another file.
    """
    if _ESCAPE.search(stem) and is_encodable(stem):
        with suppress(UnicodeError):
            key = unquote(stem, errors="strict")
            if "key" not in header or percent_stem(key) == stem:
                return FileKey(key)
    if (stated := header.get("key")) and isinstance(stated, str):
        return FileKey(stated)
    if _ESCAPE.search(stem) or not is_encodable(stem):
        return None
    with suppress(ValueError):
        if ":" in (key := urlsafe_b64decode(stem + "==").decode()) and key.isprintable() and base64_stem(key) == stem:
            return FileKey(key)
    if "_" in stem:
        return FileKey(stem if ":" in stem else stem.replace("_", ":", 1), is_guess=True)
    return FileKey(stem)
