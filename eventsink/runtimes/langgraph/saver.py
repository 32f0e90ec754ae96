"""This module implements LangGraph's checkpointer interface, with a session for each thread."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events import ContextSet, InterruptCleared, Message, SessionStarted, SideEffect, ToolResult, new_uuid
from eventsink.events.values import Json
from eventsink.recording.channel import Target
from eventsink.runtimes.langgraph import checkpoints, pairing, removal
from eventsink.runtimes.langgraph.saver_runs import SaverOptions, SaverRun
from eventsink.runtimes.langgraph.thread import CheckpointKey, GraphThread
from eventsink.runtimes.langgraph.threads import ThreadCache
from eventsink.runtimes.langgraph.values import RUNTIME, ValueCodec
from eventsink.session.many import SkippedSession
from eventsink.threads import in_thread


class EventSinkSaver(BaseCheckpointSaver[int]):
    """This checkpointer keeps each LangGraph thread in the session with the same id.

    Each message is stored once, as an event, and checkpoints refer to it.

    Args:
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, durability, redaction and failure
            policy apply.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        serde: The serializer for state that is not plain data. An `EncryptedSerializer` is refused.
        tags: Tags for the session, and for each response that no handler records.
        repeat_approved: Whether a run that has no handler may resume a pause that another run has resumed.
        mend: Whether a new turn first gets a result for each call that an earlier run left unanswered.
    """

    def __init__(
        self,
        store: Target = None,
        *,
        side_effects: Mapping[str, SideEffect] | None = None,
        serde: SerializerProtocol | None = None,
        tags: Mapping[str, str] | None = None,
        repeat_approved: bool = False,
        mend: bool = True,
    ) -> None:
        if isinstance(serde, EncryptedSerializer):
            raise InvalidArgumentError("A log holds messages as plain text, whatever the serde. Encrypt the disk.")
        super().__init__(serde=serde)
        self._threads = ThreadCache(store, side_effects, tags)
        self._options = SaverOptions(self._threads, repeat_approved, mend)

    @property
    def _values(self) -> ValueCodec:
        return ValueCodec(self.serde)  # LangGraph copies a saver to give it a stricter serde

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Return the checkpoint that `config` names, by default the thread's latest, or None if there is none."""
        thread_id, namespace = _thread_and_namespace(config)
        return SaverRun.of(self._options, thread_id, config, reads=True).get(self._values, namespace, config)

    def messages(
        self, thread_id: str, *, turns: int | None = None, clean_surrogates: bool = False
    ) -> builtins.list[BaseMessage]:
        """Return a thread's conversation, fit to send to a model.

        A call that has no result and awaits no approval is answered as interrupted, and a result without a call is left
        out.

        Args:
            thread_id: The thread to read.
            turns: Return only this many whole turns, from the end.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
        """
        with self._threads.new_run(str(thread_id)).read() as thread:
            return pairing.history(thread, self._values, turns, clean_surrogates)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Yield checkpoints, newest first.

        Args:
            config: The thread, namespace and checkpoint id to match. Without a thread id, every session that has saved
                state is read.
            filter: Metadata values that a checkpoint must have.
            before: A config that names a checkpoint. Only older ones are listed.
            limit: The most checkpoints to yield.
        """
        chosen = (config or {}).get("configurable", {})
        end = get_checkpoint_id(before) if before else None

        def is_wanted(namespace: str, checkpoint_id: str, data: Json) -> bool:
            return (
                chosen.get("checkpoint_ns") in (None, namespace)
                and chosen.get("checkpoint_id") in (None, checkpoint_id)
                and (end is None or checkpoint_id < end)
                and all(self._values.decode(data["metadata"].get(key)) == each for key, each in (filter or {}).items())
            )

        found = []
        for thread_id in [str(chosen["thread_id"])] if "thread_id" in chosen else self._thread_ids():
            with self._threads.new_run(thread_id).read() as thread:
                found += [
                    (id_, thread_id, ns) for ns, id_, data in checkpoints.all_in(thread) if is_wanted(ns, id_, data)
                ]
        for checkpoint_id, thread_id, namespace in islice(sorted(found, reverse=True), limit and max(limit, 0)):
            with self._threads.new_run(thread_id).read() as thread:
                saved = checkpoints.read(thread, self._values, namespace, checkpoint_id)
            if saved:
                yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, and return the config that names it.

        Args:
            config: The thread, the namespace and the parent checkpoint.
            checkpoint: The checkpoint to store.
            metadata: The checkpoint's metadata.
            new_versions: The channels that changed in this step, with their versions.
        """
        (thread_id, namespace), parent = _thread_and_namespace(config), get_checkpoint_id(config)
        metadata = get_checkpoint_metadata(config, metadata)
        run = SaverRun.of(self._options, thread_id, config)
        run.put(self._values, namespace, parent, checkpoint, metadata, new_versions)
        return checkpoints.config_of(thread_id, namespace, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store the pending writes of one task.

        Args:
            config: The checkpoint that the task started from.
            writes: Pairs of a channel and the value written to it.
            task_id: The id of the task.
            task_path: The task's path in the graph.
        """
        (thread_id, namespace), checkpoint_id = _thread_and_namespace(config), config["configurable"]["checkpoint_id"]
        run = SaverRun.of(self._options, thread_id, config)
        run.put_writes(self._values, namespace, checkpoint_id, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        """Hide all checkpoints of `thread_id` from LangGraph. The history stays until `EventStore.delete` erases it."""
        self._remove(thread_id, lambda thread: {*thread.writes, *checkpoints.keys_of(thread)})

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Hide the checkpoints that the runs in `run_ids` made, in every thread.

        If a session cannot be read, this deals with all the others and then raises `EventSinkError`.
        """
        wanted = set(map(str, run_ids))
        located = self._threads.sink.store.locate(map(checkpoints.run_key, wanted))

        def of_the_runs(thread: GraphThread) -> Iterator[CheckpointKey]:
            for namespace, checkpoint_id, data in checkpoints.all_in(thread):
                if str(self._values.decode(data["metadata"].get("run_id"))) in wanted:
                    yield namespace, checkpoint_id

        for thread_id in located.events:
            self._remove(thread_id, of_the_runs)
        _refuse_skipped(located.skipped_sessions if wanted else [])

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Hide old checkpoints from LangGraph.

        Args:
            thread_ids: The threads to prune.
            strategy: `"keep_latest"` keeps each namespace's latest checkpoint and any that it needs. `"delete"` keeps
                none.
        """
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgumentError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}.")
        for thread_id in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._remove(
                    thread_id, lambda thread: checkpoints.keys_of(thread) - set(removal.needed_by_latest(thread))
                )

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy the checkpoints and messages of `source_thread_id` to `target_thread_id`.

        The copy is a fork: it names its parent session, and adds nothing to any total.
        """
        source_id, target_id = str(source_thread_id), str(target_thread_id)
        with self._threads.new_run(source_id).read() as source:
            if source_id == target_id or not checkpoints.keys_of(source):
                return
            contexts = {name: [entry.uuid for entry in lane.context] for name, lane in source.lanes.items()}
            events = list(islice(self._threads.sink.store.session(source_id), source.state.meta.head.seq))
        with self._threads.new_run(target_id).write(self._values) as batch:
            batch.step.add(SessionStarted(parent_session_id=source_id))
            for event in events:
                if isinstance(event, Message | ToolResult) and event.uuid not in batch.thread.entries:
                    batch.step.add(event.replace(inherited=True))
                elif event.native_format == RUNTIME or isinstance(event, InterruptCleared):
                    batch.step.add(event.replace(inherited=True, uuid=new_uuid()))
            batch.step.add(*(ContextSet(ranges=[*uuids], agent_id=lane) for lane, uuids in contexts.items()))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Run `get_tuple` for `config` in a worker thread."""
        SaverRun.of(self._options, _thread_and_namespace(config)[0], config, reads=True)  # while the caller is in sight
        return await in_thread(self.get_tuple, config)

    async def amessages(
        self, thread_id: str, *, turns: int | None = None, clean_surrogates: bool = False
    ) -> builtins.list[BaseMessage]:
        """Run `messages` in a worker thread, with the same `thread_id`, `turns` and `clean_surrogates`."""
        return await in_thread(self.messages, thread_id, turns=turns, clean_surrogates=clean_surrogates)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """Run `list` in a worker thread, with the same `config`, `filter`, `before` and `limit`."""
        found = self.list(config, filter=filter, before=before, limit=limit)
        while saved := await in_thread(lambda: next(found, None)):
            yield saved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Run `put` in a worker thread, with the same `config`, `checkpoint`, `metadata` and `new_versions`."""
        return await in_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Run `put_writes` in a worker thread, with the same `config`, `writes`, `task_id` and `task_path`."""
        await in_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        """Run `delete_thread` for `thread_id` in a worker thread."""
        await in_thread(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Run `delete_for_runs` for `run_ids` in a worker thread."""
        await in_thread(self.delete_for_runs, run_ids)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Run `prune` in a worker thread, with the same `thread_ids` and `strategy`."""
        await in_thread(self.prune, thread_ids, strategy=strategy)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Run `copy_thread` from `source_thread_id` to `target_thread_id` in a worker thread."""
        await in_thread(self.copy_thread, source_thread_id, target_thread_id)

    def _thread_ids(self) -> builtins.list[str]:
        sessions = self._threads.sink.store.sessions()
        _refuse_skipped(sessions.skipped_sessions)
        return [meta.id for meta in sessions if "state_saved" in meta.event_counts]

    def _remove(self, thread_id: str, choose: Callable[[GraphThread], Iterable[CheckpointKey]]) -> None:
        with self._threads.new_run(str(thread_id)).write(self._values) as batch:
            removal.remove(batch, set(choose(batch.thread)))


def _refuse_skipped(skipped: Sequence[SkippedSession]) -> None:
    if skipped:
        names = ", ".join(repr(each.session_id) for each in skipped[:5])
        raise EventSinkError(
            f"{len(skipped)} of the sessions could not be read, and may hold checkpoints: {names}. "
            "Run `eventsink verify`, repair them, and try again."
        )


def _thread_and_namespace(config: RunnableConfig) -> tuple[str, str]:
    chosen = config.get("configurable", {})
    if chosen.get("thread_id") is None:
        raise InvalidArgumentError('The config names no thread. Pass {"configurable": {"thread_id": ...}}.')
    return str(chosen["thread_id"]), chosen.get("checkpoint_ns") or ""
