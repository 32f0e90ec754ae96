"""This module holds the span processor, which passes each GenAI span to the run that it belongs to."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionDeletedError
from eventsink.events import SideEffect
from eventsink.recording.channel import Target, as_sink
from eventsink.recording.items import Codec
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.recording.tags import checked_tags, current_tags, tagged_only
from eventsink.runtimes.opentelemetry import messages, spans
from eventsink.runtimes.opentelemetry.request import SpanRequest
from eventsink.runtimes.opentelemetry.run import SpanLane, SpanRun
from eventsink.runtimes.opentelemetry.spans import AGENT, ATTEMPT, CHATS, EMBEDDINGS, TOOL
from eventsink.session.writer import SessionWriter
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore
from eventsink.threads import is_on_event_loop

_REQUESTS = (*CHATS, EMBEDDINGS, ATTEMPT)
_CODEC = Codec(messages.to_event, messages.identity_of, messages.answered_call)
_MAX_CONVERSATIONS = 32
_NO_START, _NO_END = "a span's start was not recorded", "a span was not recorded"


@dataclass(eq=False)
class _SpanScope:
    """A span scope names a run, and the tool call or kind of request that a span is directly inside, if any."""

    run: SpanRun
    call_id: str | None = None
    request: str | None = None


@dataclass(eq=False)
class _OpenSpan:
    """An open span holds the scopes around and inside a span, and what else held when it started.

    Attributes:
        handling: The id of the exception that was being handled already, and so says nothing of this span.
    """

    outer: _SpanScope | None = None
    inner: _SpanScope | None = None
    tags: dict[str, str] = field(default_factory=current_tags)
    handling: int = field(default_factory=lambda: id(sys.exception()))
    request: SpanRequest | None = None

    @property
    def repeats_a_request(self) -> bool:
        """This is true if two emitters report one request, and this span is the inner one."""
        return bool(self.outer and self.inner and self.outer.request == self.inner.request)


class EventSinkSpanProcessor(SpanProcessor):
    """This processor records GenAI spans as they start and end. Add it to a `TracerProvider`.

    It logs its failures, and never raises into the application.

    Args:
        store: Where to record: an `EventStore`, a root folder (None for the default), a resumed `SessionWriter` or a
            `SessionPersistenceSink`. With a store or a root, a failed write is tried again later.
        session_id: The session to record in, or a function that gives it for the outermost GenAI span. The default is
            that span's conversation id, or else its trace id.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        tags: Tags for each response and its session. Those of `tagged` at a span's start override them.
    """

    def __init__(
        self,
        store: Target = None,
        *,
        session_id: str | Callable[[ReadableSpan], str | None] | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._owns_sink = not isinstance(store, SessionPersistenceSink)
        if isinstance(store, SessionPersistenceSink | SessionWriter):
            self._sink = as_sink(store)
        else:  # the sink is lenient and retries failed writes, because nobody could catch their errors
            self._sink = SessionPersistenceSink(store if isinstance(store, EventStore) else EventStore(store))
        self._session_id = store.session_id if session_id is None and isinstance(store, SessionWriter) else session_id
        self._side_effects, self._tags = side_effects, checked_tags(tags)
        self._lock = threading.RLock()
        # What is known of a span lasts as long as the span itself, even if it never ends.
        self._by_span: WeakKeyDictionary[Span, _OpenSpan] = WeakKeyDictionary()
        self._open: WeakValueDictionary[tuple[int, int], _OpenSpan] = WeakValueDictionary()
        self._lanes: WeakValueDictionary[str, SpanLane] = WeakValueDictionary()
        self._recent: deque[SpanLane] = deque(maxlen=_MAX_CONVERSATIONS)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Note which run `span` belongs to, and store a request or a call ahead of it. `parent_context` is not used."""
        with _logging_errors(_NO_START):
            outer = parent.inner if span.parent and (parent := self._open.get(_key(span.parent))) else None
            opened, operation = _OpenSpan(outer), spans.operation(span)
            with self._lock:
                self._by_span[span] = self._open[_key(span.context)] = opened
            if (inner := self._scope_inside(span, operation, outer)) is None:
                return
            opened.inner, run = inner, inner.run
            if operation in (*CHATS, EMBEDDINGS) and not opened.repeats_a_request:
                if outer is None and not self._chosen_session(span):
                    return  # its conversation id may come later
                opened.request = SpanRequest(run.lane.history)
                self._store(run, _NO_START, _start_request, opened.request, _as_it_stands(span))
            elif operation == TOOL and spans.name_in(span, "tool.name"):
                self._store(run, _NO_START, _in_step, run.tool_start, _as_it_stands(span), _call_id(span))
            elif operation == AGENT and outer is None:
                self._store(run, _NO_START, _in_step, Step.resume)

    def on_end(self, span: ReadableSpan) -> None:
        """Record the request, tool result or end of a run that `span` describes. Other spans are ignored."""
        with _logging_errors(_NO_END):
            operation = spans.operation(span)
            if operation not in (AGENT, TOOL, *_REQUESTS):
                return
            opened = self._open.get(_key(span.context)) or _OpenSpan()
            outcome = spans.outcome(span, None if id(sys.exception()) == opened.handling else sys.exception())
            with tagged_only(opened.tags):
                run = self._run_at_end(span, operation, opened)
                if operation == AGENT:
                    self._store(run, _NO_END, _in_step, run.end, span, outcome)
                elif operation == TOOL:
                    self._store(run, _NO_END, _in_step, run.tool_end, span, _call_id(span), outcome)
                elif not opened.repeats_a_request:
                    self._store(
                        run, _NO_END, _end_request, opened.request or SpanRequest(run.lane.history), span, outcome
                    )

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Store and sync everything so far, and return whether that succeeded. `timeout_millis` is not used."""
        with _logging_errors("not all spans are stored"):
            self._sink.flush()
            return True
        return False

    def shutdown(self) -> None:
        """Store and sync everything so far, and close the sink unless the caller supplied it."""
        with _logging_errors("not all spans are stored"):
            self._sink.close() if self._owns_sink else self._sink.flush()

    def _store(self, run: SpanRun, failure: str, work: Callable[..., None], *arguments: Any) -> None:
        """Call `work` with the run and `arguments`, and log `failure` if it raises.

        A processor cannot await, so on an event loop the wait for a server is left to another thread.
        """

        def logged() -> None:
            with _logging_errors(failure):
                work(run, *arguments)

        may_block = self._sink.store.internals.backend.folder is not None or not is_on_event_loop()
        self._sink.internals.deferred.add(run.recorder.session_id, logged, may_block=may_block)

    def _run_at_end(self, span: ReadableSpan, operation: str, opened: _OpenSpan) -> SpanRun:
        """Return the run of a span that has ended. Attributes that came late may have changed what it belongs to."""
        outer, inner = opened.outer, opened.inner
        if inner and outer is None and operation in _REQUESTS:
            has_moved = inner.run.recorder.session_id != self._session_of(span)
            if opened.request and has_moved:
                self._store(inner.run, "a request was not withdrawn", _withdraw_request, opened.request)
            if has_moved or not opened.request:
                inner = opened.request = None
        if inner is None or inner is outer:
            inner = opened.inner = self._scope_inside(span, operation, outer)
        assert inner
        return inner.run

    def _scope_inside(self, span: ReadableSpan, operation: Any, outer: _SpanScope | None) -> _SpanScope | None:
        if operation == AGENT:
            return _SpanScope(self._new_run(span, outer))
        if operation == TOOL:
            return _SpanScope(outer.run if outer else self._new_run(span, None), call_id=_call_id(span))
        if operation in (EMBEDDINGS, ATTEMPT):
            return _SpanScope(outer.run if outer else self._new_run(span, None), request=operation)
        if operation in CHATS:  # a request that a tool makes is not part of its caller's context
            return _SpanScope(outer.run if outer and not outer.call_id else self._new_run(span, outer), request="chat")
        return outer

    def _new_run(self, span: ReadableSpan, outer: _SpanScope | None) -> SpanRun:
        agent = spans.name_in(span, "agent.name")
        if outer:
            span_id = f"{_key(span.context)[1]:016x}"
            recorder = outer.run.recorder.subagent(
                f"{outer.call_id[:256]}:{span_id}" if outer.call_id else span_id, agent
            )
            return SpanRun(SpanLane(recorder), recorder)
        session_id = self._session_of(span)
        with self._lock:
            if (lane := self._lanes.get(session_id)) is None:
                options: Any = {"codec": _CODEC, "tags": self._tags, "side_effects": self._side_effects}
                lane = SpanLane(RunRecorder(session_id, self._sink, program="opentelemetry", **options))
                self._lanes[session_id] = lane
            if lane not in self._recent:
                self._recent.append(lane)
        return SpanRun(lane, lane.recorder.next_run(agent))

    def _session_of(self, span: ReadableSpan) -> str:
        return self._chosen_session(span) or f"{_key(span.context)[0]:032x}"

    def _chosen_session(self, span: ReadableSpan) -> str | None:
        chosen = self._session_id(span) if callable(self._session_id) else self._session_id
        return chosen or spans.name_in(span, "conversation.id")


def _in_step(run: SpanRun, work: Callable[..., None], *arguments: Any) -> None:
    with run.recorder.step() as step:
        work(step, *arguments)


def _start_request(run: SpanRun, request: SpanRequest, span: ReadableSpan) -> None:
    with run.recorder.step() as step:
        started = request.start(step, span)
    request.running = started


def _withdraw_request(run: SpanRun, request: SpanRequest) -> None:
    if request.running:
        with run.recorder.step() as step:
            step.fail_request(request.running, "its span moved to another session", status="refused")


def _end_request(run: SpanRun, request: SpanRequest, span: ReadableSpan, outcome: spans.SpanOutcome) -> None:
    """Record the end of a request. If its messages cannot be stored, it is still billed."""
    try:
        with run.recorder.step() as step:
            run.request_end(step, request, span, outcome, with_content=True)
    except SessionDeletedError:
        raise
    except Exception as error:
        _log("a request's messages were not recorded", error)
        with run.recorder.step() as step:
            run.request_end(step, request, span, outcome, with_content=False)


def _as_it_stands(span: Span) -> ReadableSpan:
    """Return a copy of a span that has just started, since it may have changed by the time that it is recorded."""
    attributes, scope = dict(span.attributes or {}), span.instrumentation_scope
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        attributes,
        start_time=span.start_time,
        instrumentation_scope=scope,
    )


def _key(context: Any) -> tuple[int, int]:
    return context.trace_id, context.span_id


def _call_id(span: ReadableSpan) -> str:
    return spans.name_in(span, "tool.call.id") or f"{_key(span.context)[1]:016x}"


@contextmanager
def _logging_errors(message: str) -> Iterator[None]:
    """Log `message` as a warning if the block raises, and carry on."""
    try:
        yield
    except Exception as error:
        _log(message, error)


def _log(message: str, error: Exception) -> None:
    # Only eventsink's own messages are known to hold no content.
    warn(message, error=str(error) if isinstance(error, EventSinkError) else type(error).__name__)
