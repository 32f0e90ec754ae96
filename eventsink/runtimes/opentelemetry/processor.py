"""This module holds the span processor, which passes each GenAI span to the run that it belongs to."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError
from eventsink.events import SideEffect
from eventsink.recording.channel import Channel, Target, as_sink
from eventsink.runtimes._conversation import PlannedConversation
from eventsink.runtimes.opentelemetry import messages, spans
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.session.writer import SessionWriter
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore

_AGENT, _TOOL, _EMBEDDINGS = "invoke_agent", "execute_tool", "embeddings"
_REQUESTS = ("chat", "generate_content", "text_completion")
_MAX_CONVERSATIONS = 32


@dataclass(eq=False)
class _SpanScope:
    """A span scope names a run, and the tool call or kind of request that a span is directly inside, if any."""

    run: SpanRun
    call_id: str | None = None
    request: str | None = None


@dataclass(eq=False)
class _ScopePair:
    """A scope pair holds the scope around a span and the scope inside it."""

    outer: _SpanScope | None
    inner: _SpanScope | None


class EventSinkSpanProcessor(SpanProcessor):
    """This processor records GenAI spans as they start and end. Add it to a `TracerProvider`.

    It logs its failures, and never raises into the application.

    Args:
        store: Where to record: an `EventStore`, a root folder (None for the default), a resumed `SessionWriter` or a
            `SessionPersistenceSink`. With a store or a root, a failed write is tried again later.
        session_id: The session to record in, or a function that gives it for the outermost GenAI span. The default is
            that span's conversation id, or else its trace id.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
    """

    def __init__(
        self,
        store: Target = None,
        *,
        session_id: str | Callable[[ReadableSpan], str | None] | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
    ) -> None:
        self._owns_sink = not isinstance(store, SessionPersistenceSink)
        if isinstance(store, SessionPersistenceSink | SessionWriter):
            self._sink = as_sink(store)
        else:  # the sink is lenient and retries failed writes, because nobody could catch their errors
            self._sink = SessionPersistenceSink(store if isinstance(store, EventStore) else EventStore(store))
        self._session_id = store.session_id if session_id is None and isinstance(store, SessionWriter) else session_id
        self._side_effects = side_effects or {}
        self._lock = threading.RLock()
        # What is known of a span lasts as long as the span itself, even if it never ends.
        self._by_span: WeakKeyDictionary[Span, _ScopePair] = WeakKeyDictionary()
        self._scopes: WeakValueDictionary[tuple[int, int], _ScopePair] = WeakValueDictionary()
        self._conversations: WeakValueDictionary[tuple[str, str | None], PlannedConversation] = WeakValueDictionary()
        self._recent: deque[PlannedConversation] = deque(maxlen=_MAX_CONVERSATIONS)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Note which run `span` belongs to, and store a tool's call before it runs. `parent_context` is not used."""
        with _logging_errors("a span's start was not recorded"):
            outer = parent.inner if span.parent and (parent := self._scopes.get(_key(span.parent))) else None
            operation = spans.attribute(span, "operation.name")
            if (inner := self._scope_inside(span, operation, outer)) is None:
                return
            with self._lock:
                self._by_span[span] = self._scopes[_key(span.context)] = _ScopePair(outer, inner)
            run = inner.run
            if operation == _TOOL and spans.name_in(span, "tool.name"):
                run.conversation.write(lambda: run.tool_start(span, _call_id(span)))
            elif operation == _AGENT and outer is None:
                run.conversation.write(run.start)

    def on_end(self, span: ReadableSpan) -> None:
        """Record the request, tool result or end of a run that `span` describes. Other spans are ignored."""
        with _logging_errors("a span was not recorded"):
            operation = spans.attribute(span, "operation.name")
            if operation not in (_AGENT, _TOOL, _EMBEDDINGS, *_REQUESTS):
                return
            scopes = self._scopes.get(_key(span.context)) or _ScopePair(None, None)
            outer, inner = scopes.outer, scopes.inner
            if inner is outer or (outer is None and operation in _REQUESTS):  # attributes may have come late
                inner = self._scope_inside(span, operation, outer)
            if inner is None:
                return
            run = inner.run
            if operation == _AGENT:
                run.conversation.write(lambda: run.end(span))
            elif operation == _TOOL:
                run.conversation.write(lambda: run.tool_end(span, _call_id(span)))
            elif not (outer and outer.request == inner.request):  # else two emitters reported one request
                self._record_request(run, span, operation)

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

    def _record_request(self, run: SpanRun, span: ReadableSpan, operation: str) -> None:
        if operation != _EMBEDDINGS:
            with _logging_errors("a request's messages were not recorded"):
                return run.conversation.write(lambda: run.request(span))
        return run.conversation.channel.emit_now(*run.usage(span))

    def _scope_inside(self, span: ReadableSpan, operation: Any, outer: _SpanScope | None) -> _SpanScope | None:
        if operation == _AGENT:
            return _SpanScope(self._new_run(span, outer))
        if operation == _TOOL:
            return _SpanScope(outer.run if outer else self._new_run(span, None), call_id=_call_id(span))
        if operation == _EMBEDDINGS:
            return _SpanScope(outer.run if outer else self._new_run(span, None), request=_EMBEDDINGS)
        if operation in _REQUESTS:  # a request that a tool makes is not part of its caller's context
            return _SpanScope(outer.run if outer and not outer.call_id else self._new_run(span, outer), request="chat")
        return outer

    def _new_run(self, span: ReadableSpan, outer: _SpanScope | None) -> SpanRun:
        trace_id, span_id = _key(span.context)
        if outer:
            session_id = outer.run.conversation.channel.session_id
            lane = f"{outer.call_id[:256]}:{span_id:016x}" if outer.call_id else f"{span_id:016x}"
        else:
            chosen = self._session_id(span) if callable(self._session_id) else self._session_id
            session_id, lane = chosen or spans.name_in(span, "conversation.id") or f"{trace_id:032x}", None
        with self._lock:
            if (conversation := self._conversations.get((session_id, lane))) is None:
                channel, codec = Channel(session_id, self._sink), (messages.identity_of, messages.answered_call)
                conversation = PlannedConversation(channel, lane, *codec, self._side_effects)
                self._conversations[session_id, lane] = conversation
            if lane is None and conversation not in self._recent:
                self._recent.append(conversation)
        return SpanRun(conversation, spans.name_in(span, "agent.name"))


def _key(context: Any) -> tuple[int, int]:
    return context.trace_id, context.span_id


def _call_id(span: ReadableSpan) -> str:
    return spans.name_in(span, "tool.call.id") or f"{_key(span.context)[1]:016x}"


@contextmanager
def _logging_errors(message: str) -> Iterator[None]:
    """Log `message` as a warning if the block raises, and carry on."""
    try:
        yield
    except Exception as error:  # only eventsink's own messages are known to hold no content
        warn(message, error=str(error) if isinstance(error, EventSinkError) else type(error).__name__)
