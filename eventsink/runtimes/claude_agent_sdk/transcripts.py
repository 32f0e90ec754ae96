"""This module indexes the SDK's transcripts as a session's log holds them."""

from __future__ import annotations

from collections import defaultdict
from pathlib import PurePosixPath

from claude_agent_sdk import project_key_for_directory

from eventsink.billing.bill import Bill
from eventsink.errors import StorageUnavailableError
from eventsink.events import Event, StateDeleted, StateSaved
from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import AGENT_META, lane_named
from eventsink.formats.claude_code.files import NAME
from eventsink.formats.common.reading import derived_uuid
from eventsink.projections.tool_calls import calls_in
from eventsink.recording.view import SessionView, native_in
from eventsink.session.history import last_turns
from eventsink.storage.chain import Record

NAMESPACE = "claude-agent-sdk"
AGENT_METADATA = "agent_metadata"  # the SDK's name for `AGENT_META`
EXIT = "cost-state"  # the type of the entry that the CLI writes as it exits

_CLAIM = f"{NAMESPACE}:project"  # one uuid for all projects, so that only one can have a session
_SUBPATHS = f"{NAMESPACE}.subpaths"


def project_lookup_key(project_key: str) -> str:
    """Return the lookup key of a project's sessions.

    It is a digest, because a project key spells out a path, which a redaction could change.
    """
    return f"{NAMESPACE}:{derived_uuid(project_key)}"


def claim(project_key: str, session_id: str) -> Event:
    """Return the event that assigns a session to a project."""
    mark = project_lookup_key(project_key)
    return StateSaved(
        uuid=_CLAIM, namespace=NAMESPACE, key="session_id", value=session_id, lookup_keys=[mark], internal=True
    )


def subpath_added(subpath: str, lane: str) -> Event:
    return StateSaved(namespace=_SUBPATHS, key=lane, value=subpath, internal=True)


def subpath_deleted(lane: str) -> Event:
    return StateDeleted(namespace=_SUBPATHS, key=lane, internal=True)


def entry_of(record: Json) -> Json:
    """Return the SDK's transcript entry that a record holds."""
    entry: Json = native_in(record)
    return entry | {"type": AGENT_METADATA} if entry.get("type") == AGENT_META else entry


class TranscriptIndex(SessionView):
    """A transcript index says where in the log the entries of each SDK transcript are.

    Each transcript is a lane. Its entries are the `native` payloads of that lane's records, whether this adapter or an
    import wrote them.
    """

    def reset(self) -> None:
        super().reset()
        self.bill = Bill()
        self.uuids: set[str] = set()
        self.entries: list[tuple[str, int]] = []  # the uuid and offset of each record that holds an entry
        self.deferred: dict[str, str] = {}  # by call id, the uuid of the interrupt that last deferred it
        self.subpaths: dict[str, str] = {}  # by lane
        self.claimed_by: str | None = None
        self.workspace: str | None = None
        self._offsets: defaultdict[str | None, list[int]] = defaultdict(list)
        self._snapshots: defaultdict[str | None, dict[bool, int]] = defaultdict(dict)  # by whether they have tools
        self._entry_uuids: defaultdict[str | None, set[str]] = defaultdict(set)

    def is_open_to(self, project_key: str) -> bool:
        """Return whether this project may use the session. An imported session belongs to its workspace's project."""
        if self.claimed_by:
            return self.claimed_by == project_lookup_key(project_key)
        return not (self.entries and self.workspace) or project_key_for_directory(self.workspace) == project_key

    def lane_of(self, subpath: str | None) -> str | None:
        """Return the lane for a subpath, which is None for the main transcript.

        The lane is the subagent's id, as the importer names it. If another subpath has that id, it is the whole
        subpath.
        """
        if subpath is None:
            return None
        if held := next((lane for lane, path in self.subpaths.items() if path == subpath), None):
            return held
        lane = lane_named(PurePosixPath(subpath).name)
        return lane if lane and lane not in self.subpaths else f"/{subpath}"

    def has(self, lane: str | None) -> bool:
        return bool(self._offsets.get(lane))

    def entry_uuids(self, lane: str | None) -> set[str]:
        return self._entry_uuids[lane]

    def transcript(self, lane: str | None, turns: int | None = None) -> list[Json]:
        """Return a lane's entries: all of them, or those of its last whole `turns`."""
        newest_first = (self.log.record_at(offset) for offset in reversed(self._offsets.get(lane, [])))
        if turns is None:
            return list(map(entry_of, newest_first))[::-1]
        return list(map(entry_of, last_turns(newest_first, _is_prompt, turns)))

    def snapshots(self, lane: str | None) -> list[Json]:
        """Return the CLI's latest snapshots of a lane's prompt, with and without its tools, oldest first."""
        try:
            return [entry_of(self.log.record_at(at))["attachment"] for at in sorted(self._snapshots[lane].values())]
        except StorageUnavailableError:  # the request is then recorded without them
            if self.is_behind:
                return []
            raise

    def apply(self, record: Record) -> None:
        super().apply(record)
        fields, offset = record.fields, record.offset
        kind, uuid = fields["type"], fields["uuid"]
        self.uuids.add(uuid)
        self.bill.apply(fields)
        if fields.get("native_format") == NAME and "native" in fields:
            self._add_entry(fields, offset)
        if kind == "message" and self.deferred and not fields.get("synthetic"):
            for call in calls_in(fields):  # a gateway may use an id again
                self.deferred.pop(call["id"], None)
        elif kind == "interrupt":
            self.deferred |= {call["id"]: uuid for call in fields.get("pending_tool_calls", ())}
        elif kind in ("session_started", "session_updated"):
            self.workspace = fields.get("workspace", self.workspace)
        elif uuid == _CLAIM:
            self.claimed_by = fields["lookup_keys"][0]
        elif kind == "state_saved" and fields["namespace"] == _SUBPATHS:
            self.subpaths[fields["key"]] = fields["value"]
        elif kind == "state_deleted" and fields["namespace"] == _SUBPATHS:
            for table in (self.subpaths, self._offsets, self._entry_uuids):
                table.pop(fields["key"], None)

    def _add_entry(self, record: Json, offset: int) -> None:
        lane, entry = record.get("agent_id"), entry_of(record)
        self.entries.append((record["uuid"], offset))
        self._offsets[lane].append(offset)
        if lane:
            self.subpaths.setdefault(lane, f"subagents/agent-{lane}")
        if isinstance(own := entry.get("uuid"), str):
            self._entry_uuids[lane].add(own)
        if isinstance(attachment := entry.get("attachment"), dict) and attachment.get("type") == "prompt_snapshot":
            self._snapshots[lane]["tools" in attachment] = offset


def _is_prompt(record: Json) -> bool:
    return record.get("role") == "user" and not record.get("synthetic")
