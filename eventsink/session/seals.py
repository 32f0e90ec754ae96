"""A seal is the head of a log, kept out of its writers' reach, so that a rewritten log can be detected."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError, storage_errors
from eventsink.events.base import now
from eventsink.events.values import format_time
from eventsink.session.state import catch_up
from eventsink.storage.backend import StoredSession


@dataclass(frozen=True, slots=True)
class Seal:
    """A seal says that record `seq` of the log `log_id` had this `hash`, which stands for every record up to it."""

    session_id: str
    log_id: str
    seq: int
    hash: str
    sealed_at: str = ""


def seal(session: StoredSession) -> Seal:
    """Check the whole chain and return its head. The log is synced first: a power cut must not look like tampering."""
    with session.read() as log:
        meta = catch_up(log).meta
        log.sync()
    return Seal(meta.id, meta.log_id, meta.head.seq, meta.head.hash, format_time(now()))


def read_seals(path: PathLike) -> list[Seal]:
    """Read the file at `path`, which holds the output of one or more runs of `eventsink seal`."""
    with storage_errors("read", Path(path)):
        data = Path(path).read_bytes()
    try:
        documents = _documents(data.decode("utf-8-sig"))
        entries = [entry for each in documents for entry in (each if isinstance(each, list) else [each])]
        seals = TypeAdapter(list[Seal]).validate_python(entries)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = f"seal {int(first['loc'][0]) + 1}: {' '.join(map(str, first['loc'][1:]))} {first['msg'].lower()}"
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else str(error)
    else:
        if seals:
            return seals
        cause = "it holds no seals"
    raise InvalidArgumentError(f"Cannot use {path} as a seal file ({cause}). Make one with `eventsink seal > FILE`.")


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while position < len(text):
        if text[position].isspace() or text[position] == "\ufeff":  # files that were joined
            position += 1
        else:
            document, position = decoder.raw_decode(text, position)
            yield document
