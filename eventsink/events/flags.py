"""These functions read the flags of saved state, and supply them for records from before the flags existed."""

from __future__ import annotations

from eventsink.events.values import Json

# eventsink 0.1 wrote no flags. Its adapters kept their state as a native payload, or under these namespaces.
_UNFLAGGED_INTERNAL_NAMESPACES = ("claude-agent-sdk", "claude-agent-sdk.subpaths", "chat", "pydantic-ai")
_UNFLAGGED_REWINDING_KEY = "chat", "last_consolidated"


def is_internal(state_record: Json) -> bool:
    """Return whether saved or deleted state is an adapter's own, and so of no interest to a reader."""
    is_unflagged = "native_format" in state_record or state_record.get("namespace") in _UNFLAGGED_INTERNAL_NAMESPACES
    return bool(state_record.get("internal", is_unflagged))


def follows_rewinds(record: Json) -> bool:
    """Return whether a record saves a value that a rewind must take back along with the context."""
    is_unflagged = (record.get("namespace"), record.get("key")) == _UNFLAGGED_REWINDING_KEY
    return record["type"] == "state_saved" and bool(record.get("rewinds", is_unflagged))


def value_before_first_save(name: tuple[str, str]) -> int | None:
    """Return what a rewind saves under a namespace and key that had no value. eventsink 0.1 expects a count in one."""
    return 0 if name == _UNFLAGGED_REWINDING_KEY else None
