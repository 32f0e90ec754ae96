"""This module holds the arguments and the output that the commands share."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import shlex
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from eventsink.errors import EventSinkError, InvalidArgumentError, StorageUnavailableError
from eventsink.render.spreadsheet import write_csv
from eventsink.render.text import printable
from eventsink.session import many
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.store import EventStore

if TYPE_CHECKING:
    from rich.console import Console

    from eventsink.transfer.staleness import ImportedPlace

SessionName = Annotated[str, typer.Argument(metavar="SESSION", help="An id, a unique prefix of one, or `last`.")]
SESSION_OR_FIXTURE = "An id, a unique prefix, `last`, or a .jsonl file from `export --format eventsink`."
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON, and nothing else, to standard output.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Write CSV, and nothing else, to standard output.")]
TagFilter = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="Only with this tag. Repeat it to require more.")
]
Redacting = Annotated[bool, typer.Option("--redact", help="Mask API keys, tokens and private keys before storing.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite files that exist.")]
SessionNames = Annotated[
    list[str] | None, typer.Argument(metavar="SESSION", help="Ids, unique prefixes or `last`. Default: every session.")
]
Workspace = Annotated[str | None, typer.Option("--workspace", metavar="DIR", help="Only sessions in this workspace.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="NAME", help="Only this model, or a pattern such as 'claude-*'. Repeatable."),
]
Programs = Annotated[
    list[str] | None,
    typer.Option("--program", metavar="NAME", help="Only this program, such as claude-code, or a pattern. Repeatable."),
]
Projects = Annotated[
    list[str] | None,
    typer.Option("--project", metavar="NAME", help="Only workspaces with this short name, or a pattern. Repeatable."),
]
Branches = Annotated[
    list[str] | None, typer.Option("--branch", metavar="NAME", help="Only this git branch, or a pattern. Repeatable.")
]
Since = Annotated[
    str | None,
    typer.Option("--since", metavar="DATE", help="From this day on: 2026-12-25, 2026-12, 7d, today or yesterday."),
]
Until = Annotated[str | None, typer.Option("--until", metavar="DATE", help="Up to and including this day or month.")]
Zone = Annotated[
    str,
    typer.Option(
        "--tz", metavar="ZONE", envvar="EVENTSINK_TZ", help="The time zone, such as Europe/Paris, or `local`."
    ),
]

T = TypeVar("T")

_AGE_UNITS = {"h": "hours", "d": "days", "": "days", "w": "weeks"}
_UNWRAPPED_WIDTH = 100_000
_MAX_GUESSES = 3
_SECONDS_WITHOUT_A_BAR = 0.5
_C1_CONTROLS = re.compile(rb"\xc2([\x80-\x9f])")


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def print_warnings() -> None:
    logging.getLogger("eventsink").handlers = [_WarningPrinter()]


def open_store(context: typer.Context) -> EventStore:
    return EventStore(context.obj)


def resolve(store: EventStore, name: str) -> str:
    with progress("Reading sessions") as report:
        return store.resolve(name, progress=report)


def session_or_fixture(store: EventStore, name: str) -> StoredSession:
    if name.endswith((".jsonl", ".json", ".ndjson")) and name not in store:
        from eventsink.transfer.fixtures import read_fixture

        return read_fixture(name)
    return store.internals.backend.session(resolve(store, name))


def named_sessions(store: EventStore, names: Sequence[str] | None) -> list[str] | None:
    """Return the ids that the names stand for. No names give None, which stands for every session."""
    return list(dict.fromkeys(resolve(store, name) for name in names)) if names else None


def chosen_sessions(store: EventStore, names: Sequence[str] | None) -> list[str]:
    """Return the ids that the names stand for, or else every id in the store."""
    chosen = named_sessions(store, names) or [each.id for each in many.chosen_sessions(store.internals.backend)]
    if not chosen:
        found_nothing(store)
    return chosen


def note_stale_imports(store: EventStore) -> list[dict[str, object]]:
    """Say which imported folders have changed since, and return the same for a report's JSON."""
    from eventsink.transfer.staleness import stale_places

    return note_stale_places(stale_places(store.internals.backend.documents))


def note_stale_places(places: Mapping[str, ImportedPlace]) -> list[dict[str, object]]:
    notes: list[dict[str, object]] = []
    for path, place in places.items():
        complain(place.warning(path))
        notes.append({"path": path, "formats": place.formats, "imported_at": place.began_at.isoformat()})
    return notes


def found_nothing(
    store: EventStore, message: str | None = None, programs: list[str] | None = None, projects: list[str] | None = None
) -> None:
    """Say why there is no output: that the store is empty, which often means the wrong store, or else `message`.

    If one of the `programs` or `projects` that were asked for is only part of a known name, that name is suggested.
    """
    if not (backend := store.internals.backend).keys():
        complain(
            f"No sessions in {backend.location}. `eventsink import` brings in your coding agents' history, "
            "`eventsink demo` records an example, and --root names another store."
        )
    elif message:
        known = store.internals.catalog.recent_names() if programs or projects else {}
        guesses = [
            f"--{kind} {shlex.quote(name)}"
            for kind, asked in (("program", programs), ("project", projects))
            for part in asked or ()
            for name in _names_holding(part, known[kind])
        ]
        complain(f"Nothing matches. Did you mean {' or '.join(guesses[:_MAX_GUESSES])}?" if guesses else message)


def _names_holding(part: str, names: list[str]) -> list[str]:
    holding = [name for name in names if part.casefold() in name.casefold()]
    return [] if part.casefold() in map(str.casefold, holding) else holding


def for_each(sessions: Sequence[str], action: Callable[[str], T], verb: str) -> tuple[dict[str, T], list[str]]:
    """Run `action` on each session, and return the results and the ids that failed. A failure stops no other."""
    results, failed = {}, []
    with busy(verb) as report:
        for done, session_id in enumerate(sessions):
            report(done, len(sessions))
            try:
                results[session_id] = action(session_id)
            except StorageUnavailableError:
                raise
            except EventSinkError as error:
                complain(f"{session_id}: {error}")
                failed.append(session_id)
    return results, failed


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function `report(done, total)`. On a terminal, it draws a bar once the work has taken half a second."""
    started, bar, lock = time.monotonic(), None, threading.Lock()
    with ExitStack() as stack:

        def report(done: int, total: int) -> None:
            nonlocal bar
            with lock:
                if bar is None and sys.stderr.isatty() and time.monotonic() - started >= _SECONDS_WITHOUT_A_BAR:
                    from rich.console import Console
                    from rich.progress import Progress

                    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                    stack.enter_context(bar).add_task(verb, total=None)
                if bar and total:
                    bar.update(bar.task_ids[0], completed=done, total=total)

        yield report


@contextmanager
def busy(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Do as `progress` does, but draw the bar even if no report comes, for work that may be long in one step."""
    with progress(verb) as report:
        timer = threading.Timer(_SECONDS_WITHOUT_A_BAR, report, (0, 0))
        timer.start()
        try:
            yield report
        finally:
            timer.cancel()
            timer.join()


@contextmanager
def ignoring_closed_pipe() -> Iterator[None]:
    """End the block quietly if a reader such as `head` closes the pipe. The exit status still tells the result."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits


def parse_age(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6}) ?([hdw]?)", text.strip().lower())
    if match is None:
        raise InvalidArgumentError(f"--older-than takes hours, days or weeks, such as 12h, 30d or 8w, not {text!r}.")
    return timedelta(**{_AGE_UNITS[match[2]]: int(match[1])})


def console() -> Console:
    """Return a rich console that reads no markup, and does not wrap piped output."""
    from rich.console import Console  # slow to import, and JSON needs none of it

    width = None if sys.stdout.isatty() else _UNWRAPPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def say(message: str) -> None:
    print_lines([printable(message)])


def say_wrapped(message: str) -> None:
    say(textwrap.fill(message, terminal_width() or _UNWRAPPED_WIDTH, subsequent_indent="  ", break_on_hyphens=False))


def terminal_width() -> int | None:
    """Return the terminal's width in columns, or None if the output is piped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


@ignoring_closed_pipe()
def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def complain(message: str) -> None:
    print(f"eventsink: {printable(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print_lines([json.dumps(value, indent=2)])


@ignoring_closed_pipe()
def print_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print rows as `write_csv` writes them."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # as with JSON, a file's bytes do not depend on the locale
    write_csv(sys.stdout, header, rows)


def print_records(records: Iterable[Record]) -> None:
    """Print records byte for byte. On a terminal, escape the few control codes that JSON allows unescaped."""
    on_terminal = sys.stdout.isatty()
    for record in records:
        line = _C1_CONTROLS.sub(lambda match: b"\\u%04x" % match[1][0], record.line) if on_terminal else record.line
        sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def exit_if(finding: object) -> None:
    if finding:
        raise typer.Exit(1)
