"""This module reads the Cline CLI's sessions: a manifest and a document of messages, which it rewrites as it goes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eventsink.events.usage_reading import NOT_RECORDED, usage_from
from eventsink.events.values import Json
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import Candidate, SourceLine, whole_document
from eventsink.formats.common.translator import Translator

NAME = "cline"

_ENDING = ".messages.json"
_ID = r"[\w.-]+"
_HEADER = re.compile(rf'\A\W*"version":[^\[]*?"agent":[^\[]*?"sessionId":\s*"({_ID})"'.encode())
_TYPED = re.compile(r"\A\s*<(user_input|user_command)\b[^>]*>(.*)</\1>\s*\Z", re.DOTALL)
_READ_ONLY = frozenset({"read_files", "search_codebase"})
_STATUSES = {"completed": "completed", "failed": "failed", "cancelled": "interrupted"}
_PROVIDERS = {"anthropic": "anthropic", "openai-native": "openai", "gemini": "google", "deepseek": "deepseek"}
_REASONS_UNSEEN = re.compile(r"(?:^|/)(?:o\d|gpt-[5-9]|gemini-(?:2\.5|[3-9]))")  # they need not show their thinking
_LOST_REASONING: Json = {"lower_bound": True, "note": f"{NAME} {NOT_RECORDED} reasoning"}


def recognise(file: Candidate) -> Source | None:
    path = file.path
    if not (session_id := _session_id(file)):
        return None
    manifest = path.with_name(f"{path.name.removesuffix(_ENDING)}.json")
    lead = path.with_name(f"{path.parent.name}.json")  # a subagent has no manifest, and works where its lead does
    return Source(NAME, session_id, (path, manifest), depends_on=(lead,) if lead != manifest else ())


def _session_id(file: Candidate) -> str | None:
    """Return the id in a document of messages. It is read whole only if it was saved again in another form."""
    if found := _HEADER.match(file.first_bytes):
        return found[1].decode()
    match file.path.name.endswith(_ENDING) and whole_document(file):
        case {"version": _, "agent": _, "sessionId": str(session_id)} if re.fullmatch(_ID, session_id, re.ASCII):
            return session_id
    return None


class ClineTranslator(Translator):
    """This translator reads the manifest, the document's other fields, and then each message."""

    def begin(self) -> None:
        self.manifest: Json = {}
        self.has_answered = False

    def entries(self) -> Iterator[SourceLine]:
        messages_file, manifest_file = self.source.files
        document = self.reader.document(messages_file)
        if not document or not (messages := document.value.get("messages")):
            return
        if not isinstance(messages, list):
            self.reader.reject(document, "its messages are not a list")
            return
        yield from filter(None, [self.reader.document(manifest_file)])
        header = {name: value for name, value in document.value.items() if name != "messages"}
        # The long system prompt is an entry of its own, so that it is not stored again whenever the header changes.
        prompt = [{"system_prompt": header.pop("system_prompt")}] if "system_prompt" in header else []
        for value in (header, *prompt, *messages):
            yield document._replace(value=value if isinstance(value, dict) else {"content": value})

    def translate(self, entry: Json) -> None:
        if "session_id" in entry:
            self.manifest = entry
            self.out.entry(time=entry.get("started_at"))
            self.out.session(name=(entry.get("metadata") or {}).get("title") or None)
            self._place(entry)
        elif "sessionId" in entry:
            self.out.session(parent_session_id=(entry.get("origin") or {}).get("parentThreadId"))
            for lead in filter(None, map(self.reader.document, self.source.depends_on)):
                self._place(lead.value)
        elif "content" in entry:
            self._message(entry)

    def end(self) -> None:
        if status := _STATUSES.get(self.manifest.get("status", "")):
            self.out.entry(time=self.manifest.get("ended_at"))
            self.out.finish(status)
        elif self.has_answered:
            self.out.finish()
        else:
            self.out.finish_if_idle()

    def _place(self, manifest: Json) -> None:
        branch = ((manifest.get("metadata") or {}).get("git") or {}).get("branch")
        self.out.session(workspace=manifest.get("cwd"), metadata={"branch": branch} if branch else None)

    def _message(self, message: Json) -> None:
        self.out.entry(message.get("id"), message.get("ts"))
        content, model = message["content"], message.get("modelInfo") or {}
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        blocks = [_block(part) for part in parts if part["type"] != "tool_result"]
        results = [part for part in parts if part["type"] == "tool_result"]
        for result in results:
            said, has_failed = _outcome(result.get("content"))
            self.out.tool_result(result["tool_use_id"], said, is_error=has_failed or bool(result.get("is_error")))
        if message["role"] == "assistant":
            self.out.assistant(blocks, model=model.get("id"))
        elif blocks:
            is_injected = bool(results or (message.get("metadata") or {}).get("kind"))
            self.out.message(message["role"], list(map(_as_typed, blocks)), synthetic=is_injected)
        kinds = {block["type"] for block in blocks}
        self.has_answered = message["role"] == "assistant" and "tool_call" not in kinds
        if metrics := message.get("metrics"):
            name = model.get("id") or self.manifest.get("model")
            usage = usage_from(
                sent=metrics.get("inputTokens") or 0,
                read=metrics.get("cacheReadTokens") or 0,
                written=metrics.get("cacheWriteTokens") or 0,
                output=metrics.get("outputTokens") or 0,
                reasoning=0,
                model=name,
                provider=_PROVIDERS.get(model.get("provider", "")),
                fallback_usd=metrics.get("cost") or None,
                **_LOST_REASONING if "thinking" in kinds or _REASONS_UNSEEN.search(name or "") else {},
            )
            self.out.usage(f"{message['id']} {message.get('ts')}", usage)


def _block(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "thinking", "thinking": thinking}:
            return {"type": "thinking", "thinking": thinking, "signature": part.get("signature")}
        case {"type": "tool_use", "id": id_, "name": name}:
            effect = "read_only" if name in _READ_ONLY else None
            return {"type": "tool_call", "id": id_, "name": name, "arguments": part.get("input"), "side_effect": effect}
        case {"type": "image", "data": data, "mediaType": media_type}:
            return {"type": "image", "data": data, "media_type": media_type}
    return {"type": "extension", "name": f"{NAME}.{part['type']}", "data": part}


def _as_typed(block: Json) -> Json:
    return block | {"text": _TYPED.sub(r"\2", block["text"])} if block["type"] == "text" else block


def _outcome(content: Any) -> tuple[Any, bool]:
    """Return a result's content and whether it is an error. A tool that takes a list reports on each item."""
    items = content if isinstance(content, list) else [content]
    if not items or not all(isinstance(item, dict) and "success" in item for item in items):
        return content, False
    said = [each for item in items for each in (item.get("result"), item.get("error")) if each]
    has_failed = not all(item["success"] for item in items)
    return "\n".join(said) if all(isinstance(each, str) for each in said) else content, has_failed


def _usual_places() -> list[Path]:
    home = os.environ.get("CLINE_DIR") or Path.home() / ".cline"
    data = os.environ.get("CLINE_DATA_DIR") or Path(home, "data")
    return [Path(os.environ.get("CLINE_SESSION_DATA_DIR") or Path(data, "sessions"))]


IMPORTER = Importer(
    NAME, recognise, ClineTranslator.read, usual_places=_usual_places, rewrites_files=True, suffixes=(_ENDING,)
)
