"""`RunState` is what the recorders of one run share, and decides what each of their batches may store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eventsink.errors import SessionDeletedError, StorageUnavailableError
from eventsink.events import Event, SessionUpdated, SideEffect, Usage
from eventsink.projections.meta import SessionMeta, named_program
from eventsink.recording.channel import Channel
from eventsink.recording.requests import RunningRequest
from eventsink.recording.tags import current_tags
from eventsink.storage.backend import Lock


@dataclass(slots=True)
class RunState:
    """A run state lasts for one run of an agent, its subagents included.

    Attributes:
        log_id: The log that the run has read or written. If that log is deleted, so is the run's text.
        has_erased_history: Whether the run was handed messages of a deleted session. It then counts as deleted too.
        has_read: Whether the run knows all the history that it needs, and so can go on while the store is away.
        claimed: The ids of the calls whose pause this run has claimed.
        ended_marks: The marks of requests whose endings have yet to be emitted.
    """

    channel: Channel
    program: str | None
    own_tags: Mapping[str, str]
    side_effects: Mapping[str, SideEffect]
    log_id: str = ""
    has_erased_history: bool = False
    has_read: bool = False
    has_begun: bool = False
    was_told_of_deletion: bool = False
    labelled_with: Mapping[str, str] | None = None
    claimed: set[str] = field(default_factory=set)
    requests: dict[str, RunningRequest] = field(default_factory=dict)
    ended_marks: list[Lock] = field(default_factory=list)

    @property
    def tags(self) -> dict[str, str]:
        return {**self.own_tags, **current_tags()}

    @property
    def may_go_on_offline(self) -> bool:
        return self.has_read and not self.channel.delivery.strict

    def is_deleted(self, meta: SessionMeta | None) -> bool:
        """Return whether the run's log has been deleted. `meta` is the session's now, if the session is held."""
        if not self.log_id or (meta and meta.log_id == self.log_id):
            return self.has_erased_history
        try:
            return self.has_erased_history or self.channel.stored.deleted_at(self.log_id) is not None
        except StorageUnavailableError:
            if meta or self.channel.delivery.strict:
                raise
            return False  # the backlog asks again before it stores the run's events

    def deletion_error(self) -> SessionDeletedError:
        if self.has_erased_history:
            return SessionDeletedError(
                f"The history given for session {self.channel.session_id!r} has messages that were deleted, so none of "
                "it was stored. Start a new run, without the old history."
            )
        return SessionDeletedError(
            f"Session {self.channel.session_id!r} was deleted during this run, so none of the run's text was stored. "
            "Start a new run, without the old history."
        )

    def stamped(self, events: Sequence[Event]) -> list[Event]:
        """Return the events with the run's tags on each response that does not get them from its request."""
        tags = self.tags

        def stamp(event: Event) -> Event:
            if isinstance(event, Usage) and not (event.inherited or event.request_uuid):
                return event.model_copy(update={"tags": tags | (event.tags or {})})
            return event

        return list(map(stamp, events)) if tags else list(events)

    def label(self, meta: SessionMeta | None) -> list[Event]:
        """Return the event that gives the session the run's program and tags, unless it has them."""
        tags, labelled_with = self.tags, self.labelled_with
        self.labelled_with = tags
        if tags == labelled_with:
            return []
        news = {name: value for name, value in tags.items() if not meta or meta.tags.get(name) != value}
        program = None if meta and named_program(meta) else self.program
        if not (news or program):
            return []
        return [SessionUpdated(program=program, tags={**news} or None, from_now_on=bool(news) or None)]

    def give_up(self, request: RunningRequest) -> None:
        """Let a request whose ending could not be stored count as lost, though its process lives on."""
        request.is_open = False
        self.requests.pop(request.uuid, None)
        self.ended_marks += request.internals.take_mark()
        self.release_marks()

    def release_marks(self) -> None:
        """Stop showing ended requests as running. While their answers are in a backlog, they would count as lost."""
        marks, self.ended_marks = self.ended_marks, []
        for mark in marks:
            self.channel.delivery.after_backlog_of(self.channel.session_id, mark.close)
