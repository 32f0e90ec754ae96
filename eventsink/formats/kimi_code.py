"""This module imports Kimi Code's sessions. Each is a folder with a `state.json`, and a `wire.jsonl` for each agent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eventsink.events import Block, ContextSet, Extension, Image, SideEffect, Text, Thinking, ToolCall, Usage
from eventsink.events.values import Json
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate, SourceLine, derived_uuid
from eventsink.formats.common.translator import Translator

_MAIN = "main"
_READ_ONLY = frozenset({"Read", "ReadMediaFile", "Grep", "Glob", "WebSearch", "TaskList", "TaskOutput"})
_STATUSES = {"completed": "completed", "cancelled": "interrupted"}


@dataclass(slots=True)
class _KimiCodeLane:
    agent_id: str | None
    agent: str | None = None
    model: str | None = None
    next_reply: str | None = None  # the uuid that the latest usage expects its message to have
    context: list[str] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)  # those of `context` that a person typed


class _KimiCode(Translator):
    reads_on = True

    def begin(self) -> None:
        state = self.reader.document(self.source.files[1])
        self._state = state.value if state else {}
        self._lanes: dict[str | None, _KimiCodeLane] = {}
        self._status: str | None = None
        self._forked_at = self._state.get("createdAt") if self._state.get("forkedFrom") else None

    def entries(self) -> Iterator[SourceLine]:
        main, _, *subagents = self.source.files
        for agent_id, path in [(None, main), *((path.parent.name, path) for path in subagents)]:
            self._lane = self._lanes.setdefault(agent_id, _KimiCodeLane(agent_id))
            yield from self.reader.lines(path)

    def translate(self, entry: Json) -> None:
        out, lane, time = self.out, self._lane, entry.get("time") or entry.get("created_at")
        if entry["type"] == "profile.bind" and lane.agent_id:
            lane.agent = entry.get("profileName")
        is_copy = bool(time and self._forked_at and time < self._forked_at)
        out.entry(None, time, agent_id=lane.agent_id, agent=lane.agent, inherited=is_copy)
        match entry["type"]:
            case "metadata" if not lane.agent_id:
                self._describe()
            case "context.append_message":
                self._message(entry["message"])
            case "context.append_loop_event":
                self._loop_event(entry["event"], time)
            case "llm.request":
                lane.model = entry.get("model")  # a usage has only the user's alias for it
            case "usage.record":
                self._usage(entry)
            case "context.apply_compaction":
                self._compaction(entry)
            case "context.clear":
                lane.context, lane.prompts = [], []
                out.add(ContextSet, ranges=[], reason="clear")
            case "context.undo" if 0 < entry["count"] <= len(lane.prompts):
                start = lane.context.index(lane.prompts[-entry["count"]])
                out.add(ContextSet, remove=lane.context[start:], reason="undo")
                del lane.context[start:], lane.prompts[-entry["count"] :]
            case "turn.prompt" if not lane.agent_id:
                self._status = None
            case "turn.ended" if not lane.agent_id:
                self._status = _STATUSES.get(entry["reason"], "failed")

    def end(self) -> None:
        if self._status:
            self.out.finish(self._status)
        else:
            self.out.finish_if_idle()

    def _describe(self) -> None:
        state, parent = self._state, self._state.get("forkedFrom")
        title = None if state.get("title") in ("", "New Session", f"Fork: {parent}") else state.get("title")
        self.out.session(workspace=state.get("cwd") or state.get("workDir"), parent_session_id=parent, name=title)

    def _message(self, message: Json) -> None:
        lane, role, content = self._lane, message["role"], _content(message["content"])
        if role == "tool":
            uuid = self.out.tool_result(message["toolCallId"], content, is_error=bool(message.get("isError")))
        else:
            origin = message.get("origin") or {"kind": "user"}
            is_typed = role == "user" and origin["kind"] == "user"
            if origin.get("trigger") == "user-slash" and "skillName" in origin:
                lane.prompts.append(
                    self.out.user(f"/skill:{origin['skillName']} {origin.get('skillArgs', '')}".strip())
                )
                lane.context.append(lane.prompts[-1])
            uuid = self.out.message(role, content, synthetic=None if is_typed else True)
            lane.prompts += [uuid] if is_typed else []
        lane.context.append(uuid)

    def _loop_event(self, event: Json, time: Any) -> None:
        match event["type"]:
            case "step.begin":
                self._lane.next_reply = None
            case "content.part":
                self._reply(_block(event["part"]))
            case "tool.call":
                name, arguments = event["name"], event.get("args")
                effect: SideEffect | None = "read_only" if name in _READ_ONLY else None
                self._reply(ToolCall(id=event["toolCallId"], name=name, arguments=arguments, side_effect=effect))
            case "tool.result":
                result = event["result"]
                started = time - result["durationMs"] if time and "durationMs" in result else None
                content, failed = _content(result["output"]), bool(result.get("isError"))
                uuid = self.out.tool_result(event["toolCallId"], content, is_error=failed, started=started)
                self._lane.context.append(uuid)

    def _reply(self, block: Block) -> None:
        """Add one part of a reply as a message, since a file that is being written may end after any of them."""
        lane = self._lane
        lane.context.append(self.out.assistant([block], uuid=lane.next_reply, model=lane.model))
        lane.next_reply = None

    def _usage(self, entry: Json) -> None:
        lane, counts = self._lane, entry["usage"]
        key = derived_uuid(entry["time"], lane.agent_id, counts)  # it has no id, and a fork copies it unchanged
        lane.next_reply = None if entry.get("usageScope") == "session" else derived_uuid(key, "reply")
        usage = Usage(
            model=lane.model or entry.get("model"),
            message_uuid=lane.next_reply,
            input_tokens=counts["inputOther"],
            cache_read_tokens=counts.get("inputCacheRead") or 0,
            cache_write_tokens=counts.get("inputCacheCreation") or 0,
            output_tokens=counts["output"],
        )
        self.out.usage(key, usage, is_side_call=True)

    def _compaction(self, entry: Json) -> None:
        """Put the summary after the prompts that were kept: the first few, if any, and the latest."""
        out, lane, text = self.out, self._lane, entry.get("contextSummary") or entry["summary"]
        summary = out.user(text if isinstance(text, str) else _content(text["content"]), synthetic=True)
        count, first = entry.get("keptUserMessageCount") or 0, entry.get("keptHeadUserMessageCount") or 0
        kept = lane.prompts[:first] + lane.prompts[max(first, len(lane.prompts) - count + first) :]
        sizes = {"tokens_before": entry.get("tokensBefore"), "tokens_after": entry.get("tokensAfter")}
        out.compaction(None, kept, summary_uuid=summary, **sizes)
        out.add(ContextSet, append=[summary], reason="compacted")
        lane.context, lane.prompts = [*kept, summary], kept


def _content(content: Any) -> str | list[Block]:
    return content if isinstance(content, str) else [_block(part) for part in content]


def _block(part: Json) -> Block:
    match part["type"]:
        case "text":
            return Text(text=part["text"])
        case "think":
            return Thinking(thinking=part["think"], signature=part.get("encrypted"))
        case "image_url":
            return Image(url=part["imageUrl"]["url"])
    return Extension(name=part["type"], data=part)


def _recognise(file: Candidate) -> Source | None:
    if not file.path.match(f"*/agents/{_MAIN}/wire.jsonl"):
        return None
    match file.first_lines:
        case [{"type": "metadata", "protocol_version": _}, *_]:
            agents = file.path.parents[1]
            wires = (agents / name / "wire.jsonl" for name in sorted(file.fs.list_dir(agents)) if name != _MAIN)
            files = (file.path, agents.with_name("state.json"), *filter(file.fs.stamp, wires))
            return Source("kimi-code", agents.parent.name, files)
    return None


def _usual_places() -> list[Path]:
    return [Path(os.environ.get("KIMI_CODE_HOME") or Path.home() / ".kimi-code").expanduser() / "sessions"]


IMPORTER = Importer("kimi-code", _recognise, _KimiCode.read, usual_places=_usual_places, suffixes=(".jsonl",))
