"""This module writes a session as the folder that Recursive reads."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from eventsink import events as ev
from eventsink.billing.totals import USAGE_TYPES, CostTotals
from eventsink.events.values import EPOCH, Json
from eventsink.formats.common.importer import ExportedFiles, SessionToExport
from eventsink.formats.recursive.read import COST, META, NAME, STATUSES, TRANSCRIPT
from eventsink.projections.meta import SessionMeta
from eventsink.storage.ids import session_key

_ROLES = ("system", "user", "assistant")
_IN_META = ("session_started", "session_updated", "session_finished", "context_set")
_ERROR_BYTES = 512

_MessageOrResult = ev.Message | ev.ToolResult


def write(session: SessionToExport) -> ExportedFiles:
    """Return a session's transcript and meta files, and its cost file if every response has a price."""
    meta, export = session.meta, ExportedFiles()
    entries = _EntryBuilder(session, export.left_out)
    lines = [json.dumps(entry, ensure_ascii=False, separators=(",", ":")) + "\n" for entry in entries]
    slug = re.sub(r"[^A-Za-z0-9_.]", "-", meta.workspace or "").lstrip("-.")[:80] or "workspace"
    name = meta.id if re.fullmatch(r"\w[\w.-]{0,199}", meta.id, re.ASCII) else session_key(meta.id)
    documents = {META: _meta(meta, entries.count)}
    if meta.cost.requests and not meta.cost.unpriced_requests:
        documents[COST] = _cost(meta)
    export.files[f"{slug}/{name}/{TRANSCRIPT}"] = "".join(lines).encode()
    for file, document in documents.items():
        export.files[f"{slug}/{name}/{file}"] = json.dumps(document, ensure_ascii=False, indent=2).encode()
    export.left_out.update({"tags": len(meta.tags), "prices of single responses": meta.cost.requests})
    return export


class _EntryBuilder:
    """An entry builder yields the lines of `transcript.jsonl`.

    Recursive's context is everything after the last boundary, so messages that have left the context go before one.
    """

    def __init__(self, session: SessionToExport, left_out: Counter[str]) -> None:
        self.context, self.left_out = session.context, left_out
        self.count = 0
        self.earlier: list[_MessageOrResult | ev.CompactionBoundary] = []
        self.usage: defaultdict[str, CostTotals] = defaultdict(CostTotals)
        self._divide_history(session.history)

    def __iter__(self) -> Iterator[Json]:
        boundary = None
        if self.earlier and not isinstance(self.earlier[-1], ev.CompactionBoundary):
            boundary = ev.CompactionBoundary(ts=self.earlier[-1].ts, compacted_count=len(self.earlier))
        for event in (*self.earlier, *filter(None, [boundary]), *self.context):
            yield _boundary(event) if isinstance(event, ev.CompactionBoundary) else self._entry(event)

    def _divide_history(self, history: list[ev.Event]) -> None:
        """Collect the messages that have left the context, and add each usage to its message.

        A usage that names no message goes to the latest reply.
        """
        in_context, owners = {event.uuid for event in self.context}, dict[str, str]()
        latest, boundaries = None, list[ev.CompactionBoundary]()
        for event in history:
            if event.type in USAGE_TYPES:
                named = getattr(event, "usage_uuid", None) or getattr(event, "message_uuid", None)
                if (owner := owners.get(named or "", latest)) is None:
                    self.left_out["usage records that follow no reply"] += 1
                elif not event.inherited:
                    owners[event.uuid] = owner
                    self.usage[owner].add(CostTotals.of(event.model_dump(exclude_none=True)))
            elif event.agent_id:
                self.left_out["records of subagents"] += 1
            elif isinstance(event, _MessageOrResult):
                owners[event.uuid] = event.uuid
                latest = event.uuid if getattr(event, "role", None) == "assistant" else latest
                if event.uuid not in in_context:
                    self.earlier += [*boundaries, event]
                    boundaries = []
            elif isinstance(event, ev.CompactionBoundary):
                boundaries.append(event)
            elif event.type not in _IN_META and event.native_format != NAME:
                self.left_out[f"{event.type} records"] += 1
        self.earlier += boundaries

    def _entry(self, event: _MessageOrResult) -> Json:
        self.count += 1
        entry = {
            "uuid": event.uuid,
            "parent_uuid": event.parent_uuid,
            "id": f"msg_{self.count:03}",
            "parent_id": f"msg_{self.count - 1:03}" if self.count > 1 else None,
            **(self._result(event) if isinstance(event, ev.ToolResult) else self._message(event)),
            "usage": _usage(self.usage[event.uuid]) if event.uuid in self.usage else None,
            "timestamp": _time(event.ts),
        }
        for block in event.content if isinstance(event.content, list) else ():
            if isinstance(block, ev.Image | ev.Extension | ev.UnknownBlock):
                self.left_out["images" if isinstance(block, ev.Image) else "extension blocks"] += 1
        return _present(entry)

    def _message(self, message: ev.Message) -> Json:
        thoughts = [block for block in message.content if isinstance(block, ev.Thinking)]
        self.left_out["thinking signatures"] += sum(block.signature is not None for block in thoughts)
        self.left_out["unusual roles"] += message.role not in _ROLES
        calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in message.tool_calls]
        return {
            "role": message.role if message.role in _ROLES else "system" if message.role == "developer" else "user",
            "content": message.text,
            "tool_calls": calls or None,
            "reasoning_content": "\n".join(block.thinking for block in thoughts) or None,
        }

    def _result(self, result: ev.ToolResult) -> Json:
        return {
            "source_tool_assistant_uuid": result.call_message_uuid,
            "role": "tool",
            "content": result.text,
            "tool_call_id": result.tool_call_id,
            "audit": _audit(result) if result.audit or result.is_error else None,
        }


def _audit(result: ev.ToolResult) -> Json:
    audit = result.audit or ev.Audit(step_id=result.uuid)
    status: Json = {"type": "ok"}
    if result.is_error or audit.exit_status not in (None, "ok"):
        message = (audit.error or result.text).encode()
        status = {"type": "err", "message": message[:_ERROR_BYTES].decode(errors="ignore")}
        status |= {"truncated": True} if len(message) > _ERROR_BYTES else {}
    return {
        "step_id": audit.step_id,
        "started_at": ((audit.started_at or result.ts) - EPOCH) // timedelta(milliseconds=1),
        "finished_at": ((audit.finished_at or result.ts) - EPOCH) // timedelta(milliseconds=1),
        "args_hash": audit.args_hash or "",
        "side_effect": audit.side_effect or "external",
        "exit_status": status,
    }


def _boundary(event: ev.CompactionBoundary) -> Json:
    counts = {"turn": event.turn, "compacted_count": event.compacted_count}
    return _present({"type": "system", "subtype": "compact_boundary", **counts, "timestamp": _time(event.ts)})


def _usage(cost: CostTotals) -> Json:
    """Return totals as Recursive's counts.

    With cache writes they follow Anthropic's convention, which can hold them.
    """
    misses = cost.prompt_tokens - cost.cache_read_tokens
    return {
        "input_tokens": cost.input_tokens if misses > cost.input_tokens > 0 else cost.prompt_tokens,
        "output_tokens": cost.output_tokens,
        "cache_creation_tokens": misses,
        "cache_read_tokens": cost.cache_read_tokens,
        "reasoning_tokens": cost.reasoning_tokens,
    }


def _meta(meta: SessionMeta, message_count: int) -> Json:
    totals = {f"total_{name}": count for name, count in _usage(meta.cost).items()}
    return _present(
        {
            "schema_version": 1,
            "session_id": meta.id,
            **{name: getattr(meta, name) or "" for name in ("goal", "model", "provider")},
            **{name: _time(getattr(meta, name) or EPOCH) for name in ("created_at", "updated_at")},
            "message_count": message_count,
            "status": meta.status if meta.status in STATUSES else "crashed",
            "cost": totals if meta.cost.requests else None,
            **{name: getattr(meta, name) for name in ("tool_registry_hash", "first_prompt", "last_prompt")},
            "preset": meta.preset,
            "name": meta.name,
        }
    )


def _cost(meta: SessionMeta) -> Json:
    cost = meta.cost
    usage = {
        "prompt_tokens": cost.prompt_tokens,
        "completion_tokens": cost.output_tokens,
        "total_tokens": cost.prompt_tokens + cost.output_tokens,
        "cache_hit_tokens": cost.cache_read_tokens,
        "cache_miss_tokens": cost.prompt_tokens - cost.cache_read_tokens,
        "reasoning_tokens": cost.reasoning_tokens,
    }
    who = {"model": meta.model or "", "provider": meta.provider or ""}
    return who | {"total_usage": usage, "total_llm_latency_ms": 0, "cost_usd": float(cost.cost_usd), "pricing": None}


def _time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
