"""This module records a model call: its request, what it streams, and its replies with their usage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import LLMResult

from eventsink.events import ContextSet
from eventsink.events.values import Json
from eventsink.recording.request_fields import Sent
from eventsink.recording.requests import RunningRequest
from eventsink.runtimes.langgraph import messages
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.thread import ThreadLane
from eventsink.runtimes.langgraph.usage import ModelCall, usage_of
from eventsink.runtimes.langgraph.values import RUNTIME
from eventsink.runtimes.langgraph.versions import MessageVersion, entries_of

_NOT_SETTINGS = ("_type", "model", "model_name", "stream", "streaming", "max_retries", "default_request_timeout")
# ChatAnthropic sends these, but leaves them out of the parameters that it reports.
_UNLISTED_SETTINGS = ("inference_geo", "betas", "context_management", "stop_sequences")


def model_call(serialized: Any, prompt: list[BaseMessage], details: Json) -> ModelCall:
    """Describe a request, given the arguments of its start callback."""
    metadata, given = details.get("metadata") or {}, dict(details.get("invocation_params") or {})
    fields = (serialized or {}).get("kwargs") or {}
    parameters = {name: fields.get(name) for name in _UNLISTED_SETTINGS} | {
        "temperature": metadata.get("ls_temperature"),
        **(given.pop("model_kwargs", None) or {}),
    }
    parameters |= {name: value for name, value in given.items() if value is not None and name not in _NOT_SETTINGS}
    return ModelCall(metadata.get("ls_model_name"), metadata.get("ls_provider"), parameters, prompt)


class ModelRun:
    """A model run is one request, from its start callback to its end.

    Outside a graph that keeps a conversation, the prompt becomes the context. Inside one, messages that are not in the
    state belong to the request alone. So do a summarizer's, whose reply stays out of the context.
    """

    request: RunningRequest

    def __init__(self, call: ModelCall, lane: str | None, *, is_summarizing: bool) -> None:
        self._call, self.lane, self._is_summarizing = call, lane, is_summarizing
        self._counts: Any = None
        self._has_running_totals = self._has_chunks = False

    def start(self, batch: ThreadWrite, *, is_in_graph: bool, sets_tools: bool, node: str) -> None:
        """Put the request on record. With `sets_tools`, its tools become those of the session.

        The `node` that makes it is stored, so that a rerun can tell apart equal requests that ran side by side.
        """
        call, prompt, lane = self._call, self._call.prompt, batch.thread.lanes[self.lane]
        instructions = None
        if self._is_summarizing or (is_in_graph and lane.has_state):
            system = list(takewhile(lambda message: message.type == "system", prompt))
            if len(system) == 1 and not lane.known.shared_with(system):
                instructions, prompt = system[0].content, prompt[1:]
            known, rest = batch.find(prompt, self.lane, whole=True)
        else:
            known, rest = batch.find_or_record(prompt, self.lane, whole=True), []
            batch.set_context(known, self.lane, final=True)
        versions: list[Any] = known + [version for _, version in rest]
        is_context = None not in versions[len(known) :] and entries_of(versions) == lane.context
        settings = dict(call.parameters)
        tools = settings.pop("tools") if _are_definitions(settings.get("tools")) else []
        if tools and sets_tools:
            batch.step.set_tools(tools)
        self.request = batch.step.start_request(
            call.model,
            provider=call.provider,
            settings=settings,
            instructions=instructions,
            tools=tools,
            sent=None if is_context and not lane.has_reworded else _sent(prompt, versions, lane),
            agent_id=self.lane,
            agent=batch.agent,
            native={"node": node} if node else None,
            native_format=RUNTIME if node else None,
        )

    def hear_chunk(self, text: str, message: BaseMessage | None) -> None:
        """Note a chunk of the stream."""
        self._has_chunks, usage = True, None
        if message and (counts := getattr(message, "usage_metadata", None)):
            # Some servers repeat the totals in every chunk, and LangChain then adds them all up.
            is_total = self._counts and self._counts["input_tokens"] and counts["input_tokens"]
            self._has_running_totals |= bool(is_total)
            self._counts = counts if is_total else add_usage(self._counts, counts)
            usage = usage_of(self._with_counts(message), self._call)
        self.request.progress(text, usage[0] if usage else None)

    def hear_event(self, event: Json) -> None:
        """Note an event of the streaming protocol, unless the model also reports its chunks."""
        delta = event.get("delta") or {}
        if delta.get("type") == "text-delta" and not self._has_chunks:
            self.request.progress(delta["text"])

    def finish(self, batch: ThreadWrite, response: LLMResult) -> None:
        """Record a response's replies and its usage. Several choices each repeat the usage, which is counted once."""
        generations = [each for choices in response.generations for each in choices]
        replies = [getattr(each, "message", None) or AIMessage(each.text) for each in generations]
        fields = {"synthetic": True} if self._is_summarizing else {}
        entries = [
            batch.record(reply, self.lane, model=messages.model_of(reply, self._call.model), **fields).entry
            for reply in replies
        ]
        uuids: list[Any] = [entry.uuid for entry in entries]
        if self._is_summarizing and entries:  # the state will hold the summary in words of its own
            lane = batch.thread.lanes[self.lane]
            del lane.context[-len(entries) :]
            batch.step.add(ContextSet(remove=uuids, agent_id=self.lane, reason="a summarizer's reply"))
        billed = replies[0] if replies else AIMessage("")
        billed = self._with_counts(billed) if self._has_running_totals else billed
        batch.step.finish_request(self.request, usage_of(billed, self._call, response.llm_output), uuids)

    def fail(self, batch: ThreadWrite, error: BaseException) -> None:
        batch.step.fail_request(self.request, error)

    def _with_counts(self, message: BaseMessage) -> BaseMessage:
        return message.model_copy(update={"usage_metadata": self._counts})


def _are_definitions(tools: Any) -> bool:
    return isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)


def _sent(prompt: Sequence[BaseMessage], versions: Sequence[MessageVersion | None], lane: ThreadLane) -> Iterator[Sent]:
    """Yield each message's position in the context, or its event if the context does not have it in those words."""
    unlisted = {entry for entry in lane.context if entry.is_synthetic_call}
    places = dict(zip((e for e in lane.context if e not in unlisted and e.caller not in unlisted), count()))
    for message, version in zip(prompt, versions, strict=True):
        place = places.get(version.entry) if version and not version.is_reworded else None
        yield messages.to_event(message, {}, {}) if place is None else range(place, place + 1)
