"""This package is the `eventsink` command. Each module parses arguments, calls the library and prints."""

from __future__ import annotations

import codecs
import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from eventsink.errors import EventSinkError, InvalidArgumentError


class Command(NamedTuple):
    """This says where a command's function is.

    Its module is imported only to run it, so the list in `--help` takes its text from `summary`.
    """

    module: str
    function: str
    summary: str

    def load(self) -> Callable[..., None]:
        return getattr(import_module(f"eventsink.cli.{self.module}"), self.function)  # type: ignore[no-any-return]


_GROUPS = {
    "Get started": {
        "demo": Command("demo", "demo", "Record a small scripted agent, and show it."),
        "serve": Command("serve", "serve", "Browse, search, watch and audit in the browser."),
    },
    "Bring sessions in": {
        "import": Command("transfer", "import_", "Import coding agents' history, or another store."),
        "record": Command("record", "record", "Store events given as JSON lines."),
    },
    "Read sessions": {
        "ls": Command("browse", "ls", "List sessions, newest first."),
        "show": Command("show", "show", "Print a session's transcript."),
        "search": Command("search", "search", "Find text in every session's history."),
        "tail": Command("watch", "tail", "Print the latest records, or follow new ones."),
        "replay": Command("watch", "replay", "Play a session back with its original timing."),
        "export": Command("export", "export", "Write a web page, a test fixture, traces or another format."),
    },
    "Audit cost and tools": {
        "cost": Command("cost", "cost", "Add up tokens and dollars."),
        "tools": Command("tools", "tools", "Count and time tool calls."),
        "statusline": Command("statusline", "statusline", "Print costs for Claude Code's status line."),
        "reprice": Command("reprice", "reprice", "Append corrections after a price change."),
    },
    "Compare and resume": {
        "diff": Command("diff", "diff", "Show how two sessions differ."),
        "rewind": Command("branch", "rewind", "Take a session's context back to an earlier point."),
        "fork": Command("branch", "fork", "Copy a session, to continue it in another way."),
        "restore": Command("restore", "restore", "Put an imported session back, for its program to resume."),
    },
    "Keep the store safe": {
        "backup": Command("backup", "backup", "Copy the store to a folder, or bring that copy up to date."),
        "verify": Command("audit", "verify", "Check that logs are as they were written."),
        "seal": Command("audit", "seal", "Print each log's last hash, to detect later tampering."),
        "repair": Command("audit", "repair", "Make damaged sessions readable and writable again."),
        "rebuild": Command("audit", "rebuild", "Make the summaries and indexes again from the logs."),
        "pack": Command("pack", "pack", "Compress the logs of idle sessions."),
        "rm": Command("remove", "rm", "Delete sessions, or only their text."),
    },
    "Gather several hosts": {
        "ship": Command("relay", "ship", "Publish records to NATS JetStream."),
        "collect": Command("relay", "collect", "Append what other hosts have shipped."),
        "pull": Command("relay", "pull", "Fetch one shipped session, to resume it here."),
        "uncounted": Command("uncounted", "uncounted", "List spend that may be missing from the collected store."),
    },
}
COMMANDS = {name: command for group in _GROUPS.values() for name, command in group.items()}

_SETTINGS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_ASCII_MARKS = str.maketrans("─│┆·→✓✗…", "-||->+x~")


class _LazyGroup(TyperGroup):
    """This group lists the commands by job, and loads only the one that is chosen."""

    def __init__(self, **settings: Any) -> None:
        settings["commands"] = {name: TyperCommand(name) for name in COMMANDS}
        super().__init__(**settings)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for job, commands in _GROUPS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), each.summary) for name, each in commands.items()])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        from eventsink.cli.parsing import PlainCommand, refuse_url

        refuse_url(ctx, args[0])
        if command := COMMANDS.get(args[0]):
            alone = typer.Typer(**_SETTINGS)
            alone.command(args[0], cls=PlainCommand)(command.load())
            self.add_command(typer.main.get_command(alone))
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyGroup, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}, **_SETTINGS
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"eventsink {metadata.version('eventsink')}")
        raise typer.Exit


def _refuse_file(root: str | None) -> str | None:
    if root and os.path.isfile(root):  # noqa: PTH113 - it never raises, as Path does for a long URL
        raise typer.BadParameter(f"Directory {root!r} is a file.")
    return root


@app.callback()
def eventsink(
    context: typer.Context,
    root: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|URL",
            help="The store: a folder or a postgresql:// URL. Default: $EVENTSINK_ROOT, else your data folder.",
            callback=_refuse_file,
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """The flight recorder for AI agents.

    It stores each conversation as a session: a log of messages, tool calls and costs. `eventsink COMMAND --help` has
    examples.

    A SESSION is its id, any unique prefix of it, or `last`.
    The exit status is 0 for success, 1 for a finding or a failure, and 2 for a wrong call.
    """
    from eventsink.cli.common import print_warnings

    gc.freeze()  # imported objects last until exit, so the collector need not look through them
    gc.enable()
    print_warnings()
    context.obj = root


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    """Replace characters that the locale lacks: lines and marks with ASCII, and the rest with escapes."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII_MARKS)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("eventsink.ascii", _spell_in_ascii)
        sys.stdout.reconfigure(errors="eventsink.ascii")
    gc.disable()  # it is enabled again once the command is loaded
    try:
        app(prog_name="eventsink")
    except (EventSinkError, OSError) as error:
        from eventsink.cli.common import complain

        complain(str(error))
        with suppress(OSError):
            sys.stdout.close()  # if writing to it failed, Python would try again at exit
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
