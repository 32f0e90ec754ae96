"""This module answers `POST /v1/traces` and `/v1/logs` as the OTLP specification says."""

from __future__ import annotations

import asyncio
import gzip
import io
import zlib
from typing import Any

from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.threads import in_thread
from eventsink.web.access import is_secret
from eventsink.web.otlp.decoding import read_logs, read_spans
from eventsink.web.otlp.filing import TraceFiler

TRACES, LOGS = "/v1/traces", "/v1/logs"
MAX_BODY_BYTES = 32 * 1024 * 1024

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_BODIES_AT_ONCE, _BODY_SECONDS = 4, 30
_RETRY = {"retry-after": "2"}
_BAD_IDS = "Each needs a trace id of 16 bytes and a span id of 8, neither all zeros. JSON has them in hex."


class OtlpEndpoint:
    """This middleware takes spans from whoever has `token`. It passes other paths to `app`, which has its own token."""

    def __init__(self, app: ASGIApp, filer: TraceFiler, token: str) -> None:
        self._app, self._filer, self._token = app, filer, token
        self._bodies = asyncio.Semaphore(_BODIES_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            answer = _success(await self._take(request, media_type), scope["path"], media_type)
        except HTTPException as refusal:
            answer = _failure(refusal, media_type)
        return await answer(scope, receive, send)

    async def _take(self, request: Request, media_type: str) -> int:
        """Put a request's spans in the spool, and return how many were rejected."""
        headers = request.headers
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not is_secret(token.strip(), self._token):
            advice = "Send the server's $EVENTSINK_OTLP_TOKEN in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, advice, {"www-authenticate": "Bearer"})
        if (path := request.scope["path"]) not in (TRACES, LOGS):
            raise HTTPException(404, f"Only {TRACES} and {LOGS} are taken.")
        if request.method != "POST":
            raise HTTPException(405, "Send spans with POST.", {"allow": "POST"})
        encoding = headers.get("content-encoding", "identity").lower()
        if media_type not in (_JSON, _PROTOBUF) or encoding not in ("identity", "gzip"):
            raise HTTPException(415, f"Send {_PROTOBUF} or {_JSON}, plain or with gzip.")
        _check_size(int(headers.get("content-length", 0)))
        if self._filer.is_full:
            raise HTTPException(503, "Too many spans are waiting to be filed.", _RETRY)
        async with self._bodies:
            return await in_thread(self._spool, path, await _body_of(request), encoding == "gzip", media_type == _JSON)

    def _spool(self, path: str, body: bytes, is_compressed: bool, is_json: bool) -> int:
        try:
            read = read_logs if path == LOGS else read_spans
            parts, rejected = read(_decompressed(body) if is_compressed else body, is_json=is_json)
        except InvalidArgumentError as error:
            raise HTTPException(400, str(error)) from None
        try:
            self._filer.take(parts)
        except EventSinkError as error:
            warn("spans could not be stored, so their sender must try again", error=str(error))
            raise HTTPException(503, "The store cannot be written now.", _RETRY) from None
        return rejected


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(503, f"The body did not arrive within {_BODY_SECONDS} seconds.", _RETRY) from None
    return bytes(body)


def _decompressed(body: bytes) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise HTTPException(400, "The body is not whole gzip data, though its header says so.") from None
    _check_size(len(plain))
    return plain


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"A body may have {MAX_BODY_BYTES >> 20} MiB, uncompressed. Send smaller batches.")


def _success(rejected: int, path: str, media_type: str) -> Response:
    answer: Any = ExportLogsServiceResponse() if path == LOGS else ExportTraceServiceResponse()
    if rejected:
        setattr(answer.partial_success, "rejected_log_records" if path == LOGS else "rejected_spans", rejected)
        answer.partial_success.error_message = _BAD_IDS
    return Response(MessageToJson(answer) if media_type == _JSON else answer.SerializeToString(), media_type=media_type)


def _failure(refusal: HTTPException, media_type: str) -> Response:
    if media_type == _JSON:
        return JSONResponse({"message": refusal.detail}, refusal.status_code, refusal.headers)
    # This has the bytes of a `google.rpc.Status`, whose message is field 2 as well, and needs no further package.
    status = ExportTracePartialSuccess(error_message=refusal.detail).SerializeToString()
    return Response(status, refusal.status_code, refusal.headers, _PROTOBUF)
