"""A transcript as Markdown. Every heading is ours: what was recorded goes through `markdown_text`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from eventsink import events as ev
from eventsink.billing.totals import CostTotals
from eventsink.render.markdown_text import code_span, escaped, fenced, joined, quoted, rewritten, table_row, verbatim
from eventsink.render.outline import Call, Item, Note, Outline, Said, Subagent, Turn
from eventsink.render.outline_notes import decided
from eventsink.render.text import cost_label, duration, plural
from eventsink.session.verify import Verification

_LONGEST_LABEL, _LONGEST_GIST = 120, 60
_MOST_FINDINGS = 20
_NOTE_TITLES = {"damage": "Damage: ", "data": "Data: "}  # the other kinds name themselves


def transcript_markdown(outline: Outline) -> str:
    """CommonMark with tables, and no HTML, image or link. Nothing that was said or returned is cut short."""
    blocks = [*_header(outline), *_verification(outline.verification), _contents(outline.turns)]
    for turn in outline.turns:
        blocks += _turn(turn)
    return joined(blocks if outline.turns else [*blocks, "This session has no messages."]) + "\n"


def _header(outline: Outline) -> Iterator[str]:
    meta, cost = outline.meta, outline.meta.cost
    yield f"# {_gist(meta.name or meta.goal or meta.id, _LONGEST_LABEL) or 'Session'}"
    tokens = f"{cost.prompt_tokens:,} in ({cost.cache_read_tokens:,} cached), {cost.output_tokens:,} out"
    facts = {
        "Session": code_span(meta.id),
        "Status": escaped(meta.status),
        "Forked from": meta.parent_session_id and code_span(meta.parent_session_id),
        "Workspace": meta.workspace and code_span(meta.workspace),
        "Tags": ", ".join(code_span(f"{key}={value}") for key, value in meta.tags.items()),
        "Time": " to ".join(dict.fromkeys(_time(each) for each in (meta.created_at, meta.updated_at) if each)),
        "Models": ", ".join(f"{escaped(name)} ({cost_label(each)})" for name, each in meta.cost_by_model.items()),
        "Cost": _line(cost_label(cost), plural(cost.requests, "request"), *_doubts(cost)) if cost.requests else None,
        "Tokens": cost.requests and tokens,
        "Text": meta.text_deleted and "deleted",
    }
    yield "\n".join(f"- **{name}:** {value}" for name, value in facts.items() if value)


def _doubts(cost: CostTotals) -> Iterator[str]:
    if cost.unpriced_requests:
        yield f"{cost.unpriced_requests:,} without a price"
    if cost.lower_bound_requests:
        yield f"{cost.lower_bound_requests:,} may have cost more than is recorded"


def _verification(verification: Verification) -> Iterator[str]:
    """Findings are given without their file, whose path says nothing to a reader elsewhere."""
    findings = sorted(verification.findings, key=lambda each: ("damage", "loss", "note").index(each.severity))
    if verification.ok:
        verdict = "Verified, with losses" if any(each.severity == "loss" for each in findings) else "Verified"
        yield f"**{verdict}:** the hash chain holds over {plural(verification.records, 'record')}."
    else:
        yield "**Verification failed:** the log is damaged, and this is what could be read."
    lines = [
        f"- {each.severity.capitalize()}{f' at line {each.line:,}' if each.line else ''}: {escaped(each.message)}"
        for each in findings[:_MOST_FINDINGS]
    ]
    if more := len(findings) - len(lines):
        lines.append(f"- {more:,} more, which `eventsink verify` lists")
    yield "\n".join(lines)


def _contents(turns: list[Turn]) -> str:
    if len(turns) < 2:
        return ""
    rows = [["Turn", "Prompt", "Tool calls", "Time", "Cost"], ["--:", "---", "--:", "--:", "--:"]]
    for turn in turns:
        prompt = _gist(turn.prompt.message.text, _LONGEST_GIST) if turn.prompt else "*Before the first prompt*"
        rows.append([str(turn.number), prompt, _tally(turn.calls), _busy(turn), _turn_cost(turn)])
    return "\n".join(map(table_row, rows))


def _turn(turn: Turn) -> Iterator[str]:
    yield f"## Turn {turn.number}" if turn.number else "## Before the first prompt"
    tally = _tally(turn.calls)
    yield _line(
        turn.prompt and _time(turn.prompt.message.ts), _busy(turn), tally and f"tool calls: {tally}", _turn_cost(turn)
    )
    yield from _items(turn.items)


def _items(items: Iterable[Item]) -> Iterator[str]:
    for first, *rest in _passages(items):
        match first:
            case Said():
                yield from _said([first, *(item for item in rest if isinstance(item, Said))])
            case Call():
                yield from _call(first)
            case Subagent():
                yield _subagent(first)
            case Note():
                yield f"#### {_NOTE_TITLES.get(first.kind, '')}{escaped(first.text)}"
                yield _value(first.detail)


def _passages(items: Iterable[Item]) -> list[list[Item]]:
    """Some runtimes record a message for each block of a response. Those go under one heading."""
    passages: list[list[Item]] = []
    for item in items:
        if passages and _continues(passages[-1][-1], item):
            passages[-1].append(item)
        else:
            passages.append([item])
    return passages


def _continues(earlier: Item, later: Item) -> bool:
    if not (isinstance(earlier, Said) and isinstance(later, Said)) or later.message.role != "assistant":
        return False
    starts_anew = earlier.message.tool_calls and not (later.parts and isinstance(later.parts[0], Call))
    return _speaker(earlier) == _speaker(later) and not starts_anew


def _speaker(said: Said) -> str:
    message = said.message
    return _line(
        escaped(message.role.capitalize(), _LONGEST_LABEL),
        escaped(message.model, _LONGEST_LABEL),
        message.synthetic and "added by the runtime",
        message.inherited and "inherited",
        said.dropped and "no longer in the context",
    )


def _said(passage: list[Said]) -> Iterator[str]:
    cost, message = CostTotals(), passage[0].message
    for said in passage:
        cost.add(said.cost or CostTotals())
    yield f"### {_line(_speaker(passage[0]), _spent(cost))}"
    for part in (part for said in passage for part in said.parts):
        if isinstance(part, Call):
            yield from _call(part)
        elif isinstance(part, ev.Text):
            yield (rewritten if message.role == "assistant" else verbatim)(part.text)
        elif isinstance(part, ev.Thinking):
            thought = rewritten(part.thinking)
            yield quoted(joined(["*Thinking*", thought])) if thought else "*Thinking, which was not recorded*"
        else:
            yield _attachment(part)


def _call(call: Call) -> Iterator[str]:
    run, (took, is_estimated) = call.run, call.run.timing
    outcome = run.outcome.replace("_", " ")
    yield "#### " + _line(
        f"Tool {code_span(run.tool, _LONGEST_LABEL)}",
        f"**{outcome}**" if call.failed else outcome,
        took is not None and "about " * is_estimated + duration(took),
    )
    yield from _arguments(call.arguments)
    if decision := run.decision:
        yield f"Decision: {escaped(decided(decision.decision, decision.by, decision.reason))}"
    yield from map(_subagent, call.subagents)
    if call.result:
        yield from _result(call.result)


def _arguments(arguments: Any) -> Iterator[str]:
    """Code and commands are shown as they would be read, not as JSON strings."""
    if not isinstance(arguments, dict):
        yield _value(arguments)
        return
    short, long = [], []
    for name, value in arguments.items():
        text = value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)
        span = code_span(text) if len(text) <= _LONGEST_LABEL else None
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


def _subagent(subagent: Subagent) -> str:
    name = code_span(subagent.name or subagent.agent_id, _LONGEST_LABEL)
    heading = "### " + _line(f"Subagent {name}", _spent(subagent.cost))
    return quoted(joined([heading, *_items(subagent.items)]))


def _attachment(block: ev.Block) -> str:
    if isinstance(block, ev.Image):
        source = block.url or block.path
        return _line("*Image, not shown*", escaped(block.media_type), source and code_span(source, _LONGEST_LABEL))
    name, data = (block.name, block.data) if isinstance(block, ev.Extension) else (block.type, block.model_extra)
    return joined([f"Attachment {code_span(name)}", _value(data)])


def _value(value: Any) -> str:
    if value is None or value == "":
        return ""
    return fenced(value) if isinstance(value, str) else fenced(json.dumps(value, indent=2, ensure_ascii=False), "json")


def _line(*facts: object) -> str:
    return " · ".join(str(fact) for fact in facts if fact)


def _gist(text: str, width: int) -> str:
    return escaped(" ".join(text.split(maxsplit=width)[:width]), width)


def _tally(calls: list[Call]) -> str:
    failed = sum(call.failed for call in calls)
    return f"{len(calls):,}{f' ({failed:,} failed)' if failed else ''}" if calls else ""


def _busy(turn: Turn) -> str:
    return duration(took) if (took := turn.time()) else ""


def _turn_cost(turn: Turn) -> str:
    return _spent(turn.cost) or "inherited" * turn.inherited


def _spent(cost: CostTotals) -> str:
    return cost_label(cost) if cost.requests or cost.cost_usd else ""


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
