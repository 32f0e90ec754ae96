"""This module imports Goose's sessions. They are all in one database, which has their usage in a ledger."""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from eventsink.events import Block, ContextSet, Image, Text, Thinking, ToolCall, Usage
from eventsink.events.usage_reading import usage_from
from eventsink.events.values import Json
from eventsink.formats.common.database import Select, is_database, read_database, table_definitions
from eventsink.formats.common.idle import idle_cutoff
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.reading import MALFORMED, Candidate, SourceLine, derived_uuid
from eventsink.formats.common.translator import Translator

_TABLES = ("sessions", "messages", "usage_ledger")
_DETAILS = ("id", "name", "description", "session_type", "working_dir", "created_at", "parent_session_id")
_SUMS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "cost")
_PLACEHOLDER = re.compile(r"CLI Session|ACP Session|New Chat|New session \d+|Delegated task|")
_SUBAGENT_HEADING = re.compile(r"\ASubagent ID: \S+\n\n")

# Goose's ids are a date and a counter, which repeat between machines, so ours end in the time of day.
_SESSIONS = """
    SELECT s.*, s.id || coalesce(strftime('_%H%M%S', s.created_at), '') AS full_id,
        CAST(strftime('%s', s.created_at) AS INTEGER) AS began,
        (SELECT count(*) || ' ' || max(id) FROM messages WHERE session_id = s.id) AS extent
    FROM sessions s
"""
# A fork does not name its parent. It has copies of an older session's messages, with their ids and times.
_COPIES = """
    SELECT own.id, other.session_id FROM messages own JOIN sessions s ON s.id = own.session_id
    JOIN messages other ON other.message_id = own.message_id AND other.created_timestamp = own.created_timestamp
    JOIN sessions o ON o.id = other.session_id AND (o.created_at, o.rowid) < (s.created_at, s.rowid)
    WHERE own.session_id = ? ORDER BY o.created_at
"""


class _Goose(Translator):
    def begin(self) -> None:
        self._seen: Counter[str] = Counter()
        self._hidden: list[str] = []  # what the model no longer sees, though no compaction has removed it
        self._providers: dict[str | None, str | None] = {}  # by model
        self._reply: str | None = None  # the message that the next row of the ledger pays for
        self._awaited: str | None = None  # the message that the model has yet to answer
        self._is_done = False

    def entries(self) -> Iterator[SourceLine]:
        path = self.source.files[0]
        messages, ledger = read_database(path, _TABLES, self._read)
        if not self._session:
            return
        ledger = [row for row in ledger if row.get("cost_source") != "carried_forward"]  # `_remainder` has these
        self._summaries = {a["id"] for a, b in pairwise(messages) if _is_compaction(a, b)}
        self._ledger = ledger
        yield SourceLine({name: self._session.get(name) for name in _DETAILS}, path, 0, 0)
        for row, self._is_paired in _in_order(messages, ledger):
            self.reader.bytes_read += (size := len(str(row.get("content_json"))))
            yield SourceLine(row, path, row["id"], size)

    def _read(self, select: Select) -> tuple[list[Json], list[Json]]:
        key, schema = self.source.key, table_definitions(select)
        self._session = next(iter(select(f"{_SESSIONS} WHERE s.id = ?", key)), {})
        copies = select(_COPIES, key) if "message_id" in schema["messages"] else []
        self._copied, shared = {row["id"] for row in copies}, Counter(row["session_id"] for row in copies)
        parent = self._session.get("parent_session_id") or max(shared, key=shared.__getitem__, default=None)
        self._parent = next((row["full_id"] for row in select(f"{_SESSIONS} WHERE s.id = ?", parent)), None)
        messages, ledger = (
            select(f"SELECT * FROM {table} WHERE session_id = ? ORDER BY id", key) if table in schema else []
            for table in ("messages", "usage_ledger")
        )
        return messages, ledger

    def translate(self, entry: Json) -> None:
        if "role" in entry:
            self._message(entry)
        elif "working_dir" in entry:
            name = entry["name"] or entry["description"] or ""
            self._entry("session", self._session["began"])
            self.out.session(workspace=entry["working_dir"], parent_session_id=self._parent)
            self.out.session(name=None if _PLACEHOLDER.fullmatch(name) else name)
            self._remainder()
        else:
            self._entry(f"usage {entry['id']}", entry["created_timestamp"])
            provider, reply = self._providers.get(entry["model"]), self._reply if self._is_paired else None
            usage = _usage(entry, model=entry["model"], provider=provider, message_uuid=reply)
            self.out.usage(f"{self.source.session_id} {entry['id']}", usage, is_side_call=True)

    def end(self) -> None:
        if self._hidden:
            self.out.add(ContextSet, uuid=derived_uuid("hidden", self._hidden), remove=self._hidden, reason="hidden")
        if self._is_done:
            self.out.finish()
        elif self.out.finish_if_idle():
            self._mark_unanswered()

    def _entry(self, key: str, moment: float | None, *, inherited: bool = False) -> None:
        agent = "subagent" if self._session.get("session_type") == "sub_agent" else None
        self.out.entry(key, moment, agent=agent, inherited=inherited)

    def _message(self, row: Json) -> None:
        parts, flags, self._reply = json.loads(row["content_json"]), _flags(row), None
        self._seen[key := row.get("message_id") or f"{row['role']} {row['created_timestamp']}"] += 1
        self._entry(f"{key} {self._seen[key]}", row["created_timestamp"], inherited=row["id"] in self._copied)
        blocks = [block for part in parts if (block := _block(part))]
        if row["id"] in self._summaries:
            self.out.compaction("\n".join(block.text for block in blocks if isinstance(block, Text)))
            self._hidden = []
            return
        made = [self._result(part) for part in parts if part["type"] == "toolResponse"]
        if made:
            self._awaited, self._is_done = None if row["id"] in self._copied else made[-1], False
        is_notice = all(part["type"] == "systemNotification" for part in parts)
        if blocks and (is_notice or not flags.get("userVisible", True)):
            made.append(self.out.message(row["role"], blocks, synthetic=True))
        elif blocks and row["role"] == "user":
            made.append(self._prompt(blocks, is_own=row["id"] not in self._copied))
        elif blocks:
            inference = flags.get("inference") or {}
            names = [inference[name] for name in ("resolvedModel", "requestedModel") if inference.get(name)]
            self._providers |= dict.fromkeys(names, inference.get("provider"))
            made.append(reply := self.out.assistant(blocks, model=names[0] if names else None))
            self._reply, self._awaited = reply, None
            self._is_done = not any(isinstance(block, ToolCall) for block in blocks)
        if not flags.get("agentVisible", True):
            self._hidden += made

    def _prompt(self, blocks: list[Block], *, is_own: bool) -> str:
        is_subagent = self._session.get("session_type") == "sub_agent"
        if is_subagent and isinstance(blocks[0], Text):
            blocks[0] = Text(text=_SUBAGENT_HEADING.sub("", blocks[0].text))
        self._mark_unanswered()
        uuid = self.out.user(blocks)
        self._awaited, self._is_done = uuid if is_own else None, False
        if is_own and not (is_subagent or self._session.get("user_set_name") or self._seen["the title"]):
            self._seen["the title"] += 1
            self.out.unrecorded(f"{self.source.session_id} title", "the title")
        return uuid

    def _mark_unanswered(self) -> None:
        """Goose stores a response only once its tools have run, so one that was stopped before then is missing."""
        if self._awaited:
            self.out.unrecorded(f"{self.source.session_id} {self._awaited}", "a response that was interrupted")

    def _result(self, part: Json) -> str:
        result = part["toolResult"]
        if result["status"] != "success":
            return self.out.tool_result(part["id"], str(result.get("error")), is_error=True)
        value = {"content": result["value"]} if isinstance(result["value"], list) else result["value"]  # older form
        for_model = (
            each
            for each in value.get("content") or ()
            if "assistant" in ((each.get("annotations") or {}).get("audience") or ["assistant"])
        )
        blocks = [block for each in for_model if (block := _block(each))]
        return self.out.tool_result(part["id"], blocks or "", is_error=bool(value.get("isError")))

    def _remainder(self) -> None:
        """Count what the session spent before Goose had a ledger. Its models are not known."""
        rest = {}
        for name in _SUMS:
            listed = sum(row[name] for row in self._ledger if isinstance(row.get(name), int | float))
            rest[name] = max(round((self._session.get(f"accumulated_{name}") or 0) - listed, 9), 0)
        if rest["input_tokens"] or rest["output_tokens"]:
            usage = _usage(rest, model="unknown", is_sum=True, note="goose kept only the total of these responses")
            self.out.usage(f"{self.source.session_id} total", usage, is_side_call=True)


def _in_order(messages: list[Json], ledger: list[Json]) -> Iterator[tuple[Json, bool]]:
    """Yield each row, and whether it is the usage of the message before it. Other usage is placed by its time."""
    by_counts: defaultdict[str, deque[Json]] = defaultdict(deque)
    for row in ledger:
        by_counts[f"{row['input_tokens']} {row['output_tokens']}"].append(row)
    paired = {}
    for row in messages:
        with suppress(*MALFORMED):
            paired[row["id"]] = by_counts["{inputTokens} {outputTokens}".format_map(_flags(row)["usage"])].popleft()
    taken = {row["id"] for row in paired.values()}
    others = deque(row for row in ledger if row["id"] not in taken)
    for row in messages:
        while others and str(others[0]["created_timestamp"]) < str(row["created_timestamp"]):
            yield others.popleft(), False
        yield row, False
        if row["id"] in paired:
            yield paired[row["id"]], True
    yield from ((row, False) for row in others)


def _flags(row: Json) -> Json:
    with suppress(*MALFORMED, RecursionError):
        return {**json.loads(row["metadata_json"])}
    return {}


def _is_compaction(row: Json, following: Json) -> bool:
    """Return whether a row is a summary. The person sees neither that nor the fixed reply that follows it."""
    return (row["role"], following["role"]) == ("user", "assistant") and not any(
        flags.get("userVisible", True) or flags.get("turnContext") or flags.get("inference")
        for flags in (_flags(row), _flags(following))
    )


def _block(part: Json) -> Block | None:
    match part:
        case (
            {"type": "text", "text": text} | {"type": "systemNotification", "msg": text} | {"resource": {"text": text}}
        ):
            return Text(text=text)
        case {"type": "thinking"}:
            return Thinking(thinking=part["thinking"], signature=part.get("signature") or None)
        case {"type": "image"}:
            return Image(media_type=part["mimeType"], data=part["data"])
        case {"type": "toolRequest" | "frontendToolRequest"}:
            call = part["toolCall"].get("value") or {"name": "invalid call", "arguments": part["toolCall"].get("error")}
            return ToolCall(id=part["id"], name=call["name"], arguments=call.get("arguments"))
    return None


def _usage(row: Json, **fields: Any) -> Usage:
    sent, read, written, output, cost = (row.get(name) or 0 for name in _SUMS)
    if cost:
        fields["cost_usd" if row.get("cost_source") == "provider_reported" else "fallback_usd"] = str(cost)
    return usage_from(sent=sent, read=read, written=written, output=output, reasoning=0, **fields)


def _sessions(select: Select) -> list[Json]:
    schema = table_definitions(select)
    is_goose = "content_json" in schema.get("messages", "") and "accumulated_input_tokens" in schema.get("sessions", "")
    query = f"SELECT *, updated_at < datetime(?, 'unixepoch') AS is_idle FROM ({_SESSIONS})"
    return select(query, idle_cutoff()) if is_goose else []


def _recognise(file: Candidate) -> list[Source] | None:
    if not is_database(file):
        return None
    return [
        Source("goose", row["full_id"], (file.path,), key=row["id"], revision=derived_uuid(str(row)))
        for row in read_database(file.path, _TABLES, _sessions)
        if row["extent"] or row["accumulated_input_tokens"]
    ] or None


def _usual_places() -> list[Path]:
    if root := os.environ.get("GOOSE_PATH_ROOT"):
        data = Path(root, "data")
    elif sys.platform == "win32":
        data = Path(os.environ.get("APPDATA") or Path.home() / "AppData/Roaming", "Block/goose/data")
    else:
        data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "goose")
    return [data / "sessions/sessions.db"]


IMPORTER = Importer(
    "goose", _recognise, _Goose.read, usual_places=_usual_places, rewrites_files=True, suffixes=(".db",)
)
