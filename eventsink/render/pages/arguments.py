"""This module lays out a tool call's arguments for reading."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

DiffLine = tuple[str, str]  # its sign ("+", "-", " ", or "@" for a heading), and its text

_SUMMARY_ARGUMENTS = ("command", "cmd", "pattern", "query", "url", "file_path", "path", "description")
_BEFORE_AND_AFTER = (
    ("old_string", "new_string"),
    ("oldString", "newString"),
    ("old_str", "new_str"),
    ("old_text", "new_text"),
    ("oldText", "newText"),
    ("old", "new"),
)
_PATCH_STARTS = ("*** Begin Patch", "diff --git ", "--- a/")
_PATCH_HEADINGS = ("*** ", "@@", "diff --git ", "index ", "--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null")
_MAX_COMPARED = 1000  # lines; matching them takes quadratic time


@dataclass(slots=True)
class Arguments:
    """A page shows a call's arguments in three parts: an edit as a `diff`, the rest as `fields`, and a short `gist`."""

    gist: str = ""
    fields: list[tuple[str, str]] = field(default_factory=list)
    diff: list[DiffLine] = field(default_factory=list)

    def lines(self, sign: str) -> int:
        return sum(each == sign for each, _ in self.diff)


def lay_out(arguments: Any) -> Arguments:
    if arguments is None:
        return Arguments()
    rest = dict(arguments) if isinstance(arguments, dict) else {"input": arguments}
    diff = _take_edit(rest)
    edits = rest.get("edits")
    if isinstance(edits, list) and all(isinstance(each, dict) for each in edits):
        remains = [dict(each) for each in edits]
        for number, each in enumerate(remains, 1):
            if lines := _take_edit(each):
                diff += [("@", f"Edit {number}"), *lines]
        rest["edits"] = remains
        if remains and not any(remains):
            del rest["edits"]
    return Arguments(_gist(rest, diff), [(name, readable(value)) for name, value in rest.items()], diff)


def readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)


def _gist(arguments: dict[str, Any], diff: list[DiffLine]) -> str:
    if name := next((name for name in _SUMMARY_ARGUMENTS if name in arguments), None):
        value = arguments[name]
        return " ".join(map(str, value)) if isinstance(value, list) else str(value)
    if files := [text.partition(" File: ")[2] for sign, text in diff if sign == "@" and " File: " in text]:
        return ", ".join(files)
    return ", ".join(
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in arguments.values()
    )


def _take_edit(arguments: dict[str, Any]) -> list[DiffLine]:
    """Remove from `arguments` what is plainly an edit, and return it as a diff."""
    for old, new in _BEFORE_AND_AFTER:
        if isinstance(arguments.get(old), str) and isinstance(arguments.get(new), str):
            return _compared(arguments.pop(old), arguments.pop(new))
    for name in ("patch", "diff", "input"):
        if isinstance(patch := arguments.get(name), str) and patch.startswith(_PATCH_STARTS):
            return [_patch_line(line) for line in arguments.pop(name).splitlines()]
    return []


def _patch_line(line: str) -> DiffLine:
    is_heading = line.startswith(_PATCH_HEADINGS) or line[:1] not in "+- "
    return ("@", line) if is_heading else (line[:1] or " ", line[1:])


def _compared(before: str, after: str) -> list[DiffLine]:
    old, new = (text.replace("\r\n", "\n").split("\n") if text else [] for text in (before, after))
    if max(len(old), len(new)) > _MAX_COMPARED:
        return [("-", line) for line in old] + [("+", line) for line in new]
    lines: list[DiffLine] = []
    for change, old_from, old_to, new_from, new_to in SequenceMatcher(None, old, new).get_opcodes():
        lines += [(" " if change == "equal" else "-", line) for line in old[old_from:old_to]]
        if change != "equal":
            lines += [("+", line) for line in new[new_from:new_to]]
    return lines
