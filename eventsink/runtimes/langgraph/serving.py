"""This module records a graph's rerun, and gives its models and tools what the recording holds."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult, LLMResult
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphInterrupt
from langgraph.store.base import BaseStore
from langgraph.types import interrupt

from eventsink.events import Interrupt, Message, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.recording.channel import Channel
from eventsink.rerun.hosted import hosted_tools
from eventsink.rerun.matching import Rerun
from eventsink.runtimes.langgraph.callers import blocking_callback
from eventsink.runtimes.langgraph.commands import CommandCodec
from eventsink.runtimes.langgraph.handler import EventSinkCallbackHandler
from eventsink.runtimes.langgraph.messages import FORMAT, from_native, written_by
from eventsink.runtimes.langgraph.pauses import questions_of
from eventsink.runtimes.langgraph.recorded import GraphRecording, ToolQuestion
from eventsink.runtimes.langgraph.runs import CallbackRun

_TOO_OLD = "Record the session again with EventSinkCallbackHandler, or name the tool in tools=[...]."


@dataclass(slots=True)
class ExpectedStart:
    """This tells the handler that `left` more models or tools may start, since they have been intercepted.

    The handler fills in a tool's `call` and `run`. `has_id` says whether the tool was given that call's id.
    """

    kind: str
    left: int
    call: ToolCall | None = None
    run: CallbackRun | None = None
    has_id: bool = False


_expected: ContextVar[ExpectedStart | None] = ContextVar("expected_start", default=None)


@contextmanager
def expected(kind: str, count: int = 1) -> Iterator[ExpectedStart]:
    token = _expected.set(start := ExpectedStart(kind, count))
    try:
        yield start
    finally:
        _expected.reset(token)


class ServingHandler(EventSinkCallbackHandler):
    """This handler records a rerun. It stops any model or tool that starts without having been intercepted."""

    def __init__(self, rerun: Rerun, saver: BaseCheckpointSaver[Any], graph_store: BaseStore) -> None:
        super().__init__(rerun.sink, session_id=rerun.session_id)
        self._rerun, self._saver, self._graph_store = rerun, saver, graph_store
        self._may_wait = rerun.sink.internals.may_wait
        self.without_blocking = Channel(rerun.session_id, rerun.sink).without_blocking
        self._asked: dict[str | None, ToolCall] = {}  # the models' calls by id, before middleware changes any
        self._first_in_step: dict[object, str] = {}
        self.recording = GraphRecording(rerun.recorded_events)
        self.tool_questions: dict[str, ToolQuestion] = {}  # those that stand-ins have asked, by the interrupt's id

    def in_place_of(self, part: object) -> object:
        """Return the rerun's own checkpointer or store for a graph's, and None for its cache."""
        if isinstance(part, BaseCheckpointSaver):
            return self._saver
        return self._graph_store if isinstance(part, BaseStore) else None if isinstance(part, BaseCache) else part

    def response(self, model: BaseChatModel, options: Json) -> ChatResult | None:
        """Return the recorded response to a request that has started, or None if the model is to be asked."""
        request = self._runs[options["run_manager"].run_id].model
        assert request
        given = vars(model) | (getattr(model, "model_kwargs", None) or {}) | options
        if (response := self._rerun.response(request.request, hosted_tools(given), is_parallel=True)) is None:
            return None
        if error := response.error:
            raise error
        return ChatResult(generations=[ChatGeneration(message=self.message(each)) for each in response.replies])

    def pause(self) -> Interrupt | None:
        """Return the interrupt at which the new session waits, if any."""
        with self._threads.new_run(self.session_id).read() as thread:
            is_open = thread.pauses.is_open
        return self._rerun.session.pending_interrupt() if is_open else None

    def tool_for(self, tool: BaseTool, start: ExpectedStart) -> BaseTool:
        """Return a live tool as it is, and for any other a copy that checks its arguments and has no body."""
        if self._rerun.is_tool_live(tool.name):
            return tool

        def run(*_: Any, **__: Any) -> Any:
            return self._result(tool, start)

        async def arun(*_: Any, **__: Any) -> Any:
            return self._result(tool, start)

        stand_in = copy.copy(tool)
        vars(stand_in).update(_run=run, _arun=arun, response_format="content")
        return stand_in

    def message(self, event: Message | ToolResult) -> BaseMessage:
        """Return the LangChain message that a recorded event holds."""
        if event.native_format != FORMAT or not isinstance(event.native, dict):
            self._rerun.stop("the recording has a message that LangChain did not make.")
        return from_native({"content": event.content, **event.native}, self._values)

    @blocking_callback
    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._admit("model", (kwargs.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name"))
        super().on_chat_model_start(serialized, messages, run_id=run_id, **kwargs)
        self._note_branch(self._runs[run_id])

    @blocking_callback
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        run = self._runs.get(run_id)
        super().on_chain_end(outputs, run_id=run_id, **kwargs)
        if run and run.is_node and not all(isinstance(each, ToolMessage) for each in written_by(outputs)):
            self._note_branch(run)

    @blocking_callback
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        for choice in response.generations[0]:
            if isinstance(reply := getattr(choice, "message", None), AIMessage):
                calls = (ToolCall(id=c["id"], name=c["name"], arguments=c["args"]) for c in reply.tool_calls if c["id"])
                self._asked |= {call.id: call for call in calls}
        super().on_llm_end(response, run_id=run_id, **kwargs)

    @blocking_callback
    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        name, call_id = (serialized or {}).get("name") or "", kwargs.get("tool_call_id")
        start, arguments = self._admit("tool", name), input_str if kwargs.get("inputs") is None else kwargs["inputs"]
        start.call = self._asked.get(call_id) or ToolCall(id=call_id or "none", name=name, arguments=arguments)
        start.has_id = call_id is not None
        if self._rerun.is_tool_live(name):  # this stops at arguments that redaction has changed
            self._asked.pop(call_id, None)
            self._rerun.answer(start.call.model_copy(update={"name": name}))
        super().on_tool_start(serialized, input_str, run_id=run_id, **kwargs)
        start.run = self._runs[run_id]

    def _start(self, run_id: UUID, details: Json) -> CallbackRun:
        if (thread_id := (details.get("metadata") or {}).get("thread_id")) not in (None, self.session_id):
            self._rerun.stop(f"the agent starts a run in another thread, {thread_id!r}, which the recording lacks.")
        return super()._start(run_id, details)

    def _note_branch(self, run: CallbackRun) -> None:
        """Note that a node adds to its lane. If another of the same step does too, their order is chance."""
        lane = run.root.thread.lane_of.get(run.namespace, run.namespace)
        for depth, (step, name) in enumerate(run.branch):
            if self._first_in_step.setdefault((lane, run.branch[:depth], step), name) != name:
                self._rerun.ignore_order()

    def _pause_reason(self, questions: Json) -> str:
        """Return the recorded reason for a stand-in's pause, which is an approval if its subagent waited for one."""
        return next(
            (self.tool_questions[each].reason for each in questions if each in self.tool_questions), "interrupt"
        )

    def _admit(self, kind: str, name: object) -> ExpectedStart:
        if (start := _expected.get()) is None or start.kind != kind or not start.left:
            self._rerun.stop(f"the {kind} {name} started in a way that cannot be intercepted.")
        start.left -= 1
        return start

    def _result(self, tool: BaseTool, start: ExpectedStart) -> Any:
        assert start.call
        self._ask_again(start.call)
        self._asked.pop(start.call.id, None)  # a retry is recorded as a call of its own
        if (stand_in := self._rerun.answer(start.call)) is None:
            self._rerun.stop(f"the call to {start.call.name}, which is live, was given to a tool that is not.")
        if error := stand_in.error:
            raise error
        if (result := stand_in.result) is None:
            return stand_in.value
        if result.audit and (command := self.recording.commands.get(result.audit.step_id)):
            assert start.run
            assert start.run.call
            with self._write(start.run) as batch:
                return CommandCodec(batch, start.run.call, result.tool_call_id).decode(command)
        if not result.is_error and self._lacks_command(tool):
            self._rerun.stop(f"{tool.name} returns a Command, which this recording lacks. {_TOO_OLD}")
        if result.native_format != FORMAT:
            return result.content
        message = self.message(result)
        assert isinstance(message, ToolMessage)
        message.id, message.tool_call_id = None, start.call.id
        return message if start.has_id else message.content

    def _ask_again(self, call: ToolCall) -> None:
        """Pause wherever the recorded tool did. The answers play no part, since its result is on record."""
        made = self._rerun.recorded_call(call)
        if (questions := self.recording.questions(made.call) if made else []) is None:
            self._rerun.stop(f"{call.name} called interrupt, and this recording lacks its question. {_TOO_OLD}")
        for question in questions:
            try:
                interrupt(question.value)
            except GraphInterrupt as error:
                self.tool_questions |= dict.fromkeys(questions_of(error.args[0]), question)
                raise

    def _lacks_command(self, tool: BaseTool) -> bool:
        """Return whether a tool's annotation says that a result with no recorded `Command` may have had one."""
        body = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run  # noqa: SLF001
        returns = str(getattr(body, "__annotations__", {}).get("return"))
        has_choice = re.search(r"\||Union|Optional", returns) and self.recording.has_commands
        return bool(re.search(r"\bCommand\b", returns)) and not has_choice
