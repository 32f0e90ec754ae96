"""`EventSinkSaver`: a checkpointer whose threads are sessions."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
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
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME
from langgraph.constants import START

from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events import ContextSet, InterruptCleared, Message, SessionStarted, SideEffect, ToolResult, new_uuid
from eventsink.events.values import Json
from eventsink.index.listing import SkippedSession
from eventsink.runtimes._channel import Target
from eventsink.runtimes.langgraph import pauses
from eventsink.runtimes.langgraph.batch import Batch, Threads
from eventsink.runtimes.langgraph.messages import CHANNEL
from eventsink.runtimes.langgraph.state import StateReader, StateWriter
from eventsink.runtimes.langgraph.thread import RUNTIME, Address, Thread
from eventsink.runtimes.langgraph.values import Values


class EventSinkSaver(BaseCheckpointSaver[int]):
    """Keeps each thread in the session of the same id. A message is one event, to which checkpoints refer.

    `store` is an `EventStore`, a root, or a sink whose bus, durability and redaction then apply.
    """

    def __init__(
        self,
        store: Target = None,
        *,
        side_effects: Mapping[str, SideEffect] | None = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        if isinstance(serde, EncryptedSerializer):
            raise InvalidArgumentError("A log holds messages as plain text, whatever the serde. Encrypt the disk.")
        super().__init__(serde=serde)
        self._threads = Threads(store, side_effects)

    @property
    def _values(self) -> Values:
        return Values(self.serde)  # LangGraph copies a saver to give it a stricter serde

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread_id, namespace = _place(config)
        with self._threads.read(thread_id) as thread:
            checkpoint_id = get_checkpoint_id(config) or max(thread.checkpoints.get(namespace, ()), default="")
            return self._tuple(thread, namespace, checkpoint_id)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first. Without a thread id, it reads every session that has saved state."""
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
            with self._threads.read(thread_id) as thread:
                found += [(id_, thread_id, ns) for ns, id_, data in _checkpoints(thread) if is_wanted(ns, id_, data)]
        for checkpoint_id, thread_id, namespace in islice(sorted(found, reverse=True), limit and max(limit, 0)):
            if saved := self.get_tuple(_config(thread_id, namespace, checkpoint_id)):
                yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        (thread_id, namespace), parent = _place(config), get_checkpoint_id(config)
        metadata, values = get_checkpoint_metadata(config, metadata), checkpoint["channel_values"]
        with self._threads.write(thread_id, self._values) as batch:
            thread, writer = batch.thread, StateWriter(batch, namespace)
            is_alone = not thread.watched_runs
            batch.charges = is_alone and (bool(namespace) or metadata.get("source") == "loop")
            kept = [name for name in _unchanged(thread, namespace, parent, checkpoint) if name not in new_versions]
            encoded = {}
            if CHANNEL in values and (CHANNEL not in kept or parent != next(reversed(thread.checkpoints[namespace]))):
                encoded[CHANNEL], forms = writer.conversation(values[CHANNEL])
                thread.lanes[batch.lane(namespace)].has_state = True
                if is_alone and (forms or values[CHANNEL] == []):
                    batch.settle(forms, batch.lane(namespace), final=metadata.get("source") in ("update", "fork"))
            encoded |= {name: writer.encode(values[name]) for name in values if name not in (*kept, *encoded)}
            paused_at = thread.interrupt["state"]["checkpoint_id"] if thread.interrupt else checkpoint["id"]
            if is_alone and not namespace and paused_at < checkpoint["id"]:
                pauses.resume(batch)
            data = {
                "ns": namespace,
                "parent": parent,
                "checkpoint": {k: self._values.encode(v) for k, v in checkpoint.items() if k != "channel_values"},
                "metadata": {key: self._values.encode(value) for key, value in metadata.items()},
                "values": encoded,
                "kept": kept,
                "lists": writer.lists,
            }
            run_id = metadata.get("run_id")
            batch.save("checkpoint", data, lookup_keys=[_run_key(run_id)] if run_id else None)
        return _config(thread_id, namespace, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        (thread_id, namespace), checkpoint_id = _place(config), config["configurable"]["checkpoint_id"]
        with self._threads.write(thread_id, self._values) as batch:
            writer, is_alone = StateWriter(batch, namespace), not batch.thread.watched_runs
            # Messages that a caller passes in were paid for elsewhere.
            batch.charges = is_alone and (bool(namespace) or (bool(task_path) and not task_path.endswith(START)))
            special = {channel: value for channel, value in writes if is_alone and not namespace}
            if INTERRUPT in special:
                pauses.pause(batch, checkpoint_id, _interrupts(special[INTERRUPT]))
            elif RESUME in special:  # a task's own write lists all the answers that it has had
                pauses.resume(batch, special[RESUME][-1] if task_path and special[RESUME] else special[RESUME])
            stored = batch.thread.writes.get((namespace, checkpoint_id), {})
            numbered = ((WRITES_IDX_MAP.get(channel, at), channel, value) for at, (channel, value) in enumerate(writes))
            new = [
                [index, channel, writer.encode_field(channel, value)]
                for index, channel, value in numbered
                if index < 0 or (task_id, index) not in stored
            ]
            if new:
                data = {"ns": namespace, "id": checkpoint_id, "task": task_id, "path": task_path, "writes": new}
                batch.save("writes", data | {"lists": writer.lists})

    def delete_thread(self, thread_id: str) -> None:
        """LangGraph forgets the thread, and the history stays. `EventStore.delete` erases it."""
        self._remove(thread_id, lambda thread: {*thread.writes, *_addresses(thread)})

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """If a session cannot be read, the others are still dealt with, and then it raises."""
        wanted = set(map(str, run_ids))
        located = self._threads.sink.store.locate(map(_run_key, wanted))

        def of_the_runs(thread: Thread) -> Iterator[Address]:
            for namespace, checkpoint_id, data in _checkpoints(thread):
                if str(self._values.decode(data["metadata"].get("run_id"))) in wanted:
                    yield namespace, checkpoint_id

        for thread_id in located.events:
            self._remove(thread_id, of_the_runs)
        _refuse_skipped(located.skipped_sessions if wanted else [])

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgumentError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}.")
        for thread_id in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._remove(thread_id, lambda thread: _addresses(thread) - set(_needed_by_latest(thread)))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy is a fork: it names its parent, and adds nothing to any total."""
        source_id, target_id = str(source_thread_id), str(target_thread_id)
        with self._threads.read(source_id) as source:
            if source_id == target_id or not _addresses(source):
                return
            contexts = {name: [entry.uuid for entry in lane.context] for name, lane in source.lanes.items()}
            events = list(islice(self._threads.sink.store.session(source_id), source.state.meta.head.seq))
        with self._threads.write(target_id, self._values) as batch:
            batch.events.append(SessionStarted(parent_session_id=source_id))
            for event in events:
                if isinstance(event, Message | ToolResult) and event.uuid not in batch.thread.entries:
                    batch.events.append(event.replace(inherited=True))
                elif event.native_format == RUNTIME or isinstance(event, InterruptCleared):
                    batch.events.append(event.replace(inherited=True, uuid=new_uuid()))
            batch.events += [ContextSet(ranges=[*uuids], agent_id=lane) for lane, uuids in contexts.items()]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while saved := await asyncio.to_thread(lambda: next(found, None)):
            yield saved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    def _tuple(self, thread: Thread, namespace: str, checkpoint_id: str) -> CheckpointTuple | None:
        if (data := thread.checkpoints.get(namespace, {}).get(checkpoint_id)) is None:
            return None
        reader, thread_id = StateReader(thread, self._values), thread.folder.session_id

        def decode(fields: Json) -> Json:
            return {name: reader.decode(value) for name, value in fields.items()}

        values = decode(thread.channels[namespace, checkpoint_id])
        writes = sorted(thread.writes.get((namespace, checkpoint_id), {}).items(), key=lambda w: (w[1][0], w[0]))
        return CheckpointTuple(
            config=_config(thread_id, namespace, checkpoint_id),
            checkpoint=cast("Checkpoint", decode(data["checkpoint"]) | {"channel_values": values}),
            metadata=cast("CheckpointMetadata", decode(data["metadata"])),
            parent_config=_config(thread_id, namespace, data["parent"]) if data["parent"] else None,
            pending_writes=[(task, channel, reader.decode(value)) for (task, _), (_, channel, value) in writes],
        )

    def _thread_ids(self) -> builtins.list[str]:
        sessions = self._threads.sink.store.sessions()
        _refuse_skipped(sessions.skipped_sessions)
        return [meta.id for meta in sessions if "state_saved" in meta.event_counts]

    def _remove(self, thread_id: str, choose: Callable[[Thread], Iterable[Address]]) -> None:
        with self._threads.write(str(thread_id), self._values) as batch:
            if removed := set(choose(batch.thread)):
                batch.save("removed", {"checkpoints": [[*address] for address in sorted(removed)]})
                _follow_removal(batch, removed)


def _follow_removal(batch: Batch, removed: set[Address]) -> None:
    """If the latest checkpoint goes, the context returns to the one that is left."""
    thread = batch.thread
    ids = sorted(thread.checkpoints.get("", ()))
    if ids and ("", ids[-1]) in removed:
        left = [each for each in ids if ("", each) not in removed]
        conversation = thread.channels["", left[-1]].get(CHANNEL) if left else None
        name = conversation.get("@messages") if isinstance(conversation, dict) else None
        batch.settle(thread.unroll(name) if name else [], None, final=True)
        pauses.resume(batch)


def _unchanged(thread: Thread, namespace: str, parent: str | None, checkpoint: Checkpoint) -> list[str]:
    if parent is None or (earlier := thread.checkpoints[namespace].get(parent)) is None:
        return []
    before, now = earlier["checkpoint"]["channel_versions"], checkpoint["channel_versions"]
    shared = (name for name in checkpoint["channel_values"] if name in thread.channels[namespace, parent])
    return [name for name in shared if name in now and before.get(name) == now[name]]


def _needed_by_latest(thread: Thread) -> Iterator[Address]:
    """A `DeltaChannel` is rebuilt from the writes of all checkpoints since its last snapshot."""
    for namespace, checkpoints in thread.checkpoints.items():
        data = checkpoints.get(max(checkpoints, default=""))
        unfinished = set(data["metadata"].get("counters_since_delta_snapshot") or ()) if data else set()
        while data:
            yield (address := (namespace, data["checkpoint"]["id"]))
            unfinished -= thread.channels[address].keys()
            data = checkpoints.get(data["parent"]) if unfinished else None


def _checkpoints(thread: Thread) -> Iterator[tuple[str, str, Json]]:
    return ((ns, id_, data) for ns, saved in thread.checkpoints.items() for id_, data in saved.items())


def _addresses(thread: Thread) -> set[Address]:
    return {(namespace, checkpoint_id) for namespace, checkpoint_id, _ in _checkpoints(thread)}


def _interrupts(written: Any) -> list[Any]:
    return [each for each in (written if isinstance(written, list | tuple) else [written]) if hasattr(each, "id")]


def _refuse_skipped(skipped: Sequence[SkippedSession]) -> None:
    if skipped:
        names = ", ".join(repr(each.session_id) for each in skipped[:5])
        raise EventSinkError(
            f"{len(skipped)} of the sessions could not be read, and may hold checkpoints: {names}. "
            "Run `eventsink verify`, repair them, and try again."
        )


def _place(config: RunnableConfig) -> tuple[str, str]:
    chosen = config.get("configurable", {})
    if chosen.get("thread_id") is None:
        raise InvalidArgumentError('The config names no thread. Pass {"configurable": {"thread_id": ...}}.')
    return str(chosen["thread_id"]), chosen.get("checkpoint_ns") or ""


def _config(thread_id: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}


def _run_key(run_id: object) -> str:
    return f"{RUNTIME}:run:{run_id}"
