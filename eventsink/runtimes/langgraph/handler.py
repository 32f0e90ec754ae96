"""`EventSinkCallbackHandler`: LangChain's callbacks, turned into events."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from eventsink.errors import EventSinkError
from eventsink.events import Custom, SessionFinished, SideEffect, Usage
from eventsink.events.values import Json
from eventsink.log.paths import new_session_id
from eventsink.runtimes._audit import ToolTimer, exit_status
from eventsink.runtimes._channel import Target
from eventsink.runtimes.langgraph import pauses, tools
from eventsink.runtimes.langgraph.batch import Batch, Threads
from eventsink.runtimes.langgraph.messages import CHANNEL, messages_in, model_of, role_of
from eventsink.runtimes.langgraph.thread import CallKey, Thread
from eventsink.runtimes.langgraph.usage import came_from_cache, usage_of
from eventsink.runtimes.langgraph.values import LenientValues
from eventsink.session.writer import SessionWriter


class ToolAlreadyStartedError(EventSinkError):
    """Resuming would run a tool again that an earlier run had started."""


@dataclass(slots=True)
class _Root:
    """The outermost run in a session."""

    run_id: UUID
    thread: Thread
    answer: Any = None
    is_paused: bool = False
    started_earlier: dict[CallKey, Json] = field(default_factory=dict)


@dataclass(slots=True)
class _Run:
    root: _Root
    namespace: str = ""  # of its graph, or of the tool that it runs in
    task: str | None = None  # LangGraph's name for the node's run that it is part of
    agent: str | None = None
    is_node: bool = False
    is_in_tool: bool = False
    metadata: Json = field(default_factory=dict)
    call: CallKey | None = None
    timer: ToolTimer | None = None
    failed_calls: list[CallKey] = field(default_factory=list)  # shared by all the runs in a task


class EventSinkCallbackHandler(GraphCallbackHandler):
    """Records models, tools and graphs, sync or async. One handler serves any number of runs at once.

    A run goes to the session named by its `thread_id`, and without one to `session_id`. `side_effects` marks tools
    by name; `rerun_tools=True` lets a resumed graph repeat one that may have taken effect.
    """

    raise_error = True  # a tool must not run unrecorded; a lenient sink keeps its own failures from the run

    def __init__(
        self,
        store: Target = None,
        *,
        session_id: str | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        rerun_tools: bool = False,
    ) -> None:
        self.session_id = session_id or (store.session_id if isinstance(store, SessionWriter) else new_session_id())
        self._threads, self._rerun_tools = Threads(store, side_effects), rerun_tools
        self._values = LenientValues(JsonPlusSerializer())
        self._runs: dict[UUID | None, _Run] = {}

    def close_orphans(self, graph: Any, config: RunnableConfig, *, as_node: str = "tools") -> list[ToolMessage]:
        """After a crash, answer the graph's unanswered calls without running them, and return the answers.

        A tool that had finished gets its recorded result. Any other is answered as interrupted.
        """
        # Asked for by its id, a checkpoint comes without the unfinished step's writes, which an update drops.
        known = messages_in(graph.get_state(graph.get_state(config).config).values.get(CHANNEL, []))
        with self._threads.write(str(config["configurable"]["thread_id"]), self._values) as batch:
            missing = tools.close_orphans(batch, known)
        if missing:
            graph.update_state(config, {CHANNEL: missing}, as_node=as_node)
        return [message for message in missing if isinstance(message, ToolMessage)]

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        run = self._start(run_id, kwargs)
        if isinstance(inputs, Command) and not run.task:
            run.root.answer = inputs.resume
        elif run.is_node and run.metadata.get("langgraph_node") == START:
            if run.root.thread.interrupt and not run.namespace:  # new input abandons a pause
                with self._write(run) as batch:
                    pauses.resume(batch)
        elif run.is_node and "__pregel_pull" in run.metadata.get("langgraph_path", ()):  # a `Send` is not the state
            self._see_state(run, inputs)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if (run := self._runs.get(run_id)) is None:
            return
        try:
            if run.is_node and (given := _written(outputs)):
                with self._write(run) as batch:
                    batch.keep(given, batch.lane(run.namespace, given))
            elif run.root.run_id == run_id and run.root.thread.lanes[None].has_state:
                self._see_state(run, outputs, final=not run.root.is_paused)
        finally:
            self._end(run_id)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **kwargs: Any) -> None:
        self._start(run_id, kwargs)  # a model that it calls must find its parent

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id)

    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chat_model_start(serialized, [[HumanMessage(text) for text in prompts]], run_id=run_id, **kwargs)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        run = self._start(run_id, kwargs)
        if not _is_summarizing(run):
            with self._starting(run_id) as batch:
                _record_prompt(batch, run, messages[0])

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        try:
            self._record_response(self._runs[run_id], response)
        finally:
            self._end(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """A stream that broke off may have reported tokens already."""
        try:
            partial = [reply for reply in _replies(kwargs.get("response")) if getattr(reply, "usage_metadata", None)]
            if partial and (run := self._runs.get(run_id)):
                with self._write(run) as batch:
                    note = "the response broke off"
                    batch.events.append(usage_of(partial[0], **_billing(batch, run), lower_bound=True, note=note))
        finally:
            self._end(run_id, error)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        run, name = self._start(run_id, kwargs), (serialized or {}).get("name") or kwargs.get("name") or ""
        call_id, arguments = kwargs.get("tool_call_id"), input_str if kwargs.get("inputs") is None else kwargs["inputs"]
        with self._starting(run_id) as batch:
            if run.task:
                self._refuse_repeat(run.root, {key for key in batch.thread.started if key[1] == call_id})
            lane = batch.lane(run.namespace)
            run.call, run.timer = tools.start(batch, lane, call_id, name, arguments, is_in_graph=bool(run.task))

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        try:
            if (run := self._runs.get(run_id)) and run.call and run.timer:
                audit = run.timer.finish()
                with self._write(run) as batch:
                    tools.finish(batch, run.call, audit, output, _written(output))
        finally:
            self._end(run_id)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        run = self._runs.get(run_id)
        if run and run.call and run.timer and not isinstance(error, GraphBubbleUp):
            run.root.thread.failures[run.call] = run.timer.finish(error)
            run.failed_calls.append(run.call)
        self._end(run_id, error)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if (run := self._runs.get(event.run_id)) and not event.checkpoint_ns:
            run.root.is_paused = True
            with self._write(run) as batch:
                reason = "interrupt" if event.interrupts else event.status
                pauses.pause(batch, event.checkpoint_id, event.interrupts, reason)

    def on_resume(self, event: GraphResumeEvent) -> None:
        if (run := self._runs.get(event.run_id)) and not event.checkpoint_ns:
            with self._write(run) as batch:
                self._refuse_repeat(run.root, {(c.agent_id, c.tool_call_id) for c in batch.thread.open_calls()})
                pauses.resume(batch, run.root.answer)

    def _start(self, run_id: UUID, details: Json) -> _Run:
        metadata, parent = details.get("metadata") or {}, self._runs.get(details.get("parent_run_id"))
        thread_id, task = metadata.get("thread_id"), metadata.get("langgraph_checkpoint_ns")
        session_id = _session_of(parent.root) if parent else self.session_id
        session_id = session_id if thread_id is None else str(thread_id)
        if parent is None or session_id != _session_of(parent.root):
            with self._threads.read(session_id) as thread:
                thread.watched_runs += 1
                root = _Root(run_id, thread, started_earlier=dict(thread.started))
            run = _Run(root, (task or "").rpartition("|")[0], task if parent is None else None)
        elif task and task != parent.task:
            run = _Run(parent.root, task.rpartition("|")[0] or parent.namespace, task, is_node=True)
        else:
            run = replace(parent, is_node=False, call=None, timer=None)
            if parent.call:
                run.namespace, run.is_in_tool, run.failed_calls = parent.call[1], True, []
        run.metadata, run.agent = metadata, metadata.get("lc_agent_name")
        self._runs[run_id] = run
        return run

    def _end(self, run_id: UUID, error: BaseException | None = None) -> None:
        if (run := self._runs.pop(run_id, None)) is None:
            return
        root = run.root
        try:
            # In a node, the graph may still turn a tool's error into the message that the model sees.
            if run.failed_calls and (run.is_node or run.is_in_tool or not run.task or root.run_id == run_id):
                with self._write(run) as batch:
                    while run.failed_calls:
                        tools.record_failure(batch, run.failed_calls.pop())
            is_refused = isinstance(error, ToolAlreadyStartedError | GraphBubbleUp)
            if root.run_id == run_id and not root.is_paused and not is_refused and not run.task:
                status = {"ok": "completed", "error": "failed"}.get(exit_status(error), "interrupted")
                with self._write(run) as batch:
                    if batch.thread.state.meta.head.seq and batch.thread.state.meta.status != status:
                        batch.events.append(SessionFinished(status=status))
        finally:
            if root.run_id == run_id:
                with root.thread.lock:
                    root.thread.watched_runs -= 1

    def _write(self, run: _Run) -> AbstractContextManager[Batch]:
        return self._threads.write(_session_of(run.root), self._values, run.agent)

    @contextmanager
    def _starting(self, run_id: UUID) -> Iterator[Batch]:
        try:
            with self._write(self._runs[run_id]) as batch:
                yield batch
        except BaseException as error:  # no callback follows a start that raises
            self._end(run_id, error)
            raise

    def _see_state(self, run: _Run, state: Any, final: bool = False) -> None:
        conversation = state.get(CHANNEL) if isinstance(state, dict) else getattr(state, CHANNEL, None)
        if isinstance(conversation, list) and ((given := messages_in(conversation)) or not conversation):
            with self._write(run) as batch:
                lane = batch.lane(run.namespace, given)
                batch.thread.lanes[lane].has_state = True
                batch.settle(batch.keep(given, lane, whole=True), lane, final=final)

    def _record_response(self, run: _Run, response: LLMResult) -> None:
        """Several choices are one response, and each repeats its usage."""
        replies = _replies(response)
        with self._write(run) as batch:
            billing = _billing(batch, run)
            for reply in () if _is_summarizing(run) else replies:  # a summary is recorded as the state holds it
                form = batch.record(reply, billing["agent_id"], model=model_of(reply) or billing["model"])
                billing.setdefault("message_uuid", form.entry.uuid)
            output = response.llm_output or {}
            billing["model"] = output.get("model_name") or billing["model"]
            if not replies or came_from_cache(replies[0]):
                return
            if not getattr(replies[0], "usage_metadata", None) and "prompt_tokens" in (output.get("token_usage") or {}):
                batch.events.append(Usage.from_openai_chat(output["token_usage"], **billing))
            else:
                batch.events.append(usage_of(replies[0], **billing))

    def _refuse_repeat(self, root: _Root, calls: set[CallKey]) -> None:
        for key in () if self._rerun_tools else calls:
            call = root.started_earlier.get(key)
            if call and key in root.thread.started and self._threads.side_effects.get(call["name"]) != "read_only":
                raise ToolAlreadyStartedError(
                    f"In session {_session_of(root)!r}, tool {call['name']!r} was started by a run that did not end, "
                    "and may have taken effect. Call the handler's close_orphans(graph, config) to go on without it, "
                    "or pass rerun_tools=True."
                )


def _session_of(root: _Root) -> str:
    return root.thread.folder.session_id


def _record_prompt(batch: Batch, run: _Run, prompt: list[BaseMessage]) -> None:
    """Where a graph keeps the conversation, a prompt only adds to it for one call. Elsewhere it is the conversation."""
    lane_id = batch.lane(run.namespace)
    lane = batch.thread.lanes[lane_id]
    if not (run.task and lane.has_state):
        batch.settle(batch.keep(prompt, lane_id, whole=True), lane_id, final=True)
        return
    unknown = (message for message, form in batch.find(prompt, lane_id, whole=True) if form is None)
    extra = [{"role": role_of(message), "content": message.content} for message in unknown]
    if extra and extra != lane.extra_input:
        lane.extra_input = extra
        batch.events.append(Custom(name="model_input", data=extra, agent_id=lane_id, agent=run.agent))


def _is_summarizing(run: _Run) -> bool:
    return run.metadata.get("lc_source") == "summarization"


def _billing(batch: Batch, run: _Run) -> Json:
    requested = {"model": run.metadata.get("ls_model_name"), "provider": run.metadata.get("ls_provider")}
    return requested | {"agent_id": batch.lane(run.namespace), "agent": run.agent}


def _replies(response: LLMResult | None) -> list[BaseMessage]:
    generations = [each for choices in response.generations for each in choices] if response else []
    return [getattr(each, "message", None) or AIMessage(each.text) for each in generations]


def _written(output: Any) -> list[BaseMessage]:
    """The messages that a node or a tool adds to the state."""
    if isinstance(output, list):
        return [message for each in output for message in _written(each)]
    update = output.update if isinstance(output, Command) else output
    return messages_in(update.get(CHANNEL, [])) if isinstance(update, dict) else []
