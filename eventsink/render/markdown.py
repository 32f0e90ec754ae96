"""This module draws a transcript as Markdown. Recorded text goes through `markdown_text`, so it adds no heading."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from eventsink import events as ev
from eventsink.billing.totals import CostTotals
from eventsink.render.markdown_text import code_span, escaped, fenced, joined, quoted, rewritten, table_row, verbatim
from eventsink.render.notes import decided, describe_item
from eventsink.render.text import cost_label, duration, facts, heading_of, plural
from eventsink.render.times import zoned_time
from eventsink.session.verify import Verification
from eventsink.transcript.items import (
    CallItem,
    MessageItem,
    NoteItem,
    SubagentItem,
    TranscriptItem,
    TranscriptTurn,
    busy_time,
)
from eventsink.transcript.reading import VerifiedTranscript
from eventsink.transcript.voices import voice_of

_MAX_LABEL, _MAX_GIST = 120, 60
_MAX_FINDINGS = 20
_NOTE_TITLES = {"damage": "Damage: ", "data": "Data: "}  # the other kinds name themselves

# A block is Markdown, or the blocks of a quotation. Quotations are lazy, since a subagent's can be very long.
Blocks = Iterator["str | Blocks"]


def transcript_markdown(transcript: VerifiedTranscript) -> Iterator[str]:
    """Yield a transcript in pieces, as CommonMark with tables. It has no HTML, image or link, and no text is cut."""
    turns = transcript.turns
    opening = [*_header(transcript), *_verification(transcript.verification), _contents(turns)]
    body = chain.from_iterable(map(_turn, turns)) if turns else ["This session has no messages."]
    return (piece + "\n" for piece in _spaced(chain(opening, body)))


def _spaced(blocks: Blocks) -> Iterator[str]:
    """Yield the blocks that are not empty, with a blank line between each two."""
    for number, block in enumerate(filter(None, blocks)):
        if number:
            yield ""
        yield from [block] if isinstance(block, str) else map(quoted, _spaced(block))


def _header(transcript: VerifiedTranscript) -> Iterator[str]:
    meta, cost = transcript.meta, transcript.meta.cost
    yield f"# {_gist(heading_of(meta, transcript.prompts()), _MAX_LABEL) or 'Session'}"
    tokens = f"{cost.prompt_tokens:,} in ({cost.cache_read_tokens:,} cached), {cost.output_tokens:,} out"
    details = {
        "Session": code_span(meta.id),
        "Status": escaped(meta.status),
        "Forked from": meta.parent_session_id and code_span(meta.parent_session_id),
        "Workspace": meta.workspace and code_span(meta.workspace),
        "Tags": ", ".join(code_span(f"{key}={value}") for key, value in meta.tags.items()),
        "Time": " to ".join(dict.fromkeys(_time(each) for each in (meta.created_at, meta.updated_at) if each)),
        "Models": ", ".join(f"{escaped(name)} ({cost_label(each)})" for name, each in meta.cost_by_model.items()),
        "Cost": facts(cost_label(cost), plural(cost.requests, "request"), *_cost_caveats(cost))
        if cost.requests
        else None,
        "Tokens": cost.requests and tokens,
        "Text": meta.text_deleted and "deleted",
    }
    yield "\n".join(f"- **{name}:** {value}" for name, value in details.items() if value)


def _cost_caveats(cost: CostTotals) -> Iterator[str]:
    if cost.unpriced_requests:
        yield f"{cost.unpriced_requests:,} without a price"
    if cost.lower_bound_requests:
        yield f"{cost.lower_bound_requests:,} may have cost more than is recorded"


def _verification(verification: Verification) -> Iterator[str]:
    """Yield the verdict and the findings. A finding's path is left out, since it means nothing to another reader."""
    findings = sorted(verification.findings, key=lambda each: ("damage", "loss", "note").index(each.severity))
    if verification.ok:
        verdict = "Verified, with losses" if any(each.severity == "loss" for each in findings) else "Verified"
        yield f"**{verdict}:** the hash chain holds over {plural(verification.records, 'record')}."
    else:
        yield "**Verification failed:** the log is damaged, and this is what could be read."
    lines = [
        f"- {each.severity.capitalize()}{f' at line {each.line:,}' if each.line else ''}: {escaped(each.message)}"
        for each in findings[:_MAX_FINDINGS]
    ]
    if more := len(findings) - len(lines):
        lines.append(f"- {more:,} more, which `eventsink verify` lists")
    yield "\n".join(lines)


def _contents(turns: list[TranscriptTurn]) -> str:
    if len(turns) < 2:
        return ""
    rows = [["Turn", "Prompt", "Tool calls", "Time", "Cost"], ["--:", "---", "--:", "--:", "--:"]]
    for turn in turns:
        prompt = _gist(turn.prompt.message.text, _MAX_GIST) if turn.prompt else "*Before the first prompt*"
        rows.append([str(turn.number), prompt, _call_count(turn.calls), _busy(turn), _turn_cost(turn)])
    return "\n".join(map(table_row, rows))


def _turn(turn: TranscriptTurn) -> Blocks:
    yield f"## Turn {turn.number}" if turn.number else "## Before the first prompt"
    calls = _call_count(turn.calls)
    yield facts(
        turn.prompt and _time(turn.prompt.message.ts), _busy(turn), calls and f"tool calls: {calls}", _turn_cost(turn)
    )
    yield from _items(turn.items)


def _items(items: Iterable[TranscriptItem]) -> Blocks:
    """Yield the blocks of some items. Messages that are pieces of one response go under one heading."""
    passage: list[MessageItem] = []
    for item in items:
        if passage and not (isinstance(item, MessageItem) and _continues(passage[-1], item)):
            yield from _passage(passage)
            passage = []
        if isinstance(item, MessageItem) and voice_of(item.message) == "noise":
            yield _passage([item])  # Markdown cannot fold, so it is set aside as a quotation
        elif isinstance(item, MessageItem):
            passage.append(item)
        elif isinstance(item, CallItem):
            yield from _call(item)
        elif isinstance(item, SubagentItem):
            yield _subagent(item)
        else:
            wording = describe_item(item)
            yield f"#### {_NOTE_TITLES.get(wording.kind, '')}{escaped(wording.sentence)}"
            yield _value(wording.detail)
            if isinstance(item, NoteItem) and item.summary:
                yield _passage([item.summary], "Summary")
    if passage:
        yield from _passage(passage)


def _continues(earlier: MessageItem, later: MessageItem) -> bool:
    if later.message.role != "assistant" or (earlier.calls and not (later.calls and later.parts[0] is later.calls[0])):
        return False
    return _speaker(earlier) == _speaker(later)


def _speaker(item: MessageItem) -> str:
    message = item.message
    return facts(
        escaped(message.role.capitalize(), _MAX_LABEL),
        escaped(message.model, _MAX_LABEL),
        message.synthetic and "added by the runtime",
        message.inherited and "inherited",
        item.dropped and "no longer in the context",
    )


def _passage(passage: list[MessageItem], title: str = "") -> Blocks:
    cost, message = CostTotals(), passage[0].message
    for item in passage:
        cost.add(item.cost or CostTotals())
    yield f"### {facts(title or _speaker(passage[0]), _spent(cost))}"
    for part in (part for item in passage for part in item.parts):
        if isinstance(part, CallItem):
            yield from _call(part)
        elif isinstance(part, ev.Text):
            yield (rewritten if message.role == "assistant" else verbatim)(part.text)
        elif isinstance(part, ev.Thinking):
            thought = rewritten(part.thinking)
            yield quoted(joined(["*Thinking*", thought])) if thought else "*Thinking, which was not recorded*"
        else:
            yield _attachment(part)


def _call(call: CallItem) -> Blocks:
    run, (took, is_estimated) = call.run, call.run.timing
    outcome = run.outcome.replace("_", " ")
    yield "#### " + facts(
        f"Tool {code_span(run.tool, _MAX_LABEL)}",
        f"**{outcome}**" if call.failed or run.outcome in ("rejected", "unanswered") else outcome,
        took is not None and "about " * is_estimated + duration(took),
    )
    yield from _arguments(call.arguments)
    yield from (escaped(describe_item(step).sentence) for step in call.steps)
    if (decision := run.decision) and not any(step.tool for step in call.steps):
        yield f"Decision: {escaped(decided(decision.decision, decision.by, decision.reason))}"
    yield from map(_subagent, call.subagents)
    if result := call.result:
        yield from _result(result)


def _arguments(arguments: Any) -> Iterator[str]:
    """Yield a call's arguments. Code and commands are shown as they would be read, not as JSON strings."""
    if not isinstance(arguments, dict):
        yield _value(arguments)
        return
    short, long = [], []
    for name, value in arguments.items():
        text = value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)
        span = code_span(text) if len(text) <= _MAX_LABEL else None
        if span == f"`{text}`":
            short.append(f"- {code_span(name)}: {span}")
        else:
            long += [f"{code_span(name)}:", _value(value)]
    yield "\n".join(short)
    yield from long


def _result(result: ev.ToolResult) -> Iterator[str]:
    content, error = result.content, result.audit and result.audit.error
    parts = content if isinstance(content, list) and content else [content]
    if all(isinstance(part, ev.Text | ev.Image | ev.Extension) for part in parts):
        shown = joined(_value(part.text) if isinstance(part, ev.Text) else _attachment(part) for part in parts)
    else:
        shown = _value(content)
    yield from ("Result:", shown) if shown else ("The result is empty.",)
    if error and error not in result.text:
        yield from ("Error:", fenced(error))


def _subagent(subagent: SubagentItem) -> Blocks:
    name = code_span(subagent.name or subagent.agent_id, _MAX_LABEL)
    yield "### " + facts(f"Subagent {name}", _spent(subagent.cost))
    yield from _items(subagent.items)


def _attachment(block: ev.Block) -> str:
    if isinstance(block, ev.Image):
        source = block.url or block.path
        return facts("*Image, not shown*", escaped(block.media_type), source and code_span(source, _MAX_LABEL))
    name, data = (block.name, block.data) if isinstance(block, ev.Extension) else (block.type, block.model_extra)
    return joined([f"Attachment {code_span(name)}", _value(data)])


def _value(value: Any) -> str:
    if value is None or value == "":
        return ""
    return fenced(value) if isinstance(value, str) else fenced(json.dumps(value, indent=2, ensure_ascii=False), "json")


def _gist(text: str, width: int) -> str:
    return escaped(" ".join(text.split(maxsplit=width)[:width]), width)


def _call_count(calls: list[CallItem]) -> str:
    failed = sum(call.failed for call in calls)
    return f"{len(calls):,}{f' ({failed:,} failed)' if failed else ''}" if calls else ""


def _busy(turn: TranscriptTurn) -> str:
    return duration(took) if (took := busy_time(turn.spans())) else ""


def _turn_cost(turn: TranscriptTurn) -> str:
    return _spent(turn.cost) or "inherited" * turn.inherited


def _spent(cost: CostTotals) -> str:
    return cost_label(cost) if cost.requests or cost.cost_usd else ""


def _time(moment: datetime) -> str:
    return zoned_time(moment, UTC, seconds=True)
