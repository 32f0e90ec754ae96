"""This module imports Hermes Agent's sessions. They are all in one database, which has only sums of their usage."""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from eventsink.events import ContextSet, Message, ToolResult, Usage
from eventsink.events.values import Json
from eventsink.formats.common.database import Select, is_database, read_database, table_definitions
from eventsink.formats.common.idle import idle_cutoff
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.openai_chat import plain_event
from eventsink.formats.common.reading import MALFORMED, Candidate, SourceLine, derived_uuid
from eventsink.formats.common.translator import Translator

_TABLES = ("sessions", "messages", "session_model_usage")
_DETAILS = ("id", "source", "title", "cwd", "git_branch", "parent_session_id", "started_at")
_TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")
_SUMS = (*_TOKENS, "api_call_count", "estimated_cost_usd", "actual_cost_usd")
_ROUTE = ("model", "billing_provider", "billing_base_url", "billing_mode", "task")
_INJECTED = ("[System: ", "[IMPORTANT: ", "[ASYNC DELEGATION ", "[Your active task list was preserved")
_SUMMARY_START = ("[CONTEXT COMPACTION", "[CONTEXT SUMMARY]:", "[PRIOR CONTEXT")
# To keep the roles alternating, Hermes may join the summary to a message that it keeps.
_SUMMARY = re.compile(
    r"(?:\[PRIOR CONTEXT[^\n]*\n(?P<before>.*?)\[END OF PRIOR CONTEXT[^\n]*\n+)?"
    r"(?P<summary>.*?)(?:--- END OF CONTEXT SUMMARY[^\n]*(?P<after>.*))?",
    re.DOTALL,
)
_SAME_WRITE_SECONDS = 0.01  # rows that are written together are a microsecond apart
_SHORT_PROMPT = 128_000  # above this, some models' rates rise
_MAX_CALLS = 100_000


class _Hermes(Translator):
    def begin(self) -> None:
        self._seen: Counter[str] = Counter()
        self._uuids: dict[int, str] = {}  # by the id of the row, and of each copy of it
        self._context: dict[str, bool] = {}  # whether each message since the last compaction is still active
        self._previous, self._is_done = "", False

    def entries(self) -> Iterator[SourceLine]:
        path = self.source.files[0]
        self._session, messages, sums, parents = read_database(path, _TABLES, self._read)
        if not self._session:
            return
        self._contents = {row["id"]: _content_key(row) for row in messages}
        self._copies, self._kept = _compactions(messages, self._contents)
        self._inherited = set(_inherited(messages, self._contents, map(_content_key, parents)))
        yield SourceLine({name: self._session.get(name) for name in _DETAILS}, path, 0, 0)
        yield SourceLine({"system_prompt": self._session.get("system_prompt")}, path, 0, 0)
        for row in messages:
            self.reader.bytes_read += (size := len(str(row["content"])))
            yield SourceLine({name: value for name, value in row.items() if value is not None}, path, row["id"], size)
        yield from (SourceLine(row, path, 0, 0) for row in _sums(self._session, sums))

    def _read(self, select: Select) -> tuple[Json, list[Json], list[Json], list[Json]]:
        key, history = self.source.key, "SELECT * FROM messages WHERE session_id = ? AND timestamp <= ? ORDER BY id"
        session = next(iter(select("SELECT * FROM sessions WHERE id = ?", key)), {})
        parent = session.get("parent_session_id")
        was_continued = select("SELECT 1 FROM sessions WHERE id = ? AND end_reason = 'compression'", parent)
        is_fork = "_branched_from" in str(session.get("model_config")) or was_continued
        has_sums = "session_model_usage" in table_definitions(select)
        return (
            session,
            select("SELECT * FROM messages WHERE session_id = ? ORDER BY id", key),
            select("SELECT * FROM session_model_usage WHERE session_id = ?", key) if has_sums else [],
            select(history, parent, session["started_at"]) if is_fork and session["source"] != "subagent" else [],
        )

    def translate(self, entry: Json) -> None:
        if "role" in entry:
            self._message(entry)
        elif "api_call_count" in entry:
            self._count(entry)
        elif "started_at" in entry:
            self._entry("session", entry["started_at"])
            branch = {"branch": entry["git_branch"]} if entry["git_branch"] else None
            self.out.session(workspace=entry["cwd"], parent_session_id=entry["parent_session_id"], metadata=branch)
            self.out.session(name=entry["title"] or None)

    def end(self) -> None:
        if undone := [uuid for uuid, is_active in self._context.items() if not is_active]:
            self.out.add(ContextSet, uuid=derived_uuid("undone", undone), remove=undone, reason="undone")
        if self._is_done:
            self.out.finish()
        else:
            self.out.finish_if_idle()

    def _entry(self, key: str, moment: float | None, *, inherited: bool = False) -> None:
        agent = "subagent" if self._session["source"] == "subagent" else None
        self.out.entry(key, moment, agent=agent, inherited=inherited)

    def _message(self, row: Json) -> None:
        # Hermes gives rows new ids and times when it rewrites a session, so a row is known by what it says and follows.
        id_, content = row["id"], self._contents[row["id"]]
        key, self._previous = content if row["role"] == "tool" else f"{self._previous} {content}", content
        self._seen[key] += id_ not in self._copies
        self._entry(f"{key} {self._seen[key]}", row["timestamp"], inherited=id_ in self._inherited)
        summary, event = _parsed(row)
        if id_ in self._kept:
            kept = [self._uuids[each] for each in self._kept[id_] if each in self._uuids]
            self.out.compaction(summary, kept)
            self._context = dict.fromkeys(kept, True)
        if self._copies.get(id_) in self._uuids:
            self._uuids[id_] = self._uuids[self._copies[id_]]
        elif isinstance(event, ToolResult):
            self._uuids[id_] = self.out.tool_result(event.tool_call_id, event.content, is_error=_failed(event.text))
            self._is_done = False
        elif event.content and event.role in ("user", "assistant", "system"):
            is_injected = event.role == "user" and event.text.startswith(_INJECTED)
            self._uuids[id_] = self.out.message(event.role, event.content, synthetic=is_injected or None)
            self._is_done = event.role == "assistant" and not event.tool_calls
        if id_ in self._uuids:
            self._context[self._uuids[id_]] = bool(row.get("active", 1))

    def _count(self, row: Json) -> None:
        """Store a sum as its first response, which a later import raises, and its other responses without tokens."""
        key, calls = f"{self.source.session_id} {row['route']}", row["api_call_count"]
        if calls > _MAX_CALLS:
            raise ValueError
        self._entry(key, row["first_seen"])
        provider = None if row["billing_provider"] in ("", "auto", "custom") else row["billing_provider"]
        shared: Json = {"model": row["model"] or "unknown", "provider": provider}
        cost: Json = {"fallback_usd": str(row["estimated_cost_usd"])} if row["estimated_cost_usd"] else {}
        if row["actual_cost_usd"] and row["cost_status"] == "actual":
            cost = {"cost_usd": str(row["actual_cost_usd"])}
        usage = Usage(**shared, **cost, **{name: row[name] for name in _TOKENS})
        if calls != 1:
            may_be_dearer = usage.prompt_tokens > _SHORT_PROMPT and "cost_usd" not in cost
            note = "hermes keeps only sums, and a long prompt may have had higher rates" if may_be_dearer else None
            usage = usage.replace(is_sum=True, lower_bound=may_be_dearer or None, note=note)
        shared |= dict.fromkeys(cost, 0)
        self.out.usage(key, [usage, *[Usage(**shared)] * (calls - 1)], is_side_call=True)


def _sums(session: Json, rows: list[Json]) -> Iterator[Json]:
    """Yield a session's sums by model and task, and what its own totals have beyond them.

    Older versions have only those totals. An upgrade copies them to a row that begins when the session does.
    """
    total = {name: session.get(name) or 0 for name in _SUMS} | {"route": "total", "first_seen": session["started_at"]}
    labels = ("model", "billing_provider", "cost_status")
    total |= {name: session.get(name) for name in labels}
    for row in rows:
        if not row.get("task") and row["first_seen"] == session["started_at"]:
            total |= {name: row[name] for name in labels}
            continue
        for name in () if row.get("task") else _SUMS:
            with suppress(TypeError):
                total[name] = max(round(total[name] - row[name], 9), 0)
        route = derived_uuid([str(row.get(name) or "") for name in _ROUTE])
        yield {name: value for name, value in row.items() if name != "billing_base_url"} | {"route": route}
    if any(total[name] for name in _TOKENS):
        yield total


def _parsed(row: Json) -> tuple[str | None, Message | ToolResult]:
    """Return the summary that a row holds, if any, and its message without that."""
    content: Any = row.get("content") or ""
    chat = {
        "role": row["role"],
        "content": json.loads(content[6:]) if content.startswith("\0json:") else content,
        "tool_calls": json.loads(row.get("tool_calls") or "[]"),
        "tool_call_id": row.get("tool_call_id"),
        "reasoning_content": row.get("reasoning") or row.get("reasoning_content"),
    }
    event = plain_event(chat)
    if row["role"] != "tool" and event.text.startswith(_SUMMARY_START) and (parts := _SUMMARY.fullmatch(event.text)):
        return parts["summary"].strip(), plain_event(
            chat | {"content": (parts["before"] or parts["after"] or "").strip()}
        )
    return None, event


def _content_key(row: Json) -> str:
    """Return what a row shares with its copies, in which tools' arguments and output may have been shortened."""
    with suppress(*MALFORMED, RecursionError):
        summary, event = _parsed(row)
        if isinstance(event, ToolResult):
            return derived_uuid("result", event.tool_call_id)
        return derived_uuid(event.role, [call.id for call in event.tool_calls] or event.text.strip() or summary)
    return f"row {row['id']}"


def _summary_in(row: Json) -> str | None:
    with suppress(*MALFORMED, RecursionError):
        return _parsed(row)[0] if "[CONTEXT " in row["content"] else None
    return None


def _compactions(rows: list[Json], contents: dict[int, str]) -> tuple[dict[int, int], dict[int, list[int]]]:
    """Return the original of each row that a compaction copied, and the originals that each summary keeps, by id."""
    alike: defaultdict[str, list[Json]] = defaultdict(list)
    for row in rows:
        alike[contents[row["id"]]].append(row)

    def is_written_with(row: Json, summary: Json) -> bool:  # a copy has the summary's time, or else its original's
        with suppress(TypeError):
            earlier = (each["timestamp"] for each in alike[contents[row["id"]]] if each["id"] < row["id"])
            return bool(
                abs(row["timestamp"] - summary["timestamp"]) < _SAME_WRITE_SECONDS or row["timestamp"] in earlier
            )
        return False

    copies: dict[int, int] = {}
    kept: dict[int, list[int]] = {}
    for at, summary in enumerate(rows):
        if not _summary_in(summary):
            continue
        start, end = at, at + 1
        while start and is_written_with(rows[start - 1], summary):
            start -= 1
        while end < len(rows) and is_written_with(rows[end], summary):
            end += 1
        found: dict[int, int] = {}
        for row in reversed(rows[start:end]):
            earlier = [each["id"] for each in alike[contents[row["id"]]] if each["id"] < rows[start]["id"]]
            if unused := [each for each in earlier if each not in found.values()]:
                found[row["id"]] = unused[-1]
        copies |= found
        kept[summary["id"]] = list(reversed(found.values()))
    return copies, kept


def _inherited(rows: list[Json], contents: dict[int, str], parents: Iterator[str]) -> Iterator[int]:
    """Yield the ids of the first rows, for as long as the parent has them in the same order."""
    for row in rows:
        if not _summary_in(row):
            if contents[row["id"]] not in parents:
                return
            yield row["id"]


def _failed(result: str) -> bool:
    with suppress(*MALFORMED, RecursionError):
        value, _ = json.JSONDecoder().raw_decode(result)  # a hint may follow it
        return bool(value.get("error") or value.get("exit_code") or value.get("success") is False)
    return False


def _revisions(select: Select) -> dict[str, str]:
    schema = table_definitions(select)
    if "end_reason" not in schema.get("sessions", "") or "tool_calls" not in schema.get("messages", ""):
        return {}
    extent = "SELECT count(*) || ' ' || max(id) || ' ' || (max(timestamp) < ?) FROM messages WHERE session_id = s.id"
    rows = select(f"SELECT *, ({extent}) AS extent FROM sessions s", idle_cutoff())
    states = {row["id"]: [row] for row in rows if row["extent"] or row["input_tokens"]}
    for row in select("SELECT * FROM session_model_usage") if "session_model_usage" in schema else ():
        states.get(row["session_id"], []).append(row)
    return {id_: derived_uuid(str(state)) for id_, state in states.items()}


def _recognise(file: Candidate) -> list[Source] | None:
    if not is_database(file):
        return None
    revisions = read_database(file.path, _TABLES, _revisions)
    return [Source("hermes", id_, (file.path,), key=id_, revision=each) for id_, each in revisions.items()] or None


def _usual_places() -> list[Path]:
    local = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local")
    default = local / "hermes" if sys.platform == "win32" else Path.home() / ".hermes"
    home = Path(os.environ.get("HERMES_HOME") or default).expanduser()
    return [home / "state.db", *sorted(home.glob("profiles/*/state.db"))]


IMPORTER = Importer(
    "hermes", _recognise, _Hermes.read, usual_places=_usual_places, rewrites_files=True, suffixes=(".db",)
)
