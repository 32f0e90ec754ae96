"""This module has the one rule for which files a tool call writes, edits or patches."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from eventsink.events.values import Json

# The search index holds what these produce: raise `VERSION` in `index/search/documents.py` when any of it changes.
# A tool's name is compared without its case, its server's name and its punctuation.
_EDITING_TOOLS = frozenset(
    {
        *("write", "writefile", "writetofile", "create", "createfile", "appendfile", "deletefile", "insert"),
        *("edit", "editfile", "multiedit", "notebookedit", "replace", "replaceinfile", "strreplace", "strreplacefile"),
        *("editor", "texteditor", "strreplaceeditor", "strreplacebasededittool", "patch", "applypatch", "applydiff"),
    }
)
_PATH_ARGUMENTS = ("file_path", "filePath", "path", "notebook_path", "target_file", "filename")
_PATCH_ARGUMENTS = ("patch", "patchText", "input", "diff")
_COMMAND_ARGUMENTS = ("command", "cmd", "commands")
_FOLDER_ARGUMENTS = ("workdir", "cwd", "working_directory", "dir_path")

_BEGIN_PATCH = "*** Begin Patch"
_PATCH_HEADER = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete|Move) File|Move to): (.+)", re.MULTILINE)
_DIFF_HEADER = re.compile(r"^--- (?:a/)?([^\t\n]+).*\n\+\+\+ (?:b/)?([^\t\n]+).*\n@@", re.MULTILINE)
_APPLIES_PATCH = re.compile(r"\bapply_?patch\b")
_APPLIES_DIFF = re.compile(r"(?:^|[;&|]) {0,9}(?:git apply|patch) (?!.{0,200}--(?:check|dry-run|stat)\b)", re.MULTILINE)
_CHANGE_OF_FOLDER = re.compile(r"""^cd ("[^"\n]+"|'[^'\n]+'|[^\s;&]+) *(?:&&|;|$)""", re.MULTILINE)
_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:/")


def edited_paths(call: Json, workspace: str | None = None) -> list[str]:
    """Return the files that a tool call block asks to change. Relative paths are joined to `workspace`."""
    name = re.sub("[_-]", "", str(call.get("name")).rpartition("__")[2].lower())
    arguments = call.get("arguments")
    paths: list[str] = []
    for each in arguments if isinstance(arguments, list) else [arguments]:  # a list is a batch of operations
        if isinstance(each, str):
            each = {"input": each, "command": each}
        if isinstance(each, dict):
            found = _of_editor(each) if name in _EDITING_TOOLS else _of_command(each)
            paths += (join_path(workspace, *_texts(each, _FOLDER_ARGUMENTS)[:1], path) for path in found)
    return list(dict.fromkeys(paths))


def join_path(*parts: str | None) -> str:
    """Join and tidy paths that may be another machine's. The result has forward slashes."""
    path = ""
    for part in (part.replace("\\", "/") for part in parts if part):
        path = part if _ABSOLUTE.match(part) else posixpath.join(path, part)
    return posixpath.normpath(path)


def _of_editor(arguments: Json) -> list[str]:
    if arguments.get("command") in ("view", "read") or arguments.get("dryRun") is True:
        return []
    patches, named = _texts(arguments, _PATCH_ARGUMENTS), _texts(arguments, _PATH_ARGUMENTS)[:1]
    in_patches = [path for patch in patches for path in _in_patch(patch)]
    return in_patches or named or [path for patch in patches for path in _in_diff(patch)]


def _of_command(arguments: Json) -> Iterator[str]:
    """Yield the files of a patch that a shell command or a script both holds and applies."""
    command = "\n".join(_texts(arguments, _COMMAND_ARGUMENTS))
    before, _, rest = command.partition(_BEGIN_PATCH)
    if rest and _APPLIES_PATCH.search(f"{before} {rest.rpartition('*** End Patch')[2]}"):
        paths = _in_patch(rest.replace("\\n", "\n") if rest.startswith("\\n") else rest)  # a string in a script
    elif (diff := _DIFF_HEADER.search(command)) and _APPLIES_DIFF.search(before := command[: diff.start()]):
        paths = _in_diff(command)
    else:
        return
    folders = [folder.strip("\"'") for folder in _CHANGE_OF_FOLDER.findall(before)]
    yield from (join_path(*folders, path) for path in paths)


def _in_patch(patch: str) -> list[str]:
    return [path.strip() for header in _PATCH_HEADER.findall(patch) for path in header.split(" -> ") if path.strip()]


def _in_diff(diff: str) -> list[str]:
    pairs = ((old.strip(), new.strip()) for old, new in _DIFF_HEADER.findall(diff))
    return [old if new == "/dev/null" else new for old, new in pairs]


def _texts(arguments: Json, names: tuple[str, ...]) -> list[str]:
    """Return the texts that these arguments hold, alone or in a list."""
    values: list[Any] = [arguments.get(name) for name in names]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if item and isinstance(item, str)]
