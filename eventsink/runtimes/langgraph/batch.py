"""This module builds one write to a thread. It finds the messages that are already stored, and records the rest."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import chain, count, takewhile
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from eventsink.events import Audit, CompactionBoundary, StateSaved
from eventsink.events.values import Json
from eventsink.recording.items import context_diff
from eventsink.recording.step import Step
from eventsink.runtimes.langgraph import messages
from eventsink.runtimes.langgraph.thread import GraphThread, ThreadLane
from eventsink.runtimes.langgraph.usage import usage_of
from eventsink.runtimes.langgraph.values import RUNTIME, ValueCodec
from eventsink.runtimes.langgraph.versions import MessageVersion, StoredMessage, entries_of


class ThreadWrite:
    """A thread write adds the events of one batch to its `step`, and updates the thread in memory as it goes.

    It matches messages itself, without a `Codec`, because LangGraph knows a message by its id and edits it in place,
    and because checkpoints refer to messages that are in no context.

    Attributes:
        is_deleted: Whether the run's session has been deleted, so that only usage can still be stored.
        billed_ids: If set, the token counts of each new message whose id is not among these are recorded as usage.
        began_at: If set, the log's last `seq` when the run began. LangGraph saves in the background, so a message that
            it hands over may be one that the state has taken in since then.
    """

    def __init__(
        self, thread: GraphThread, step: Step, values: ValueCodec, agent: str | None, *, is_deleted: bool
    ) -> None:
        self.thread, self.step, self.values, self.agent, self.is_deleted = thread, step, values, agent, is_deleted
        self.side_effects = step.internals.run.side_effects
        self.billed_ids: Container[str | None] | None = None
        self.began_at: int | None = None

    def save(self, key: str, data: Json, **fields: Any) -> None:
        """Add a record of the adapter's own state."""
        self.step.add(StateSaved(namespace=RUNTIME, key=key, native=data, native_format=RUNTIME, **fields))

    def lane(self, namespace: str, given: Sequence[BaseMessage] = ()) -> str | None:
        """Return the lane of a graph namespace.

        A subgraph whose `given` messages continue its parent's conversation shares the parent's lane. Any other has its
        own.
        """
        lanes = self.thread.lane_of
        if namespace not in lanes and given:
            parent = self.lane(namespace.rpartition("|")[0])
            version = self._by_id(given[0], parent, set())
            if version is None and given[0].id:
                version = self._by_content(given[0], iter(self.thread.lanes[parent].unconfirmed), set())
            lanes[namespace] = parent if version else namespace
        return lanes.get(namespace, namespace)

    def record(self, message: BaseMessage, lane: str | None, **fields: Any) -> MessageVersion:
        """Record a message that is known to be new, and return its version."""
        message = messages.duplicate(message)  # LangGraph may be giving it its id on another thread
        thread, native = self.thread, messages.to_native(message, self.values)
        if isinstance(message, ToolMessage) and "audit" not in fields:
            refusal = Audit(exit_status="rejected") if message.tool_call_id in thread.rejected else None
            fields["audit"] = thread.failures.pop((lane, message.tool_call_id), refusal)
        agent = self.agent or (message.name if messages.role_of(message) == "assistant" else None)
        self.step.add(
            event := messages.to_event(message, native, self.side_effects, agent_id=lane, agent=agent, **fields)
        )
        if self.billed_ids is not None and message.id not in self.billed_ids:
            self.step.add(*usage_of(message, message_uuid=event.uuid, agent_id=lane, agent=agent) or ())
        entry = thread.add(event.uuid, lane)
        entry.native = native
        entry.hashes.add(messages.content_hash(native))
        return self.new_version(entry, message, native)

    def find_or_record(
        self, given: Sequence[BaseMessage], lane: str | None, *, whole: bool = False
    ) -> list[MessageVersion]:
        """Return each message's stored version, and record the messages that have none.

        `whole` says that the messages are the whole conversation rather than additions to it.
        """
        versions, rest = self.find(given, lane, whole)
        versions += [version or self.record(message, lane) for message, version in rest]
        if whole:
            self.thread.lanes[lane].known.update(versions)
        return versions

    def find(
        self, given: Sequence[BaseMessage], lane_id: str | None, whole: bool
    ) -> tuple[list[MessageVersion], list[tuple[BaseMessage, MessageVersion | None]]]:
        """Return the versions of the messages that begin as the known conversation does, and then pair up the rest.

        Each of the rest is paired with its stored version, or with None. They are matched by id first and then by
        content, since many get their ids late or never.
        """
        lane = self.thread.lanes[lane_id]
        known = lane.known.versions[: lane.known.shared_with(given)] if whole else []
        if len(known) == len(given):
            return known, []
        taken = set(entries_of(known))
        found = [(message, self._by_id(message, lane_id, taken)) for message in given[len(known) :]]
        if len(taken) == len(given):
            return known, found
        context = lane.context if whole or len(given) > 1 else []
        places = dict(zip(context, count()))
        start = places.get(known[-1].entry, -1) + 1 if known else 0
        for index, (message, version) in enumerate(found):
            if version is None:
                # Trying the next one first is the fast path for messages that never get ids.
                version = context[start].latest if start < len(context) else None
                if not (version and _take_if_same(version, message, taken)):
                    following = (context[at] for at in range(start, len(context)))
                    recent = () if whole or message.id else self._of_this_run(lane)
                    version = self._by_content(message, chain(following, reversed(lane.unconfirmed), recent), taken)
                found[index] = message, version
            if version:
                start = max(start, places.get(version.entry, -1) + 1)
        return known, found

    def set_context(self, versions: Sequence[MessageVersion], lane_id: str | None, *, final: bool = False) -> None:
        """Make these messages the lane's context.

        Unless the list is `final`, newer unconfirmed messages stay too, because the graph's state has yet to take them
        in.
        """
        lane, wanted = self.thread.lanes[lane_id], entries_of(versions)
        for entry in lane.unconfirmed.keys() & wanted if lane.unconfirmed else ():
            del lane.unconfirmed[entry]
        if wanted == lane.context:
            return
        if not final:
            newest = max((entry.seq for entry in wanted), default=0)
            wanted += [entry for entry in lane.context if entry in lane.unconfirmed and not 0 < entry.seq < newest]
        current, lane.context = lane.context, wanted
        removed = set(current).difference(wanted)
        if removed and versions and _is_summary(versions[0]) and wanted[0] in current[1:]:
            summary, *kept = wanted
            boundary = CompactionBoundary(
                summary_uuid=summary.uuid, kept_uuids=_uuids(kept), compacted_count=len(removed), agent_id=lane_id
            )
            self.step.add(boundary)
            current = [summary, *sorted(kept, key=lambda entry: entry.seq or 2**53)]
        self.step.add(*context_diff(_uuids(current), _uuids(wanted), agent_id=lane_id))

    def new_version(self, entry: StoredMessage, message: BaseMessage, native: Json) -> MessageVersion:
        """Return a version of a stored message, given a copy of it that no one else has and that copy's fields."""
        stored = entry.native or {}
        changed = {name: value for name, value in native.items() if repr(value) != repr(stored.get(name, ...))}
        missing = [name for name in stored if name not in native]
        ref = [entry.uuid, changed, missing] if changed or missing else entry.uuid
        is_reworded = "content" in changed and messages.any_result_hash(native.get("tool_call_id")) in entry.hashes
        self.thread.lanes[entry.lane].has_reworded |= is_reworded
        entry.latest = version = MessageVersion(entry, ref, message, is_reworded)
        self.thread.remember(version, message.id)
        return version

    def _of_this_run(self, lane: ThreadLane) -> Iterator[StoredMessage]:
        began_at = self.began_at
        return takewhile(lambda entry: began_at is not None and entry.seq > began_at, reversed(lane.history))

    def _by_id(self, message: BaseMessage, lane: str | None, taken: set[StoredMessage]) -> MessageVersion | None:
        versions = self.thread.versions.get(message.id or "", ())
        for version in reversed(versions):
            if version.entry.lane == lane and _take_if_same(version, message, taken):
                return version
        entries = (version.entry for version in reversed(versions) if version.entry.lane == lane)
        return self._by_content(message, entries, taken) if versions else None

    def _by_content(
        self, message: BaseMessage, entries: Iterator[StoredMessage], taken: set[StoredMessage]
    ) -> MessageVersion | None:
        message = messages.duplicate(message)
        native = messages.to_native(message, self.values)
        wanted = {messages.content_hash(native), messages.any_result_hash(native.get("tool_call_id"))}
        for entry in entries:
            if wanted & entry.hashes and entry not in taken and not _is_other_response(entry, native):
                taken.add(entry)
                return self.new_version(entry, message, native)
        return None


def _is_other_response(entry: StoredMessage, native: Json) -> bool:
    """Return whether a message comes from another billed response than the stored one with the same content."""
    stored_id = (entry.native or {}).get("id")
    return "usage_metadata" in native and None not in (stored_id, native.get("id")) and stored_id != native["id"]


def _take_if_same(version: MessageVersion, message: BaseMessage, taken: set[StoredMessage]) -> bool:
    if version.entry in taken or not (version.message and messages.is_same(message, version.message)):
        return False
    taken.add(version.entry)
    return True


def _is_summary(version: MessageVersion) -> bool:
    return version.message is not None and messages.is_summary(version.message)


def _uuids(entries: Sequence[StoredMessage]) -> list[str]:
    return [entry.uuid for entry in entries]
