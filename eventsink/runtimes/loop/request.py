"""This module records one request of a hand-written loop: first what is sent, and then what came of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from pydantic import BaseModel

from eventsink.errors import InvalidArgumentError, InvalidEventError
from eventsink.events import Message, Usage
from eventsink.events.values import Json
from eventsink.recording.litellm_streams import has_estimated_usage, may_be_estimate
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.loop.mending import MendedList, mend
from eventsink.runtimes.loop.parameters import continues_on_server, request_fields
from eventsink.runtimes.loop.responses import LoopResponse
from eventsink.runtimes.loop.sdk_values import as_sent, field_at
from eventsink.runtimes.loop.state import LoopState

_LEFT_UNREAD = "the stream was not read to its end"
_MAY_BE_ESTIMATE = "the counts may be LiteLLM's estimate"


class RecordedRequest:
    """A recorded request is the context manager that `EventSinkRecorder.request` returns, for `with` or `async with`.

    The request is stored before the block runs. Inside it, set `response`, or `add` each chunk of a stream. Its usage
    and reply, or its failure, are stored after the block. An exception is recorded and then raised.
    """

    def __init__(self, loop: LoopState, messages: list[Any], model: str | None, parameters: Json) -> None:
        """Use `EventSinkRecorder.request`."""
        self._loop, self._messages, self._model = loop, messages, model
        self._fields, self._continues = request_fields(parameters), continues_on_server(parameters)
        self._stream, self._has_chunks = loop.api.stream(), False
        self._response: Any = None
        self._running: RunningRequest | None = None
        self._on_server: list[Json] = []  # the items that the provider has, which the caller's list follows
        self._sent: list[Json] = []
        self._counted: tuple[Usage, str | None] | None = None
        self._source: Any = None  # the client's stream, if the recorder reads it itself
        self._may_be_estimate = False
        self._can_be_served = False
        self._served_reply: list[Json] | None = None

    @property
    def response(self) -> Any:
        """Set this to the client's response, or to a `Usage`. After a complete stream, it is a dict of the whole."""
        if self._response is None and self._stream.is_complete:
            return self._stream.response()
        return self._response

    @response.setter
    def response(self, response: Any) -> None:
        if not isinstance(response, Mapping | BaseModel | None):
            raise InvalidArgumentError(
                f"A response is a dict or SDK object, not a {type(response).__name__}. Await it first, or give each "
                "chunk of a stream to request.add."
            )
        self._response = response

    @property
    def reply(self) -> list[Any]:
        """These are the messages to add to the list, as dicts. There are none until the response is complete."""
        if self._served_reply is not None:
            return list(as_sent(self._served_reply))
        is_streamed = isinstance(self._response, Usage) and self._stream.is_complete
        return self._loop.api.reply_in(self._stream.response() if is_streamed else self.response)

    def add(self, chunk: Any) -> str:
        """Take the next `chunk` or event of a stream, and return the text that it adds. This never blocks."""
        if self._running is None:
            raise InvalidArgumentError("The request has not begun. Add chunks inside the with block.")
        loop, stream, usage = self._loop, self._stream, None
        counts = field_at(stream.head, usage_name := loop.api.usage_name)
        self._has_chunks, text = True, stream.add(chunk)
        if field_at(stream.head, usage_name) is not counts and has_estimated_usage(self._source):
            del stream.head[usage_name]
        elif field_at(stream.head, usage_name) is not counts:
            self._may_be_estimate = self._source is None and may_be_estimate(chunk)
            with suppress(InvalidEventError):  # an early chunk may have only some of the counts
                usage = LoopResponse(stream.head, loop.api, loop.provider).usages()[0]
        self._running.progress(text, usage)
        return text

    def __enter__(self) -> Self:
        with self._loop.run.step() as step:
            mended = self._start(step)
        return self._begin(mended)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._ending():
            try:
                with self._loop.run.step() as step:
                    self._end(step, error)
            except InvalidEventError as invalid:
                with self._loop.run.step() as step:
                    self._end_without_reply(step, invalid)
                raise

    async def __aenter__(self) -> Self:
        return self._begin(await self._loop.run.step_async(self._start))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._ending():
            try:
                await self._loop.run.step_async(partial(self._end, error=error))
            except InvalidEventError as invalid:
                await self._loop.run.step_async(partial(self._end_without_reply, invalid=invalid))
                raise

    def _start(self, step: Step) -> MendedList | None:
        if self._running:
            raise InvalidArgumentError("This request has been made. Call recorder.request again for another attempt.")
        loop, mended = self._loop, None
        if loop.rerun and not self._can_be_served:
            loop.rerun.stop("`with recorder.request(...)` runs the real client. Use `recorder.send` there.")
        version, checked = loop.messages.read(self._messages), len(loop.last_sent)
        loop.messages.stored_reply = []
        checked = checked if version.items[:checked] == loop.last_sent else 0
        if self._continues:
            self._on_server = self._answered_items(step, version.items)
        elif all(item.get("type") != "item_reference" for item in version.items[checked:]):  # which may name a call
            mended = mend(step, loop.api, version, checked)
        self._sent = mended.items if mended else version.items
        step.resume()  # the conversation has moved on, so a late approval must run nothing
        step.set_messages(self._on_server + self._sent, fields_at=mended and mended.fields_at)
        if self._fields["tools"] and step.internals.lane["agent_id"] is None:
            step.set_tools(self._fields["tools"])
        self._running = step.start_request(self._model, provider=loop.provider or loop.api.provider, **self._fields)
        return mended

    def _answered_items(self, step: Step, items: list[Json]) -> list[Json]:
        """Return the context up to the model's last reply, unless the caller's `items` repeat it."""
        stored, is_reply = step.internals.conversation.items, self._loop.api.is_reply
        end = next((at + 1 for at in reversed(range(len(stored))) if is_reply(stored[at])), 0)
        return [] if items[:end] == stored[:end] else stored[:end]

    def _begin(self, mended: MendedList | None) -> Self:
        if mended:
            self._messages[:] = mended.entries
            self._sent = self._loop.messages.read(self._messages).items
        self._loop.last_sent = [] if self._continues else self._sent
        self._loop.counter.running.add(self)
        return self

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._running and self._running.is_open:
                self._loop.run.internals.give_up(self._running)
            raise
        finally:
            self._loop.counter.running.discard(self)
            if self._counted and self._running and not self._running.is_open:
                self._loop.counter.note_stored(self._response, *self._counted)

    def _end(self, step: Step, error: BaseException | None) -> None:
        loop, given, running = self._loop, self.response, self._running
        assert running
        step.internals.reports_failure = error is not None
        response = None if given is None else LoopResponse(given, loop.api, loop.provider)
        is_cut_short = self._has_chunks and not self._stream.is_complete
        if (error and response is None) or (is_cut_short and not (response and response.is_final)):
            step.fail_request(running, error or _LEFT_UNREAD, status=None if error else "interrupted")
        elif response and field_at(response.body, "status") == "failed":
            problem = field_at(response.body, "error", "message") or "the response failed"
            step.fail_request(running, problem, usage=response.usages())
        else:
            self._finish(step, running, response, self._record_reply(step, response))

    def _end_without_reply(self, step: Step, invalid: InvalidEventError) -> None:
        """Count a response although its reply cannot be stored. If its usage is what cannot be, mark it."""
        loop, given, running = self._loop, self.response, self._running
        assert running
        try:
            self._finish(step, running, None if given is None else LoopResponse(given, loop.api, loop.provider), [])
        except InvalidEventError:
            step.fail_request(running, invalid)

    def _finish(self, step: Step, running: RunningRequest, response: LoopResponse | None, replies: list[str]) -> None:
        last = replies[-1] if replies else None
        usages = self._loop.counter.for_request(step, response, last) if response else None
        if usages and self._may_be_estimate and not isinstance(self._response, Usage):
            usages[0] = usages[0].replace(lower_bound=True, note=_MAY_BE_ESTIMATE)
        self._counted = (usages[0], last) if usages else None
        step.finish_request(running, usages, replies)

    def _record_reply(self, step: Step, response: LoopResponse | None) -> list[str]:
        """Record the list and return its reply's uuids. If the caller has appended none, the response's own is used."""
        loop, start = self._loop, len(self._sent)
        items = loop.messages.read(self._messages, look_inside=False).items
        if items[:start] == self._sent:
            new: Any = range(start, len(items))
        else:
            sent = set(map(id, self._sent))
            new = [at for at, item in enumerate(items) if id(item) not in sent]
        if not (places := [at for at in new if loop.api.is_reply(items[at])]):
            loop.messages.stored_reply = reply = self.reply
            at = start if isinstance(new, range) else len(items)  # before any results that the block has appended
            items = items[:at] + (added := loop.api.split(reply)) + items[at:]
            places = list(range(at, at + len(added)))
        fields = response.reply_fields if response else {}
        fields_at = {len(self._on_server) + at: fields for at in places if not loop.api.answered_call(items[at])}
        step.set_messages(self._on_server + items, fields_at=fields_at)
        events = [step.internals.conversation.entries[at].event for at in fields_at]
        return [event.uuid for event in events if isinstance(event, Message)]
