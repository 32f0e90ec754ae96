"""This module lays a session out as Claude Code's files: its transcript, its subagents' and its large outputs."""

from __future__ import annotations

import re
import struct
import unicodedata
from collections import defaultdict

from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import AGENT_META
from eventsink.formats.claude_code.files import OUTPUT_FOLDER
from eventsink.formats.common.restoring import RestorePlan, SessionToRestore, json_lines, safe_name, tool_outputs

_MODEL_CALLS = "model-calls"
_MAX_FOLDER_NAME = 200


def restore(session: SessionToRestore) -> RestorePlan:
    """Return the files of a session. Subagents get the layout of version 2.1, except those in the main file."""
    session_id = safe_name(session.meta.id)
    main = session.existing(f"*/{session_id}.jsonl") or f"{_project(session.meta.workspace or '')}/{session_id}.jsonl"
    folder = main.removesuffix(".jsonl")
    with_file = {lane for value, lane, _ in session.entries if "agentId" in value or value.get("type") == AGENT_META}
    transcripts, files = defaultdict[str, list[Json]](list), {}
    for value, lane, _ in session.entries:
        if lane is None or lane not in with_file:
            transcripts[main].append(value)
        elif lane == _MODEL_CALLS:
            transcripts[f"{folder}/subagents/{lane}/calls.jsonl.record"].append(value)
        elif value.get("type") == AGENT_META:
            about = {name: item for name, item in value.items() if name != "type"}
            files[f"{folder}/subagents/agent-{safe_name(lane)}.meta.json"] = json_lines([about]).rstrip()
        else:
            transcripts[f"{folder}/subagents/agent-{safe_name(lane)}.jsonl"].append(value)
    files |= tool_outputs(session, f"{folder}/{OUTPUT_FOLDER}")
    warnings = [] if main in transcripts else ["The log has only this session's subagents, so it cannot be resumed."]
    files = {name: json_lines(entries) for name, entries in transcripts.items()} | files
    return RestorePlan(files, ["claude", "--resume", session_id], warnings=warnings)


def _project(workspace: str) -> str:
    """Return the name of a workspace's folder. Claude Code works it out from UTF-16 code units."""
    data = unicodedata.normalize("NFC", workspace).encode("utf-16-le", "surrogatepass")
    units = [unit for (unit,) in struct.iter_unpack("<H", data)]
    name = re.sub(r"[^a-zA-Z0-9]", "-", "".join(map(chr, units))) or "-"
    if len(name) <= _MAX_FOLDER_NAME:
        return name
    number, digits = 0, ""
    for unit in units:
        number = (number * 31 + unit) % 2**32
    number = min(number, 2**32 - number)  # the magnitude of a signed 32-bit number
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_MAX_FOLDER_NAME]}-{digits or 0}"
