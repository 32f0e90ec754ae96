"""This module tracks which session, graph, node and tool each of LangChain's nested runs belongs to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from eventsink.events.values import Json
from eventsink.recording.audit import ToolTimer
from eventsink.runtimes.langgraph.thread import GraphThread, LaneCallKey

_TASK = "langgraph_checkpoint_ns"


@dataclass(slots=True)
class RootRun:
    """A root run is the outermost run in a session. `answer` is the value that it was resumed with."""

    run_id: UUID
    thread: GraphThread
    answer: Any = None
    is_paused: bool = False
    started_earlier: dict[LaneCallKey, Json] = field(default_factory=dict)

    @classmethod
    def begin(cls, run_id: UUID, thread: GraphThread, metadata: Json, *, has_parent: bool) -> CallbackRun:
        """Start a root run, and return its callback run. With `has_parent`, it is inside a task of another session."""
        thread.handler_runs += 1
        root, task = cls(run_id, thread, started_earlier=dict(thread.started)), metadata.get(_TASK)
        return CallbackRun(root, (task or "").rpartition("|")[0], None if has_parent else task, metadata=metadata)

    @property
    def session_id(self) -> str:
        return self.thread.session_id


@dataclass(slots=True)
class CallbackRun:
    """A callback run is one run of a chain, node, model, retriever or tool, from its start callback to its end."""

    root: RootRun
    namespace: str = ""  # its graph's namespace, or the id of the tool call that it runs in
    task: str | None = None  # LangGraph's name for the node's run that it is part of
    is_node: bool = False
    is_in_tool: bool = False
    metadata: Json = field(default_factory=dict)
    call: LaneCallKey | None = None
    timer: ToolTimer | None = None
    failed_calls: list[LaneCallKey] = field(default_factory=list)  # shared by all the runs in a task

    @property
    def agent(self) -> str | None:
        return self.metadata.get("lc_agent_name")

    @property
    def is_summarizing(self) -> bool:
        return self.metadata.get("lc_source") == "summarization"

    def child(self, metadata: Json) -> CallbackRun:
        """Return the run that starts inside this one with the given metadata."""
        task = metadata.get(_TASK)
        if task and task != self.task:
            namespace = task.rpartition("|")[0] or self.namespace
            return CallbackRun(self.root, namespace, task, is_node=True, metadata=metadata)
        run = replace(self, is_node=False, call=None, timer=None, metadata=metadata)
        if self.call:
            run.namespace, run.is_in_tool, run.failed_calls = self.call[1], True, []
        return run
