"""This module reads Qwen Code's sessions, with their subagents' files.

Usage comes from the telemetry lines, which alone cover compactions and background requests. No id joins such a line to
its message, so the two are paired by their lane and counts.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from eventsink.events import ContextSet, Usage
from eventsink.events.usage_reading import NOT_RECORDED, usage_from
from eventsink.events.values import Json
from eventsink.formats.common.gemini import outcome_of
from eventsink.formats.common.gemini_parts import Parts, call_id, is_qwen_entry, tool_call
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.interleaving import interleaved
from eventsink.formats.common.reading import Candidate, SourceLine, derived_uuid, is_mac_metadata
from eventsink.formats.common.translator import Translator

NAME = "qwen"

_PROVIDERS = {"anthropic": "anthropic", "gemini": "google", "vertex-ai": "google"}
_FOLDED_WRITES: Json = {"lower_bound": True, "note": f"{NAME} {NOT_RECORDED} cache writes apart from other input"}
_MAIN_PROMPT = "########"  # in the `prompt_id` of the main agent's own requests
_TELEMETRY_COUNTS = {
    "promptTokenCount": "input_token_count",
    "cachedContentTokenCount": "cached_content_token_count",
    "candidatesTokenCount": "output_token_count",
    "thoughtsTokenCount": "thoughts_token_count",
    "totalTokenCount": "total_token_count",
}

_Context = tuple[str, "_Context"] | None  # the latest uuid and the context before it, so that every line can keep one


def recognise(file: Candidate) -> Source | None:
    if not (line := next(filter(is_qwen_entry, file.first_lines), None)):
        return None
    path = file.path
    is_subagent = path.parent.parent.name == "subagents"
    main = path.parents[2] / "chats" / f"{path.parent.name}.jsonl" if is_subagent else path
    subagents = main.parent.parent / "subagents" / main.stem
    files = sorted(each for each in subagents.glob("*.json*") if not is_mac_metadata(each.name))
    return Source(NAME, line["sessionId"], (main, *files))


class QwenTranslator(Translator):
    """This translator reads the main file together with each subagent's."""

    def begin(self) -> None:
        self.contexts: defaultdict[str | None, _Context] = defaultdict(lambda: None)
        self.context_after: dict[str, _Context] = {}
        self.uuids: dict[tuple[Any, ...], str] = {}  # by what a compaction's copy of the message looks like
        self.reported: Counter[str] = Counter()
        self.answered: Counter[str] = Counter()
        self.runs: dict[str, Json] = {}
        self.lane: str | None = None
        self.status: str | None = None
        self.has_workspace = False

    def entries(self) -> Iterator[SourceLine]:
        main, *subagents = map(self._lines, self.source.files)
        return _without_copies(interleaved(main, subagents, lambda entry: self.out.moment(entry.get("timestamp"))))

    def _lines(self, path: Path) -> Iterator[SourceLine]:
        if self.reader.fs.stamp(path):
            yield from self.reader.lines(path) if path.suffix != ".json" else filter(None, [self.reader.document(path)])

    def translate(self, entry: Json) -> None:
        payload = entry.get("systemPayload") or {}
        event, origin = payload.get("uiEvent") or {}, entry.get("forkedFrom") or {}
        self.lane = entry.get("agentId") or event.get("subagent_id")
        agent = entry.get("agentName") or entry.get("subagentName") or event.get("subagent_name")
        self.out.entry(
            entry.get("uuid"), entry.get("timestamp"), agent_id=self.lane, agent=agent, inherited=bool(origin)
        )
        if not self.lane:
            self._details(entry, origin)
        match entry.get("type"), entry.get("subtype"):
            case "user" | "tool_result", _:
                self._user(entry)
            case "assistant", _:
                self._assistant(entry)
            case _, "ui_telemetry":
                self._telemetry(entry, event)
            case _, "chat_compression" if payload.get("compressedHistory"):
                self._compaction(payload)
            case _, "custom_title":
                self.out.session(name=payload.get("customTitle"))
            case _, "slash_command" if payload.get("phase") == "invocation":
                self.out.user(payload["rawCommand"], synthetic=True)
            case _, "rewind":
                self._rewind(entry.get("parentUuid"))
        # A subagent's telemetry is a line of the main file, to which the main agent can rewind.
        self.context_after[entry.get("uuid", "")] = self.contexts[entry.get("agentId")]

    def end(self) -> None:
        if self.status:
            self.out.finish(self.status)
        else:
            self.out.finish_if_idle()

    def _details(self, entry: Json, origin: Json) -> None:
        if not self.has_workspace and entry.get("cwd"):
            self.has_workspace = True
            self.out.session(workspace=entry["cwd"], parent_session_id=origin.get("sessionId"))
        if branch := entry.get("gitBranch"):
            self.out.session(metadata={"branch": branch})

    def _said(self, uuid: str, signature: tuple[Any, ...], status: str | None) -> None:
        self.contexts[self.lane] = uuid, self.contexts[self.lane]
        self.uuids[self.lane, *signature] = uuid
        self.status = self.status if self.lane else status

    def _user(self, entry: Json) -> None:
        parts, outcome = Parts.of(entry["message"]["parts"]), entry.get("toolCallResult") or {}
        for response in parts.responses:
            content, is_error = outcome_of(response.get("response"))
            is_error = is_error or outcome.get("status") in ("error", "cancelled")
            uuid = self.out.tool_result(call_id(response), content, is_error=is_error, **self._times(call_id(response)))
            self._said(
                uuid, ("result", call_id(response)), "interrupted" if outcome.get("status") == "cancelled" else None
            )
        if parts.blocks:
            is_typed = entry.get("provenance", "system" if entry.get("subtype") else "real_user") == "real_user"
            uuid = self.out.user(parts.blocks, synthetic=not is_typed or entry["type"] != "user" or bool(self.lane))
            self._said(uuid, ("user", *parts.signature), None)

    def _times(self, id_: str) -> Json:
        """Return when a tool ran, unless the time that Qwen Code gives includes waiting for the person."""
        run = self.runs.pop(id_, {})
        finished = self.out.moment(run.get("event.timestamp"))
        if not finished or "duration_ms" not in run or run.get("decision", "auto_accept") != "auto_accept":
            return {}
        return {"started": finished - timedelta(milliseconds=run["duration_ms"]), "finished": finished}

    def _assistant(self, entry: Json) -> None:
        parts, counts = Parts.of(entry["message"]["parts"]), entry.get("usageMetadata")
        uuid, is_first = self._pair(counts, self.answered, self.reported) if counts else (None, False)
        uuid = self.out.assistant([*parts.blocks, *map(tool_call, parts.calls)], uuid=uuid, model=entry.get("model"))
        self._said(uuid, ("model", *parts.signature), None if parts.calls else "completed")
        if counts and is_first and not self.lane:  # no telemetry line has come for it
            self.out.usage(entry["uuid"], _usage(counts, model=entry.get("model")))

    def _pair(self, counts: Json, own: Counter[str], other: Counter[str]) -> tuple[str, bool]:
        """Return the uuid of the message with these counts, and whether its other line is yet to come."""
        key = derived_uuid(self.lane, counts.get("promptTokenCount") or 0, counts.get("candidatesTokenCount") or 0)
        own[key] += 1
        return derived_uuid(NAME, key, own[key]), own[key] > other[key]

    def _telemetry(self, entry: Json, event: Json) -> None:
        is_main = _MAIN_PROMPT in (event.get("prompt_id") or "") and not self.lane
        match event.get("event.name"):
            case "qwen-code.tool_call" if "call_id" in event:
                self.runs[event["call_id"]] = event
            case "qwen-code.api_error" if is_main:
                self.status = "failed"
            case "qwen-code.api_response":
                counts = {name: event.get(own) for name, own in _TELEMETRY_COUNTS.items()}
                is_side = event.get("prompt_id", "").startswith("compress-")
                uuid, is_first = (None, True) if is_side else self._pair(counts, self.reported, self.answered)
                usage = _usage(
                    counts,
                    model=event.get("model"),
                    provider=_PROVIDERS.get(event.get("auth_type", "")),
                    request_id=event.get("response_id") or None,
                    message_uuid=uuid,
                    **_FOLDED_WRITES if event.get("auth_type") == "anthropic" else {},
                )
                if is_first or self.lane:
                    self.out.usage(entry["uuid"], usage, is_side_call=True)

    def _compaction(self, payload: Json) -> None:
        kept: list[str] = []
        for content in payload["compressedHistory"]:
            parts, role = Parts.of(content.get("parts")), content.get("role")
            kept += filter(None, (self.uuids.get((self.lane, "result", call_id(each))) for each in parts.responses))
            if original := self.uuids.get((self.lane, role, *parts.signature)):
                kept.append(original)
            elif parts.blocks:
                kept.append(self.out.message("assistant" if role == "model" else "user", parts.blocks, synthetic=True))
        info, kept = payload.get("info") or {}, list(dict.fromkeys(kept))
        sizes = {"tokens_before": info.get("originalTokenCount"), "tokens_after": info.get("newTokenCount")}
        self.out.compaction(None, kept[1:], summary_uuid=next(iter(kept), None), **sizes)
        self.out.add(ContextSet, ranges=kept)
        self.contexts[self.lane] = None
        for uuid in kept:
            self.contexts[self.lane] = uuid, self.contexts[self.lane]

    def _rewind(self, parent: str | None) -> None:
        context = self.contexts[self.lane] = self.context_after[parent] if parent else None
        uuids = []
        while context:
            uuid, context = context
            uuids.append(uuid)
        self.out.add(ContextSet, ranges=uuids[::-1], reason="rewind")


def _without_copies(lines: Iterator[SourceLine]) -> Iterator[SourceLine]:
    """Leave out the lines that a copy of a file repeats. A reply is known by its counts, so it would count as new."""
    seen: set[int] = set()
    for line in lines:
        if (digest := hash(repr(line.value))) not in seen:
            seen.add(digest)
            yield line


def _usage(counts: Json, **fields: Any) -> Usage:
    sent, read, output, thoughts, total = (counts.get(name) or 0 for name in _TELEMETRY_COUNTS)
    if total >= sent + output + thoughts:  # Gemini counts thoughts apart from the output, and the others within it
        output += thoughts
    return usage_from(sent=sent, read=read, written=0, output=output, reasoning=thoughts, **fields)


def _usual_places() -> list[Path]:
    homes = os.environ.get("QWEN_RUNTIME_DIR"), os.environ.get("QWEN_HOME") or Path.home() / ".qwen"
    return [Path(home, "projects") for home in homes if home]


IMPORTER = Importer(NAME, recognise, QwenTranslator.read, usual_places=_usual_places, suffixes=(".jsonl",))
