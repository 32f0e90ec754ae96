"""This module holds what the processor knows of a span that has started, and of the spans around it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.recording.tags import current_tags
from eventsink.runtimes.opentelemetry import emitters
from eventsink.runtimes.opentelemetry.emitters.span_events import NamedFields
from eventsink.runtimes.opentelemetry.request import SpanRequest
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.runtimes.opentelemetry.spans import SpanOutcome


class EndedSpan(NamedTuple):
    """An ended span is a span in the normal form, with how it ended."""

    span: ReadableSpan
    outcome: SpanOutcome


@dataclass(eq=False)
class OpenSpan:
    """An open span is a node in the tree of a trace. It is placed once it is known to belong to a run.

    Attributes:
        live: Returns the span as it now stands, since attributes may be set at any time, or None once it is gone.
        run: The run that it is placed in.
        kind: Its operation once it is placed, with `chat` for every kind of chat.
        outer: The nearest placed span around it.
        call_id: The id of its tool call, once that is on record.
        request: Its request, once that is on record.
        named: The conversation id that it had when last seen.
        session_inside: The session of what has been recorded inside it.
        has_requests: Whether a request has ended anywhere inside it.
        covers_a_request: Whether a request inside it was dealt with before it turned out to be one itself.
        repeats: The spans inside a request that report it again. They are recorded at its end.
        tools: The tool spans that ended inside a request, and so before the reply that called them.
        handling: The id of the exception that was being handled already, and so says nothing of this span.
    """

    live: Callable[[], ReadableSpan | None]
    parent: OpenSpan | None = None
    run: SpanRun | None = None
    kind: str | None = None
    outer: OpenSpan | None = None
    call_id: str | None = None
    request: SpanRequest | None = None
    named: str | None = None
    session_inside: str | None = None
    covers_a_request: bool = False
    has_requests: bool = False
    has_ended: bool = False
    repeats: list[EndedSpan] = field(default_factory=list)
    tools: list[EndedSpan] = field(default_factory=list)
    logs: list[NamedFields] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=current_tags)
    handling: int = field(default_factory=lambda: id(sys.exception()))
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def repeats_a_request(self) -> bool:
        """This is true of a request's span if two emitters report the request, and this span is the inner one."""
        return bool(self.outer and self.outer.kind == self.kind)

    def ancestors(self) -> Iterator[OpenSpan]:
        """Yield the spans around this one, nearest first."""
        each = self.parent
        while each:
            yield each
            each = each.parent

    def conversation_around(self) -> str | None:
        """Return the conversation id of the nearest span around this one that has any."""
        for each in self.ancestors():
            if named := (emitters.conversation_id(span) if (span := each.live()) else each.named):
                return named
        return None

    def cover(self) -> None:
        """Tell the spans around this request that are not placed yet that it needs no billing by them."""
        for each in self.ancestors():
            if each.run:
                break
            each.covers_a_request = True
