"""This module follows a model request that is under way, and saves its progress in the background."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet, finalize

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Event, ModelRequest, RequestFinished, RequestProgress, Usage
from eventsink.events.codec import to_draft
from eventsink.events.requests import RequestStatus
from eventsink.events.usage_reading import BROKE_OFF, UNREPORTED
from eventsink.events.values import Json
from eventsink.formats.common.response_uuids import is_response_uuid
from eventsink.session import background
from eventsink.storage.backend import Lock
from eventsink.threads import executor

_TICK_SECONDS = 0.2  # the first progress is saved within this time, and a quicker response needs none
_SAVE_SECONDS = 1.0
_NOT_PROGRESS = ("type", "uuid", "ts", "native", "native_encoded", "native_format")


class ServedBill(NamedTuple):
    """This is what a request that a rerun has answered is stored with, whatever its runtime reports of it."""

    usage: list[Usage]
    status: RequestStatus | None


class RunningRequest:
    """A running request is a model request that is on record and has not ended. `Step.start_request` returns it.

    Attributes:
        uuid: The uuid of its `ModelRequest`.
        is_open: Whether it has yet to be finished or failed.
    """

    def __init__(self, event: ModelRequest, mark: Lock | None, save: Callable[[RunningRequest], None]) -> None:
        """Use `Step.start_request`."""
        self.uuid, self.is_open = event.uuid, True
        self.internals = RequestState(event, mark, save)

    def progress(self, text: str = "", usage: Usage | None = None) -> None:
        """Note what a stream has just given. This never blocks: it is saved in the background, about once a second.

        Args:
            text: The text that has come since the last call.
            usage: All the counts that are known so far.
        """
        state = self.internals
        if text:
            state.texts.append(text)
        state.usage = usage or state.usage
        if (text or usage) and not state.has_news:
            state.has_news = True
            _saver.watch(self)


class RequestState:
    """This is what the recorder knows of a running request. It makes the request's events, and does no I/O."""

    def __init__(self, event: ModelRequest, mark: Lock | None, save: Callable[[RunningRequest], None]) -> None:
        self.event, self.save, self._mark = event, save, mark
        self._when_dropped = finalize(self, mark.close) if mark else None  # a request that nothing awaits is lost
        self.texts: list[str] = []
        self.usage: Usage | None = None
        self.served: ServedBill | None = None
        self.has_news, self.save_at = False, 0.0
        self._saved_texts = 0
        self._saved_usage: Usage | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.texts or self.usage)

    def take_mark(self) -> list[Lock]:
        """Return the mark that shows the request as running, if it has one. The caller must close it."""
        return [self._mark] if self._mark and self._when_dropped and self._when_dropped.detach() else []

    def progress_events(self, *, with_text: bool) -> list[Event]:
        self.has_news = False
        count, usage = len(self.texts), self.usage
        text = "".join(self.texts[self._saved_texts : count]) if with_text else ""
        counts = to_draft(usage).fields if usage and usage is not self._saved_usage else {}
        counts = {name: value for name, value in counts.items() if name not in _NOT_PROGRESS}
        self._saved_texts, self._saved_usage = count, usage
        uuid = usage.uuid if usage and counts and is_response_uuid(usage.uuid) else None
        progress = RequestProgress(text=text or None, usage=counts or None, usage_uuid=uuid, **self.link)
        return [progress] if text or counts else []

    def response_events(self, usages: Sequence[Usage] | None, message_uuids: Sequence[str]) -> list[Event]:
        usages = self.served.usage if self.served else [Usage(**UNREPORTED)] if usages is None else usages
        billed = [self._billed(usage, message_uuid=message_uuids[-1] if message_uuids else None) for usage in usages]
        return [*billed, RequestFinished(message_uuids=list(message_uuids) or None, **self.link)]

    def failure_events(self, status: RequestStatus, error: str | None, usages: Sequence[Usage] | None) -> list[Event]:
        if self.served:
            usages, status = self.served.usage, self.served.status or status
        if usages is None:
            partial = (self.usage or Usage()).replace(lower_bound=True, note=BROKE_OFF)
            usages = [] if status == "refused" else [partial]
        ending = RequestFinished(status=status, error=error, text="".join(self.texts) or None, **self.link)
        return [ending, *map(self._billed, usages)]

    @property
    def link(self) -> Json:
        return {"request_uuid": self.event.uuid, "agent_id": self.event.agent_id, "agent": self.event.agent}

    def _billed(self, usage: Usage, **defaults: object) -> Usage:
        """Return the usage with whatever it leaves out taken from the request."""
        request = self.event
        defaults |= self.link | {"model": request.model or UNKNOWN_MODEL, "provider": request.provider}
        changes = {name: value for name, value in defaults.items() if getattr(usage, name) is None}
        return usage.model_copy(update=changes | {"tags": (request.tags or {}) | (usage.tags or {}) or None})


class _ProgressSaver:
    """One thread watches all the requests that have unsaved progress, and has each saved on a worker thread."""

    _is_running: bool

    def __init__(self) -> None:
        self._start_empty()
        background.after_fork(self._start_empty)

    def watch(self, request: RunningRequest) -> None:
        with self._mutex:
            self._requests.add(request)
            self._is_running = self._is_running or background.start_thread(self._run, "eventsink-progress")

    def _start_empty(self) -> None:
        self._mutex, self._is_running = threading.Lock(), False
        self._requests: WeakSet[RunningRequest] = WeakSet()

    def _run(self) -> None:
        time.sleep(_TICK_SECONDS)
        while self._save_due():
            time.sleep(_TICK_SECONDS)

    def _save_due(self) -> bool:
        """Return whether any request is left to watch."""
        now = time.monotonic()
        with self._mutex:
            due = [each for each in self._requests if not each.is_open or each.internals.save_at <= now]
            self._requests -= due
            is_running = self._is_running = bool(self._requests)
        for request in due:
            if request.is_open:
                request.internals.save_at = now + _SAVE_SECONDS
                with suppress(RuntimeError):  # the interpreter is shutting down
                    executor().submit(request.internals.save, request)
        return is_running


_saver = _ProgressSaver()
