"""This module keeps the main lane's context equal to the history that the SDK believes it has saved.

The SDK saves a tool call only after the tool has returned, so hooks record calls and results early. When the SDK then
saves the turn, only what is new is written, and a `ContextSet` follows if it dropped, changed or reordered anything. A
final answer is not written early, since an output guardrail may still block it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eventsink.events import ContextSet, Custom, Event, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import answered_call, fingerprint
from eventsink.session.history import ContextEvent


@dataclass(slots=True)
class UnsavedItem:
    """An unsaved item is in the log, but the SDK has not saved it yet."""

    uuid: str
    fingerprint: str
    in_context: bool = True


class HistorySync:
    """A history sync remembers what the hooks have seen, to match it with what the SDK saves later."""

    def __init__(self) -> None:
        self.unsaved: list[UnsavedItem] = []
        self._early_results: dict[str, ToolResult] = {}
        self._held: list[ContextEvent] = []
        self._out_of_place = False

    def record_early(self, events: Sequence[ContextEvent]) -> None:
        """Note events that are being written before the SDK saves their items."""
        self.unsaved += [UnsavedItem(event.uuid, fingerprint(event.native)) for event in events]
        self._early_results |= {event.tool_call_id: event for event in events if isinstance(event, ToolResult)}

    def hold(self, events: Sequence[ContextEvent]) -> None:
        """Keep a final answer back until the SDK saves it."""
        self._held += events

    def save(self, items: Sequence[Json], convert: Callable[[Json], ContextEvent]) -> list[Event]:
        """Return the events that make the context end with `items`. `convert` gives the event for a new item."""
        as_written = [early.uuid for early in self.unsaved if early.in_context]
        new: list[Event] = []
        wanted: list[str] = []
        from_the_run = False
        for item in items:
            key = fingerprint(item) if self.unsaved or self._held else None
            replaced = self._early_results.pop(answered_call(item) or "", None)
            if early := next((early for early in self.unsaved if early.fingerprint == key), None):
                self.unsaved.remove(early)
                wanted.append(early.uuid)
            else:
                event = self._take_held(key) or convert(item)
                if replaced:  # a guardrail or an output schema changed what the hook saw
                    event = event.replace(audit=replaced.audit, is_error=replaced.is_error, agent=replaced.agent)
                new.append(event)
                wanted.append(event.uuid)
            from_the_run = from_the_run or item.get("role") not in ("user", "system", "developer")
        if not from_the_run:
            self._out_of_place = bool(self.unsaved)
            return new
        if self._out_of_place or wanted != [*as_written, *(event.uuid for event in new)]:
            dropped = [early for early in self.unsaved if early.in_context]
            for early in dropped:
                early.in_context = False
            remove = [early.uuid for early in dropped] or None
            new.append(ContextSet(remove=remove, append=wanted, reason="as saved by the runtime"))  # type: ignore[arg-type]
        self._out_of_place = False
        return new

    def withheld(self) -> list[Event]:
        """Return the answers that the SDK never saved as custom events, which stay out of the context."""
        held, self._held = self._held, []
        return [Custom(uuid=e.uuid, ts=e.ts, agent=e.agent, name="withheld_output", data=e.native) for e in held]

    def start_run(self, unsaved: Sequence[UnsavedItem]) -> None:
        """Begin a run with the `unsaved` items of the pause that it resumes, if any.

        What a failed run left unsaved stays in the context, because its tools did run.
        """
        self.unsaved, self._early_results, self._out_of_place = list(unsaved), {}, False

    def _take_held(self, key: str | None) -> ContextEvent | None:
        for index, event in enumerate(self._held):
            if fingerprint(event.native) == key:
                return self._held.pop(index)
        return None
