"""This module sends each session's new spans to an endpoint, and keeps a cursor of what that has acknowledged."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from eventsink.diagnostics import Progress, warn
from eventsink.errors import (
    DamagedLogError,
    EventSinkError,
    SessionNotFoundError,
    StorageError,
    StorageUnavailableError,
)
from eventsink.events.base import now
from eventsink.events.values import Json
from eventsink.projections.meta import SessionMeta
from eventsink.session.age import is_at_work, last_active
from eventsink.session.hiding import SHIPPED
from eventsink.session.many import skip
from eventsink.storage.backend import Backend, StoredSession, not_found
from eventsink.storage.ids import session_key
from eventsink.storage.reader import ignore_lost_tail
from eventsink.storage.version import Version
from eventsink.transcript.reading import VerifiedTranscript, open_transcript
from eventsink.transfer.otlp.endpoint import EndpointUnavailableError, ExportEndpoint, SpansRefusedError, encode_span
from eventsink.transfer.otlp.traces import DrawnSpan, SessionTraces

QUIET_TIME = timedelta(minutes=5)  # a last turn that nothing has ended is over after this
MAX_BATCH_SPANS, _MAX_BATCH_BYTES = 512, 1024 * 1024
_POLL_SECONDS, _RECHECK_SECONDS = 1.0, 30.0


@dataclass(slots=True)
class OtlpReport:
    """An OTLP report says what an export has sent.

    Attributes:
        spans: How many spans the endpoint has taken.
        rejected_spans: How many it has turned down.
        sessions: The sessions of which something was sent.
        running: The sessions whose last turn is still going on, so that some of its spans are to come.
        skipped_sessions: The sessions that could not be read whole.
    """

    spans: int = 0
    rejected_spans: int = 0
    sessions: set[str] = field(default_factory=set)
    running: set[str] = field(default_factory=set)
    skipped_sessions: set[str] = field(default_factory=set)

    def to_json(self) -> Json:
        lists = {name: sorted(getattr(self, name)) for name in ("sessions", "running", "skipped_sessions")}
        return {"spans": self.spans, "rejected_spans": self.rejected_spans, **lists}


@dataclass(slots=True)
class _SentSpans:
    """This is one session's cursor. It lists spans, since they do not become final in the order of the log.

    Attributes:
        version: The session's version when it last had nothing more to send. While it keeps that, it is not read.
        lost: The counts of the requests that were sent as lost while the log did not say so yet, by uuid.
    """

    ids: set[str] = field(default_factory=set)
    version: str = ""
    lost: dict[str, Json] = field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes | None) -> _SentSpans:
        try:
            ids, version, lost = json.loads(data or b'[[], "", {}]')
            return cls(set(ids), version, dict(lost))
        except (ValueError, TypeError):
            warn("what was exported of a session is not known, so it is sent again")
            return cls()

    def to_bytes(self) -> bytes:
        return json.dumps([list(self.ids), self.version, self.lost]).encode()


class OtlpExport:
    """An export sends the sessions with these ids, or else all. The caller holds `lock`."""

    def __init__(
        self, backend: Backend, endpoint: ExportEndpoint, session_ids: Sequence[str] | None, *, with_text: bool
    ) -> None:
        self._backend, self._endpoint, self._with_text = backend, endpoint, with_text
        self._keys = None if session_ids is None else [session_key(each) for each in session_ids]
        self._folder = f"{SHIPPED}/otlp-{endpoint.id}"
        self._token: object = None
        self._versions: dict[str, Version | None] = {}
        self.lock, self.report = backend.job_lock(f"otlp-{endpoint.id}"), OtlpReport()

    def forget(self) -> None:
        """Empty the cursors, so that everything is sent again."""
        for key in self._keys or self._backend.documents.names(self._folder):
            self._save(key, _SentSpans(lost=self._load(key).lost))

    def send_changes(self, progress: Progress | None = None, also: Iterable[str] = ()) -> None:
        """Send what is new in the sessions that have changed since the last call, and in those with the ids `also`."""
        changes = self._backend.changes(self._token, self._keys)
        due = sorted({*changes.against(self._versions), *map(session_key, also)})
        if self._token is None and self._keys is None:
            for key in {*self._backend.documents.names(self._folder)} - changes.versions.keys():
                self._backend.documents.remove(f"{self._folder}/{key}")  # its session has been deleted
        for done, key in enumerate(due, 1):
            if version := self._send_session(key):
                self._versions[key] = version
            else:
                self._versions.pop(key, None)
                self._backend.documents.remove(f"{self._folder}/{key}")
            if progress:
                progress(done, len(due))
        self._token = changes.token

    def follow(self, showing_progress: Callable[[], AbstractContextManager[Progress]]) -> None:
        """Send changes until interrupted, waiting out any time in which the endpoint or the store is away."""
        rechecked, is_away = time.monotonic(), False
        while True:
            began = time.monotonic()
            is_due = began - rechecked > _RECHECK_SECONDS  # a turn that falls quiet changes nothing in its log
            rechecked = began if is_due else rechecked
            try:
                with showing_progress() as progress:
                    self.send_changes(progress, also=list(self.report.running) if is_due else ())
                is_away = False
            except (EndpointUnavailableError, StorageUnavailableError) as error:
                if not is_away:
                    warn("waiting to send again", error=str(error))
                is_away = True
            # A changed session is read whole, so a long one is read less often.
            time.sleep(min(_POLL_SECONDS + 4 * (time.monotonic() - began), _RECHECK_SECONDS))

    def _send_session(self, key: str) -> Version | None:
        """Send a session's new spans, and return its version, or None if it has been deleted."""
        session, sent = self._backend.session_by_key(key), self._load(key)
        if (version := session.version()) is None:
            self.report.running.discard(session.id)
        elif sent.version != str(version):
            self.report.running.discard(session.id)
            try:
                with open_transcript(session) as transcript:
                    self._send_transcript(session, version, transcript, sent)
            except SessionNotFoundError:
                self.report.running.add(session.id)
            except StorageUnavailableError:
                raise
            except (StorageError, DamagedLogError) as error:
                self.report.skipped_sessions.add(skip(session.id, error).session_id)
            if not session.exists():
                self.report.running.discard(session.id)
                return None
        return version

    def _send_transcript(
        self, session: StoredSession, version: Version, transcript: VerifiedTranscript, sent: _SentSpans
    ) -> None:
        meta, rejected_before = transcript.meta, self.report.rejected_spans
        traces = SessionTraces(meta, _request_times(session, meta), self._with_text)
        is_running = bool(transcript.verification) and _is_running(session, meta)

        def spans() -> Iterator[DrawnSpan]:
            for turn in transcript.turns:
                is_last = turn is transcript.turns[-1]
                drawn = traces.of_turn(turn, not (is_last and is_running), is_last)
                sent.lost |= traces.lost
                # A deletion of text moves the responses that were sent into turn 0, which then has nothing to say.
                if turn.prompt or not meta.text_deleted or any(it.parent_id and it.id not in sent.ids for it in drawn):
                    yield from drawn
            if transcript.verification and not is_running:
                yield from (traces.withdrawal(it) for uuid, it in sent.lost.items() if uuid not in traces.billed)

        def check() -> None:
            if (current := session.version()) is None or current.identity != version.identity:
                raise not_found(session)  # it or its text was deleted while it was being sent

        def send(batch: list[Span]) -> None:
            try:
                rejected, reason = self._endpoint.send(batch, check)
            except SpansRefusedError as refusal:
                if refusal.is_too_large and (half := len(batch) // 2):
                    send(batch[:half])
                    return send(batch[half:])
                rejected, reason = len(batch), str(refusal)
            else:  # OTLP forbids sending a request again of which only a part was taken
                sent.ids.update(span.span_id.hex() for span in batch)
                self._save(session.key, sent)
                self.report.sessions.add(session.id)
            self.report.spans += len(batch) - rejected
            self.report.rejected_spans += rejected
            if rejected:
                warn("the endpoint rejected spans", session=session.id, spans=rejected, reason=reason)
            return None

        shared = traces.shared_attributes()
        for batch in _batches(encode_span(span, shared) for span in spans() if span.id not in sent.ids):
            send(batch)
        if not transcript.verification:
            error = EventSinkError("It is damaged, so only what could be read was sent. Run `eventsink verify`.")
            self.report.skipped_sessions.add(skip(session.id, error).session_id)
        elif is_running:
            self.report.running.add(session.id)
        elif self.report.rejected_spans == rejected_before:
            sent.version = str(version)
            self._save(session.key, sent)

    def _load(self, key: str) -> _SentSpans:
        return _SentSpans.parse(self._backend.documents.read(f"{self._folder}/{key}"))

    def _save(self, key: str, sent: _SentSpans) -> None:
        self._backend.documents.write(f"{self._folder}/{key}", sent.to_bytes(), durable=False)


def _is_running(session: StoredSession, meta: SessionMeta) -> bool:
    active = last_active(session, meta) if meta.status == "active" else None
    return bool(active and now() - active < QUIET_TIME) or is_at_work(session, meta)


def _request_times(session: StoredSession, meta: SessionMeta) -> dict[str, datetime]:
    times = {}
    if "model_request" in meta.event_counts:
        with suppress(DamagedLogError), session.read(ignore_lost_tail) as log:  # the transcript reports the damage
            for fields, _, _ in log.forward():
                if fields["type"] == "model_request":
                    times[fields["uuid"]] = datetime.fromisoformat(fields["ts"])
    return times


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    batch: list[Span] = []
    size = 0
    for span in spans:
        batch.append(span)
        size += span.ByteSize()
        if len(batch) >= MAX_BATCH_SPANS or size >= _MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
