"""This module imports GitHub Copilot CLI's sessions. Each is an `events.jsonl`, which holds its subagents too."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from eventsink.events import Block, ModelChange, RunningTotal, Text, Thinking, ToolCall, Usage
from eventsink.events.usage_reading import usage_from
from eventsink.events.values import Json
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate, derived_uuid
from eventsink.formats.common.translator import Translator

_READ_ONLY = frozenset({"view", "grep", "rg", "glob", "web_search", "report_intent", "read_bash", "list_bash"})
_OLDER_NAMES = {"input": "inputTokens", "cachedInput": "cacheReadTokens", "output": "outputTokens"}
_NAME = re.compile(r"^(?:name|summary): +([^|>\s].*?)\s*$", re.MULTILINE)  # a block scalar is only the first prompt


@dataclass(slots=True)
class _CopilotLane:
    agent: str | None = None
    last_message: str | None = None
    last_summarised: str | None = None  # the agent works on while its context is being compacted
    provider: str | None = None
    counted: set[str] = field(default_factory=set)  # the ids of the responses that have a usage
    answered: set[str] = field(default_factory=set)  # and of those that have a message


class _Copilot(Translator):
    reads_on = True

    def begin(self) -> None:
        self._lanes: defaultdict[str | None, _CopilotLane] = defaultdict(_CopilotLane)
        self._started: dict[str, str] = {}  # when each running tool began
        self._status: str | None = None

    def translate(self, entry: Json) -> None:
        out, kind, data, agent_id = self.out, entry["type"], entry.get("data") or {}, entry.get("agentId")
        lane = self._lanes[agent_id]
        if kind == "subagent.started" and agent_id:
            lane.agent = data.get("agentName")
        out.entry(entry.get("id"), entry.get("timestamp"), agent_id=agent_id, agent=lane.agent)
        match kind:
            case "session.start" | "session.resume" | "session.context_changed" if not agent_id:
                place = data.get("context") or data
                branch = {"branch": place["branch"]} if place.get("branch") else None
                out.session(workspace=place.get("cwd"), metadata=branch)
                out.session(name=self._title() if kind == "session.start" else None)
            case "session.model_change" if not agent_id:
                out.add(ModelChange, from_model=data.get("previousModel"), to_model=data["newModel"])
            case "user.message":
                is_injected = bool(agent_id) or data.get("source") not in (None, "user")
                lane.last_message = out.user(data["content"], synthetic=is_injected or None)
            case "session.usage_record":
                counts = data["usage"]
                key, lane.provider = counts.get("apiCallId") or entry["id"], _provider(counts)
                reply = _reply_uuid(key) if "apiCallId" in counts else None  # the message comes after its usage
                out.usage(key, _usage(counts, provider=lane.provider, message_uuid=reply), is_side_call=True)
                lane.counted.add(key)
            case "assistant.message":
                self._reply(entry, data, lane)
            case "tool.execution_start":
                self._started[data["toolCallId"]] = entry["timestamp"]
            case "permission.completed" if data.get("toolCallId") in self._started:
                self._started[data["toolCallId"]] = entry["timestamp"]  # until now it waited for the person
            case "tool.execution_complete":
                call_id, failed = data["toolCallId"], not data["success"]
                text = (data.get("result") or {}).get("content") or (data.get("error") or {}).get("message") or ""
                started = self._started.pop(call_id, None)
                lane.last_message = out.tool_result(call_id, text, is_error=failed, started=started)
            case "session.compaction_start":
                lane.last_summarised = lane.last_message
            case "session.compaction_complete":
                self._compaction(entry, data, lane)
            case "session.shutdown" if not any(each.counted for each in self._lanes.values()):
                self._total(data.get("modelMetrics") or {})
        if not agent_id:
            self._follow_status(kind, data)

    def end(self) -> None:
        if self._status:
            self.out.finish(self._status)
        else:
            self.out.finish_if_idle()

    def _follow_status(self, kind: str, data: Json) -> None:
        match kind:
            case "user.message" | "assistant.message":
                self._status = "completed" if kind == "assistant.message" and not data.get("toolRequests") else None
            case "abort":
                self._status = "interrupted"
            case "session.error":
                self._status = "failed"
            case "session.task_complete":
                self._status = "completed"
            case "session.shutdown":
                self._status = "failed" if data.get("shutdownType") == "error" else self._status or "interrupted"

    def _reply(self, entry: Json, data: Json, lane: _CopilotLane) -> None:
        blocks: list[Block] = []
        if data.get("reasoningText"):
            blocks.append(Thinking(thinking=data["reasoningText"], signature=data.get("reasoningOpaque")))
        if data.get("content"):
            blocks.append(Text(text=data["content"]))
        blocks += map(_tool_call, data.get("toolRequests") or ())
        key = data.get("apiCallId") or entry["id"]
        uuid = None if key in lane.answered else _reply_uuid(key)
        lane.last_message = self.out.assistant(blocks, uuid=uuid, model=data.get("model"))
        lane.answered.add(key)
        if not lane.counted:  # older versions have no usage records
            self.out.unrecorded(key, "a single response", data.get("model"))

    def _compaction(self, entry: Json, data: Json, lane: _CopilotLane) -> None:
        if data.get("success"):
            self.out.compaction(
                data.get("summaryContent"),
                last_covered_uuid=lane.last_summarised,
                tokens_before=data.get("preCompactionTokens"),
                tokens_after=data.get("postCompactionTokens"),
            )
        lane.last_summarised, counts = None, data.get("compactionTokensUsed") or {}
        if "input" in counts:
            counts = {name: counts.get(old) for old, name in _OLDER_NAMES.items()}
        if "inputTokens" in counts:  # one that was cancelled was billed too
            self.out.usage(entry["id"], _usage(counts, provider=lane.provider), is_side_call=True)
        elif data.get("success"):
            self.out.unrecorded(entry["id"], "a compaction")

    def _total(self, metrics: Json) -> None:
        """Keep a shutdown's sums for comparison. They count earlier runs again, so they are never added up."""
        names = {"input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"}
        if totals := {model: _usage(each["usage"]).model_dump(include=names) for model, each in metrics.items()}:
            self.out.add(RunningTotal, by_model=totals)

    def _title(self) -> str | None:
        with suppress(OSError, ValueError):
            text = Candidate(self.source.files[1], self.reader.fs).first_bytes.decode("utf-8-sig")
            if found := _NAME.search(text):
                if (name := found[1]).startswith('"'):
                    return str(json.loads(name))
                return name[1:-1].replace("''", "'") if name.startswith("'") else name
        return None


def _reply_uuid(response_id: str) -> str:
    return derived_uuid("copilot", "reply", response_id)


def _tool_call(request: Json) -> ToolCall:
    name, arguments = request["name"], request.get("arguments")
    return ToolCall(
        id=request["toolCallId"],
        name=name,
        arguments=arguments,
        side_effect="read_only" if name in _READ_ONLY else None,
    )


def _provider(counts: Json) -> str | None:
    """Return who served a request with the user's own key. `providerType` is only the protocol."""
    provider = counts.get("modelProvider") if counts.get("isByok") else None
    return None if provider == "other" else provider


def _usage(counts: Json, provider: str | None = None, message_uuid: str | None = None) -> Usage:
    return usage_from(
        sent=counts.get("inputTokens") or 0,
        read=counts.get("cacheReadTokens") or 0,
        written=counts.get("cacheWriteTokens") or 0,
        output=counts.get("outputTokens") or 0,
        reasoning=counts.get("reasoningTokens") or 0,
        model=counts.get("model"),
        provider=provider,
        request_id=counts.get("apiCallId"),
        message_uuid=message_uuid,
    )


def _recognise(file: Candidate) -> Source | None:
    match file.first_lines:
        case [{"type": "session.start", "data": {"sessionId": id_, "copilotVersion": _}}, *_] if name_or_none(id_):
            return Source("copilot", id_, (file.path, file.path.with_name("workspace.yaml")))
    return None


def _usual_places() -> list[Path]:
    return [Path(os.environ.get("COPILOT_HOME") or Path.home() / ".copilot").expanduser() / "session-state"]


IMPORTER = Importer("copilot", _recognise, _Copilot.read, usual_places=_usual_places, suffixes=(".jsonl",))
