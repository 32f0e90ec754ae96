"""This module reads Kimi CLI's sessions from `wire.jsonl`, the log of what it showed.

The files beside it give the title and the summaries of compactions. None of them names the model.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import md5
from pathlib import Path
from typing import Any

from eventsink.events import ContextSet, Usage
from eventsink.events.values import Json
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.interleaving import interleaved
from eventsink.formats.common.reading import Candidate, SourceLine, SourceReader, derived_uuid
from eventsink.formats.common.translator import Translator

NAME = "kimi"

_WIRE, _STATE, _META = "wire.jsonl", "state.json", "meta.json"
_READ_ONLY = frozenset({"ReadFile", "ReadMediaFile", "Glob", "Grep", "SearchWeb", "Think"})
_COMPACTED = "<system>Previous context has been compacted"
_KEPT_BY_COMPACTION = 2  # messages of the user or the model, with their tools' results
_FORK_TITLES = ("Fork: ", "Undo: ")


def recognise(file: Candidate) -> Source | None:
    if file.path.name != _WIRE:
        return None
    for line in file.first_lines:
        match line:
            case {"timestamp": _, "message": {"type": str(), "payload": _}}:
                folder = file.path.parent
                folder = folder.parents[1] if folder.parent.name == "subagents" else folder
                subagents = (each / name for each in sorted(folder.glob("subagents/*")) for name in (_META, _WIRE))
                return Source(NAME, folder.name, (folder / _WIRE, folder / _STATE, *subagents))
    return None


@dataclass
class _KimiLane:
    """This is what is remembered of one agent. `messages` holds the uuids of each message in its context."""

    name: str | None = None
    messages: list[list[str]] = field(default_factory=list)
    summaries: tuple[Iterator[str], Iterator[str]] | None = None
    prompt: str = ""
    has_stepped: bool = False
    has_answered: bool = False
    is_in_reply: bool = False
    status: str | None = None

    @property
    def is_command(self) -> bool:
        return self.prompt.startswith("/") and not self.has_stepped


class KimiTranslator(Translator):
    """This translator reads the main agent's log together with each subagent's."""

    def begin(self) -> None:
        self.folder = self.source.files[0].parent
        self.lanes: defaultdict[str | None, _KimiLane] = defaultdict(_KimiLane)
        self.file_lane: str | None = None
        logs = (path for path in self.source.files[2:] if path.name == _WIRE)
        self.with_own_log = {path.parent.name for path in logs if self.reader.fs.stamp(path)}
        self.parent: Path | None = None
        self.parents_times: set[float] = set()

    def entries(self) -> Iterator[SourceLine]:
        wire, state, *subagents = self.source.files
        lanes = map(self._lines, subagents[::2], subagents[1::2])
        for line in interleaved(self._lines(state, wire), lanes, lambda entry: self.out.moment(entry.get("timestamp"))):
            self.file_lane = None if line.path.parent == self.folder else line.path.parent.name
            yield line

    def _lines(self, *paths: Path) -> Iterator[SourceLine]:
        for path in filter(self.reader.fs.stamp, paths):
            yield from self.reader.lines(path) if path.name == _WIRE else filter(None, [self.reader.document(path)])

    def translate(self, entry: Json) -> None:
        agent_id, message = self.file_lane, entry.get("message") or {}
        if message.get("type") == "SubagentEvent":
            payload = message["payload"]
            agent_id = payload.get("agent_id") or payload.get("parent_tool_call_id") or payload["task_tool_call_id"]
            self.lanes[agent_id].name = payload.get("subagent_type")
            message = {} if agent_id in self.with_own_log else payload["event"]
        lane, time = self.lanes[agent_id], entry.get("timestamp")
        lane.name = entry.get("subagent_type") or lane.name
        self.out.entry(time=time, agent_id=agent_id, agent=lane.name, inherited=time in self.parents_times)
        # Any other title is the start of the first prompt to be answered, which may be a subagent's.
        if entry.get("title_generated") and (title := entry.get("custom_title")):
            self.out.session(name=title, parent_session_id=self._find_parent(title))
        if message:
            self._event(agent_id, message["type"], message["payload"], entry)

    def end(self) -> None:
        if status := self.lanes[None].status:
            self.out.finish(status)
        else:
            self.out.finish_if_idle()

    def _event(self, agent_id: str | None, kind: str, payload: Json, entry: Json) -> None:
        lane = self.lanes[agent_id]
        match kind:
            case "TurnBegin" | "SteerInput":
                self._prompt(agent_id, payload["user_input"], is_new_turn=kind == "TurnBegin")
            case "StepBegin":
                lane.has_stepped, lane.is_in_reply = True, False
            case "ContentPart" | "ToolCall":
                self._reply(lane, _call(payload) if kind == "ToolCall" else _block(payload))
            case "ToolResult":
                value = payload["return_value"]
                content = _blocks(value.get("output") or value.get("message") or "")
                if value.get("is_error") and value.get("output") and value.get("message"):
                    content += _blocks(value["message"])
                uuid = self.out.tool_result(payload["tool_call_id"], content, is_error=bool(value.get("is_error")))
                for latest in lane.messages[-1:]:
                    latest.append(uuid)
            case "StatusUpdate" if counts := payload.get("token_usage"):
                usage = Usage(
                    request_id=payload.get("message_id") or None,
                    input_tokens=counts["input_other"],
                    cache_read_tokens=counts.get("input_cache_read", 0),
                    cache_write_tokens=counts.get("input_cache_creation", 0),
                    output_tokens=counts["output"],
                )
                self.out.usage(derived_uuid(payload.get("message_id") or entry["timestamp"], counts), usage)
            case "CompactionEnd" if len(lane.messages) > _KEPT_BY_COMPACTION:
                self._compaction(agent_id, entry["timestamp"])
            case "BtwEnd" if not payload.get("error"):
                self.out.unrecorded(derived_uuid(entry), "a side question")
            case "StepInterrupted":
                lane.status = "interrupted"
            case "TurnEnd":
                if lane.is_command and lane.prompt in ("/clear", "/reset"):
                    self.out.add(ContextSet, ranges=[], reason="clear")
                    lane.messages = []
                lane.status = lane.status or ("completed" if lane.has_answered or lane.is_command else "failed")

    def _prompt(self, agent_id: str | None, said: Any, *, is_new_turn: bool) -> None:
        lane = self.lanes[agent_id]
        if not lane.messages and not agent_id:
            self.out.session(workspace=self._workspace())
        if is_new_turn:
            lane.prompt = said.strip() if isinstance(said, str) else ""
            lane.has_stepped = lane.has_answered = False
        uuid = self.out.user(_blocks(said), synthetic=bool(agent_id))
        lane.status, lane.is_in_reply = None, False
        if lane.prompt.partition(" ")[0] != "/compact":  # which is no part of what it compacts
            lane.messages.append([uuid])

    def _reply(self, lane: _KimiLane, block: Json) -> None:
        uuid = self.out.assistant([block], synthetic=lane.is_command)
        if not lane.is_command:
            lane.messages += [] if lane.is_in_reply else [[]]
            lane.messages[-1].append(uuid)
            lane.is_in_reply = lane.has_answered = True

    def _compaction(self, agent_id: str | None, time: float) -> None:
        lane = self.lanes[agent_id]
        if lane.summaries is None:
            lane.summaries = self._summaries(agent_id)
        summary = next(lane.summaries[time in self.parents_times], None)
        kept = lane.messages[-_KEPT_BY_COMPACTION:]
        self.out.compaction(summary, [uuid for message in kept for uuid in message])
        self.out.unrecorded(f"compaction {time}", "a compaction")
        lane.messages = [[], *kept]

    def _summaries(self, agent_id: str | None) -> tuple[Iterator[str], Iterator[str]]:
        """Return an agent's own summaries, and those that a fork may have inherited."""
        if agent_id:
            has_files = agent_id in self.with_own_log
            return iter(_summaries_in(self.reader, self.folder / "subagents" / agent_id) if has_files else []), iter([])
        inherited = _summaries_in(self.reader, self.parent) if self.parent else []
        return (each for each in _summaries_in(self.reader, self.folder) if each not in inherited), iter(inherited)

    def _workspace(self) -> str | None:
        """Return the working folder, whose hash names the folder above the session's."""
        listing = self.reader.document(self.folder.parent.parent.parent / "kimi.json")
        paths = (each["path"] for each in (listing.value.get("work_dirs", ()) if listing else ()))
        name = self.folder.parent.name
        return next(
            (path for path in paths if name.endswith(md5(path.encode(), usedforsecurity=False).hexdigest())), None
        )

    def _find_parent(self, title: str) -> str | None:
        """Find the session that a fork copied. Only its title and its lines' times tell which that is."""
        if not title.startswith(_FORK_TITLES):
            return None
        aside = SourceReader(self.reader.fs)  # another session's bad lines are reported with that session
        first = next(
            (line.value["timestamp"] for line in aside.lines(self.folder / _WIRE) if "message" in line.value), 0
        )
        for wire in sorted(self.folder.parent.glob(f"*/{_WIRE}")):
            state = aside.document(wire.with_name(_STATE))
            if state and state.value.get("custom_title") == title.partition(": ")[2]:
                times = {line.value["timestamp"] for line in aside.lines(wire) if "timestamp" in line.value}
                if first in times:
                    self.parent, self.parents_times = wire.parent, times
                    return wire.parent.name
        return None


def _summaries_in(reader: SourceReader, folder: Path) -> list[str]:
    """Return the summaries in order. Each opens a context file, and the earlier files have been given numbers."""
    rotated = sorted(folder.glob("context_[0-9]*.jsonl"), key=lambda path: (len(path.name), path.name))
    found = []
    for path in filter(reader.fs.stamp, (*rotated, folder / "context.jsonl")):
        match next(
            (line.value for line in SourceReader(reader.fs).lines(path) if line.value.get("role") == "user"), {}
        ):
            case {"content": [{"text": str(opening)}, *parts]} if opening.startswith(_COMPACTED):
                found.append("".join(part.get("text", "") for part in parts))
    return list(dict.fromkeys(found))


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(map(_block, content))


def _block(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "think", "think": thinking}:
            return {"type": "thinking", "thinking": thinking, "signature": part.get("encrypted")}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"type": "image", "url": url}
    return {"type": "extension", "name": f"{NAME}.{part['type']}", "data": part}


def _call(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"].get("arguments")
    with suppress(ValueError, RecursionError):  # a model can write arguments that are not JSON
        arguments = json.loads(arguments or "{}")
    effect = "read_only" if name in _READ_ONLY else None
    return {"type": "tool_call", "id": call["id"], "name": name, "arguments": arguments, "side_effect": effect}


def _usual_places() -> list[Path]:
    return [Path(os.environ.get("KIMI_SHARE_DIR") or Path.home() / ".kimi", "sessions")]


IMPORTER = Importer(NAME, recognise, KimiTranslator.read, usual_places=_usual_places, suffixes=(".jsonl",))
