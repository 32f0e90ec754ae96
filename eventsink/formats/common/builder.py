"""`SessionBuilder` gives an importer's events their uuids, times, lanes and `native`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from eventsink.events import (
    Audit,
    CompactionBoundary,
    Custom,
    Event,
    Message,
    SessionFinished,
    SessionStarted,
    SessionUpdated,
    ToolResult,
    Usage,
)
from eventsink.events.codec import Draft, to_draft
from eventsink.events.usage_reading import NOT_RECORDED
from eventsink.events.values import EPOCH, Json
from eventsink.formats.common.idle import is_idle
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import SourceReader, derived_uuid
from eventsink.formats.common.response_uuids import response_uuid

Moment = datetime | str | float | None

_MILLISECONDS_FROM = 1e11  # as seconds, this would be the year 5138
_MAX_WITHOUT_TIME = 200
_NEVER_NATIVE = ("usage", "session_updated", "session_finished")  # a usage has its own, and the others may be dropped


class EventBatch:
    """An event batch holds the events of the current entry, and what must be remembered of earlier ones."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.time: datetime | None = None
        self.latest_time: datetime | None = None
        self.last_message: dict[str | None, str] = {}  # the model's, by lane
        self.last_said: str | None = None
        self._sent: dict[str, Json | None] = {}  # by uuid, and for a usage its fields
        self._repeats: Counter[str] = Counter()
        self._early: list[Draft] | None = []  # they wait for the first time, which the header needs
        self.begin(None)

    def begin(self, entry: Json | None) -> None:
        self.entry, self.key = entry, ""
        self.shared: Json = {}
        self.made: list[Event] = []
        self._counts: Counter[str] = Counter()

    def uuid(self, slot: str) -> str:
        """Return the uuid of the entry's next event of one kind. An entry without a key is known by its content."""
        if not self.key:
            self._repeats[digest := derived_uuid(self.entry, self.shared.get("agent_id"))] += 1
            self.key = f"{digest} {self._repeats[digest]}"
        self._counts[slot] += 1
        return derived_uuid(self.source.format, self.key, slot, self._counts[slot])

    def events(self) -> Iterator[Event]:
        """Yield the entry's events. The first new one keeps the entry; if none is new, a bookkeeping event does."""
        new = (each for each in self.made if each.type not in _NEVER_NATIVE and each.uuid not in self._sent)
        keeper, name = next(new, None), self.source.format
        native: Json = {"native": self.entry, "native_format": name} if self.entry is not None else {}
        if native and keeper is None:
            self._repeats[digest := derived_uuid(name, "entry", self.entry, self.shared.get("agent_id"))] += 1
            uuid = derived_uuid(digest, self._repeats[digest])
            yield Custom(uuid=uuid, name=f"{name}.entry", **native, **self.fields())
        yield from (each.model_copy(update=native) if each is keeper else each for each in self.made)

    def fields(self) -> Json:
        return self.shared | ({"ts": self.time} if self.time else {})

    def finish(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """Yield those of an entry's drafts that say something new, after the header if they are the first."""
        for draft in drafts:
            uuid, counts = draft.fields["uuid"], _counts_of(draft.fields)
            if uuid in self._sent and self._sent[uuid] == counts:
                continue
            self._sent[uuid] = counts
            if self._early is None:
                yield draft
            else:
                self._early.append(draft)
                if draft.ts_given or len(self._early) == _MAX_WITHOUT_TIME:
                    yield from self.leftovers()

    def leftovers(self) -> Iterator[Draft]:
        if early := self._early:
            self._early, name = None, self.source.format
            header = to_draft(SessionStarted(uuid=derived_uuid(name, self.source.session_id), program=name))
            yield Draft(header.fields | {"ts": early[-1].fields["ts"]}, early[-1].ts_given)
            yield from early


class SessionBuilder:
    """A session builder is a translator's `out`. Call `entry` first, and then say what the entry holds.

    Each event gets a uuid that is the same on every import, and one that comes again is stored once. Wherever a method
    takes `fields`, they are further fields of its event.
    """

    def __init__(self, batch: EventBatch, reader: SourceReader) -> None:
        """Use `Translator.out`."""
        self._batch, self._reader = batch, reader

    def entry(
        self,
        key: str | None = None,
        time: Moment = None,
        *,
        agent_id: str | None = None,
        agent: str | None = None,
        inherited: bool = False,
    ) -> None:
        """Describe the current entry. This applies to the events that follow, up to the next call or the next entry.

        Args:
            key: What identifies it in its session. The default is its content, which will not do if that changes.
            time: When it happened, in any form that `moment` takes. The default is the time of the entry before.
            agent_id: The lane of the subagent that it belongs to.
            agent: That agent's name.
            inherited: Whether it is a fork's copy of its parent's history, which counts for nothing here.
        """
        batch = self._batch
        batch.key, batch.time = batch.key if key is None else str(key), self.moment(time) or batch.time
        batch.latest_time = max(filter(None, (batch.latest_time, batch.time)), default=None)
        batch.shared = {"agent_id": agent_id, "agent": agent, "inherited": inherited or None}

    def moment(self, time: Moment) -> datetime | None:
        """Return the moment that `time` names: ISO 8601 text, or seconds or milliseconds since 1970."""
        if isinstance(time, int | float):
            return EPOCH + timedelta(seconds=time / 1000 if time > _MILLISECONDS_FROM else time)
        return self._reader.time(time) if isinstance(time, str) else time

    def session(self, **details: Any) -> None:
        """Set the session's `details`, such as `workspace`, `name` and `parent_session_id`. None is ignored."""
        if given := {name: value for name, value in details.items() if value is not None}:
            times = {name: value for name, value in self._batch.fields().items() if name == "ts"}
            self._batch.made.append(SessionUpdated(uuid=derived_uuid("details", given), **given, **times))

    def user(self, content: Any, **fields: Any) -> str:
        """Add a user's `content` and return its uuid. Unless a person typed it, set `synthetic` among the `fields`."""
        return self.message("user", content, **fields)

    def assistant(self, content: Any, **fields: Any) -> str:
        """Add a model's `content`, with `fields`, and return its uuid. Its tool calls are `ToolCall` blocks."""
        return self.message("assistant", content, **fields)

    def message(self, role: str, content: Any, **fields: Any) -> str:
        """Add a message from `role`, whose `content` is text or blocks, with `fields`. Return its uuid."""
        uuid = self.add(Message, role=role, content=content, **fields)
        if role == "assistant":
            self._batch.last_message[self._batch.shared.get("agent_id")] = uuid
        return uuid

    def tool_result(
        self, call_id: str, content: Any, *, is_error: bool = False, started: Moment = None, finished: Moment = None
    ) -> str:
        """Add the result of a tool, and return its uuid.

        Args:
            call_id: The id of the call that it answers.
            content: What the tool gave.
            is_error: Whether the tool failed.
            started: When the tool began, if the program says. Otherwise reports estimate its time.
            finished: When it ended. The default is the entry's time.
        """
        uuid, began = self._batch.uuid(f"result {call_id}"), self.moment(started)
        ended = (self.moment(finished) or self._batch.time) if began else None
        audit = Audit(step_id=uuid, started_at=began, finished_at=ended)
        return self.add(ToolResult, uuid=uuid, tool_call_id=call_id, content=content, is_error=is_error, audit=audit)

    def usage(self, key: str, usage: Usage | Sequence[Usage], *, is_side_call: bool = False) -> None:
        """Count a response. If the same one comes again, the report with the most tokens wins.

        Args:
            key: What identifies the response among all of the program's sessions. A fork's copy must have the same.
            usage: Its counts and model. A response that was billed in several parts has a list.
            is_side_call: Whether it gave no message, as a call for a title. Otherwise it gave the lane's latest one.
        """
        batch = self._batch
        message = None if is_side_call else batch.last_message.get(batch.shared.get("agent_id"))
        for number, part in enumerate([usage] if isinstance(usage, Usage) else usage):
            uuid = response_uuid(derived_uuid(batch.source.format, key, number))
            batch.made.append(part.replace(uuid=uuid, **batch.fields(), message_uuid=part.message_uuid or message))

    def unrecorded(self, key: str, what: str, model: str | None = None) -> None:
        """Mark a request that was billed and whose counts the program never records. Reports are then incomplete.

        Args:
            key: What identifies the request, as in `usage`.
            what: What it was for, such as `"the title"`.
            model: The model that answered it, if that is known.
        """
        note = f"{self._batch.source.format} {NOT_RECORDED} {what}"
        self.usage(key, Usage(model=model, lower_bound=True, note=note), is_side_call=True)

    def compaction(self, summary: str | None, kept: Sequence[str] = (), **fields: Any) -> None:
        """Cut the lane's context down to a `summary`, if its text is known, and the messages whose uuids are `kept`.

        `fields` are those of the `CompactionBoundary`, such as `tokens_before`.
        """
        summary_uuid = self.user(summary, synthetic=True) if summary else None
        self.add(CompactionBoundary, **{"summary_uuid": summary_uuid, "kept_uuids": list(kept) or None} | fields)

    def finish(self, status: str = "completed") -> None:
        """Give the session its final `status`, as of the latest entry. Call this from `Translator.end`."""
        batch = self._batch
        if batch.latest_time:
            uuid = derived_uuid("finished", status, batch.latest_time, batch.last_said)
            batch.made.append(SessionFinished(uuid=uuid, ts=batch.latest_time, status=status))

    def finish_if_idle(self, status: str = "interrupted") -> bool:
        """Give a session that stops in mid-turn this `status` if it is too old to be running, and say if it was."""
        if (latest := self._batch.latest_time) and is_idle(latest.timestamp()):
            self.finish(status)
            return True
        return False

    def add(self, kind: type[Event], **fields: Any) -> str:
        """Add an event of any `kind` with these `fields`, and return its uuid."""
        uuid: str = fields.pop("uuid", None) or self._batch.uuid(kind.model_fields["type"].default)
        self._batch.made.append(kind(uuid=uuid, **self._batch.fields() | fields))
        if kind in (Message, ToolResult):  # it makes the session active, which must then be finished again
            self._batch.last_said = uuid
        return uuid


def _counts_of(record: Json) -> Json | None:
    is_usage = record["type"] == "usage"
    return {name: value for name, value in record.items() if name not in ("ts", "message_uuid")} if is_usage else None
