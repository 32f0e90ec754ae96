"""This module translates pi's session entries, which OpenClaw writes too.

Each entry names its parent, so a session is a tree. Every branch was billed, but only the latest is the context.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import PureWindowsPath
from typing import Any

from eventsink.events import (
    Block,
    ContextSet,
    Extension,
    Image,
    ModelChange,
    Text,
    Thinking,
    ThinkingLevelChange,
    ToolCall,
    Usage,
)
from eventsink.events.blocks import SideEffect
from eventsink.events.usage_reading import BROKE_OFF, usage_from
from eventsink.events.values import Json
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.reading import Candidate, derived_uuid
from eventsink.formats.common.translator import Translator

_READ_ONLY = frozenset({"read", "grep", "find", "ls", "web_search", "memory_search", "memory_get"})
_STATUSES = {"stop": "completed", "length": "completed", "error": "failed", "aborted": "interrupted"}
_PROVIDERS = {"openai-codex": "openai", "google-gemini-cli": "google"}
_SKILL = re.compile(r'<skill name="([^"]+)" location="[^"]*">\n.*?\n</skill>(?:\n\n(.+))?', re.DOTALL)


def session_id_in(file: Candidate) -> str | None:
    """Return the id in a transcript's header, or None if the file is not such a transcript."""
    match file.first_lines:
        case [{"type": "session", "id": session_id, "cwd": str(), "timestamp": str()}, *_]:
            return name_or_none(session_id)
    return None


def is_openclaws(file: Candidate) -> bool:
    """Return whether a transcript lies in `agents/<agent>/sessions`. Nothing in it says which program wrote it."""
    return file.path.match("agents/*/sessions/*")


@dataclass(slots=True, eq=False)
class _Node:
    """A node is an entry's place in the tree, with the uuids of the messages that it adds to the context."""

    parent: _Node | None = field(repr=False)
    uuids: list[str] = field(default_factory=list)
    is_cut: bool = False  # the context goes back no further than `first_kept`
    first_kept: _Node | None = field(default=None, repr=False)
    omits: _Node | None = field(default=None, repr=False)

    def context(self) -> list[str]:
        """Return the uuids of the messages that a model sees after this entry."""
        path: list[_Node] = []
        node: _Node | None = self
        cut = None
        while node:
            path.append(node)
            if node.is_cut and not cut:
                cut, after_cut = node, len(path)
            if cut and node is cut.first_kept:
                break
            node = node.parent
        if cut and not node:
            del path[after_cut:]
        omitted = {each.omits for each in path}
        kept = [each for each in reversed(path) if not each.is_cut and each not in omitted]
        return [uuid for each in ([cut, *kept] if cut else kept) for uuid in each.uuids]


class PiTranslator(Translator):
    """This translator reads a header and the tree of entries that follows it."""

    reads_on = True

    def begin(self) -> None:
        self._leaf = _Node(None)
        self._nodes: dict[str | None, _Node] = {None: self._leaf}
        self._forked_at: datetime | None = None
        self._model: Json = {}
        self._status: str | None = None

    def parent_of(self, header: Json) -> str | None:
        """Return the id of the session that this one was forked from. The header has its path, from any system."""
        return PureWindowsPath(header.get("parentSession") or "").stem.rpartition("_")[2] or None

    def translate(self, entry: Json) -> None:
        out, key, time = self.out, entry.get("id"), self.out.moment(entry.get("timestamp"))
        out.entry(key, time, inherited=bool(time and self._forked_at and time < self._forked_at))
        if entry["type"] == "session":
            parent = self.parent_of(entry)
            self._forked_at = time if parent else None
            out.session(workspace=entry.get("cwd"), parent_session_id=parent)
        elif key is None or key not in self._nodes:
            # An entry whose parent was lost with a bad line is taken to continue the branch.
            link = "targetId" if entry["type"] == "leaf" else "parentId"
            parent_node = self._nodes.get(entry.get(link, ""), self._leaf)
            if parent_node is not self._leaf:
                out.add(ContextSet, ranges=parent_node.context(), reason="another branch")
            node = _Node(parent_node)
            self._read(entry, node)
            self._leaf = node
            if key is not None:
                self._nodes[key] = node

    def end(self) -> None:
        if self._status:
            self.out.finish(self._status)
        else:
            self.out.finish_if_idle()

    def _read(self, entry: Json, node: _Node) -> None:
        out = self.out
        match entry["type"]:
            case "message":
                node.uuids = self._message(entry, entry["message"])
            case "custom_message":
                node.uuids = [out.user(_content(entry.get("content")), synthetic=True)]
            case "branch_summary":
                node.uuids = [out.user(entry["summary"], synthetic=True)]
                self._side_call(entry, entry, "a branch's summary")
            case "compaction":
                node.is_cut, node.first_kept = True, self._nodes.get(entry.get("firstKeptEntryId", ""))
                kept, summary = node.context(), out.user(entry["summary"], synthetic=True)
                sizes = {"tokens_before": entry.get("tokensBefore"), "tokens_after": entry.get("tokensAfter")}
                out.compaction(None, kept, summary_uuid=summary, **sizes)
                node.uuids = [summary]
                self._side_call(entry, entry, "a compaction")
            case "reset":
                node.is_cut, node.first_kept = True, self._nodes.get(entry.get("firstKeptEntryId", ""))
                out.add(ContextSet, ranges=node.context(), reason="clear")
            case "context_edit" if entry.get("replacement") is None:
                node.omits = self._nodes.get(entry["targetId"])
                if node.omits and node.omits.uuids:
                    out.add(ContextSet, remove=node.omits.uuids, reason="left out by the program")
            case "usage":
                self._side_call(entry, entry, "a request")
            case "model_change":
                self._model = _model_of(entry | {"model": entry["modelId"]})
                out.add(ModelChange, to_model=self._model["model"], to_provider=self._model["provider"])
            case "thinking_level_change":
                out.add(ThinkingLevelChange, to_level=entry["thinkingLevel"])
            case "session_info":
                out.session(name=entry.get("name") or None)

    def _message(self, entry: Json, message: Json) -> list[str]:
        out, content = self.out, _content(message.get("content"))
        match message["role"]:
            case "assistant":
                return [self._reply(entry, message, content)]
            case "user":
                self._status = None
                return self._prompt(message, content)
            case "toolResult":
                self._status, ended, took = None, out.moment(message.get("timestamp")), message.get("durationMs")
                started = ended - timedelta(milliseconds=took) if ended and took is not None else None
                if message.get("usage"):
                    self._side_call(entry, message, "a tool's request")
                call_id, failed = message["toolCallId"], bool(message.get("isError"))
                return [out.tool_result(call_id, content, is_error=failed, started=started, finished=ended)]
            case "bashExecution":
                is_private = bool(message.get("excludeFromContext"))
                typed = out.user(("!!" if is_private else "!") + message["command"])
                uuids = [typed, out.user(message.get("output") or "", synthetic=True)]
                if is_private:
                    out.add(ContextSet, remove=uuids, reason="not sent to the model")
                return [] if is_private else uuids
            case "custom" | "hookMessage":
                return [out.user(content, synthetic=True)]
        return []

    def _prompt(self, message: Json, content: str | list[Block]) -> list[str]:
        match content:
            case str(text) | [Text(text=text)] if skill := _SKILL.fullmatch(text):
                typed = f"/skill:{skill[1]} {skill[2] or ''}".strip()
                return [self.out.user(typed), self.out.user(content, synthetic=True)]
        origin = (message.get("provenance") or {}).get("kind")
        return [self.out.user(content, synthetic=origin in ("inter_session", "internal_system") or None)]

    def _reply(self, entry: Json, message: Json, content: str | list[Block]) -> str:
        out, reason = self.out, message.get("stopReason")
        self._status = _STATUSES.get(reason or "")
        if message.get("provider") == "openclaw":  # a notice or a copy of what it delivered, which no model wrote
            return out.assistant(content, synthetic=True)
        self._model = _model_of(message)
        uuid = out.assistant(
            content or message.get("errorMessage") or "", model=self._model["model"], stop_reason=reason
        )
        usage, key = _usage(message.get("usage") or {}, self._model), _response_key(entry, message)
        has_counts = usage.prompt_tokens or usage.output_tokens
        if reason in ("error", "aborted"):
            if has_counts or content:  # otherwise it was refused or never sent
                out.usage(key, usage.replace(lower_bound=True, note=BROKE_OFF))
        elif has_counts:
            out.usage(key, usage.replace(request_id=message.get("responseId")))
        else:
            out.unrecorded(key, "this provider's responses", self._model["model"])
        return uuid

    def _side_call(self, entry: Json, holder: Json, what: str) -> None:
        model, key = _model_of(holder) if holder.get("model") else self._model, _response_key(entry, holder)
        if holder.get("usage"):
            self.out.usage(key, _usage(holder["usage"], model), is_side_call=True)
        else:
            self.out.unrecorded(key, what, model.get("model"))


def _response_key(entry: Json, holder: Json) -> str:
    """Return what a response and its copies share. An entry's id is too short, and some servers repeat theirs."""
    counts = [(holder.get("usage") or {}).get(name) for name in ("input", "cacheRead", "output")]
    return derived_uuid(entry.get("id"), entry.get("timestamp"), holder.get("responseId"), counts)


def _model_of(holder: Json) -> Json:
    provider = holder.get("provider")
    return {
        "model": holder.get("responseModel") or holder.get("model"),
        "provider": _PROVIDERS.get(provider or "", provider),
    }


def _usage(counts: Json, model: Json) -> Usage:
    read, written, cost = counts.get("cacheRead") or 0, counts.get("cacheWrite") or 0, counts.get("cost") or {}
    return usage_from(
        sent=(counts.get("input") or 0) + read + written,
        read=read,
        written=written,
        written_1h=counts.get("cacheWrite1h") or 0,
        output=counts.get("output") or 0,
        reasoning=counts.get("reasoning") or counts.get("reasoningTokens") or 0,
        cost_usd=str(cost["total"]) if cost.get("totalFromProvider") else None,  # any other is pi's own estimate
        **model,
    )


def _content(content: Any) -> str | list[Block]:
    return content if isinstance(content, str) else [_block(each) for each in content or ()]


def _block(block: Json) -> Block:
    match block["type"]:
        case "text":
            return Text(text=block["text"])
        case "thinking":
            return Thinking(thinking=block.get("thinking") or "", signature=block.get("thinkingSignature"))
        case "image":
            return Image(media_type=block.get("mimeType"), data=block.get("data"))
        case "toolCall" if block.get("id"):  # a call that broke off may have none
            effect: SideEffect | None = "read_only" if block["name"] in _READ_ONLY else None
            return ToolCall(id=block["id"], name=block["name"], arguments=block.get("arguments"), side_effect=effect)
    return Extension(name=block["type"], data=block)
