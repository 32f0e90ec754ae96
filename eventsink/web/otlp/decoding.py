"""This module reads an OTLP request, in protobuf or JSON, into the spans that the spool keeps."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from blake3 import blake3
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json
from eventsink.session.spool import TracePart
from eventsink.web.otlp.spans import described

_OUTER_FIELDS = re.compile(r"^(Failed to parse \w+ field: )+(?=Failed)")  # they would crowd out the cause
_NESTING = {
    ExportTraceServiceRequest: ("resourceSpans", "scopeSpans", "spans"),
    ExportLogsServiceRequest: ("resourceLogs", "scopeLogs", "logRecords"),
}


def read_spans(body: bytes, *, is_json: bool) -> tuple[list[TracePart], int]:
    """Return a request's spans by trace, and the number that were left out because their ids are not valid."""
    traces, rejected = defaultdict[str, list[Json]](list), 0
    for by_resource in _parsed(ExportTraceServiceRequest, body, is_json).resource_spans:
        resource = _attributes(by_resource.resource.attributes)
        for by_scope in by_resource.scope_spans:
            shared = {"resource": resource, "scope": [by_scope.scope.name, by_scope.scope.version]}
            for span in by_scope.spans:
                if _has_valid_ids(span) and len(span.parent_span_id) in (0, 8):
                    traces[trace_id := span.trace_id.hex()].append(described(trace_id, _fields(span) | shared))
                else:
                    rejected += 1
    return [TracePart.of(trace_id, spans) for trace_id, spans in traces.items()], rejected


def read_logs(body: bytes, *, is_json: bool) -> tuple[list[TracePart], int]:
    """Return a request's GenAI log records by trace, and the number of them that name no span. Others are ignored."""
    traces, rejected, repeats = defaultdict[str, list[Json]](list), 0, Counter[bytes]()
    scopes = (
        scope for each in _parsed(ExportLogsServiceRequest, body, is_json).resource_logs for scope in each.scope_logs
    )
    for at, record in enumerate(record for scope in scopes for record in scope.log_records):
        content = _value(record.body)
        fields = _attributes(record.attributes) | (content if isinstance(content, dict) else {})
        if not (name := str(record.event_name or fields.get("event.name"))).startswith("gen_ai."):
            continue
        if not _has_valid_ids(record):
            rejected += 1
            continue
        repeats[data := record.SerializeToString()] += 1
        time = record.time_unix_nano or record.observed_time_unix_nano
        place = {"id": blake3(b"%d %b" % (repeats[data], data)).hexdigest(8), "parent": record.span_id.hex()}
        own: Json = {"start": time, "position": at, "events": [[name, fields, time]], "session": None, "outline": {}}
        traces[record.trace_id.hex()].append(place | own)
    return [TracePart.of(trace_id, records) for trace_id, records in traces.items()], rejected


def _parsed(kind: Any, body: bytes, is_json: bool) -> Any:
    try:
        return _from_json(kind, body) if is_json else kind.FromString(body)
    except (DecodeError, ParseError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = _OUTER_FIELDS.sub("", str(error))[:200]
        raise InvalidArgumentError(f"The body is not an OTLP request: {cause}") from None


def _from_json(kind: Any, body: bytes) -> Any:
    """Parse OTLP's JSON, whose ids are in hex where protobuf's own JSON has base64."""
    # JavaScript's length limit can cut a surrogate pair in two, and protobuf would refuse the whole request for it.
    request = json.loads(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
    items = [request]
    for name in _NESTING[kind]:
        items = [inner for each in items for inner in each.get(name) or ()]
    for item in items:
        item.pop("links", None)
        item |= {key: _as_base64(item[key]) for key in ("traceId", "spanId", "parentSpanId") if item.get(key)}
    return ParseDict(request, kind(), ignore_unknown_fields=True)


def _as_base64(digits: Any) -> str:
    try:
        return b64encode(bytes.fromhex(digits)).decode()
    except (ValueError, TypeError):
        return "AA=="  # no valid id has one byte, so this span alone is rejected


def _has_valid_ids(item: Span | LogRecord) -> bool:
    return (len(item.trace_id), len(item.span_id)) == (16, 8) and any(item.trace_id) and any(item.span_id)


def _fields(span: Span) -> Json:
    return {
        "id": span.span_id.hex(),
        "parent": span.parent_span_id.hex() if any(span.parent_span_id) else "",
        "name": span.name,
        "kind": span.kind,
        "start": span.start_time_unix_nano,
        "end": span.end_time_unix_nano,
        "status": span.status.code,
        "message": span.status.message,
        "attributes": _attributes(span.attributes),
        "events": [[event.name, _attributes(event.attributes), event.time_unix_nano] for event in span.events],
    }


def _attributes(pairs: Iterable[KeyValue]) -> Json:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    if text := value.string_value:
        return text
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_value(each) for each in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "bytes_value":
            return b64encode(value.bytes_value).decode()
    return kind and getattr(value, kind)
