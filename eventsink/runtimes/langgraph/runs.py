"""This module tracks which session, graph, node and tool each of LangChain's nested runs belongs to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from uuid import UUID

from eventsink.events.values import Json
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.langgraph.models import ModelRun
from eventsink.runtimes.langgraph.thread import GraphThread, LaneCallKey
from eventsink.runtimes.langgraph.threads import ThreadRun
from eventsink.storage.backend import Lock

_TASK = "langgraph_checkpoint_ns"


@dataclass(slots=True)
class RootRun:
    """A root run is the outermost run in a session.

    Attributes:
        has_asked: Whether a node has interrupted.
        is_paused: Whether the graph has stopped for that, or at a breakpoint.
        is_over: Whether the run has ended, and that is still to be recorded.
        has_no_claim: Whether its claim could not be stored. Its failure must not then be taken for the claimant's.
        repeats_calls: Whether it runs the calls of a claimed pause again, on purpose.
        own_calls: The calls whose tools it has started.
        claimed_calls: The ids of the calls that were open when it claimed a pause, each with the log's `seq` then.
    """

    run_id: UUID
    writer: ThreadRun
    has_asked: bool = False
    is_paused: bool = False
    is_over: bool = False
    has_no_claim: bool = False
    has_set_tools: bool = False
    repeats_calls: bool = False
    own_calls: set[LaneCallKey] = field(default_factory=set)
    claimed_calls: dict[str | None, int] = field(default_factory=dict)

    @classmethod
    def begin(cls, run_id: UUID, writer: ThreadRun, metadata: Json, *, has_parent: bool) -> CallbackRun:
        """Start a root run, and return its callback run. With `has_parent`, it is inside a task of another session."""
        with writer.read(whole=False):
            root, task = cls(run_id, writer), metadata.get(_TASK)
        return CallbackRun(root, (task or "").rpartition("|")[0], None if has_parent else task, metadata=metadata)

    @property
    def thread(self) -> GraphThread:
        return self.writer.thread


@dataclass(slots=True)
class CallbackRun:
    """A callback run is one run of a chain, node, model, retriever or tool, from its start callback to its end."""

    root: RootRun
    namespace: str = ""  # its graph's namespace, or the id of the tool call that it runs in
    task: str | None = None  # LangGraph's name for the node's run that it is part of
    branch: tuple[tuple[int, str], ...] = ()  # the step and name of that node's run, after those of its parent graphs
    is_node: bool = False
    is_in_tool: bool = False
    metadata: Json = field(default_factory=dict)
    call: LaneCallKey | None = None
    tool: RunningTool | None = None
    model: ModelRun | None = None
    claim_mark: Lock | None = None  # it shows other runs that the claimant of a pause is alive
    failed_calls: list[LaneCallKey] = field(default_factory=list)  # shared by all the runs in a task

    @property
    def agent(self) -> str | None:
        return self.metadata.get("lc_agent_name")

    @property
    def node(self) -> str:
        """This names the node, alike in every run of the graph."""
        return "/".join(name for _, name in self.branch)

    @property
    def is_summarizing(self) -> bool:
        return self.metadata.get("lc_source") == "summarization"

    def child(self, metadata: Json) -> CallbackRun:
        """Return the run that starts inside this one with the given metadata."""
        task = metadata.get(_TASK)
        if task and task != self.task:
            namespace = task.rpartition("|")[0] or self.namespace
            name = ":".join(map(str, metadata.get("langgraph_path", ())[1:]))  # a `Send` is known by its position
            branch = (*self.branch, (metadata.get("langgraph_step", 0), name))
            return CallbackRun(self.root, namespace, task, branch, is_node=True, metadata=metadata)
        run = replace(self, is_node=False, call=None, tool=None, model=None, claim_mark=None, metadata=metadata)
        if self.call:
            run.namespace, run.is_in_tool, run.failed_calls = self.call[1], True, []
        return run
