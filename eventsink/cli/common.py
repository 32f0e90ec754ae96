"""Arguments and output that the commands share."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from rich.console import Console

from eventsink.errors import InvalidArgumentError
from eventsink.log.chain import Record
from eventsink.render.text import printable
from eventsink.store import EventStore

SessionName = Annotated[str, typer.Argument(metavar="SESSION", help="An id, a unique prefix of one, or `last`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON, and nothing else, to standard output.")]
TagFilter = Annotated[list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="Only with this tag.")]

_UNWRAPPED = 100_000
_C1_CONTROLS = re.compile(rb"\xc2([\x80-\x9f])")


class WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def open_store(context: typer.Context) -> EventStore:
    return EventStore(context.obj)


def parse_tags(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair[1:]:
            raise InvalidArgumentError(f"--tag takes KEY=VALUE, such as customer=acme, not {pair!r}.")
    return dict(pair.split("=", 1) for pair in pairs or ())


def console() -> Console:
    """Markup is off, and piped output is not wrapped."""
    width = None if sys.stdout.isatty() else _UNWRAPPED
    return Console(markup=False, emoji=False, highlight=False, width=width)


def say(message: str) -> None:
    print(printable(message))


def complain(message: str) -> None:
    print(f"eventsink: {printable(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_records(records: Iterable[Record]) -> None:
    """Byte for byte, except on a terminal, which could act on the few control codes that JSON leaves bare."""
    on_terminal = sys.stdout.isatty()
    for record in records:
        line = _C1_CONTROLS.sub(lambda match: b"\\u%04x" % match[1][0], record.line) if on_terminal else record.line
        sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def exit_if(finding: object) -> None:
    if finding:
        raise typer.Exit(1)
