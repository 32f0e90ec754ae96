"""This module posts spans to an endpoint as OTLP over HTTP, and tells its answers apart."""

from __future__ import annotations

import gzip
import os
import re
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit

from blake3 import blake3
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events.base import now
from eventsink.events.values import EPOCH, Json
from eventsink.transfer.otlp.attributes import PROMPTED_AT
from eventsink.transfer.otlp.traces import DrawnSpan

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_RETRYABLE, _ABOUT_THE_SPANS = (429, 502, 503, 504), (400, 413, 422)
_TIMEOUT, _LONGEST_WAIT, _LONGEST_ANSWER = 30, 300, 65_536
_PROTOBUF = "application/x-protobuf"
_PAIR = re.compile(r"\s*([\w!#$%&'*+.^`|~/-]+)\s*=(.*)", re.ASCII)
_VALUE_FIELDS: dict[type, str] = {int: "int_value", float: "double_value", str: "string_value"}


class EndpointUnavailableError(EventSinkError):
    """An endpoint did not answer, or asked for the spans to be sent later, at every attempt."""


class SpansRefusedError(EventSinkError):
    """An endpoint refused one request for what it held, and may take others."""

    def __init__(self, message: str, is_too_large: bool) -> None:
        super().__init__(message)
        self.is_too_large = is_too_large


class _EveryAnswer(urllib.request.HTTPErrorProcessor):
    """This returns each answer as it is. Following a redirect would hand the credentials to another host."""

    def http_response(self, request: Any, response: Any) -> Any:
        return response

    https_response = http_response


class ExportEndpoint:
    """An endpoint takes spans at `url`. Its `name` and `id` leave out the query, which may hold a credential."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not re.fullmatch("[!-~]+", url):
            raise InvalidArgumentError("--endpoint takes an http or https URL, such as http://localhost:4318.")
        if "@" in parts.netloc:
            raise InvalidArgumentError("Put the credentials in $OTEL_EXPORTER_OTLP_HEADERS, and not in the URL.")
        parts = parts._replace(path=parts.path if parts.path.strip("/") else "/v1/traces", fragment="")
        self._url, self.name = parts.geturl(), parts._replace(query="").geturl()
        self.id = blake3(self.name.encode()).hexdigest(8)
        self._headers = _pairs("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or _pairs("OTEL_EXPORTER_OTLP_HEADERS")
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise InvalidArgumentError("A value in the OTLP headers has a character that HTTP does not allow.")
        given = " ".join([*self._headers.values(), *re.findall("=([^&]+)", parts.query)])
        self._secrets = sorted({*given.split(), *unquote(given).split()}, key=len, reverse=True)
        self._resource = _pairs("OTEL_RESOURCE_ATTRIBUTES")
        self._resource["service.name"] = (
            os.environ.get("OTEL_SERVICE_NAME") or self._resource.get("service.name") or "eventsink"
        )
        self._opener = urllib.request.build_opener(_EveryAnswer)

    def send(self, spans: Sequence[Span], check: Callable[[], None]) -> tuple[int, str]:
        """Send spans, and return how many were rejected and why. `check` is called before each attempt."""
        request = service.ExportTraceServiceRequest()
        group = request.resource_spans.add()
        group.resource.attributes.extend(_key_values(self._resource))
        scope = group.scope_spans.add(spans=spans)
        scope.scope.name = "eventsink"
        body = gzip.compress(request.SerializeToString(), compresslevel=3)
        for delay in (*RETRY_DELAYS, None):
            check()
            try:
                status, headers, answer = self._post(body)
            except (OSError, HTTPException) as error:
                problem, asked = self._without_secrets(str(getattr(error, "reason", error))), 0.0
            else:
                if status not in _RETRYABLE:
                    return self._rejections(status, headers.get_content_type(), answer)
                problem, asked = f"it answered {status}", _seconds_in(headers.get("Retry-After", ""))
            if delay is not None:
                time.sleep(min(max(delay, asked), _LONGEST_WAIT))
        raise EndpointUnavailableError(f"Cannot send to {self.name}: {problem}. The next export carries on from here.")

    def _post(self, body: bytes) -> tuple[int, Any, bytes]:
        headers = self._headers | {"Content-Type": _PROTOBUF, "Content-Encoding": "gzip"}
        with self._opener.open(urllib.request.Request(self._url, body, headers), timeout=_TIMEOUT) as answer:
            return answer.status, answer.headers, answer.read(_LONGEST_ANSWER)

    def _rejections(self, status: int, content_type: str, answer: bytes) -> tuple[int, str]:
        if status in _ABOUT_THE_SPANS:
            raise SpansRefusedError(f"it answered {status}", is_too_large=status == 413)
        if not 200 <= status < 300 or (answer and content_type == "text/html"):
            advice = "Check $OTEL_EXPORTER_OTLP_HEADERS." if status in (401, 403) else "Is it an OTLP/HTTP endpoint?"
            raise EventSinkError(f"{self.name} answered {status}{' with a web page' * (status < 300)}. {advice}")
        with suppress(DecodeError):  # some backends acknowledge with JSON of their own
            partial = service.ExportTraceServiceResponse.FromString(answer).partial_success
            return partial.rejected_spans, self._without_secrets(partial.error_message)[:500]
        return 0, ""

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def encode_span(span: DrawnSpan, shared: Json) -> Span:
    return Span(
        trace_id=bytes.fromhex(span.trace_id),
        span_id=bytes.fromhex(span.id),
        parent_span_id=bytes.fromhex(span.parent_id),
        name=span.name,
        kind=Span.SPAN_KIND_CLIENT if span.is_request else Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=_nanoseconds(span.start),
        end_time_unix_nano=_nanoseconds(max(span.start, span.end)),
        attributes=_key_values(shared | {PROMPTED_AT: span.prompted_at} | span.describe()),
        status=None if span.error is None else Status(code=Status.STATUS_CODE_ERROR, message=span.error),
    )


def _key_values(attributes: Json) -> list[KeyValue]:
    given = ((name, value) for name, value in attributes.items() if value is not None)
    return [KeyValue(key=name, value=AnyValue(**{_VALUE_FIELDS[type(value)]: value})) for name, value in given]


def _nanoseconds(moment: datetime) -> int:
    return min(max((moment - EPOCH) // timedelta(microseconds=1) * 1000, 0), 2**63 - 1)


def _pairs(variable: str) -> dict[str, str]:
    """Read a variable's `name=value` list. The SDK's own reader logs an entry that it cannot read, secret and all."""
    found = [_PAIR.fullmatch(entry.strip()) for entry in os.environ.get(variable, "").split(",") if entry.strip()]
    if not all(found):
        raise InvalidArgumentError(f"${variable} must be a list such as name=value,other=value.")
    return {pair[1]: unquote(pair[2]).strip() for pair in found if pair}


def _seconds_in(retry_after: str) -> float:
    with suppress(ValueError, TypeError):
        return (
            int(retry_after) if retry_after.isdigit() else (parsedate_to_datetime(retry_after) - now()).total_seconds()
        )
    return 0
