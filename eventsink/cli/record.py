"""This module holds the `record` command, which takes events from a program in any language."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import typer

from eventsink.cli.common import AsJson, Redacting, complain, exit_if, open_store, print_json
from eventsink.errors import EventSinkError, InvalidEventError, RecordTooLargeError
from eventsink.events import Event, SessionStarted, SessionUpdated, parse_event, redact_secrets
from eventsink.events.values import is_encodable, too_deep
from eventsink.index.scope import parse_tags
from eventsink.render.text import plural
from eventsink.sink import SessionPersistenceSink
from eventsink.storage.chain import MAX_RECORD_BYTES


def record(
    context: typer.Context,
    session: Annotated[str, typer.Argument(metavar="SESSION", help="The exact id. An unknown session is started.")],
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", exists=True, dir_okay=False, allow_dash=True, help="Default: standard input."),
    ] = None,
    durability: Annotated[
        Literal["written", "synced"],
        typer.Option(metavar="written|synced", help="Each line survives a crash; if synced, power loss too."),
    ] = "written",
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Give the session this tag. Repeatable.")
    ] = None,
    redact: Redacting = False,
    as_json: AsJson = False,
) -> None:
    """Store events given as JSON lines.

    A line is one event, or an array of events that are stored together. A bad line is named and passed over.

    \b
    Example:
      echo '{"type":"message","role":"user","content":"hi"}' | eventsink record chat-1
    """
    store, tags = open_store(context), parse_tags(tag)
    tagging = SessionUpdated if session in store else SessionStarted
    accepted, bad_lines = 0, []
    with ExitStack() as stack:
        source = sys.stdin.buffer if file in (None, Path("-")) else stack.enter_context(Path(file or "").open("rb"))
        masking = redact_secrets if redact else None
        bus = stack.enter_context(SessionPersistenceSink(store, durability=durability, strict=True, redact=masking)).bus
        if source.isatty():
            complain("Reading events from the keyboard, one JSON object a line. Ctrl-D ends.")
        if tags:
            bus.emit(session, tagging(tags=dict(tags)))
        for number, line in enumerate(_lines(source), 1):
            try:
                events = _parse(line)
                bus.emit(session, *events)
                accepted += len(events)
            except InvalidEventError as error:
                complain(f"line {number}: {error}")
                bad_lines.append(number)
            except EventSinkError as error:
                raise EventSinkError(f"line {number} and those after it were not stored: {error}") from error
    if as_json:
        print_json({"session_id": session, "events": accepted, "bad_lines": bad_lines})
    elif bad_lines:
        complain(f"{plural(accepted, 'event')} stored; {plural(len(bad_lines), 'line')} refused.")
    elif not accepted:
        complain("There were no events to store. `eventsink record --help` shows what a line holds.")
    store.internals.prices.check()
    exit_if(bad_lines)


def _lines(source: BinaryIO) -> Iterator[str | None]:
    """Yield each line of the source. For a line that is over the size limit, discard it and yield None."""
    with io.TextIOWrapper(source, "utf-8", "surrogateescape") as text:  # a bad byte spoils only its own line
        while line := text.readline(MAX_RECORD_BYTES + 1):
            if len(line) <= MAX_RECORD_BYTES:
                yield line
                continue
            yield None
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)


def _parse(line: str | None) -> list[Event]:
    if line is None:
        raise RecordTooLargeError("It is over the limit of 64 MiB. Store the content elsewhere, or split it.")
    if not is_encodable(line):
        raise InvalidEventError("It is not UTF-8 text. Save the file as UTF-8.")
    try:
        text = line.removeprefix("\ufeff").strip()  # in joined files, any line may begin with a byte-order mark
        data = json.loads(text) if text else []
    except json.JSONDecodeError as error:
        raise InvalidEventError(
            f"It is not JSON: {error.msg} at column {error.colno}. Give one event a line."
        ) from None
    except ValueError:
        raise InvalidEventError("It holds a number of over 4,300 digits. Write that as a string.") from None
    except RecursionError:
        raise too_deep() from None
    return [parse_event(item) for item in (data if isinstance(data, list) else [data])]
