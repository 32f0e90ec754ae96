"""This module puts the CLI's model requests on record, and works out how each has ended.

A hook starts a request just before it is sent, and the transcript ends it about a tenth of a second after it is over.
A request that no hook announces is started by the first sign of it: a retry notice, its stream or its response.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions

from eventsink.events import CompactionBoundary, Event, Message, ToolResult, Usage
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.events.values import Json
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.claude_agent_sdk import endings
from eventsink.runtimes.claude_agent_sdk.endings import Failure
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.model_calls import LANE
from eventsink.runtimes.claude_agent_sdk.request_options import asked_for, prompt_in, uses_snapshots
from eventsink.runtimes.claude_agent_sdk.responses import EntryResponse, entry_in, response_key, responses_in
from eventsink.runtimes.claude_agent_sdk.streams import CliStream


@dataclass(slots=True)
class _LaneRequests:
    """This is what is known of one lane's requests. Its values are never changed in place, so a copy is a snapshot."""

    id: str | None
    asked: Json  # the arguments for `Step.start_request`
    prompt: Json = field(default_factory=dict)  # those of its arguments that the CLI's snapshots give
    request: RunningRequest | None = None
    previous: RunningRequest | None = None
    without_tools: tuple[RunningRequest, ...] = ()  # the CLI lists the tools only after a lane's first response
    has_new_context: bool = False
    last_response: str | None = None
    streams_ended: int = 0
    retries: int = 0


class CliRequests:
    """This class follows the requests of one CLI process. Its methods that add events work inside `during`.

    Attributes:
        awaits_entries: Whether a hook has started a request whose messages the CLI has yet to hand over.
    """

    _step: Step
    _session: SessionMirror

    def __init__(self, options: ClaudeAgentOptions) -> None:
        self._options, self.awaits_entries = options, False
        self._lanes: dict[str | None, _LaneRequests] = {}
        self._before_step: dict[str | None, _LaneRequests] = {}
        self._streams: list[CliStream] = []  # of the main lane, from the oldest that may have no entry yet
        self._stream: CliStream | None = None
        self._answered: set[str] = set()
        self._retries_streamed = 0

    def is_open(self, lane: str | None) -> bool:
        return lane in self._lanes and _open_request(self._lanes[lane]) is not None

    def hear_stream(self, event: Json) -> bool:
        """Take an event of the main lane's stream. Return whether it begins a response, and so calls for a step."""
        if event.get("type") != "message_start":
            if self._stream:
                self._stream.apply(event)
            return False
        self._stream, main = CliStream(event["message"], self._retries_streamed), self._lanes.get(None)
        is_news = self._stream.id not in self._answered and self._retries_streamed >= (main.retries if main else 0)
        if is_news:  # if not, the caller reads so slowly that the transcript has told of it already
            self._streams.append(self._stream)
        return is_news

    def hear_retry(self) -> None:
        self._retries_streamed += 1

    def hear_result(self) -> None:
        self._stream = None
        self._retries_streamed = self._lanes[None].retries if None in self._lanes else 0

    @contextmanager
    def during(self, step: Step, session: SessionMirror) -> Iterator[None]:
        """Work in `step`. Afterwards the oldest stream that has not ended belongs to an open request."""
        self._step, self._session, self._before_step = step, session, {}
        main = self._lane(None)
        del self._streams[: main.streams_ended]
        main.streams_ended = self._before_step[None].streams_ended = 0
        yield
        if stream := self._first_stream(main):
            stream.report_to(self._ensure(main))
        for lane in self._before_step:
            self._describe_context(self._lanes[lane])

    def undo(self, step: Step) -> None:
        """Forget what a step did that could not be stored, since the SDK will send its entries again."""
        if step is self._step:
            self._lanes |= self._before_step

    def start(self, lane: str | None, **fields: Any) -> None:
        """Start the request that a hook announces. A prompt that joins a turn under way shares the open one."""
        if not self.is_open(lane):
            self._ensure(self._lane(lane), **fields)
            self.awaits_entries |= lane != LANE

    def fail(self, lane_id: str | None, failure: Failure) -> None:
        """End a lane's open request, if it has one. If its stream had begun, it counts whatever `failure` says."""
        lane = self._lane(lane_id)
        if self._first_stream(lane):
            self._end_by_stream(lane, failure)
        elif _open_request(lane):
            self._fail(lane, failure)

    def fail_all(self, failure: Failure, of_main: Failure) -> None:
        while self._first_stream(self._lane(None)):
            self.fail(None, of_main)
        for lane in list(filter(self.is_open, self._lanes)):
            self.fail(lane, failure if lane else of_main)

    def free_prompts(self) -> None:
        """Drop the tools' definitions between turns. They are large, and options may outlive thousands of runs."""
        for lane in self._lanes.values():
            lane.prompt, lane.previous = {}, None

    def add(self, events: Sequence[Event]) -> None:
        """Add the events of some entries to the step, together with what they say about requests."""
        responses = responses_in(events)
        for lane in self._lanes.values():  # more blocks of a response whose request has ended
            responses.pop(lane.last_response or "", None)
        billed = {usage.uuid for response in responses.values() for usage in response.usages}
        for event in events:
            if event.inherited:
                self._step.add(event)
            elif event.uuid not in billed:
                self._add(event, self._lane(event.agent_id), responses)

    def _add(self, event: Event, lane: _LaneRequests, responses: dict[str, EntryResponse]) -> None:
        entry, key = entry_in(event), response_key(event)
        if response := responses.pop(key or "", None):
            return self._add_response(event, lane, response)
        if failure := endings.of_turn(entry):
            for each in [lane.id] if lane.id or failure.status != "interrupted" else list(self._lanes):
                self.fail(each, failure)
        elif failure := endings.of_attempt(entry):
            self._retry(lane, failure)
        elif isinstance(event, CompactionBoundary) and self.is_open(LANE):  # the CLI's file could not be read
            self._step.finish_request(self._take(self._lane(LANE)), None)
        self._step.add(event)
        match entry:
            case {"attachment": {"type": "prompt_snapshot"} as snapshot}:
                self._describe_prompt(lane, prompt_in(snapshot))
            case {"attachment": {"type": "model_call", "sent": dict(sent)}}:
                self._describe_compaction(lane, sent)
        if isinstance(event, Message | ToolResult):
            lane.has_new_context, self.awaits_entries = _open_request(lane) is not None, False
        return None

    def _add_response(self, event: Event, lane: _LaneRequests, response: EntryResponse) -> None:
        entry, usages = entry_in(event), response.usages
        stream = self._stream_of(lane, str(entry.get("message", {}).get("id")))
        lane.last_response, model = response_key(event), entry.get("requestedModel")
        if isinstance(model, str):
            lane.asked = lane.asked | {"model": model}
        request = self._ensure(lane)
        if model and model != request.internals.event.model:
            self._step.describe_request(request, model=str(model))
        if stream:
            stream.report_to(request)
            lane.streams_ended += 1
        self._take(lane)
        self._step.add(event)
        if failure := endings.of_response(entry, is_cut=response.is_cut or bool(stream and stream.is_broken)):
            known = _lower_bounds(usages) if usages else None
            self._step.fail_request(request, failure.error, status=failure.status, usage=known)
        else:  # a usage that is not new has been stored from the stream, or by an import
            is_reported = endings.has_counts(entry)
            self._step.finish_request(request, usages if usages or is_reported else None, response.uuids)

    def _stream_of(self, lane: _LaneRequests, response_id: str) -> CliStream | None:
        """Return the stream that a response came in, after ending earlier ones that the transcript is silent about."""
        self._answered.add(response_id)
        own = next((each for each in self._streams[lane.streams_ended :] if response_id.endswith(each.id)), None)
        while (stream := self._first_stream(lane)) and stream is not own and (own or stream.is_broken):
            self._end_by_stream(lane, endings.CUT)
            if not own:  # the CLI has asked again without streaming
                break
        return own if lane.id is None else None

    def _retry(self, lane: _LaneRequests, failure: Failure) -> None:
        stream = self._first_stream(lane)
        if stream and stream.retries_before <= lane.retries:
            self._end_by_stream(lane, failure)
        else:
            self._fail(lane, failure)
        lane.retries += 1
        self._ensure(lane)

    def _end_by_stream(self, lane: _LaneRequests, failure: Failure) -> None:
        stream = self._streams[lane.streams_ended]
        stream.report_to(self._ensure(lane))
        lane.streams_ended += 1
        usages = [usage for usage in stream.usages() if self._session.is_new(usage.uuid)]
        if stream.is_whole:
            self._step.finish_request(self._take(lane), usages if stream.usages() else None)
        else:
            self._fail(lane, endings.CUT if failure.status == "refused" else failure, _lower_bounds(usages))

    def _fail(self, lane: _LaneRequests, failure: Failure, usages: list[Usage] | None = None) -> None:
        self._step.fail_request(self._take(lane), failure.error, status=failure.status, usage=usages)

    def _take(self, lane: _LaneRequests) -> RunningRequest:
        """Return the lane's request for the caller to end, before any more messages join the context."""
        request = self._ensure(lane)
        self._describe_context(lane)
        lane.request, lane.previous = None, request
        return request

    def _ensure(self, lane: _LaneRequests, **fields: Any) -> RunningRequest:
        if request := _open_request(lane):
            return request
        if "tools" not in lane.prompt and uses_snapshots(self._options, lane.id):
            for snapshot in reversed(self._session.snapshots(lane.id)):
                lane.prompt = prompt_in(snapshot) | lane.prompt
        lane.asked = lane.asked | fields
        asked = lane.asked | lane.prompt
        provider = "anthropic" if str(asked["model"]).startswith("claude") else None  # a gateway may serve any model
        lane.request = self._step.start_request(check_budgets=False, provider=provider, **asked)
        lane.without_tools += () if "tools" in asked or lane.id == LANE else (lane.request,)
        return lane.request

    def _describe_context(self, lane: _LaneRequests) -> None:
        if lane.has_new_context and lane.request and lane.id != LANE:
            self._step.describe_request(lane.request, has_context=True)
        lane.has_new_context = False

    def _describe_prompt(self, lane: _LaneRequests, prompt: Json) -> None:
        """Apply a snapshot. One that has tools comes after the response to the request that it describes."""
        lane.prompt, has_tools = lane.prompt | prompt, "tools" in prompt
        described = (*lane.without_tools, lane.previous if has_tools else None, lane.request)
        for request in dict.fromkeys(filter(None, described)):
            self._step.describe_request(request, **prompt)
        lane.without_tools = () if has_tools else lane.without_tools

    def _describe_compaction(self, lane: _LaneRequests, sent: Json) -> None:
        settings = {name: value for name, value in sent.items() if name not in ("model", "turns", "from", "digest")}
        request = self._ensure(lane)
        self._step.describe_request(request, model=sent.get("model"), settings=settings, has_context=True)

    def _first_stream(self, lane: _LaneRequests) -> CliStream | None:
        has_stream = lane.id is None and lane.streams_ended < len(self._streams)
        return self._streams[lane.streams_ended] if has_stream else None

    def _lane(self, lane_id: str | None) -> _LaneRequests:
        """Return a lane for this step to change."""
        if lane_id not in self._lanes:
            asked = asked_for(self._options, lane_id) | {"agent_id": lane_id}
            self._lanes[lane_id] = _LaneRequests(lane_id, asked)
        if lane_id not in self._before_step:
            self._before_step[lane_id] = replace(self._lanes[lane_id])
        return self._lanes[lane_id]


def _open_request(lane: _LaneRequests) -> RunningRequest | None:
    return lane.request if lane.request and lane.request.is_open else None


def _lower_bounds(usages: Sequence[Usage]) -> list[Usage]:
    return [usage.replace(lower_bound=True, note=BROKE_OFF) for usage in usages or [Usage()]]
