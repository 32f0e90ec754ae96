"""This module converts checkpoints and their pending writes to and from a thread's `state_saved` events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from eventsink.events.values import Json
from eventsink.runtimes.langgraph import pauses
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import CHANNEL
from eventsink.runtimes.langgraph.pause_state import BY_UPDATE
from eventsink.runtimes.langgraph.state import StateReader, StateWriter
from eventsink.runtimes.langgraph.thread import CheckpointKey, GraphThread
from eventsink.runtimes.langgraph.values import RUNTIME, ValueCodec


def put(
    batch: ThreadWrite,
    namespace: str,
    parent: str | None,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
    *,
    has_no_handler: bool,
) -> None:
    """Add a checkpoint to the batch. Only the channels that changed since its parent are stored.

    If no handler is following the run, this also records the context and the end of a pause.
    """
    values = checkpoint["channel_values"]
    thread, writer = batch.thread, StateWriter(batch, namespace, parent)
    is_update = metadata.get("source") in ("update", "fork")
    kept = [name for name in _unchanged(thread, namespace, parent, checkpoint) if name not in new_versions]
    encoded = {}
    if CHANNEL in values and (CHANNEL not in kept or parent != next(reversed(thread.checkpoints[namespace]))):
        encoded[CHANNEL], versions = writer.conversation(values[CHANNEL])
        thread.lanes[batch.lane(namespace)].has_state = True
        if has_no_handler and (versions or values[CHANNEL] == []):
            batch.set_context(versions, batch.lane(namespace), final=is_update)
    encoded |= {name: writer.encode_field(name, values[name]) for name in values if name not in (*kept, *encoded)}
    paused = thread.pauses.current
    if has_no_handler and not namespace and paused and paused.checkpoint_id < checkpoint["id"]:
        pauses.abandon(batch, **{"by": BY_UPDATE} if is_update else {})
    data = {
        "ns": namespace,
        "parent": parent,
        "checkpoint": {k: batch.values.encode(v) for k, v in checkpoint.items() if k != "channel_values"},
        "metadata": {key: batch.values.encode(value) for key, value in metadata.items()},
        "values": {name: writer.shrink("value", name, value) for name, value in encoded.items()},
        "kept": kept,
    }
    run_id = metadata.get("run_id")
    batch.save("checkpoint", data | writer.lists, lookup_keys=[run_key(run_id)] if run_id else None)


def put_writes(
    batch: ThreadWrite,
    namespace: str,
    checkpoint_id: str,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
    *,
    has_no_handler: bool,
) -> None:
    """Add a task's pending writes to the batch, except for those that are already stored.

    If no handler is following the run, this also records a pause.
    """
    writer = StateWriter(batch, namespace, checkpoint_id)
    special = dict(writes) if has_no_handler and not namespace else {}
    if asked := pauses.questions_of(special.get(INTERRUPT)) or pauses.questions_in(special.get(ERROR), batch.thread):
        pauses.pause(batch, checkpoint_id, asked)
    stored = batch.thread.writes.get((namespace, checkpoint_id), {})
    numbered = ((WRITES_IDX_MAP.get(channel, at), channel, value) for at, (channel, value) in enumerate(writes))
    new = [
        [index, channel, writer.shrink("write", channel, writer.encode_field(channel, value))]
        for index, channel, value in numbered
        if index < 0 or (task_id, index) not in stored
    ]
    if new:
        data = {"ns": namespace, "id": checkpoint_id, "task": task_id, "path": task_path, "writes": new}
        batch.save("writes", data | writer.lists)


def read(thread: GraphThread, codec: ValueCodec, namespace: str, checkpoint_id: str) -> CheckpointTuple | None:
    """Return a checkpoint with its pending writes, or None if the thread does not have it."""
    if (data := thread.checkpoints.get(namespace, {}).get(checkpoint_id)) is None:
        return None
    reader, thread_id = StateReader(thread, codec), thread.session_id

    def decode(fields: Json) -> Json:
        return {name: reader.decode(value) for name, value in fields.items()}

    values = {name: reader.read(value) for name, value in thread.channels[namespace, checkpoint_id].items()}
    writes = sorted(thread.writes.get((namespace, checkpoint_id), {}).items(), key=lambda w: (w[1][0], w[0]))
    return CheckpointTuple(
        config=config_of(thread_id, namespace, checkpoint_id),
        checkpoint=cast("Checkpoint", decode(data["checkpoint"]) | {"channel_values": values}),
        metadata=cast("CheckpointMetadata", decode(data["metadata"])),
        parent_config=config_of(thread_id, namespace, data["parent"]) if data["parent"] else None,
        pending_writes=[(task, channel, reader.read(value)) for (task, _), (_, channel, value) in writes],
    )


def all_in(thread: GraphThread) -> Iterator[tuple[str, str, Json]]:
    """Yield the namespace, id and stored data of each checkpoint in the thread."""
    return ((ns, id_, data) for ns, saved in thread.checkpoints.items() for id_, data in saved.items())


def keys_of(thread: GraphThread) -> set[CheckpointKey]:
    return {(namespace, checkpoint_id) for namespace, checkpoint_id, _ in all_in(thread)}


def config_of(thread_id: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}


def run_key(run_id: object) -> str:
    """Return the lookup key under which a run's checkpoints can be found."""
    return f"{RUNTIME}:run:{run_id}"


def _unchanged(thread: GraphThread, namespace: str, parent: str | None, checkpoint: Checkpoint) -> list[str]:
    """Return the channels that have the same version as in the parent checkpoint."""
    if parent is None or (earlier := thread.checkpoints[namespace].get(parent)) is None:
        return []
    before, now = earlier["checkpoint"]["channel_versions"], checkpoint["channel_versions"]
    shared = (name for name in checkpoint["channel_values"] if name in thread.channels[namespace, parent])
    return [name for name in shared if name in now and before.get(name) == now[name]]
