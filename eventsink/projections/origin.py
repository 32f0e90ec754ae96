"""These functions tell where a session ran: its program, its project and its git branch."""

from __future__ import annotations

import re

from eventsink.events.values import Json

NO_BRANCH = ("", "HEAD")  # Claude Code writes these outside a repository, and on a detached head

# The first release stored no program. These are its formats of `native` that only one kind of program wrote.
_PROGRAMS = {
    **{name: name for name in ("claude-code", "codex", "recursive", "swink", "clawft", "nanobot")},
    "pydantic-ai": "pydantic-ai",
    "langgraph": "langgraph",
    "langchain": "langgraph",
    "openai-responses": "openai-agents",
    "otel-genai": "opentelemetry",
    "openai-chat": "loop",
    "anthropic-messages": "loop",
}


def program_of_format(native_format: object) -> str | None:
    return _PROGRAMS.get(native_format) if isinstance(native_format, str) else None


def project_of(workspace: object) -> str | None:
    """Return the last part of a workspace's path, which may be from another kind of system."""
    return (
        (re.split(r"[/\\]", workspace.rstrip("/\\"))[-1] or workspace or None) if isinstance(workspace, str) else None
    )


def branch_in(record: Json) -> str | None:
    """Return the git branch that a record says the session is on, if it says so.

    Importers put it in the session's metadata. The first release left it in Codex's details and Claude Code's prompts.
    """
    if record["type"] in ("session_started", "session_updated"):
        name = _at(record, "metadata", "branch") or _at(record, "metadata", "codex", "git_branch")
    else:
        name = _at(record, "native", "gitBranch") if record.get("role") == "user" else None
    return name if isinstance(name, str) and name not in NO_BRANCH else None


def _at(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
