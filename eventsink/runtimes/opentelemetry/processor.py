"""This module holds the span processor, which passes each GenAI span to the run that it belongs to."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from eventsink.diagnostics import warn
from eventsink.events import SideEffect
from eventsink.recording.channel import Target, as_sink
from eventsink.recording.items import Codec
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.tags import checked_tags, tagged_only
from eventsink.runtimes.opentelemetry import duplicates, emitters, messages, spans, usage, writes
from eventsink.runtimes.opentelemetry.emitters import ai_sdk, litellm
from eventsink.runtimes.opentelemetry.request import SpanRequest
from eventsink.runtimes.opentelemetry.run import SpanLane, SpanRun
from eventsink.runtimes.opentelemetry.spans import AGENT, ATTEMPT, CHATS, EMBEDDINGS, REQUESTS, TOOL
from eventsink.runtimes.opentelemetry.tree import EndedSpan, OpenSpan
from eventsink.session.writer import SessionWriter
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore
from eventsink.threads import is_on_event_loop

_CODEC = Codec(messages.to_event, messages.identity_of, messages.answered_call)
_MAX_CONVERSATIONS = 32
_NO_START, _NO_END = "a span's start was not recorded", "a span was not recorded"


class EventSinkSpanProcessor(SpanProcessor):
    """This processor records GenAI spans as they start and end. Add it to a `TracerProvider`.

    It logs its failures, and never raises into the application.

    Args:
        store: Where to record: an `EventStore`, a root folder (None for the default), a resumed `SessionWriter` or a
            `SessionPersistenceSink`. With a store or a root, a failed write is tried again later.
        session_id: The session to record in, or a function that gives it for the outermost GenAI span. The default is
            the conversation id of that span or of one around it, or else its trace id.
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
        self._by_span: WeakKeyDictionary[Span, OpenSpan] = WeakKeyDictionary()
        self._open: WeakValueDictionary[tuple[int, int], OpenSpan] = WeakValueDictionary()
        self._lanes: WeakValueDictionary[str, SpanLane] = WeakValueDictionary()
        self._recent: deque[SpanLane] = deque(maxlen=_MAX_CONVERSATIONS)
        self._responses = duplicates.RecentResponses()
        self._summaries: dict[int, tuple[OpenSpan, EndedSpan]] = {}  # by thread, LiteLLM's that await their raw spans
        self._unread: set[str | None] = set()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Note which run `span` belongs to, and store a request or a call ahead of it. `parent_context` is not used."""
        with _logging_errors(_NO_START):
            opened = OpenSpan(ref(span), self._open.get(_key(span.parent)) if span.parent else None)
            with self._lock:
                self._by_span[span] = self._open[_key(span.context)] = opened
            self._begin(opened)

    def on_end(self, span: ReadableSpan) -> None:
        """Record the request, tool result or end of a run that `span` describes. Other spans are ignored."""
        summary = self._summaries.pop(threading.get_ident(), None)
        with _logging_errors(_NO_END):
            opened = self._open.get(_key(span.context)) or OpenSpan(ref(span))
            opened.named, logs, opened.logs = emitters.conversation_id(span), opened.logs, []
            with opened.lock:
                opened.has_ended = True
            if normal := emitters.normal_form(span, logs):
                unwinding = None if id(sys.exception()) == opened.handling else sys.exception()
                ended = EndedSpan(normal, spans.outcome(normal, unwinding))
                if litellm.precedes_a_raw_span(span) and not opened.covers_a_request:
                    self._summaries[threading.get_ident()] = opened, ended
                else:
                    self._end(opened, ended)
            elif not opened.has_requests and emitters.describes_a_model(span):
                self._warn_of_unread(opened, span)
        if summary:
            with _logging_errors(_NO_END):
                self._end(*summary)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Store and sync everything so far, and return whether that succeeded. `timeout_millis` is not used."""
        with _logging_errors("not all spans are stored"):
            self._end_summaries()
            self._sink.flush()
            return True
        return False

    def shutdown(self) -> None:
        """Store and sync everything so far, and close the sink unless the caller supplied it."""
        with _logging_errors("not all spans are stored"):
            self._end_summaries()
            self._sink.close() if self._owns_sink else self._sink.flush()

    def _store(self, run: SpanRun, failure: str, write: writes.RunWrite) -> None:
        """Call `write` with the run, and log `failure` if it raises.

        A processor cannot await, so on an event loop the wait for a server is left to another thread.
        """

        def logged() -> None:
            with _logging_errors(failure):
                write(run)

        may_block = self._sink.store.internals.backend.folder is not None or not is_on_event_loop()
        self._sink.internals.deferred.add(run.recorder.session_id, logged, may_block=may_block)

    def _begin(self, opened: OpenSpan, named_inside: str | None = None) -> None:
        """Place a span if it now says what it is, and store what must be on record ahead of it.

        This is tried at its start, and again for each GenAI span inside it, whose conversation id is `named_inside`.
        """
        with opened.lock:
            live = None if opened.run or opened.has_ended else opened.live()
            if not (live and (span := emitters.normal_form(live))) or litellm.is_summary(span):
                return  # a summary is billed only if no raw span turns up
            operation, outer = spans.operation(span), self._outer(opened, span, named_inside)
            session_id = None if outer else self._chosen_session(opened, span) or named_inside
            if operation == AGENT and not (outer or session_id or named_inside is not None):
                return  # its conversation id may come later
            with tagged_only(opened.tags):
                run = self._place(opened, span, outer, session_id)
                if operation in (*CHATS, EMBEDDINGS) and (outer or session_id):
                    if not (opened.repeats_a_request or opened.covers_a_request or self._responses.is_repeated(span)):
                        opened.cover()
                        opened.request = SpanRequest(run.lane.history)
                        self._store(run, _NO_START, writes.StartRequest(opened.request, span))
                elif operation == TOOL and spans.name_in(span, "tool.name") and not _precedes_its_call(opened, span):
                    opened.call_id = _call_id(span)
                    self._store(run, _NO_START, writes.StartTool(span, opened.call_id))
                elif operation == AGENT and outer is None:
                    self._store(run, _NO_START, writes.StartRun())

    def _outer(self, opened: OpenSpan, span: ReadableSpan, named_inside: str | None = None) -> OpenSpan | None:
        """Return the nearest span around this one that is placed, or can be by now."""
        named = spans.name_in(span, "conversation.id") or named_inside or ""
        for each in opened.ancestors():
            self._begin(each, named)
            if each.run:
                return each
        return None

    def _place(self, opened: OpenSpan, span: ReadableSpan, outer: OpenSpan | None, session_id: str | None) -> SpanRun:
        """Give a span its run: that of `outer`, a subagent's, or else a new one in the session."""
        kind = "chat" if spans.operation(span) in CHATS else spans.operation(span)
        agent, (trace_id, span_id) = spans.name_in(span, "agent.name"), _key(span.context)
        if not (outer and outer.run):
            run = self._new_run(opened.session_inside or session_id or f"{trace_id:032x}", agent)
        elif kind == AGENT or (kind, outer.kind) == ("chat", TOOL):  # a tool's request is not in its caller's context
            caller = f"{outer.call_id[:256]}:" if outer.call_id else ""
            recorder = outer.run.recorder.subagent(f"{caller}{span_id:016x}", agent)
            run = SpanRun(SpanLane(recorder), recorder)
        else:
            run = outer.run
        opened.kind, opened.outer, opened.run = kind, outer, run
        return run

    def _end(self, opened: OpenSpan, ended: EndedSpan) -> None:
        span, operation = ended.span, spans.operation(ended.span)
        if operation in REQUESTS and opened.covers_a_request:
            return
        with tagged_only(opened.tags):
            run = self._run_at_end(opened, span)
            for each in opened.ancestors():
                each.session_inside = run.recorder.session_id
                each.has_requests |= operation in REQUESTS
            if operation == AGENT:
                if not opened.has_requests and any(usage.counts(span)):
                    self._warn_of_unread(opened, span)
                self._store(run, _NO_END, writes.EndRun(span, ended.outcome))
            elif operation != TOOL:
                self._end_of_request(opened, run, ended)
            elif opened.outer and _precedes_its_call(opened, span):
                opened.outer.tools.append(ended)
            else:
                self._store(run, _NO_END, writes.EndTool(span, opened.call_id or _call_id(span), ended.outcome))

    def _run_at_end(self, opened: OpenSpan, span: ReadableSpan) -> SpanRun:
        """Return the run of a span that has ended. Attributes that came late may have changed what it belongs to."""
        if opened.run and (opened.outer or opened.kind in (AGENT, TOOL)):
            return opened.run
        outer = None if opened.request else self._outer(opened, span)
        session_id = None if outer else self._chosen_session(opened, span)
        if opened.run and opened.request:
            if opened.tools or session_id in (None, opened.run.recorder.session_id):
                return opened.run
            self._withdraw(opened, "its span moved to another session")
        if opened.repeats:
            opened.session_inside = None  # nothing of theirs is stored yet
        return self._place(opened, span, outer, session_id)

    def _end_of_request(self, opened: OpenSpan, run: SpanRun, ended: EndedSpan) -> None:
        """Record a request once, whatever other spans report it too."""
        opened.cover()
        repeats, tools, opened.repeats, opened.tools = opened.repeats, opened.tools, [], []
        span, earlier = duplicates.merged(ended.span, [each.span for each in repeats])
        if opened.outer and opened.repeats_a_request:
            opened.outer.repeats += [*repeats[:earlier], EndedSpan(span, ended.outcome)]
            return
        if opened.outer and opened.kind == ATTEMPT:
            opened.outer.repeats.clear()  # the client's span for this attempt
        for each in repeats[:earlier]:
            request = SpanRequest(run.lane.history)
            self._store(run, _NO_END, writes.EndRequest(request, each.span, each.outcome, with_content=False))
        if self._responses.is_repeated(span):
            self._withdraw(opened, "another span reports this request")
        else:
            request = opened.request or SpanRequest(run.lane.history)
            self._store(run, _NO_END, writes.EndRequest(request, span, ended.outcome))
        for tool in tools:
            self._store(run, _NO_END, writes.EndTool(tool.span, _call_id(tool.span), tool.outcome))

    def _withdraw(self, opened: OpenSpan, reason: str) -> None:
        if opened.run and opened.request:
            self._store(opened.run, "a request was not withdrawn", writes.WithdrawRequest(opened.request, reason))
        opened.request = None

    def _end_summaries(self) -> None:
        for thread in list(self._summaries):
            if summary := self._summaries.pop(thread, None):
                self._end(*summary)

    def _warn_of_unread(self, opened: OpenSpan, span: ReadableSpan) -> None:
        """Warn once for each emitter of model spans that cannot be read, unless the span around them is a request."""
        around = opened.parent.live() if opened.parent else None
        is_billed = any(each.kind in REQUESTS for each in opened.ancestors()) or (
            span.name == litellm.RAW_SPAN and (around is None or litellm.is_own_span(around))
        )
        if not is_billed and (emitter := spans.scope_name(span)) not in self._unread:
            self._unread.add(emitter)
            warn("spans that describe a model request could not be read, so their cost is missing", emitter=emitter)

    def _new_run(self, session_id: str, agent: str | None) -> SpanRun:
        with self._lock:
            if (lane := self._lanes.get(session_id)) is None:
                options: Any = {"codec": _CODEC, "tags": self._tags, "side_effects": self._side_effects}
                lane = SpanLane(RunRecorder(session_id, self._sink, program="opentelemetry", **options))
                self._lanes[session_id] = lane
            if lane not in self._recent:
                self._recent.append(lane)
        return SpanRun(lane, lane.recorder.next_run(agent))

    def _chosen_session(self, opened: OpenSpan, span: ReadableSpan) -> str | None:
        chosen = self._session_id(span) if callable(self._session_id) else self._session_id
        return chosen or spans.name_in(span, "conversation.id") or opened.conversation_around()


def _precedes_its_call(opened: OpenSpan, span: ReadableSpan) -> bool:
    """Return whether this is a tool span of the AI SDK's, inside a request whose reply is not known yet."""
    is_in_request = opened.outer and opened.outer.kind == "chat" and not opened.outer.has_ended
    return bool(is_in_request and ai_sdk.operation(dict(span.attributes or {})))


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
        writes.log_failure(message, error)
