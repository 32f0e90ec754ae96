"""This module lays a session out as Gemini CLI's files. An older document becomes a log, as a resume would make it."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path, PureWindowsPath

from eventsink.formats.common.restoring import (
    RestorePlan,
    SessionToRestore,
    json_lines,
    lacks_header,
    safe_name,
    tool_outputs,
)

OWNER_FILE = ".project_root"

_RETENTION = timedelta(days=30)  # the default, which goes by the times within a file


def output_folder(session_id: str) -> str:
    """Return where, in its project's folder, a session has the tool output that was too large to send."""
    return f"tool-outputs/session-{re.sub('[^a-zA-Z0-9_-]', '_', session_id)}"


def restore(session: SessionToRestore) -> RestorePlan:
    """Return a session's log, its large outputs, and the file by which Gemini CLI knows its project's folder."""
    meta, header = session.meta, session.entries[0].value
    if header.get("sessionId") != (session_id := safe_name(meta.id)):
        raise lacks_header(session)
    project = _project(session.folder, meta.workspace) if meta.workspace else safe_name(header["projectHash"])
    if is_subagent := header.get("kind") == "subagent" and meta.parent_session_id is not None:
        name = f"{safe_name(meta.parent_session_id)}/{session_id}.jsonl"
    else:
        name = f"session-{safe_name(header['startTime'])[:16].replace(':', '-')}-{session_id[:8]}.jsonl"
    present = session.existing(f"*/chats/{name}") or session.existing(f"*/chats/{name.removesuffix('l')}")
    files = {present or f"{project}/chats/{name}": json_lines(entry.value for entry in session.entries)}
    files |= tool_outputs(session, f"{project}/{output_folder(session_id)}")
    plan = RestorePlan(files, ["gemini", "--resume", session_id], is_subagent)
    if meta.workspace:
        files[f"{project}/{OWNER_FILE}"] = meta.workspace.encode()
    else:
        plan.warnings.append("The workspace is not known. Move the file to the `chats` folder of its project.")
    if meta.updated_at and datetime.now(UTC) - meta.updated_at > _RETENTION:
        plan.warnings.append(
            "The session is over 30 days old. Continue it before you start another in this workspace, "
            "or Gemini CLI's clean-up may delete it again."
        )
    return plan


def _project(folder: Path, workspace: str) -> str:
    """Return the name of the folder that the workspace owns, or else a free one."""
    for marker in sorted(folder.glob(f"*/{OWNER_FILE}")):
        with suppress(OSError):
            if marker.read_bytes().strip() == workspace.encode():
                return marker.parent.name
    slug = re.sub("[^a-z0-9]+", "-", PureWindowsPath(workspace).name.lower()).strip("-") or "project"
    names = (f"{slug}-{number}" if number else slug for number in count())
    return next(name for name in names if not (folder / name / OWNER_FILE).exists())
