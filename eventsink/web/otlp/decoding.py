"""This module reads an OTLP request, in protobuf or JSON, into the spans that the spool keeps."""

from __future__ import annotations

import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json
from eventsink.session.spool import TracePart
from eventsink.web.otlp.spans import described


def read_request(body: bytes, *, is_json: bool) -> tuple[list[TracePart], int]:
    """Return a request's spans by trace, and the number that were left out because their ids are not valid."""
    try:
        request = _from_json(body) if is_json else ExportTraceServiceRequest.FromString(body)
    except (DecodeError, ParseError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"The body is not an OTLP request for traces: {str(error)[:200]}") from None
    traces, rejected = defaultdict[str, list[Json]](list), 0
    for by_resource in request.resource_spans:
        resource = _attributes(by_resource.resource.attributes)
        for by_scope in by_resource.scope_spans:
            shared = {"resource": resource, "scope": [by_scope.scope.name, by_scope.scope.version]}
            for span in by_scope.spans:
                if _has_valid_ids(span):
                    traces[trace_id := span.trace_id.hex()].append(described(trace_id, _fields(span) | shared))
                else:
                    rejected += 1
    return [TracePart.of(trace_id, spans) for trace_id, spans in traces.items()], rejected


def _from_json(body: bytes) -> ExportTraceServiceRequest:
    """Parse OTLP's JSON, whose ids are in hex where protobuf's own JSON has base64."""
    # JavaScript's length limit can cut a surrogate pair in two, and protobuf would refuse the whole request for it.
    request = json.loads(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
    for by_resource in request.get("resourceSpans") or ():
        for by_scope in by_resource.get("scopeSpans") or ():
            for span in by_scope.get("spans") or ():
                span.pop("links", None)
                span |= {key: _as_base64(span[key]) for key in ("traceId", "spanId", "parentSpanId") if span.get(key)}
    parsed: ExportTraceServiceRequest = ParseDict(request, ExportTraceServiceRequest(), ignore_unknown_fields=True)
    return parsed


def _as_base64(digits: Any) -> str:
    try:
        return b64encode(bytes.fromhex(digits)).decode()
    except (ValueError, TypeError):
        return "AA=="  # no valid id has one byte, so this span alone is rejected


def _has_valid_ids(span: Span) -> bool:
    sizes = len(span.trace_id), len(span.span_id), len(span.parent_span_id) or 8
    return sizes == (16, 8, 8) and any(span.trace_id) and any(span.span_id)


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
