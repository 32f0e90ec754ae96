"""This module finds the files that make up a Claude Code session."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import cast

from eventsink.disk.filesystem import FileSystem
from eventsink.disk.lines import lines_backward
from eventsink.events.values import Json
from eventsink.formats.claude_code.summaries import files_with_title_for
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.gemini_parts import is_qwen_entry
from eventsink.formats.common.importer import Source
from eventsink.formats.common.output_files import output_files
from eventsink.formats.common.reading import MALFORMED, Candidate, is_mac_metadata

NAME = "claude-code"
OUTPUT_FOLDER = "tool-results"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LINE_FILES = (".jsonl", ".jsonl.record")
_WITHOUT_SESSION = {"summary": "leafUuid", "file-history-snapshot": "messageId"}  # a file can start with these


def usual_folder() -> Path:
    """Return the folder in which Claude Code keeps its transcripts."""
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "projects"


def recognise(candidate: Candidate) -> Source | None:
    """Return the source for the session that a file belongs to, or None if it is not Claude Code's.

    Any of a session's files gives all of them. The main file comes first, even if Claude Code has deleted it.
    """
    path, fs = candidate.path, candidate.fs
    if not path.name.lower().endswith(_LINE_FILES) or not any(map(_is_entry, candidate.first_lines)):
        return None
    if any(map(is_qwen_entry, candidate.first_lines)):  # it has the same outer fields
        return None
    if (owner := _owner(candidate)) is None:
        main, session_id = path, _session_id(candidate)
    else:
        folder = next((each.parent for each in path.parents if each.name == owner), path.parent)
        main, session_id = folder / f"{owner}.jsonl", owner
    if session_id is None:
        return None
    project = main.parent
    others, outputs = {path, *_flat_subagents(cast(Hashable, fs), project, fs.stamp(project)).get(session_id, ())}, []
    if fs.stamp(side_files := project / session_id):
        others.update(_files_under(fs, side_files / "subagents"))
        outputs = output_files(side_files / OUTPUT_FOLDER)
    files = (main, *sorted(others - {main}), *outputs)
    return Source(NAME, session_id, files, depends_on=files_with_title_for(main, fs))


def _is_entry(line: Json) -> bool:
    kind = line.get("type")
    return isinstance(kind, str) and ("sessionId" in line or _WITHOUT_SESSION.get(kind, "sessionId") in line)


def _owner(candidate: Candidate) -> str | None:
    """Return the id of the session that a subagent's file belongs to, or None for a main file."""
    if _UUID.fullmatch(candidate.path.stem):
        return None
    line = next((line for line in candidate.first_lines if "isSidechain" in line), {})
    owner = name_or_none(line.get("sessionId")) if line.get("isSidechain") and line.get("agentId") else None
    # A forked session's subagents may name its parent, so the folder's name wins.
    home = next((each.parent.name for each in candidate.path.parents[:4] if each.name == "subagents"), "")
    return home if _UUID.fullmatch(home) else owner if owner and _is_file_name(owner) else None


def _session_id(candidate: Candidate) -> str | None:
    """Return the id in a main file's name or, if the file was renamed, in its last line that has one.

    The first lines will not do, because those of a fork may name its parent.
    """
    if _UUID.fullmatch(stem := candidate.path.stem):
        return stem
    with closing(candidate.fs.open(candidate.path, "read")) as file:
        for _, data in lines_backward(file, file.stat()[0] + 1):
            with suppress(*MALFORMED, RecursionError):
                if _is_file_name(session_id := json.loads(data)["sessionId"]):
                    return str(session_id)
    return None


def _is_file_name(session_id: object) -> bool:
    return isinstance(session_id, str) and re.fullmatch(r"\w[\w.:@-]{0,127}", session_id, re.ASCII) is not None


@lru_cache(maxsize=64)
def _flat_subagents(fs: FileSystem, folder: Path, _stamp: object) -> dict[str, list[Path]]:
    """Return the subagent files directly in `folder` by session id, which is where version 2.0 keeps them.

    `_stamp` is only part of the cache key, so that the folder is scanned again when it changes.
    """
    by_session = defaultdict(list)
    for name in fs.list_dir(folder):
        if name.startswith("agent-") and name.endswith(".jsonl"):
            with suppress(OSError):  # the search reports this file when it reaches it
                if owner := _owner(Candidate(folder / name, fs)):
                    by_session[owner].append(folder / name)
    return by_session


def _files_under(fs: FileSystem, folder: Path, depth: int = 6) -> Iterator[Path]:
    """Yield the transcripts under `folder`, where workflows nest their agents. `depth` ends a cycle of links."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in fs.list_dir(folder):
            if name.endswith(_LINE_FILES) and not is_mac_metadata(name):
                yield folder / name
            elif depth:
                yield from _files_under(fs, folder / name, depth - 1)
