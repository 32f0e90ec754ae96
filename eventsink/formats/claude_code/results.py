"""This module converts tool results, with the timing, refusal or approval that their line records."""

from __future__ import annotations

from eventsink.events.values import Json
from eventsink.formats.common.anthropic import result_content
from eventsink.formats.common.fields import name, name_or_none

SIDE_EFFECTS = {
    **dict.fromkeys(("Read", "Grep", "Glob", "LS", "NotebookRead", "WebSearch", "WebFetch"), "read_only"),
    **dict.fromkeys(("Edit", "MultiEdit", "Write", "NotebookEdit"), "mutating"),
}

_DECISIONS = {"accept": "approved", "reject": "rejected"}
# Older versions record a refusal or an interruption only in the result's text.
_REFUSED_BY_USER = "The user doesn't want to proceed with this tool use"
INTERRUPTED_BY_USER = "[Request interrupted by user"


def tool_result(block: Json, entry: Json, started_at: str | None, finished_at: str | None) -> tuple[Json, Json | None]:
    """Return the fields of a tool result, and those of an approval if the line records a decision on the call."""
    call_id, content, is_error = name(block["tool_use_id"]), block.get("content"), bool(block.get("is_error"))
    result: Json = {"type": "tool_result", "tool_call_id": call_id, "is_error": is_error}
    if content is not None:
        result["content"] = result_content(content)
    audit = result["audit"] = {}
    if started_at and finished_at and started_at <= finished_at:
        audit["started_at"], audit["finished_at"] = started_at, finished_at
    words = content if is_error and type(content) is str else ""
    approval = _approval(entry, words) if is_error or "permissionDecision" in entry else None
    if _was_interrupted(entry, words):
        audit["exit_status"] = "interrupted"
    elif approval and approval["decision"] == "rejected":
        audit["exit_status"] = "rejected"
    return result, approval and {"type": "approval", "tool_call_id": call_id} | approval


def _approval(entry: Json, error: str) -> Json | None:
    denial, permission = name_or_none(entry.get("toolDenialKind")), entry.get("permissionDecision")
    if type(permission) is dict and (decision := _DECISIONS.get(str(permission.get("decision")))):
        by, reason = name_or_none(permission.get("source")), name_or_none(permission.get("reasonType"))
        return {"decision": decision} | ({"by": by} if by else {}) | ({"reason": reason} if reason else {})
    if denial == "user-rejected" or error.startswith(_REFUSED_BY_USER):
        return {"decision": "rejected", "by": "user"}
    return {"decision": "rejected", "by": denial} if denial and denial != "interrupted" else None


def _was_interrupted(entry: Json, error: str) -> bool:
    details = entry.get("toolUseResult")
    was_cut_short = type(details) is dict and details.get("interrupted") is True
    return was_cut_short or entry.get("toolDenialKind") == "interrupted" or error.startswith(INTERRUPTED_BY_USER)
