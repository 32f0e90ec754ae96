"""This module folds a thread's records into what is known of its pauses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph.checkpoint.serde.types import ERROR

from eventsink.events import ToolCall
from eventsink.events.values import Json
from eventsink.recording.view import native_in
from eventsink.runtimes.langgraph.values import RUNTIME

BY_UPDATE = "update_state"


class GraphPause(NamedTuple):
    """A graph pause is a stop at a checkpoint, with the value of each `interrupt()` by its id and the waiting calls."""

    checkpoint_id: str
    questions: Json
    calls: list[ToolCall]

    @property
    def names(self) -> set[str]:
        """These are the ids by which an answer can say that it is meant for this pause."""
        return {self.checkpoint_id, *self.questions}


@dataclass(slots=True)
class PauseState:
    """A pause state says whether a thread waits for an answer, and what has come of the last one.

    Attributes:
        latest: The latest pause, whether or not it `is_open`.
        asked: The questions that nodes have asked, while the graph has yet to stop for them.
        ended: The `names` of the pauses that have ended.
        claim: The uuid of the record that ended the latest pause.
        may_retry: Whether the latest run has failed, or the pause was ended by an update and not by a run.
        began: The latest pause's calls that a tool has begun to answer.
        unfinished: Those of them that failed or never returned. Resuming their step would run them again.
    """

    latest: GraphPause | None = None
    is_open: bool = False
    asked: Json = field(default_factory=dict)
    ended: set[str] = field(default_factory=set)
    claim: str | None = None
    may_retry: bool = False
    began: set[str] = field(default_factory=set)
    unfinished: set[str] = field(default_factory=set)

    @property
    def current(self) -> GraphPause | None:
        return self.latest if self.is_open else None

    def apply(self, record: Json) -> None:
        kind, is_ours = record["type"], record.get("native_format") == RUNTIME
        if kind == "state_saved" and is_ours:
            self._apply_state(record["key"], record)
        elif kind == "tool_result":
            has_failed = record.get("audit", {}).get("exit_status") in ("error", "interrupted")
            self._note_tool(record["tool_call_id"], is_finished=not has_failed)
        elif "agent_id" in record:
            return
        elif kind == "interrupt":
            self._apply_interrupt(record, is_ours)
        elif kind == "interrupt_cleared":
            self.ended |= self.latest.names if self.latest else set()
            self.is_open, self.asked, self.claim = False, {}, record["uuid"]
            self.may_retry = record.get("by") == BY_UPDATE
        elif kind == "session_finished":
            self.may_retry = record.get("status") != "completed"
        elif kind == "message" and record["role"] == "user":
            self.unfinished, self.may_retry = set(), False

    def _apply_interrupt(self, record: Json, is_ours: bool) -> None:
        self.is_open, self.asked, self.began, self.unfinished = is_ours, {}, set(), set()
        if is_ours:
            calls = [ToolCall(**call) for call in record["pending_tool_calls"]]
            self.latest = GraphPause(record["state"]["checkpoint_id"], record["state"]["interrupts"], calls)

    def _apply_state(self, key: str, record: Json) -> None:
        if key == "asked":
            self.asked |= native_in(record)["interrupts"]
        elif self.latest and key == "tool_started":
            self._note_tool(native_in(record)["id"], is_finished=False)
        elif self.latest and key == "writes" and not (data := native_in(record))["ns"]:
            self.may_retry |= any(channel == ERROR for _, channel, _ in data["writes"])

    def _note_tool(self, call_id: str, *, is_finished: bool) -> None:
        if self.latest and any(call.id == call_id for call in self.latest.calls):
            self.began.add(call_id)
            (self.unfinished.discard if is_finished else self.unfinished.add)(call_id)
