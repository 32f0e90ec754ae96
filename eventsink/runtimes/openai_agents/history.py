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

_NOT_RUN = "Not run: the runtime refused the response that made this call."
_KEPT_BY_A_RESULT = ("audit", "is_error", "agent", "call_message_uuid")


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
        """Keep a response back until the SDK saves it, or it is released."""
        self._held += events

    def release(self, events: Sequence[ContextEvent]) -> None:
        """Note that the latest held events are being written after all, since their tools are about to run."""
        del self._held[-len(events) :]
        self.record_early(events)

    def save(self, items: Sequence[Json], convert: Callable[[Json], ContextEvent]) -> list[Event]:
        """Return the events that make the context end with `items`. `convert` gives the event for a new item."""
        as_written = [early.uuid for early in self.unsaved if early.in_context]
        new: list[Event] = []
        wanted: list[str] = []
        for item in items:
            key = fingerprint(item) if self.unsaved or self._held else None
            replaced = self._early_results.pop(answered_call(item) or "", None)
            if early := next((early for early in self.unsaved if early.fingerprint == key), None):
                self.unsaved.remove(early)
                wanted.append(early.uuid)
            else:
                event = self._take_held(key) or convert(item)
                if replaced:  # a guardrail or an output schema changed what the hook saw
                    event = event.replace(**{name: getattr(replaced, name) for name in _KEPT_BY_A_RESULT})
                new.append(event)
                wanted.append(event.uuid)
        if is_only_prompts(items):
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

    def restore(self, call_uuid: str | None) -> list[Event]:
        """Return the event that puts a call back, if the SDK saved its turn without it because its tool raised."""
        is_dropped = any(early.uuid == call_uuid and not early.in_context for early in self.unsaved)
        return [ContextSet(append=[call_uuid], reason="its tool ran")] if call_uuid and is_dropped else []

    def withheld(self) -> list[Event]:
        """Return the events that put the replies which the SDK never saved in the history, but not in the context."""
        held, self._held = self._held, []
        notes = [Custom(ts=event.ts, agent=event.agent, name="withheld_output", data=event.native) for event in held]
        calls = [call for event in held for call in getattr(event, "tool_calls", ())]
        held += [ToolResult(tool_call_id=call.id, content=_NOT_RUN, is_error=True) for call in calls]
        return [*held, ContextSet(remove=[event.uuid for event in held], reason="withheld"), *notes] if held else []

    def _take_held(self, key: str | None) -> ContextEvent | None:
        for index, event in enumerate(self._held):
            if fingerprint(event.native) == key:
                return self._held.pop(index)
        return None


def is_only_prompts(items: Sequence[Json]) -> bool:
    return all(item.get("role") in ("user", "system", "developer") for item in items)
