"""This module reads Recursive's files as events."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from eventsink import events as ev
from eventsink.billing.causes import NoPriceError
from eventsink.billing.rates import cost_of
from eventsink.disk.filesystem import read_file
from eventsink.errors import UnreadableSourceError
from eventsink.events.codec import Draft
from eventsink.events.lifecycle import STATUS_SYNONYMS
from eventsink.events.values import EPOCH, Json, format_decimal
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import MALFORMED, Candidate, SourceLine, SourceReader, derived_uuid

NAME = "recursive"
META, TRANSCRIPT, COST = ".meta.json", "transcript.jsonl", "cost.json"
STATUSES = ("active", "completed", "crashed", "interrupted", "paused")

_DETAILS = ("goal", "model", "provider", "preset", "tool_registry_hash")
_RATES = {"input": "input_per_million", "output": "output_per_million", "cache_read": "cache_hit_input_per_million"}


def _mentions_goal(start: bytes) -> bool:
    return '"goal"' in start.decode(json.detect_encoding(start), "replace")


def recognise(file: Candidate) -> Source | None:
    """Return the source for a file of a Recursive session, or None for any other file."""
    path, reader = file.path, SourceReader(file.fs)
    if path.name == META or any(str(line.get("id")).startswith("msg_") and "role" in line for line in file.first_lines):
        transcript = path.with_name(TRANSCRIPT) if path.name == META else path
        meta = reader.document(path.with_name(META))
        if path.name == META and not (meta and {"session_id", "goal"} <= meta.value.keys()):
            return None
        unnamed = path.parent.name if path.name == TRANSCRIPT else path.stem
        session_id = meta.value.get("session_id", unnamed) if meta else unnamed
        return Source(NAME, str(session_id), (transcript, path.with_name(META), path.with_name(COST)))
    if path.suffix != ".jsonl" and _mentions_goal(file.first_bytes) and (document := reader.document(path)):
        keys = document.value.keys()
        if {"session_id", "messages", "goal"} <= keys or {"transcript", "steps_consumed"} <= keys:
            return Source(NAME, str(document.value.get("session_id", path.stem)), (path,))
    return None


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield the events of a session folder or of a single document."""
    if len(source.files) == 1:
        meta, cost = reader.document(source.files[0]), None
        lines = _lines_of_document(meta) if meta else []
    else:
        transcript, meta, cost = source.files[0], *map(reader.document, source.files[1:])
        lines = list(reader.lines(transcript))
    meta = meta or SourceLine({}, source.files[0], 1, 0)
    if meta.value.get("schema_version", meta.value.get("version", 1)) != 1:
        raise UnreadableSourceError("It was written by a newer Recursive. Upgrade eventsink.")
    converter = _RecursiveConverter(source, reader, meta.value, cost.value if cost else {})
    yield from reader.convert(meta, lambda _: [converter.started(lines)])
    for line in lines:
        yield from reader.convert(line, converter.entry)
    if cost:
        yield from reader.convert(cost, converter.own_total)
    yield from reader.convert(meta, converter.updated)


class _RecursiveConverter:
    """This converts the parts of one session into events."""

    def __init__(self, source: Source, reader: SourceReader, meta: Json, cost: Json) -> None:
        self.source, self.reader, self.meta = source, reader, meta
        self.rates = _rates(cost, meta)
        self.last_uuid: str | None = None

    def started(self, lines: list[SourceLine]) -> ev.Event:
        """Return the session's first event."""
        details: Json = {name: self.meta.get(name) for name in _DETAILS}
        began = self.meta.get("created_at") or (lines and lines[0].value.get("timestamp"))
        uuid = derived_uuid(NAME, self.source.session_id)
        return ev.SessionStarted(uuid=uuid, workspace=self._workspace(), **details, **self._at(began))

    def updated(self, meta: Json) -> Iterator[ev.Event]:
        """Yield the event that keeps the session's meta, with its name and status."""
        if meta:
            native = {name: value for name, value in meta.items() if name not in ("messages", "transcript")}
            status = STATUS_SYNONYMS.get(meta.get("status", ""), meta.get("status"))
            common = self._common(native, derived_uuid(NAME, native), meta.get("updated_at"))
            yield ev.SessionUpdated(name=meta.get("name"), status=status if status in STATUSES else "active", **common)

    def own_total(self, cost: Json) -> Iterator[ev.Event]:
        """Yield `cost.json` as a `Custom` event.

        It is not billed, because it covers only the latest run and charges reasoning twice.
        """
        yield ev.Custom(name="recursive.cost", **self._common(cost, derived_uuid(NAME, cost), None))

    def entry(self, entry: Json) -> Iterator[ev.Event]:
        """Yield the boundary, message or tool result of a transcript entry, and its usage if it has one."""
        if entry.get("subtype") == "compact_boundary":
            counts: Json = {name: entry.get(name) for name in ("turn", "compacted_count")}
            common = self._common(entry, self.reader.uuid(self.last_uuid, counts), entry.get("timestamp"))
            yield ev.CompactionBoundary(summary_uuid=entry.get("summary_uuid"), **counts, **common)
            return
        uuid = entry.get("uuid") or self.reader.uuid(entry)
        common = self._common(entry, uuid, entry.get("timestamp")) | {"parent_uuid": entry.get("parent_uuid")}
        yield _tool_result(entry, common) if entry.get("tool_call_id") else _message(entry, common)
        if usage := entry.get("usage"):
            fields = _counts(usage, self.meta.get("provider")) | self._at(entry.get("timestamp"))
            yield ev.Usage(uuid=f"{uuid}:usage", message_uuid=uuid, **fields, **self._price(fields))
        self.last_uuid = uuid

    def _price(self, counts: Json) -> Json:
        if self.rates:
            with suppress(NoPriceError):
                rates = {name: format_decimal(rate) for name, rate in self.rates.items()}
                return {"cost_usd": cost_of(counts, self.rates), "rates": rates, "priced_by": COST}
        return {}

    def _common(self, native: Json, uuid: str, time: str | None) -> Json:
        return {"uuid": uuid, "native": native, "native_format": NAME} | self._at(time)

    def _at(self, time: object) -> Json:
        return {"ts": self.reader.time(str(time))} if time else {}

    def _workspace(self) -> str | None:
        """Return the workspace, from where the session's folder lies.

        That is `<home>/workspaces/<hash>/sessions/<slug>/<id>`, or a folder under `<workspace>/.recursive`.
        """
        above = self.source.files[0].parents
        if len(above) < 5 or above[2].name != "sessions":
            return None
        if above[3].name == ".recursive":
            return str(above[4])
        return (read_file(self.reader.fs, above[3] / "path.txt") or b"").decode("utf-8-sig").strip() or None


def _lines_of_document(document: SourceLine) -> list[SourceLine]:
    """Return a document's entries, numbered from 1, with an export's boundaries put back among them."""
    try:
        entries = list(document.value.get("messages") or document.value.get("transcript") or ())
        for mark in sorted(document.value.get("compact_boundaries", ()), key=lambda mark: -mark["message_index"]):
            boundary = {"subtype": "compact_boundary", "turn": mark["turn"], "compacted_count": mark["removed"]}
            entries.insert(mark["message_index"], boundary | {"timestamp": mark.get("timestamp")})
    except MALFORMED:
        raise UnreadableSourceError("Its messages or boundaries are malformed. Export it again.") from None
    return [document._replace(value=entry, number=number) for number, entry in enumerate(entries, 1)]


def _message(entry: Json, common: Json) -> ev.Message:
    text, thinking = entry["content"], entry.get("reasoning_content")
    blocks: list[ev.Block] = [ev.Thinking(thinking=thinking)] if thinking else []
    blocks += [ev.Text(text=text)] if text else []
    blocks += [ev.ToolCall(id=c["id"], name=c["name"], arguments=c["arguments"]) for c in entry.get("tool_calls") or ()]
    content = blocks if thinking or entry.get("tool_calls") else text
    return ev.Message(
        role=entry["role"], content=content, synthetic=entry.get("is_compaction_summary") or None, **common
    )


def _tool_result(entry: Json, common: Json) -> ev.ToolResult:
    audit = None
    if stored := entry.get("audit"):
        audit = ev.Audit(
            step_id=stored["step_id"],
            started_at=EPOCH + timedelta(milliseconds=stored["started_at"]),
            finished_at=EPOCH + timedelta(milliseconds=stored["finished_at"]),
            args_hash=stored["args_hash"] or None,
            side_effect=stored["side_effect"],
            exit_status="ok" if stored["exit_status"]["type"] == "ok" else "error",
            error=stored["exit_status"].get("message"),
        )
    failed = audit is not None and audit.exit_status == "error"
    call_id = entry["tool_call_id"]
    return ev.ToolResult(tool_call_id=call_id, content=entry["content"], is_error=failed, audit=audit, **common)


def _counts(usage: Json, provider: str | None) -> Json:
    """Convert Recursive's overlapping token counts into disjoint ones.

    Its `input_tokens` is the provider's own figure, which may or may not include the cache. Its `cache_creation_tokens`
    counts all cache misses.
    """
    prompt, output = usage["input_tokens"], usage["output_tokens"]
    hits, misses, reasoning = (
        usage.get(f"{name}_tokens") or 0 for name in ("cache_read", "cache_creation", "reasoning")
    )
    leaves_out_cache = misses >= prompt if misses else provider == "anthropic" or hits > prompt
    return {
        "input_tokens": prompt if leaves_out_cache else prompt - hits,
        "cache_read_tokens": hits,
        "cache_write_tokens": max(misses - prompt, 0),
        "output_tokens": output if reasoning <= output else output + reasoning,
        "reasoning_tokens": reasoning,
        "note": "a whole turn, which may be several responses",
    }


def _rates(cost: Json, meta: Json) -> dict[str, Decimal]:
    with suppress(*MALFORMED):
        if cost["model"] == meta["model"]:
            rates = {name: Decimal(str(cost["pricing"][key])) for name, key in _RATES.items()}
            return rates if all(rate >= 0 for rate in rates.values()) else {}
    return {}
