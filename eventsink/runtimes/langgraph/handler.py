"""This module turns LangChain's callbacks into events."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from eventsink.errors import EventSinkError
from eventsink.events import SessionFinished, SideEffect
from eventsink.events.values import Json
from eventsink.recording.audit import SESSION_STATUS, exit_status
from eventsink.recording.channel import Target
from eventsink.runtimes.langgraph import models, pauses, tools
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import CHANNEL, messages_in, written_by
from eventsink.runtimes.langgraph.runs import CallbackRun, RootRun
from eventsink.runtimes.langgraph.thread import LaneCallKey
from eventsink.runtimes.langgraph.threads import ThreadCache
from eventsink.runtimes.langgraph.values import LenientValueCodec
from eventsink.session.writer import SessionWriter
from eventsink.storage.ids import new_session_id


class ToolAlreadyStartedError(EventSinkError):
    """The handler raises this error when resuming a graph would run a tool that an earlier run had started."""


class EventSinkCallbackHandler(GraphCallbackHandler):
    """This handler records models, tools and graphs, sync or async, in any number of runs at once.

    A run is recorded in the session that its `thread_id` names. LangChain calls the `on_*` methods itself.

    Args:
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, durability, redaction and failure
            policy apply.
        session_id: The session for runs without a `thread_id`. The default is the writer's session, or a new id.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        rerun_tools: Whether a resumed graph may repeat a tool that may already have taken effect.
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
        self._threads, self._rerun_tools = ThreadCache(store, side_effects), rerun_tools
        self._values = LenientValueCodec(JsonPlusSerializer())
        self._runs: dict[UUID | None, CallbackRun] = {}

    def close_orphans(self, graph: Any, config: RunnableConfig, *, as_node: str = "tools") -> list[ToolMessage]:
        """Answer the calls that a crash left unanswered, without running them, and return the answers.

        A tool that had finished gets its recorded result. Any other is answered as interrupted.

        Args:
            graph: The compiled graph, whose state is updated.
            config: The config that names the thread.
            as_node: The node that runs the graph's tools.
        """
        # Ask for the checkpoint by its id, to leave out the unfinished step's writes, which an update drops.
        known = messages_in(graph.get_state(graph.get_state(config).config).values.get(CHANNEL, []))
        with self._threads.write(str(config["configurable"]["thread_id"]), self._values) as batch:
            missing = tools.close_orphans(batch, known)
        if missing:
            graph.update_state(config, {CHANNEL: missing}, as_node=as_node)
        return [message for message in missing if isinstance(message, ToolMessage)]

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Begin following a chain, graph or node. A node's `inputs` update the context.

        `run_id` identifies the run, and `kwargs` holds its parent's id and its metadata. `serialized` is not used.
        """
        run = self._start(run_id, kwargs)
        if isinstance(inputs, Command) and not run.task:
            run.root.answer = inputs.resume
        elif run.is_node and run.metadata.get("langgraph_node") == START:
            if run.root.thread.interrupt and not run.namespace:  # new input abandons a pause
                with self._write(run) as batch:
                    pauses.resume(batch)
        elif run.is_node and "__pregel_pull" in run.metadata.get("langgraph_path", ()):  # a `Send` is not the state
            self._record_state(run, inputs)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Record the messages in `outputs`, and end the run `run_id`. `kwargs` is not used."""
        if (run := self._runs.get(run_id)) is None:
            return
        try:
            if run.is_node and (given := written_by(outputs)):
                with self._write(run) as batch:
                    batch.find_or_record(given, batch.lane(run.namespace, given))
            elif run.root.run_id == run_id and run.root.thread.lanes[None].has_state:
                self._record_state(run, outputs, final=not run.root.is_paused)
        finally:
            self._end(run_id)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the run `run_id`, which raised `error`. `kwargs` is not used."""
        self._end(run_id, error)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **kwargs: Any) -> None:
        """Begin following a retriever, so that a model which it calls is recorded in the same session.

        `run_id` identifies the run, and `kwargs` holds its parent's id and its metadata. `serialized` and `query` are
        not used.
        """
        self._start(run_id, kwargs)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """End the retriever's run `run_id`. `documents` and `kwargs` are not used."""
        self._end(run_id)

    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the retriever's run `run_id`, which raised `error`. `kwargs` is not used."""
        self._end(run_id, error)

    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        """Record a completion model's `prompts` as user messages.

        `run_id` identifies the run, and `kwargs` holds its parent's id and its metadata. `serialized` is not used.
        """
        self.on_chat_model_start(serialized, [[HumanMessage(text) for text in prompts]], run_id=run_id, **kwargs)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        """Record what is new in the `messages` that are sent to a chat model.

        `run_id` identifies the run, and `kwargs` holds its parent's id and its metadata. `serialized` is not used.
        """
        run = self._start(run_id, kwargs)
        if not run.is_summarizing:
            with self._starting(run_id) as batch:
                models.record_prompt(batch, run, messages[0])

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        """Record the replies and usage in `response`, and end the run `run_id`. `kwargs` is not used."""
        try:
            with self._write(run := self._runs[run_id]) as batch:
                models.record_response(batch, run, response)
        finally:
            self._end(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the model's run `run_id`, which raised `error`, and record any partial usage in `kwargs`."""
        try:
            if run := self._runs.get(run_id):
                with self._write(run) as batch:
                    models.record_broken_response(batch, run, kwargs.get("response"))
        finally:
            self._end(run_id, error)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        """Store a tool's call before the tool runs.

        Args:
            serialized: The tool's description, which gives its name.
            input_str: The tool's input, which is used if `kwargs` has no `inputs`.
            run_id: The id of the tool's run.
            kwargs: The call's id and arguments, the parent run's id and the metadata.

        Raises:
            ToolAlreadyStartedError: An earlier run started this call, and it is not safe to repeat.
        """
        run, name = self._start(run_id, kwargs), (serialized or {}).get("name") or kwargs.get("name") or ""
        call_id, arguments = kwargs.get("tool_call_id"), input_str if kwargs.get("inputs") is None else kwargs["inputs"]
        with self._starting(run_id) as batch:
            if run.task:
                self._refuse_repeat(run.root, {key for key in batch.thread.started if key[1] == call_id})
            lane = batch.lane(run.namespace)
            run.call, run.timer = tools.start(batch, lane, call_id, name, arguments, is_in_graph=bool(run.task))

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Record `output` as the audited result of the tool's run `run_id`. `kwargs` is not used."""
        try:
            if (run := self._runs.get(run_id)) and run.call and run.timer:
                audit = run.timer.finish()
                with self._write(run) as batch:
                    tools.finish(batch, run.call, audit, output, written_by(output))
        finally:
            self._end(run_id)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """Note that the tool's run `run_id` raised `error`. `kwargs` is not used.

        Inside a graph, the result is recorded once the node has had the chance to turn the error into a message.
        """
        run = self._runs.get(run_id)
        if run and run.call and run.timer and not isinstance(error, GraphBubbleUp):
            run.root.thread.failures[run.call] = run.timer.finish(error)
            run.failed_calls.append(run.call)
        self._end(run_id, error)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        """Record the pause that `event` reports, unless it is a subgraph's."""
        if (run := self._runs.get(event.run_id)) and not event.checkpoint_ns:
            run.root.is_paused = True
            with self._write(run) as batch:
                reason = "interrupt" if event.interrupts else event.status
                pauses.pause(batch, event.checkpoint_id, event.interrupts, reason)

    def on_resume(self, event: GraphResumeEvent) -> None:
        """Record the end of the pause that `event` reports, with any approvals, unless it is a subgraph's.

        Raises:
            ToolAlreadyStartedError: An earlier run started one of the open calls, and it is not safe to repeat.
        """
        if (run := self._runs.get(event.run_id)) and not event.checkpoint_ns:
            with self._write(run) as batch:
                self._refuse_repeat(run.root, {(c.agent_id, c.tool_call_id) for c in batch.thread.open_calls()})
                pauses.resume(batch, run.root.answer)

    def _start(self, run_id: UUID, details: Json) -> CallbackRun:
        metadata, parent = details.get("metadata") or {}, self._runs.get(details.get("parent_run_id"))
        session_id = parent.root.session_id if parent else self.session_id
        session_id = session_id if metadata.get("thread_id") is None else str(metadata["thread_id"])
        if parent and session_id == parent.root.session_id:
            run = parent.child(metadata)
        else:
            with self._threads.read(session_id) as thread:
                run = RootRun.begin(run_id, thread, metadata, has_parent=parent is not None)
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
                status = SESSION_STATUS[exit_status(error)]
                with self._write(run) as batch:
                    if batch.thread.state.meta.head.seq and batch.thread.state.meta.status != status:
                        batch.events.append(SessionFinished(status=status))
        finally:
            if root.run_id == run_id:
                with root.thread.lock:
                    root.thread.handler_runs -= 1

    def _write(self, run: CallbackRun) -> AbstractContextManager[ThreadWrite]:
        return self._threads.write(run.root.session_id, self._values, run.agent)

    @contextmanager
    def _starting(self, run_id: UUID) -> Iterator[ThreadWrite]:
        try:
            with self._write(self._runs[run_id]) as batch:
                yield batch
        except BaseException as error:  # no callback follows a start that raises
            self._end(run_id, error)
            raise

    def _record_state(self, run: CallbackRun, state: Any, final: bool = False) -> None:
        conversation = state.get(CHANNEL) if isinstance(state, dict) else getattr(state, CHANNEL, None)
        if isinstance(conversation, list) and ((given := messages_in(conversation)) or not conversation):
            with self._write(run) as batch:
                lane = batch.lane(run.namespace, given)
                batch.thread.lanes[lane].has_state = True
                batch.set_context(batch.find_or_record(given, lane, whole=True), lane, final=final)

    def _refuse_repeat(self, root: RootRun, calls: set[LaneCallKey]) -> None:
        for key in () if self._rerun_tools else calls:
            call = root.started_earlier.get(key)
            if call and key in root.thread.started and self._threads.side_effects.get(call["name"]) != "read_only":
                raise ToolAlreadyStartedError(
                    f"In session {root.session_id!r}, tool {call['name']!r} was started by a run that did not end, "
                    "and may have taken effect. Call the handler's close_orphans(graph, config) to go on without it, "
                    "or pass rerun_tools=True."
                )
