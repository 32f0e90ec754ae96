"""This module holds the log record processor, for emitters that put a request's messages in log records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk._logs import LogRecordProcessor

from eventsink.runtimes.opentelemetry.processor import EventSinkSpanProcessor


class EventSinkLogProcessor(LogRecordProcessor):
    """This processor adds GenAI log records to the spans that they were emitted in. Add it to a `LoggerProvider`.

    Args:
        spans: The processor that records those spans.
    """

    def __init__(self, spans: EventSinkSpanProcessor) -> None:
        self._spans = spans

    def on_emit(self, log_record: Any) -> None:
        """Keep `log_record` until its span ends, if it is a GenAI event. Other records are ignored."""
        record = log_record.log_record
        fields = {**(record.attributes or {}), **(record.body if isinstance(record.body, Mapping) else {})}
        name = str(record.event_name or fields.get("event.name"))
        if name.startswith("gen_ai.") and (opened := self._spans._open.get((record.trace_id, record.span_id))):  # noqa: SLF001 - the two are one recorder
            opened.logs.append((name, fields))

    def force_flush(self, timeout_millis: float = 30000) -> bool:
        """Return True, since records are stored with their spans. `timeout_millis` is not used."""
        return True

    def shutdown(self, timeout_millis: float = 30000) -> None:
        """Do nothing, since records are stored with their spans. `timeout_millis` is not used."""
