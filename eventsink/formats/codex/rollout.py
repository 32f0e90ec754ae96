"""This module converts the lines of one rollout into events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

from eventsink.events import (
    Custom,
    Event,
    Interrupt,
    InterruptCleared,
    ModelChange,
    SessionUpdated,
    ThinkingLevelChange,
)
from eventsink.events.codec import Draft
from eventsink.formats.codex import items, tools
from eventsink.formats.codex.context import ContextMessage, ModelContext
from eventsink.formats.codex.entries import NAME, RolloutEntries, RolloutEntry, is_unique, text, uuid7_time
from eventsink.formats.codex.files import RolloutHeader, ordinal
from eventsink.formats.codex.inheritance import CopyDetector
from eventsink.formats.codex.meter import PROVIDER, MeterState, NeedsLaterLinesError, UsageMeter, is_output, is_summary
from eventsink.formats.common.reading import MALFORMED, SourceReader, describe
from eventsink.projections.meta import MESSAGE_TYPES, is_prompt

_MAY_BE_COPIED = "it may be the parent's: this release names no turns, and the parent's file was not found"


class RolloutState(NamedTuple):
    """This is the state at the end of a rollout, from which a file that continues it starts."""

    messages: tuple[ContextMessage, ...] = ()
    meter_state: MeterState = MeterState()
    is_interrupted: bool = False


class RolloutConverter:
    """A rollout converter turns one file's entries into events.

    Inherited lines add history and usage, but never change the session's model, name or status.
    """

    def __init__(
        self, header: RolloutHeader, reader: SourceReader, start: RolloutState, *, is_inherited: bool = False
    ) -> None:
        self.entries = RolloutEntries(header.path, header.thread_id, reader)
        self.context = ModelContext(header.rollout_id, start.messages)
        self.meter = UsageMeter(header, self.entries, start.meter_state)
        self.outcome: str | None = None  # of the last turn, if it has ended
        self.last: RolloutEntry | None = None
        self.latest: datetime | None = None
        self.first_prompt: Draft | None = None
        self.renamed: RolloutEntry | None = None
        self.end_state = start
        self._header, self._reader, self._agent, self._is_inherited = header, reader, header.agent, is_inherited
        self._copies, self._tools = CopyDetector(header, reader.fs), tools.ToolConverter()
        self._model: str | None = None
        self._effort: str | None = None
        self._marks_turns = self._is_in_turn = self._is_turn_inherited = False
        self._is_interrupted = start.is_interrupted
        self._new_context: list[ContextMessage] | None = None
        self._handlers: dict[str, Callable[[RolloutEntry], list[Event]]] = {
            "session_meta": self._session_meta,
            "turn_context": self._turn_context,
            "thread_settings_applied": self._settings,
            "thread_name_updated": self._rename,
            "task_started": self._start_turn,
            "task_complete": self._complete_turn,
            "turn_aborted": self._abort_turn,
            "token_usage_record": self.meter.record,
            "token_count": self._count,
            "compacted": self._compact,
            "thread_rolled_back": self._roll_back,
            "inter_agent_communication": self._agent_message,
            "guardian_assessment": self._tools.review,
            **dict.fromkeys(tools.REPORTS, self._tools.report),
        }

    def drafts(self, end: int | None = None) -> Iterator[Draft]:
        """Yield the file's events, and set `end_state` to the state at the ordinal `end`, or at the end of the file.

        Lines from `end` on are read only if the file belongs to this session.
        """
        end_state = None
        for entry in self.entries:
            if end_state is None and end is not None and ordinal(entry.line) >= end:
                end_state = self._current_state()
                if self._is_inherited:
                    break
            yield from self._convert(entry)
        self.end_state = (end_state or self._current_state())._replace(is_interrupted=self._is_interrupted)

    @property
    def is_unfinished(self) -> bool:
        """This is true if the file ends within a turn of the thread's own, or has no sign that its last turn ended."""
        return self._is_in_turn and not self._is_turn_inherited if self._marks_turns else not self.outcome

    def _current_state(self) -> RolloutState:
        return RolloutState(tuple(self.context.messages), self.meter.meter_state)

    def _convert(self, entry: RolloutEntry) -> list[Draft]:
        self._new_context = None
        try:
            drafts = self._drafts(entry)
        except NeedsLaterLinesError as reason:
            self._reader.reject(entry.line, str(reason), unfinished=True)
            return []
        if not drafts:
            return drafts
        self.last, self.latest = entry, max(filter(None, (self.latest, entry.ts)), default=None)
        if self._new_context is not None:
            self.context.messages = self._new_context
            return drafts
        for draft in drafts:
            if draft.fields["type"] in MESSAGE_TYPES:
                self.context.add(entry.payload, draft.fields["uuid"])
                self.first_prompt = self.first_prompt or (draft if is_prompt(draft.fields) else None)
        return drafts

    def _drafts(self, entry: RolloutEntry) -> list[Draft]:
        """Return an entry's events, or none if it is bad.

        If none of them keeps the line, a `Custom` is added for it.
        """
        try:
            events = self._events(entry)
        except MALFORMED as error:
            self._reader.reject(entry.line, describe(error))
            return []
        name = f"{NAME}.{entry.kind}"
        if not events and entry.line.is_plain and entry.ts_text:  # half of all lines, so skip pydantic
            drafts = [Draft({"type": "custom", **entry.main_fields(), "ts": entry.ts_text, "name": name}, True)]
        else:
            if not any(event.native_format for event in events):
                events.insert(0, Custom(name=name, **entry.main_fields()))
            drafts = self._reader.convert(entry.line, lambda _: events)
        for draft in drafts:
            if entry.line.is_plain and "native_format" in draft.fields:
                draft.fields["native"] = entry.line.value
        return drafts

    def _events(self, entry: RolloutEntry) -> list[Event]:
        is_copy = self._copies.is_copy(entry)
        entry.inherited, entry.agent = is_copy or self._is_inherited, None if is_copy else self._agent
        handler = self._item if entry.is_item else self._handlers.get(entry.kind)
        return handler(entry) if handler else []

    def _item(self, entry: RolloutEntry) -> list[Event]:
        item, model = entry.payload, self.meter.model
        events: list[Event]
        if entry.kind in tools.CALLS:
            events = self._tools.call(entry, model)
        elif entry.kind in tools.RESULTS:
            events = self._tools.result(entry)
        elif entry.kind in items.MESSAGES:
            events = [
                items.message(item, model, entry.main_fields() | ({"synthetic": True} if is_summary(entry) else {}))
            ]
        else:
            return []
        if is_output(entry):
            self.meter.apply_output(entry)
        if self._marks_turns or entry.inherited:
            return events
        # In a file that does not mark its turns, a turn starts with a prompt and ends with an answer.
        if items.is_prompt(item):
            self.outcome = None
            return [*self._resume(entry), *events]
        if is_output(entry):
            self.outcome = "completed" if entry.kind == "message" and item.get("phase") != "commentary" else None
        return events

    def _agent_message(self, entry: RolloutEntry) -> list[Event]:
        entry.payload = entry.payload | {"type": entry.kind}
        return [items.message(entry.payload, None, entry.main_fields())]

    def _session_meta(self, entry: RolloutEntry) -> list[Event]:
        """Handle a header. Only the first is the file's own; copies of its ancestors' follow, the oldest last."""
        if (thread_id := text(entry.payload, "id")) in (None, self._header.thread_id):
            return []
        if thread_id and is_unique(thread_id):
            self.meter.origin = thread_id
        if self._is_inherited or self._header.parent_id or thread_id != self._copies.parent_id:
            return []
        return [SessionUpdated(parent_session_id=thread_id, **entry.extra_fields("parent"))]

    def _turn_context(self, entry: RolloutEntry) -> list[Event]:
        context = entry.payload
        model, effort = text(context, "model"), text(context, "effort")
        self.meter.apply_turn_context(context)
        self._tools.may_ask = context.get("approval_policy") != "never"
        if uuid7_time(context.get("turn_id")):
            self.meter.turn_id = context["turn_id"]
        if entry.inherited:
            return []
        events: list[Event] = []
        if model and model != self._model:
            if self._model:
                events.append(
                    ModelChange(from_model=self._model, to_model=model, to_provider=PROVIDER, **entry.main_fields())
                )
            workspace = None if self._header.detail("cwd") else text(context, "cwd")
            events.append(
                SessionUpdated(model=model, provider=PROVIDER, workspace=workspace, **entry.extra_fields("model"))
            )
        if effort and effort != self._effort:
            events.append(ThinkingLevelChange(from_level=self._effort, to_level=effort, **entry.extra_fields("effort")))
        self._model, self._effort = model or self._model, effort or self._effort
        return events

    def _settings(self, entry: RolloutEntry) -> list[Event]:
        self.meter.apply_settings(entry.payload["thread_settings"])
        return []

    def _rename(self, entry: RolloutEntry) -> list[Event]:
        name = text(entry.payload, "thread_name")
        if not name or entry.inherited:
            return []
        self.renamed = entry
        return [SessionUpdated(name=name, **entry.extra_fields("name"))]

    def _start_turn(self, entry: RolloutEntry) -> list[Event]:
        events = self.meter.close_turn(entry, inherited=self._is_turn_inherited)
        if self._is_in_turn and not self._is_turn_inherited:
            events.append(Interrupt(reason="Codex stopped in the middle of a turn", **entry.extra_fields("stopped")))
            self._is_interrupted = True
        self.meter.turn_id = entry.payload["turn_id"] if uuid7_time(entry.payload.get("turn_id")) else None
        self._marks_turns = self._is_in_turn = True
        self._is_turn_inherited, self.outcome = entry.inherited, None
        return events if entry.inherited else events + self._resume(entry)

    def _complete_turn(self, entry: RolloutEntry) -> list[Event]:
        return self._end_turn(entry, "failed" if entry.payload.get("error") else "completed")

    def _abort_turn(self, entry: RolloutEntry) -> list[Event]:
        reason = text(entry.payload, "reason") or "interrupted"
        events = self._end_turn(entry, "interrupted")
        if entry.inherited:
            return events
        self._is_interrupted = True
        return [*events, Interrupt(reason=reason, model=self._model, **entry.main_fields())]

    def _end_turn(self, entry: RolloutEntry, outcome: str) -> list[Event]:
        self._is_in_turn, self.outcome = False, None if entry.inherited else outcome
        return self.meter.close_turn(entry, inherited=entry.inherited)

    def _resume(self, entry: RolloutEntry) -> list[Event]:
        was_interrupted, self._is_interrupted = self._is_interrupted, False
        return [InterruptCleared(**entry.extra_fields("resumed"))] if was_interrupted else []

    def _count(self, entry: RolloutEntry) -> list[Event]:
        return self.meter.count(entry, _MAY_BE_COPIED if self._copies.is_in_doubt else None)

    def _compact(self, entry: RolloutEntry) -> list[Event]:
        events, self._new_context = self.context.compact(entry, self.meter.prompt_tokens)
        return events

    def _roll_back(self, entry: RolloutEntry) -> list[Event]:
        events, self._new_context = self.context.roll_back(entry)
        return events
