"""This module follows one run of a graph through its calls to the saver, which LangGraph does not tie together."""

from __future__ import annotations

import threading
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_DURABILITY, CONFIG_KEY_RESUMING, CONFIG_KEY_RUNTIME
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
)
from langgraph.checkpoint.serde.types import RESUME
from langgraph.constants import START
from langgraph.types import Command

from eventsink.errors import EventSinkError
from eventsink.runtimes.langgraph import checkpoints, claims, pairing
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.callers import GraphCall, calling_graph
from eventsink.runtimes.langgraph.messages import CHANNEL, fields_of, is_message_list, messages_in
from eventsink.runtimes.langgraph.threads import ThreadCache
from eventsink.runtimes.langgraph.values import ValueCodec

# LangGraph hands its copy of the config to every later call and subgraph, and keeps keys like this out of its output.
_RUN_KEY = "__pregel_eventsink_run"
_PARENT_WAIT_SECONDS = 5.0


class SaverOptions(NamedTuple):
    threads: ThreadCache
    repeat_approved: bool
    mend: bool


class SaverRun:
    """A saver run reads and writes the checkpoints of one run of a graph, its subgraphs included.

    LangGraph saves in the background, and a task's writes can overtake the checkpoint that the task started from. They
    are held back until it comes, so that messages are logged in the order in which they were made.
    """

    def __init__(self, options: SaverOptions, thread_id: str, *, is_graph: bool) -> None:
        self._options, self._run = options, options.threads.new_run(thread_id)
        self._is_graph = self._keeps_order = is_graph  # else it serves a single call, such as one of `update_state`
        self._has_handler: bool | None = None if is_graph else False
        self._knows_input = self._saves_at_exit = False
        self._calls: dict[str, GraphCall] = {}  # by namespace, until the graph has its checkpoint
        self._stored: set[str] = set()
        self._progress = threading.Condition(self._run.thread.lock)
        self._held_back: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._message_ids: dict[Any, Any] = {}
        self._began_at: int | None = None

    @classmethod
    def of(cls, options: SaverOptions, thread_id: str, config: RunnableConfig, *, reads: bool = False) -> SaverRun:
        """Return the run that a call belongs to. A graph's first call `reads`, and begins one. This does no I/O."""
        chosen = config.get("configurable", {})
        call, namespace = calling_graph() if reads else None, chosen.get("checkpoint_ns") or ""
        run: SaverRun | None = chosen.get(_RUN_KEY)
        if not (run and run.serves(options, thread_id)) or (call and not namespace):
            is_graph = bool(call) or (reads and CONFIG_KEY_RUNTIME in chosen)
            run = cls(options, thread_id, is_graph=is_graph)
            if is_graph:
                chosen[_RUN_KEY] = run
        if call:
            call.config["configurable"][_RUN_KEY] = run  # if the thread's id is not text, `config` is only a copy
            run.expect(namespace, call)
        return run

    def serves(self, options: SaverOptions, thread_id: str) -> bool:
        return self._options is options and self._run.thread.session_id == thread_id

    def expect(self, namespace: str, call: GraphCall) -> None:
        """Note that the next read in a namespace is the one with which a graph begins."""
        self._calls[namespace] = call
        if not namespace:
            self._knows_input = True
            handled = [each for given, each in list(self._run.thread.handled_inputs.values()) if given is call.input]
            self._has_handler = bool(handled)
            if handled:  # the handler began first, and both must take a deletion since then to be of their run
                self._run.recorder.internals.log_id = handled[-1].internals.log_id
            self._saves_at_exit = call.config["configurable"].get(CONFIG_KEY_DURABILITY) == "exit"

    def get(self, values: ValueCodec, namespace: str, config: RunnableConfig) -> CheckpointTuple | None:
        """Return a checkpoint. For a graph that begins, this claims its pause or mends its history."""
        call, checkpoint_id = self._calls.pop(namespace, None), get_checkpoint_id(config)
        if self._has_handler is None:
            self._has_handler = bool(self._run.thread.handled_inputs)
        self._run.recorder.internals.was_told_of_deletion |= self._has_handler  # the handler reports it
        if call and not self._has_handler:
            if namespace:
                self._wait_for_root(config)
            elif claims.resumes(call.input):
                self._claim(values, call.input, checkpoint_id)
        with self._run.read() as thread:
            saved = checkpoints.read(thread, values, namespace, checkpoint_id or thread.latest_checkpoint(namespace))
            if not self._run.recorder.internals.is_deleted(thread.state.meta):
                self._message_ids = thread.versions
            if self._began_at is None:
                self._began_at = thread.state.meta.head.seq
            if saved:
                self._stored.add(saved.checkpoint["id"])
        if call and saved and self._options.mend and _brings_new_input(call, saved):
            self._mend(values, namespace, saved.checkpoint["channel_values"], fields_of(call.input))
        return saved

    def put(
        self,
        values: ValueCodec,
        namespace: str,
        parent: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> None:
        """Store a checkpoint, and then the writes that were waiting for it."""
        is_made_here = bool(namespace) or metadata.get("source") == "loop"
        with self._progress:
            with self._write(values, namespace, parent, is_made_here) as batch:
                arguments = namespace, parent, checkpoint, metadata, new_versions
                checkpoints.put(batch, *arguments, has_no_handler=not self._has_handler)
            self._stored.add(checkpoint["id"])
            self._progress.notify_all()
            while waiting := self._held_back.get(checkpoint["id"]):
                waiting.pop(0)()
            self._held_back.pop(checkpoint["id"], None)

    def put_writes(
        self,
        values: ValueCodec,
        namespace: str,
        checkpoint_id: str,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
    ) -> None:
        with self._progress:
            is_stored = checkpoint_id in self._stored or (namespace, checkpoint_id) in self._run.thread.channels
            if task_path and self._keeps_order and not is_stored:
                arguments = values, namespace, checkpoint_id, list(writes), task_id, task_path
                self._held_back[checkpoint_id].append(partial(self.put_writes, *arguments))
                return
            answers = [value for channel, value in writes if channel == RESUME and not task_path]
            if answers and not (namespace or self._has_handler or self._knows_input):
                self._claim(values, Command(resume=answers[-1]), None)  # late, but the best that can be done
            is_made_here = bool(namespace) or (bool(task_path) and not task_path.endswith(START))
            with self._write(values, namespace, checkpoint_id, is_made_here) as batch:
                has_no_handler = not self._has_handler
                checkpoints.put_writes(
                    batch, namespace, checkpoint_id, writes, task_id, task_path, has_no_handler=has_no_handler
                )

    @contextmanager
    def _write(
        self, values: ValueCodec, namespace: str, earlier_id: str | None, is_made_here: bool
    ) -> Iterator[ThreadWrite]:
        """Yield a write. Unless its messages are made here, a caller has passed them in and paid for them elsewhere."""
        run, thread = self._run, self._run.thread
        try:
            with run.write(values) as batch:
                is_unknown = earlier_id and (namespace, earlier_id) not in thread.channels
                if not self._is_graph and is_unknown and run.channel.stored.deleted_at():
                    raise run.recorder.internals.deletion_error()
                if not batch.is_deleted:  # after a deletion, the thread no longer knows which responses it has billed
                    self._message_ids = thread.versions
                if is_made_here and not self._has_handler:
                    batch.billed_ids = ChainMap[Any, Any](self._message_ids, thread.versions)
                batch.began_at = self._began_at
                yield batch
                if batch.is_deleted:
                    self._message_ids = self._message_ids | thread.versions
        except BaseException:
            self._stop_keeping_order()
            raise

    def _stop_keeping_order(self) -> None:
        """Store the writes that wait for a checkpoint, since LangGraph sends no more of those after a failure."""
        self._keeps_order = False
        self._progress.notify_all()
        held_back, self._held_back = self._held_back, defaultdict(list)
        for store in (store for waiting in held_back.values() for store in waiting):
            with suppress(EventSinkError):  # the first failure is being raised
                store()

    def _wait_for_root(self, config: RunnableConfig) -> None:
        """Wait until the checkpoint that a subgraph starts from is stored, so that its messages are known."""
        root_id = config["configurable"].get("checkpoint_map", {}).get("")
        if root_id and self._knows_input and not self._saves_at_exit:
            with self._progress:
                self._progress.wait_for(lambda: root_id in self._stored or not self._keeps_order, _PARENT_WAIT_SECONDS)

    def _claim(self, values: ValueCodec, command: Command[Any] | None, checkpoint_id: str | None) -> None:
        claims.claim(
            self._run,
            values,
            claims.ResumingRun(command, checkpoint_id, self._options.repeat_approved, has_handler=False),
        )

    def _mend(self, values: ValueCodec, namespace: str, channels: dict[str, Any], given: dict[str, Any]) -> None:
        """Mend each conversation in `channels` that the `given` input adds to."""
        thread = self._run.thread
        for name in given.keys() & channels.keys():
            if not is_message_list(conversation := channels[name]):
                continue
            new = messages_in(given[name])
            with thread.lock:
                lane = thread.lane_of.get(namespace, namespace)
                shared = thread.lanes[lane].known.shared_with(conversation) if name == CHANNEL else 0
                if pairing.lane_needs_mending(thread, lane, conversation, shared, new):
                    with self._run.write(values) as batch:
                        channels[name] = pairing.mended(batch, conversation, lane, new)


def _brings_new_input(call: GraphCall, saved: CheckpointTuple) -> bool:
    """Return whether a graph begins a new turn. If not, it runs its unfinished step again."""
    run_id = call.config.get("metadata", {}).get("run_id")
    is_root = not saved.config["configurable"]["checkpoint_ns"]
    comes_back = is_root and run_id is not None and run_id == saved.metadata.get("run_id")
    return not call.config["configurable"].get(CONFIG_KEY_RESUMING, claims.resumes(call.input) or comes_back)
