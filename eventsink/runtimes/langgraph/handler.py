"""This module turns LangChain's callbacks into events."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import PULL
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from eventsink.errors import AlreadyResumedError, EventSinkError, MaskedArgumentsError
from eventsink.events import SideEffect
from eventsink.events.values import Json
from eventsink.recording.channel import Target, only_sink
from eventsink.runtimes.langgraph import claims, nodes, pauses, tools
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.callers import blocking_callback, quick_callback
from eventsink.runtimes.langgraph.messages import CHANNEL, messages_in, written_by
from eventsink.runtimes.langgraph.models import ModelRun, model_call
from eventsink.runtimes.langgraph.runs import CallbackRun, RootRun
from eventsink.runtimes.langgraph.thread import LaneCallKey
from eventsink.runtimes.langgraph.threads import ThreadCache
from eventsink.runtimes.langgraph.values import LenientValueCodec
from eventsink.session.writer import SessionWriter
from eventsink.storage.ids import new_session_id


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
        tags: Tags for each response and for the session. Those of `tagged` override them.
        repeat_approved: Whether a run may resume a pause that another run has resumed, and so run its tools again.
        mend: Whether nodes are given a result for each call that an earlier turn left unanswered.
    """

    raise_error = True  # a tool must not run unrecorded; a lenient sink keeps its own failures from the run
    _may_wait = True  # for a disk, a server or another process, so an async run must call it on a thread

    def __init__(
        self,
        store: Target = None,
        *,
        session_id: str | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        rerun_tools: bool = False,
        tags: Mapping[str, str] | None = None,
        repeat_approved: bool = False,
        mend: bool = True,
    ) -> None:
        self.session_id = session_id or (store.session_id if isinstance(store, SessionWriter) else new_session_id())
        self._threads = ThreadCache(store, side_effects, tags)
        self._rerun_tools, self._repeat_approved, self._mend = rerun_tools, repeat_approved, mend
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
        with self._threads.new_run(str(config["configurable"]["thread_id"])).write(self._values) as batch:
            missing = tools.close_orphans(batch, known)
        if missing:
            graph.update_state(config, {CHANNEL: missing}, as_node=as_node)
        return [message for message in missing if isinstance(message, ToolMessage)]

    @blocking_callback
    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Begin following a chain, graph or node. A node's `inputs` update the context, and a graph's claim a pause.

        `run_id` identifies the run, and `kwargs` holds its parent's id and its metadata. `serialized` is not used.

        Raises:
            AlreadyResumedError: The graph would resume a pause that another run has claimed.
        """
        if self._is_set_aside():
            return
        with self._starting(run_id, kwargs) as run:
            if not run.task:
                self._start_outside_graph(run, run_id, inputs, kwargs.get("name") or "")
            elif run.is_node and run.metadata.get("langgraph_node") != START and nodes.has_messages(inputs):
                is_state = PULL in run.metadata.get("langgraph_path", ())  # a `Send` is not the state
                with self._write(run) as batch:
                    nodes.start(batch, run.namespace, inputs, is_state=is_state, mend=self._mend)

    @blocking_callback
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Record the messages in `outputs`, and end the run `run_id`. `kwargs` is not used."""
        if (run := self._runs.get(run_id)) is None:
            return
        try:
            if run.is_node and (given := written_by(outputs)):
                with self._write(run) as batch:
                    batch.find_or_record(given, batch.lane(run.namespace, given))
            elif run.root.run_id == run_id and run.root.thread.lanes[None].has_state and nodes.has_messages(outputs):
                with self._write(run) as batch:
                    nodes.record_state(batch, run.namespace, outputs, final=not run.root.is_paused, mend=self._mend)
        finally:
            self._end(run_id)

    @blocking_callback
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the run `run_id`, which raised `error`. `kwargs` is not used."""
        run = self._runs.get(run_id)
        try:
            if run and run.is_node and not run.namespace and (asked := pauses.questions_in(error, run.root.thread)):
                run.root.has_asked = True
                with self._write(run) as batch:
                    pauses.note_questions(batch, asked)
        finally:
            self._end(run_id, error)

    @blocking_callback
    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **kwargs: Any) -> None:
        """Begin following a retriever, so that a model which it calls is recorded in the same session.

        `run_id` identifies the run, and `kwargs` holds its parent's id and its metadata. `serialized` and `query` are
        not used.
        """
        if not self._is_set_aside():
            self._start(run_id, kwargs)

    @blocking_callback
    def on_retriever_end(self, documents: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """End the retriever's run `run_id`. `documents` and `kwargs` are not used."""
        self._end(run_id)

    @blocking_callback
    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the retriever's run `run_id`, which raised `error`. `kwargs` is not used."""
        self._end(run_id, error)

    @blocking_callback
    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any) -> None:
        """Put a completion model's request on record, with its `prompts` as user messages.

        `serialized`, `run_id` and `kwargs` are as for `on_chat_model_start`.
        """
        self.on_chat_model_start(serialized, [[HumanMessage(text) for text in prompts]], run_id=run_id, **kwargs)

    @blocking_callback
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        """Put a chat model's request on record before it is sent.

        Args:
            serialized: The model's description.
            messages: What the model is sent.
            run_id: The id of the model's run.
            kwargs: The request's parameters, the parent run's id and the metadata.

        Raises:
            BudgetExceededError: A budget refuses the request.
        """
        if self._is_set_aside():
            return
        with self._starting(run_id, kwargs) as run, self._write(run) as batch:
            call, lane = model_call(serialized, messages[0], kwargs), batch.lane(run.namespace)
            sets_tools = lane is None and not run.root.has_set_tools and bool(call.parameters.get("tools"))
            model = ModelRun(call, lane, is_summarizing=run.is_summarizing)
            model.start(batch, is_in_graph=bool(run.task), sets_tools=sets_tools, node=run.node)
            run.model, run.root.has_set_tools = model, run.root.has_set_tools or sets_tools

    @quick_callback
    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **kwargs: Any) -> None:
        """Note the `chunk`, or else the `token`, that the model's run `run_id` has streamed. `kwargs` is not used."""
        if (run := self._runs.get(run_id)) and run.model:
            run.model.hear_chunk(chunk.text if chunk else str(token), getattr(chunk, "message", None))

    @quick_callback
    def on_stream_event(self, event: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Note the text in an `event` that the model's run `run_id` has streamed. `kwargs` is not used."""
        if (run := self._runs.get(run_id)) and run.model:
            run.model.hear_event(event)

    @blocking_callback
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        """Record the replies and usage in `response`, and end the run `run_id`. `kwargs` is not used."""
        try:
            if (run := self._runs.get(run_id)) and run.model:
                with self._ending(run, run.model) as batch:
                    run.model.finish(batch, response)
        finally:
            self._end(run_id)

    @blocking_callback
    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End the model's run `run_id`, which raised `error`, with what it had streamed. `kwargs` is not used."""
        try:
            if (run := self._runs.get(run_id)) and run.model:
                with self._ending(run, run.model) as batch:
                    run.model.fail(batch, error)
        finally:
            self._end(run_id, error)

    @blocking_callback
    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        """Store a tool's call before the tool runs.

        Args:
            serialized: The tool's description, which gives its name.
            input_str: The tool's input, which is used if `kwargs` has no `inputs`.
            run_id: The id of the tool's run.
            kwargs: The call's id and arguments, the parent run's id and the metadata.

        Raises:
            ToolAlreadyStartedError: An earlier run started this call, and it is not safe to repeat.
            MaskedArgumentsError: Redaction has changed the call's arguments.
        """
        if self._is_set_aside():
            return
        name = (serialized or {}).get("name") or kwargs.get("name") or ""
        call_id, arguments = kwargs.get("tool_call_id"), input_str if kwargs.get("inputs") is None else kwargs["inputs"]
        with self._starting(run_id, kwargs) as run:
            # A claimant whose lease has expired looks dead, so another run may have been let in to start the call.
            claimed_at, sink = run.root.claimed_calls.get(call_id), self._threads.sink
            strict = (claimed_at is not None or sink.internals.strict) and not sink.bus.batch_signal.is_muted
            with run.root.writer.write(self._values, run.agent, strict=strict) as batch:
                if claimed_at is not None and not run.root.repeats_calls:
                    tools.refuse_started_since(batch, call_id, claimed_at)
                if run.task:
                    self._refuse_repeat(batch, run.root, {key for key in batch.thread.started if key[1] == call_id})
                lane = batch.lane(run.namespace)
                run.call, run.tool = tools.start(batch, lane, call_id, name, arguments, is_in_graph=bool(run.task))
                run.root.own_calls.add(run.call)
            run.root.claimed_calls.pop(call_id, None)

    @blocking_callback
    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Record `output` as the audited result of the tool's run `run_id`. `kwargs` is not used."""
        try:
            if (run := self._runs.get(run_id)) and run.call and run.tool:
                audit = run.tool.audit()
                with self._write(run) as batch:
                    tools.finish(batch, run.call, audit, output, written_by(output))
        finally:
            self._end(run_id)

    @blocking_callback
    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """Note that the tool's run `run_id` raised `error`. `kwargs` is not used.

        Inside a graph, the result is recorded once the node has had the chance to turn the error into a message.
        """
        run = self._runs.get(run_id)
        if run and run.call and run.tool and not isinstance(error, GraphBubbleUp):
            run.root.thread.failures[run.call] = run.tool.audit(error)
            run.failed_calls.append(run.call)
        try:
            if run and run.call and isinstance(error, GraphInterrupt):
                with self._write(run) as batch:
                    asked = {"id": run.call[1], "interrupts": pauses.questions_in(error, batch.thread)}
                    batch.save("tool_asked", asked, agent_id=run.call[0])
        finally:
            self._end(run_id, error)

    @blocking_callback
    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        """Record the pause that `event` reports, unless it is a subgraph's."""
        if (run := self._runs.get(event.run_id)) and not event.checkpoint_ns:
            run.root.is_paused = True
            with self._write(run) as batch:
                if batch.thread.pauses.asked or not (event.interrupts and run.root.has_asked):  # else it has its answer
                    asked = pauses.questions_of(event.interrupts)
                    pauses.pause(
                        batch, event.checkpoint_id, asked, self._pause_reason(asked) if asked else event.status
                    )

    @blocking_callback
    def on_resume(self, event: GraphResumeEvent) -> None:
        """Check that the step which `event` resumes may run again, unless it is a subgraph's.

        Raises:
            ToolAlreadyStartedError: An earlier run started one of the open calls, and it is not safe to repeat.
        """
        if (run := self._runs.get(event.run_id)) and not event.checkpoint_ns:
            with self._write(run) as batch:
                self._refuse_repeat(batch, run.root, {(c.agent_id, c.tool_call_id) for c in batch.thread.open_calls()})

    def _pause_reason(self, questions: Json) -> str:
        return "interrupt"

    def _is_set_aside(self) -> bool:
        """Return whether this run belongs to a rerun that another handler records."""
        return only_sink.get() not in (None, self._threads.sink)

    def _start(self, run_id: UUID, details: Json) -> CallbackRun:
        metadata, parent = details.get("metadata") or {}, self._runs.get(details.get("parent_run_id"))
        session_id = parent.root.thread.session_id if parent else self.session_id
        session_id = session_id if metadata.get("thread_id") is None else str(metadata["thread_id"])
        if parent and session_id == parent.root.thread.session_id:
            run = parent.child(metadata)
        else:
            run = RootRun.begin(run_id, self._threads.new_run(session_id), metadata, has_parent=parent is not None)
        self._runs[run_id] = run
        return run

    @contextmanager
    def _starting(self, run_id: UUID, details: Json) -> Iterator[CallbackRun]:
        try:
            yield self._start(run_id, details)
        except BaseException as error:  # no callback follows a start that raises
            self._end(run_id, error)
            raise

    def _start_outside_graph(self, run: CallbackRun, run_id: UUID, inputs: Any, name: str) -> None:
        """Claim the pause that a graph's input resumes, or else abandon it.

        A loser stops here, before it reads or writes a checkpoint.
        """
        root = run.root
        root.thread.handled_inputs[run_id] = inputs, root.writer.recorder
        if "ls_integration" not in run.metadata or name.endswith("UpdateState"):  # it is not a graph
            return
        root.is_paused = root.has_asked = False
        if claims.resumes(inputs):
            checkpoint_id = run.metadata.get("checkpoint_id")
            resuming = claims.ResumingRun(inputs, checkpoint_id, self._repeat_approved, has_handler=True)
            try:
                run.claim_mark = claims.claim(root.writer, self._values, resuming)
            except EventSinkError as error:
                root.has_no_claim = not isinstance(error, MaskedArgumentsError)
                raise
            with root.thread.lock:
                open_ids = [call.tool_call_id for call in root.thread.open_calls()] if run.claim_mark else []
                root.claimed_calls = dict.fromkeys(open_ids, root.thread.state.meta.head.seq)
            root.repeats_calls = self._repeat_approved and resuming.answer is not None
        elif root.thread.pauses.latest or root.thread.pauses.asked:
            with self._write(run) as batch:
                pauses.abandon(batch)

    def _end(self, run_id: UUID, error: BaseException | None = None) -> None:
        if (run := self._runs.pop(run_id, None)) is None:
            return
        root, is_root = run.root, run.root.run_id == run_id
        with ExitStack() as cleanup:
            cleanup.callback(root.thread.handled_inputs.pop, run_id, None)
            if run.claim_mark:
                cleanup.callback(run.claim_mark.close)
            if run.model and run.model.request.is_open:  # it was cancelled as it started
                with self._ending(run, run.model) as batch:
                    batch.step.fail_request(run.model.request, "cancelled before it was sent", status="refused")
            # In a node, the graph may still turn a tool's error into the message that the model sees.
            if run.failed_calls and (run.is_node or run.is_in_tool or not run.task or is_root):
                with self._write(run) as batch:
                    while run.failed_calls:
                        tools.record_failure(batch, run.failed_calls.pop())
            root.is_over |= (
                is_root and not run.task and not isinstance(error, tools.ToolAlreadyStartedError | GraphBubbleUp)
            )
            failure = error if is_root else None
            # A request that a node left running in the background is waited for, since its usage is still to come.
            if root.is_over and (failure or not root.writer.recorder.internals.requests):
                root.is_over = False
                self._finish(run, failure)

    def _finish(self, run: CallbackRun, error: BaseException | None) -> None:
        root = run.root
        if root.has_no_claim or isinstance(error, AlreadyResumedError) or (root.is_paused and not error):
            return
        with self._write(run) as batch:
            meta = batch.thread.state.meta
            if root.has_asked and batch.thread.pauses.asked:
                pauses.pause(batch, batch.thread.latest_checkpoint())
            if isinstance(error, GeneratorExit) and root.has_asked:  # its caller has stopped reading at the pause
                return
            if error or (meta.head.seq and meta.status != "completed"):
                batch.step.finish(error)

    def _write(self, run: CallbackRun) -> AbstractContextManager[ThreadWrite]:
        return run.root.writer.write(self._values, run.agent)

    @contextmanager
    def _ending(self, run: CallbackRun, model: ModelRun) -> Iterator[ThreadWrite]:
        """Yield the write that ends a request. If it cannot be stored, the request counts as lost."""
        try:
            with self._write(run) as batch:
                yield batch
        finally:
            if model.request.is_open:
                run.root.writer.recorder.internals.give_up(model.request)

    def _refuse_repeat(self, batch: ThreadWrite, root: RootRun, calls: set[LaneCallKey]) -> None:
        if not (self._rerun_tools or root.repeats_calls):
            tools.refuse_repeat(batch, calls - root.own_calls)
