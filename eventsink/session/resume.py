"""This module makes the checks that come before carrying on a session."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from eventsink.errors import SessionLockedError, ToolsChangedError, UncheckedToolsWarning
from eventsink.events import SessionUpdated, ToolSpec
from eventsink.events.codec import Redact
from eventsink.events.tools import tool_registry
from eventsink.events.values import Json
from eventsink.projections.meta import SessionMeta
from eventsink.session.engine import Durability, is_synced, open_engine
from eventsink.session.writer import SessionWriter
from eventsink.storage.backend import StoredSession


class ResumedWriter(SessionWriter):
    """This is the writer that `EventStore.resume` returns. It also says what it found.

    Attributes:
        crashed: Whether the last writer died or left work undone.
        orphans: The calls that have no result, which `close_orphans` answers.
        awaiting_approval: The calls that are unanswered on purpose.
    """

    def __init__(
        self,
        session: StoredSession,
        tools: Iterable[Any] | None,
        *,
        allow_tool_changes: bool,
        durability: Durability,
        redact: Redact | None,
        prices: Path | None = None,
    ) -> None:
        is_synced(durability)
        specs = None if tools is None else [ToolSpec.of(tool) for tool in tools]
        # A pooled writer is a running agent, so it is not asked to hand the session over.
        engine = open_engine(session, "immediate", must_exist=True, prices=prices)
        super().__init__(engine, durability, redact)
        try:
            meta = engine.state.meta
            effects = {spec.name: spec.side_effect for spec in specs or ()}
            self.orphans = [
                replace(call, side_effect=call.side_effect or effects.get(call.tool_name) or "external")
                for call in self.reader.orphaned_tool_calls()
            ]
            if self.orphans and session.has_tool_running():  # not orphans, but tools that are still running
                raise SessionLockedError(meta.id, None, None)
            self.awaiting_approval = self.reader.calls_awaiting_approval()
            dropped = engine.log.was_left_unclean or bool(self.orphans)
            self.crashed = meta.status == "crashed" or (meta.status == "active" and dropped)
            if specs is not None and (new_tools := _check_tools(meta, specs, allow_tool_changes)):
                self.write(SessionUpdated(**new_tools))
            self._activate()
        except BaseException:
            engine.close(keep_crash_mark=True)  # the next try should still see the crash
            raise


def _check_tools(meta: SessionMeta, specs: list[ToolSpec], allow_changes: bool) -> Json | None:
    """Compare the tools with the stored hashes, and return the hashes to store if they differ."""
    registry = tool_registry(specs)
    if meta.tool_registry_hash is None:
        message = f"Session {meta.id!r} stored no tool hash, so a change in its tools cannot be detected."
        warnings.warn(message, UncheckedToolsWarning, stacklevel=4)
        return registry if specs else None
    if meta.tool_registry_hash == registry["tool_registry_hash"]:
        return None
    if allow_changes:
        return registry
    before, now = meta.tool_hashes, registry["tool_hashes"]
    if not before and meta.tool_registry_hash != tool_registry(())["tool_registry_hash"]:
        raise ToolsChangedError(meta.id, [], [], [])
    changed = sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
    raise ToolsChangedError(meta.id, sorted(now.keys() - before.keys()), sorted(before.keys() - now.keys()), changed)
