"""This module keeps a session's recorded tool registry equal to the tools that a run has."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, SessionUpdated
from eventsink.events.tools import tool_registry


def registry_update(tools: Iterable[Any], recorded_hash: str | None) -> list[Event]:
    """Return the event that records `tools`, or nothing if their hash is `recorded_hash` already."""
    with suppress(InvalidArgumentError):  # namespaced tools may share a name
        registry = tool_registry(tools)
        if registry["tool_registry_hash"] != recorded_hash:
            return [SessionUpdated(**registry)]
    return []
