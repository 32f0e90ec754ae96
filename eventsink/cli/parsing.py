"""This module sets how every command parses its arguments and lists them in its help."""

from __future__ import annotations

import re
import sys
from itertools import pairwise
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

from eventsink.events.values import is_encodable
from eventsink.session.backends import is_url

_PATHS = ("FILE", "PATH")  # the name of a file can be any bytes
_TAKE_URLS = ("import", "search")


class PlainCommand(TyperCommand):
    """This command's help shows arguments as a manual does, without Python's types, and its errors say what to do."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *map(_spelling, self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(_spelling(each), each.help or "") for each in self._arguments()]
        options = [each.get_help_record(ctx) for each in self.get_params(ctx) if not isinstance(each, TyperArgument)]
        for title, rows in ("Arguments", arguments), ("Options", options):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_values = [name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts]
        for before, argument in pairwise(["", *args]):
            if self.name not in _TAKE_URLS or before in with_values or argument.startswith("-"):
                refuse_url(ctx, argument)
        try:
            rest = super().parse_args(ctx, args)
        except typer.TyperException as error:
            if getattr(error, "option_name", None) == "--root":
                ctx.fail(f"--root goes before the command: eventsink --root DIR {self.name}")
            if hasattr(error, "possibilities") and self.name == "search":
                ctx.fail(f"{error.format_message()}. To search for words that begin with a dash, put -- before them.")
            raise
        for each in self.params:
            value = ctx.params.get(each.name)
            texts = value if isinstance(value, list | tuple) else [value]
            if each.metavar not in _PATHS and not all(is_encodable(text) for text in texts if isinstance(text, str)):
                ctx.fail(
                    f"{each.metavar or each.opts[0]} is not text in this locale's encoding, "
                    f"{sys.getfilesystemencoding()}. Give it in UTF-8, with PYTHONUTF8=1 set."
                )
        return rest

    def _arguments(self) -> list[TyperArgument]:
        return [each for each in self.params if isinstance(each, TyperArgument)]


def refuse_url(ctx: Any, argument: str) -> None:
    """Fail if a PostgreSQL URL is out of place, before any other error or a file's name can show its password."""
    if is_url(re.sub(r"^(--[\w-]+=|-\w)", "", argument)):
        ctx.fail("A PostgreSQL URL goes after --root, before the command: eventsink --root URL COMMAND")


def _spelling(argument: TyperArgument) -> str:
    name = (argument.metavar or "").strip("[].")
    return (name if argument.required else f"[{name}]") + ("" if argument.nargs == 1 else "...")
