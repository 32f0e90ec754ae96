"""This module translates a session's entries into the fields of events. One event keeps each entry as `native`."""

from __future__ import annotations

import json
import marshal
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from eventsink.events.values import Json
from eventsink.formats.claude_code.files import NAME
from eventsink.formats.claude_code.responses import LOCAL_MODEL, ResponseCollector, running_totals, was_cut
from eventsink.formats.claude_code.results import INTERRUPTED_BY_USER, SIDE_EFFECTS, tool_result
from eventsink.formats.common.anthropic import message_content
from eventsink.formats.common.fields import count_or_none, name, name_or_none, text
from eventsink.formats.common.reading import uuid_of

_TITLES = {"custom-title": "customTitle", "ai-title": "aiTitle"}
_SHELL_OUTPUT = "<bash-std"
_NOT_TYPED = ("<local-command-", "<command-name>", _SHELL_OUTPUT, "<task-notification>", INTERRUPTED_BY_USER)


@dataclass(slots=True)
class _TranslatedLane:
    """This is what the translator remembers of one lane."""

    seen: dict[str, int] = field(default_factory=dict)  # by entry uuid, a hash of its content
    messages: list[str] = field(default_factory=list)  # the uuids since the last compaction
    prompts: dict[str, int] = field(default_factory=dict)  # by parent uuid, the prompt's index in `messages`
    calls: dict[str, str | None] = field(default_factory=dict)  # by call id, when the call began
    deferred: dict[str, str] = field(default_factory=dict)  # by call id, the uuid of its interrupt
    sent_model: Any = None
    is_interrupted: bool = False


class EntryTranslator:
    """An entry translator takes a session's entries in order, and remembers what later entries refer to.

    In its methods, `shared` holds the fields that all of an entry's events get: `ts`, `agent_id`, `agent` and
    `inherited`.
    """

    def __init__(self) -> None:
        self.responses = ResponseCollector()
        self.ending: Json | None = None  # how the session has finished, if nothing more comes
        self._lanes: defaultdict[str | None, _TranslatedLane] = defaultdict(_TranslatedLane)
        self._uuids: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._has_own_title = False

    def translate(self, entry: Json, shared: Json) -> list[Json]:
        """Return the usages that are now due, followed by the entry's own events."""
        kind, lane_id = entry.get("type"), shared.get("agent_id")
        lane, message = self._lanes[lane_id], entry.get("message")
        own = name_or_none(entry.get("uuid"))
        content_hash = hash(marshal.dumps(message.get("content") if type(message) is dict else kind, 2))
        if own and lane.seen.get(own) == content_hash:  # written again, perhaps with a better count
            return self.usage(entry, own, shared) if kind == "assistant" else []
        uuid = own if own and own not in self._uuids else self._derived_uuid(entry, lane_id)
        if own in self._uuids and own not in lane.seen:  # replayed from another lane
            shared = shared | {"inherited": True}
        if kind == "assistant":
            events, due = self._assistant(entry, uuid), self.usage(entry, uuid, shared)
        elif kind == "user":
            events, due = self._user(entry, uuid, lane, shared)
        else:
            events, due = self._other_entry(entry, uuid, lane, shared)
        for number, event in enumerate(events):
            event |= shared
            if "uuid" not in event:
                event["uuid"] = f"{uuid}:{number}"
            if event["uuid"] == uuid:
                event["native"], event["native_format"] = entry, NAME
                if parent := name_or_none(entry.get("parentUuid") or entry.get("logicalParentUuid")):
                    event["parent_uuid"] = parent
            if event["type"] == "tool_result":
                event["audit"]["step_id"] = event["uuid"]
            if event["type"] in ("message", "tool_result"):
                lane.messages.append(event["uuid"])
        self._uuids.add(uuid)
        if own:
            lane.seen.setdefault(own, content_hash)
        if kind == "assistant":
            self._note_reply(entry, events[0], lane)
        return due + events

    def _derived_uuid(self, entry: Json, lane_id: str | None) -> str:
        digest = uuid_of(json.dumps([lane_id, entry], sort_keys=True).encode())
        self._repeats[digest] += 1
        return digest if self._repeats[digest] == 1 else f"{digest}:again{self._repeats[digest]}"

    def usage(self, entry: Json, uuid: str, shared: Json) -> list[Json]:
        """Take the usage of an assistant entry, and return the usages that are now due."""
        request_id, whose = name_or_none(entry.get("requestId")), shared | {"message_uuid": uuid}
        return self.responses.add(entry["message"], request_id, whose, entry.get("costUSD"), was_cut=was_cut(entry))

    def _assistant(self, entry: Json, uuid: str) -> list[Json]:
        message = entry["message"]
        event: Json = {"type": "message", "uuid": uuid, "role": "assistant"}
        event["content"] = message_content(message["content"])
        if message.get("model") == LOCAL_MODEL:
            event["synthetic"] = True
        elif message.get("model"):
            event["model"] = text(message["model"])
        if message.get("stop_reason"):
            event["stop_reason"] = text(message["stop_reason"])
        return [event]

    def _note_reply(self, entry: Json, reply: Json, lane: _TranslatedLane) -> None:
        blocks = () if type(reply["content"]) is str else reply["content"]
        calls = [block for block in blocks if block["type"] == "tool_call"]
        for call in calls:
            lane.calls.setdefault(call["id"], reply.get("ts"))
            if call["name"] in SIDE_EFFECTS:
                call["side_effect"] = SIDE_EFFECTS[call["name"]]
        if "agent_id" not in reply:
            goes_on = calls or reply.get("stop_reason") in ("tool_use", "pause_turn")
            self.ending = None if goes_on else {"status": "failed" if entry.get("isApiErrorMessage") else "completed"}

    def _user(self, entry: Json, uuid: str, lane: _TranslatedLane, shared: Json) -> tuple[list[Json], list[Json]]:
        content, lane_id = entry["message"]["content"], shared.get("agent_id")
        results = [] if type(content) is str else [block for block in content if block["type"] == "tool_result"]
        rest = [block for block in content if block["type"] != "tool_result"] if results else content
        events: list[Json] = []
        for block in results:
            began = lane.calls.pop(block["tool_use_id"], None)
            result, approval = tool_result(block, entry, began, shared.get("ts"))
            if not events:
                result["uuid"] = uuid
            events += [approval, result] if approval else [result]
            if lane.deferred:
                events += _clear_deferral(block["tool_use_id"], lane)
        if rest or not results:
            events += self._user_message(entry, message_content(rest), None if results else uuid, lane, lane_id)
        due = self.responses.close(lane_id, only_final=bool(results))
        self.responses.note_input(lane_id, is_tool_result=bool(results))
        match entry.get("toolUseResult"):
            case {"agentId": str(subagent), "usage": dict(usage)}:
                due += self.responses.finish_subagent(subagent, usage)
        return events, due

    def _user_message(
        self, entry: Json, content: Any, uuid: str | None, lane: _TranslatedLane, lane_id: str | None
    ) -> list[Json]:
        """Return the events for a message in the user's role. It is synthetic unless a person typed it."""
        message = {"type": "message", "role": "user", "content": content} | ({"uuid": uuid} if uuid else {})
        words = content if type(content) is str else content[0].get("text", "") if content else ""
        if not uuid or entry.get("isMeta") or entry.get("isCompactSummary") or words.startswith(_NOT_TYPED):
            message["synthetic"] = True
            if lane_id is None and words.startswith(_SHELL_OUTPUT):
                self.ending = {"status": "completed"}
            if not words.startswith(INTERRUPTED_BY_USER):
                return [message]
            lane.is_interrupted = True
            self.ending = {"status": "interrupted"} if lane_id is None else self.ending
            return [message, {"type": "interrupt", "reason": "the user stopped it", "pending_tool_calls": []}]
        before = [*self._rewind(entry, lane), *([{"type": "interrupt_cleared"}] if lane.is_interrupted else [])]
        lane.is_interrupted = False
        self.ending = None if lane_id is None else self.ending
        return [*before, message]

    def _rewind(self, prompt: Json, lane: _TranslatedLane) -> list[Json]:
        """Return a `context_set` if an earlier prompt has the same parent, which means that the user went back."""
        parent = name_or_none(prompt.get("parentUuid"))
        if parent is None or parent not in lane.seen:
            return []
        start = lane.prompts.setdefault(parent, len(lane.messages))
        if not (abandoned := lane.messages[start:]):
            return []
        del lane.messages[start:]
        lane.prompts = {uuid: at for uuid, at in lane.prompts.items() if at <= start}
        return [{"type": "context_set", "remove": abandoned, "reason": "rewind"}]

    def _other_entry(
        self, entry: Json, uuid: str, lane: _TranslatedLane, shared: Json
    ) -> tuple[list[Json], list[Json]]:
        kind, due, after = entry.get("type"), [], []
        event: Json = {"type": "custom", "name": f"{NAME}.{name_or_none(kind) or 'entry'}"}
        match entry:
            case {"type": "system", "subtype": "compact_boundary"}:
                event, due = self._boundary(entry, lane), self.responses.close_all()
            case {"type": "system"}:
                event["name"] = f"{NAME}.{name_or_none(entry.get('subtype')) or 'system'}"
            case {"type": "cost-state"}:
                event, due = {"type": "running_total", "by_model": running_totals(entry)}, self.responses.close_all()
                event["knows_prices"] = not entry.get("hasUnknownModelCost")
            case {"type": "custom-title" | "ai-title"} if kind == "custom-title" or not self._has_own_title:
                event = {"type": "session_updated", "name": text(entry[_TITLES[entry["type"]]])}
                self._has_own_title = kind == "custom-title"
            case {"type": "call-started", "toolUseId": call_id}:
                lane.calls[name(call_id)] = shared.get("ts")
                after = _clear_deferral(call_id, lane)
            case {"attachment": {"type": "hook_deferred_tool"} as deferral}:
                after = [_deferred(deferral, f"{uuid}:deferred", lane)]
            case {"attachment": {"type": "model_call", "sent": dict(sent)}}:
                lane.sent_model = sent.get("model")
            case {"attachment": {"type": "model_call", "came": dict(came)} as call}:
                whose = shared | {"agent": name_or_none(call.get("source")) or "model-call", "message_uuid": uuid}
                due = self.responses.add({"model": lane.sent_model} | came, name_or_none(came.get("requestId")), whose)
        return [event | {"uuid": uuid}, *after], due + self.responses.close(shared.get("agent_id"), only_final=True)

    def _boundary(self, entry: Json, lane: _TranslatedLane) -> Json:
        details = entry.get("compactMetadata") or {}
        preserved, present = details.get("preservedMessages") or {}, set(lane.messages)
        kept = [uuid for uuid in preserved.get("uuids") or () if uuid in present]
        fields = {
            "compacted_count": len(present) - len(kept),
            "summary_uuid": name_or_none(preserved.get("anchorUuid")),
            "kept_uuids": kept or None,
            "tokens_before": count_or_none(details.get("preTokens")),
            "tokens_after": count_or_none(details.get("postTokens")),
        }
        lane.messages, lane.prompts = kept.copy(), {}
        return {"type": "compaction_boundary"} | {name: value for name, value in fields.items() if value is not None}


def clearing_uuid(interrupt_uuid: str) -> str:
    """Return the uuid of the event that clears a deferred call's interrupt."""
    return f"{interrupt_uuid}:cleared"


def _deferred(deferral: Json, uuid: str, lane: _TranslatedLane) -> Json:
    """Return the interrupt for a call that a hook deferred. The call runs when the session is resumed."""
    call = {"type": "tool_call", "id": name(deferral["toolUseID"]), "name": text(deferral["toolName"])}
    lane.deferred[call["id"]], lane.is_interrupted = uuid, True
    pending = [call | {"arguments": deferral.get("toolInput") or {}}]
    return {"type": "interrupt", "uuid": uuid, "reason": "a tool call was deferred", "pending_tool_calls": pending}


def _clear_deferral(call_id: str, lane: _TranslatedLane) -> list[Json]:
    if (interrupt := lane.deferred.pop(call_id, None)) is None:
        return []
    lane.is_interrupted = False
    return [{"type": "interrupt_cleared", "uuid": clearing_uuid(interrupt)}]
