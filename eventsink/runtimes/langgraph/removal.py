"""This module hides checkpoints from LangGraph. The log keeps them."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.runtimes.langgraph import pauses
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.thread import CheckpointKey, GraphThread, list_name


def remove(batch: ThreadWrite, removed: set[CheckpointKey]) -> None:
    """Record that these checkpoints are removed. If the latest is one, the context goes back to the newest left."""
    if not removed:
        return
    batch.save("removed", {"checkpoints": [[*key] for key in sorted(removed)]})
    thread = batch.thread
    ids = sorted(thread.checkpoints.get("", ()))
    if ids and ("", ids[-1]) in removed:
        left = [each for each in ids if ("", each) not in removed]
        name = list_name(thread.channels["", left[-1]]) if left else ""
        versions = thread.expand(name) if name in thread.deltas else []
        batch.set_context([version for version in versions if version.entry.native], None, final=True)
        pauses.abandon(batch)


def needed_by_latest(thread: GraphThread) -> Iterator[CheckpointKey]:
    """Yield each namespace's latest checkpoint, and the earlier ones that it needs.

    A `DeltaChannel` is rebuilt from the writes of all checkpoints since its last snapshot.
    """
    for namespace, checkpoints in thread.checkpoints.items():
        data = checkpoints.get(max(checkpoints, default=""))
        unfinished = set(data["metadata"].get("counters_since_delta_snapshot") or ()) if data else set()
        while data:
            yield (key := (namespace, data["checkpoint"]["id"]))
            unfinished -= thread.channels[key].keys()
            data = checkpoints.get(data["parent"]) if unfinished else None
