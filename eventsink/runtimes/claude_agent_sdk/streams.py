"""This module follows the main agent's response streams, which alone tell what a broken response had given."""

from __future__ import annotations

import threading
from pathlib import Path

from eventsink.events import Usage
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import ClaudeEntry
from eventsink.formats.claude_code.reader import SessionConverter
from eventsink.formats.common.reading import SourceLine, SourceReader
from eventsink.recording.requests import RunningRequest


class CliStream:
    """A CLI stream takes the API's events for one response, and passes them on as its request's progress.

    Attributes:
        id: The id of the response.
        retries_before: How many retries the CLI had announced in this turn when the stream began.
    """

    def __init__(self, message: Json, retries_before: int) -> None:
        self.id, self.retries_before = str(message.get("id")), retries_before
        self._message, self._has_ended = message, False
        self._texts: list[str] = []
        self._request: RunningRequest | None = None
        self._mutex = threading.Lock()  # events come on the loop, and the request on a step's thread

    @property
    def is_whole(self) -> bool:
        return self._message.get("stop_reason") is not None

    @property
    def is_broken(self) -> bool:
        """The CLI ends a stream that has broken off with a `message_stop` of its own, and no final counts."""
        return self._has_ended and not self.is_whole

    def apply(self, event: Json) -> None:
        with self._mutex:
            match event:
                case {"type": "content_block_delta", "delta": {"text": str(text)}}:
                    self._texts.append(text)
                    if self._request:
                        self._request.progress(text)
                case {"type": "message_delta", "delta": dict(ending)}:
                    counts = {name: value for name, value in (event.get("usage") or {}).items() if value is not None}
                    self._message = self._message | ending | {"usage": (self._message.get("usage") or {}) | counts}
                    self._report("")
                case {"type": "message_stop"}:
                    self._has_ended = True

    def report_to(self, request: RunningRequest) -> None:
        """Give `request` what has come so far, and all that comes from now on."""
        with self._mutex:
            if request is not self._request:
                self._request = request
                self._report("".join(self._texts))

    def usages(self) -> list[Usage]:
        """Return the counts so far, with the uuids that an import would give them if the CLI kept the response."""
        entry = {"type": "assistant", "uuid": "-", "requestId": "-", "message": self._message | {"content": []}}
        converter = SessionConverter("-")
        drafts = converter.drafts(ClaudeEntry(SourceLine(entry, Path(), 0, 0), {}), SourceReader())
        events = (from_record(fields) for fields, _ in [*drafts, *converter.closing()])
        return [event.replace(request_id=None, message_uuid=None) for event in events if isinstance(event, Usage)]

    def _report(self, text: str) -> None:
        if self._request:
            self._request.progress(text, next(iter(self.usages()), None))
