"""This module builds one write to a thread. It finds the messages that are already stored, and records the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from eventsink.events import Audit, CompactionBoundary, ContextSet, Event, SideEffect, StateSaved
from eventsink.events.values import Json
from eventsink.runtimes.langgraph import messages
from eventsink.runtimes.langgraph.thread import RUNTIME, GraphThread, MessageVersion, StoredMessage
from eventsink.runtimes.langgraph.usage import came_from_cache, usage_of
from eventsink.runtimes.langgraph.values import ValueCodec


class ThreadWrite:
    """A thread write collects the `events` of one batch, and updates the thread in memory as it goes."""

    def __init__(
        self, thread: GraphThread, values: ValueCodec, side_effects: Mapping[str, SideEffect], agent: str | None
    ) -> None:
        self.thread, self.values, self.side_effects, self.agent = thread, values, side_effects, agent
        self.events: list[Event] = []
        self.records_usage = False  # whether a new message's own token counts are recorded as usage

    def save(self, key: str, data: Json, **fields: Any) -> None:
        """Add a record of the adapter's own state."""
        self.events.append(StateSaved(namespace=RUNTIME, key=key, native=data, native_format=RUNTIME, **fields))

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
                native = messages.to_native(given[0], self.values)
                version = self._by_content(given[0], native, iter(self.thread.lanes[parent].unconfirmed), set())
            lanes[namespace] = parent if version else namespace
        return lanes.get(namespace, namespace)

    def record(self, message: BaseMessage, lane: str | None, **fields: Any) -> MessageVersion:
        """Record a message that is known to be new, and return its version."""
        thread, native = self.thread, messages.to_native(message, self.values)
        if isinstance(message, ToolMessage) and "audit" not in fields:
            refusal = Audit(exit_status="rejected") if message.tool_call_id in thread.rejected else None
            fields["audit"] = thread.failures.pop((lane, message.tool_call_id), refusal)
        agent = self.agent or (message.name if messages.role_of(message) == "assistant" else None)
        event = messages.to_event(message, native, self.side_effects, agent_id=lane, agent=agent, **fields)
        self.events.append(event)
        is_billed = getattr(message, "usage_metadata", None) and not came_from_cache(message)
        if self.records_usage and is_billed and message.id not in thread.versions:
            self.events.append(usage_of(message, message_uuid=event.uuid, agent_id=lane, agent=agent))
        entry = thread.add(event.uuid, lane)
        entry.native = native
        entry.hashes.add(messages.content_hash(native))
        return self._new_version(entry, message, native)

    def find_or_record(
        self, given: Sequence[BaseMessage], lane: str | None, *, whole: bool = False
    ) -> list[MessageVersion]:
        """Return each message's stored version, and record the messages that have none.

        `whole` says that the messages are the whole conversation rather than additions to it.
        """
        # Copy first, because LangGraph may be giving the message its id on another thread.
        return [
            version or self.record(messages.duplicate(message), lane)
            for message, version in self.find(given, lane, whole)
        ]

    def find(
        self, given: Sequence[BaseMessage], lane_id: str | None, whole: bool
    ) -> list[tuple[BaseMessage, MessageVersion | None]]:
        """Pair each message with its stored version, or with None.

        Messages are matched by id first and then by content, since many get their ids late or never.
        """
        taken: set[StoredMessage] = set()
        found = [(message, self._by_id(message, lane_id, taken)) for message in given]
        if len(taken) == len(given):
            return found
        lane = self.thread.lanes[lane_id]
        context = lane.context if whole or len(given) > 1 else []
        places, start = {entry: index for index, entry in enumerate(context)}, 0
        for index, (message, version) in enumerate(found):
            if version is None:
                # Trying the next one first is the fast path for messages that never get ids.
                version = context[start].latest if start < len(context) else None
                if not (version and _take_if_same(version, message, taken)):
                    following = (context[at] for at in range(start, len(context)))
                    copied = messages.duplicate(message)
                    native = messages.to_native(copied, self.values)
                    version = self._by_content(copied, native, chain(following, reversed(lane.unconfirmed)), taken)
                found[index] = message, version
            if version:
                start = max(start, places.get(version.entry, -1) + 1)
        return found

    def set_context(self, versions: Sequence[MessageVersion], lane_id: str | None, *, final: bool = False) -> None:
        """Make these messages the lane's context.

        Unless the list is `final`, newer unconfirmed messages stay too, because the graph's state has yet to take them
        in.
        """
        lane, wanted = self.thread.lanes[lane_id], [version.entry for version in versions]
        for entry in lane.unconfirmed.keys() & wanted:
            del lane.unconfirmed[entry]
        if wanted == lane.context:
            return
        if not final:
            newest = max((entry.seq for entry in wanted), default=0)
            wanted += [entry for entry in lane.context if entry in lane.unconfirmed and not 0 < entry.seq < newest]
        staying = set(wanted)
        removed = [entry.uuid for entry in lane.context if entry not in staying]
        current = [entry for entry in lane.context if entry in staying]
        first = versions[0] if versions else None
        if removed and first and first.entry is not lane.context[0] and first.entry in current and _is_summary(first):
            kept = [entry.uuid for entry in wanted[1:]]
            self.events.append(
                CompactionBoundary(
                    summary_uuid=first.entry.uuid, kept_uuids=kept, compacted_count=len(removed), agent_id=lane_id
                )
            )
            removed, current = [], [first.entry, *sorted(wanted[1:], key=lambda entry: entry.seq or 2**53)]
        rest = iter(current)
        in_order = next((index for index, entry in enumerate(wanted) if entry not in rest), len(wanted))
        moved = [entry.uuid for entry in wanted[in_order:]]
        if removed or moved:
            change = ContextSet(remove=[*removed] or None, append=[*moved] or None, agent_id=lane_id, reason="replaced")
            self.events.append(change)

    def _by_id(self, message: BaseMessage, lane: str | None, taken: set[StoredMessage]) -> MessageVersion | None:
        versions = self.thread.versions.get(message.id or "", ())
        for version in reversed(versions):
            if version.entry.lane == lane and _take_if_same(version, message, taken):
                return version
        if not versions:
            return None
        entries = (version.entry for version in reversed(versions) if version.entry.lane == lane)
        copied = messages.duplicate(message)
        return self._by_content(copied, messages.to_native(copied, self.values), entries, taken)

    def _by_content(
        self, message: BaseMessage, native: Json, entries: Iterator[StoredMessage], taken: set[StoredMessage]
    ) -> MessageVersion | None:
        wanted = {messages.content_hash(native), messages.any_result_hash(native.get("tool_call_id"))}
        for entry in entries:
            if wanted & entry.hashes and entry not in taken and not self._is_other_response(entry, native):
                taken.add(entry)
                return self._new_version(entry, message, native)
        return None

    def _is_other_response(self, entry: StoredMessage, native: Json) -> bool:
        """Return whether a message comes from another billed response than the stored one with the same content."""
        stored_id = (entry.native or {}).get("id")
        return "usage_metadata" in native and None not in (stored_id, native.get("id")) and stored_id != native["id"]

    def _new_version(self, entry: StoredMessage, message: BaseMessage, native: Json) -> MessageVersion:
        stored = entry.native or {}
        changed = {name: value for name, value in native.items() if repr(value) != repr(stored.get(name, ...))}
        missing = [name for name in stored if name not in native]
        ref = [entry.uuid, changed, missing] if changed or missing else entry.uuid
        entry.latest = version = MessageVersion(entry, ref, messages.duplicate(message))
        self.thread.remember(version, message.id)
        return version


def _take_if_same(version: MessageVersion, message: BaseMessage, taken: set[StoredMessage]) -> bool:
    if version.entry in taken or not (version.message and messages.is_same(message, version.message)):
        return False
    taken.add(version.entry)
    return True


def _is_summary(version: MessageVersion) -> bool:
    return version.message is not None and messages.is_summary(version.message)
