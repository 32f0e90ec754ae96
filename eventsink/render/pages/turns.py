"""This module draws one turn as HTML, by itself.

It is not a template, because this is nearly all of a long page and a template's macros take three times as long.
Every recorded value goes through `_safe` or `markdown`.

A `unit` is what a filter shows or hides. Find passes over an `aside`, which repeats or labels the text.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, tzinfo
from html import escape
from itertools import groupby

from eventsink import events as ev
from eventsink.billing.totals import CostTotals
from eventsink.events.base import Model
from eventsink.events.values import format_decimal
from eventsink.render.notes import decided, describe_item
from eventsink.render.pages.arguments import Arguments, lay_out, readable
from eventsink.render.pages.charts import TurnFigures
from eventsink.render.pages.content import image_source, markdown
from eventsink.render.text import cost_label, duration, gist, one_line, plural, printable
from eventsink.render.times import clock, minute
from eventsink.transcript.items import (
    CallItem,
    DamageItem,
    MessageItem,
    NoteItem,
    SubagentItem,
    TranscriptItem,
    TranscriptTurn,
)
from eventsink.transcript.voices import Voice, topic_of, voice_of

_MAX_OPEN_DIFF = 30
_CUT_SHORT = ("max_tokens", "length", "refusal", "content_filter", "error")
_DIFF_TAGS = {"+": "ins", "-": "del", "@": "b", " ": "span"}
_OK = '<span class="good" role="img" aria-label="ok">✓</span>'


def draw_turn(turn: TranscriptTurn, zone: tzinfo = UTC, figures: TurnFigures | None = None) -> Iterator[str]:
    """Yield a turn's `section` in pieces, none longer than one block of a message or one call.

    Args:
        turn: The turn. Its log must still be open.
        zone: The time zone of the times.
        figures: The turn's figures, if they have been worked out already.
    """
    return draw_section(str(turn.number), turn_header(figures or TurnFigures.of(turn), zone), turn.items, zone)


def draw_section(key: str, header: str, items: Iterable[TranscriptItem], zone: tzinfo) -> Iterator[str]:
    """Yield a turn, or a part of one, under a `header` that is HTML already."""
    yield f'<section class="turn unit" id="turn-{key}" tabindex="-1">\n'
    yield header
    yield from _items(items, zone)
    yield "</section>\n"


def draw_sent(event: ev.Message | ev.ToolResult) -> str:
    """Return a message or a result as a model was sent it, with no Markdown drawn."""
    if isinstance(event, ev.ToolResult):
        return _result(event.replace(audit=None))
    blocks = [ev.Text(text=event.content)] if isinstance(event.content, str) else event.content
    return "".join(_image(each) if isinstance(each, ev.Image) else _output(_substance(each)) for each in blocks)


def money(cost: CostTotals) -> str:
    tokens = f"{cost.prompt_tokens:,} tokens in, {cost.output_tokens:,} out"
    return f'<data value="{format_decimal(cost.cost_usd)}" title="{tokens}">{escape(cost_label(cost))}</data>'


def anchor_of(call: CallItem) -> str:
    """Return a call's id on the page. It is that of its result's record, if it has one."""
    answer = call.run.answer
    return f"r{answer.seq}" if answer else f"call-{call.run.key[0]}-{call.run.key[1]}"


def _safe(text: str) -> str:
    return escape(printable(text))


def turn_header(figures: TurnFigures, zone: tzinfo, links: str = "") -> str:
    """Return a turn's heading and totals. `links` is HTML that goes between them."""
    turn = figures.turn
    name = f"Turn {turn.number}" if turn.number else "Before the first prompt"
    began = f"<span>{minute(turn.prompt.ts, zone)}</span>" if turn.prompt else ""
    times = ("model", figures.time_of("model")), ("tools", figures.time_of("tool"))
    totals = [f"<span>{what} {duration(time)}</span>" for what, time in times if time]
    if sizes := turn.context_sizes:
        totals.append(f"<span>context {max(sizes):,}</span>")
    if turn.cost.requests or turn.cost.cost_usd:
        totals.append(f"<b>{money(turn.cost)}</b>")
    return (
        f'<header class="aside"><h2><a href="#turn-{turn.number}">{name}</a></h2> {began} '
        f"{_badge('inherited') if turn.inherited else ''}{links}"
        f'<span class="totals">{" ".join(totals)}</span></header>\n'
    )


def _items(items: Iterable[TranscriptItem], zone: tzinfo) -> Iterator[str]:
    """Yield some items. Noise that comes in a row shares one fold."""
    for is_noise, group in groupby(items, _is_noise):
        run = list(group)
        if is_noise and len(run) > 1:
            topics = ", ".join(topic_of(each.message) for each in run[:10] if isinstance(each, MessageItem))
            yield _fold("quiet noise unit", f"{len(run):,} messages from the runtime", topics)
            yield from _in_order(run, zone)
            yield "</details>\n"
        else:
            yield from _in_order(run, zone)


def _is_noise(item: TranscriptItem) -> bool:
    return isinstance(item, MessageItem) and voice_of(item.message) == "noise"


def _in_order(items: Iterable[TranscriptItem], zone: tzinfo) -> Iterator[str]:
    before = None
    for item in items:
        if isinstance(item, MessageItem):
            yield from _message(item, before, zone)
        elif isinstance(item, NoteItem | DamageItem):
            yield _note(item)
        else:
            yield '<div class="message unit"><div class="parts">'
            yield from _call(item, zone) if isinstance(item, CallItem) else _subagent(item, zone)
            yield "</div></div>\n"
        before = item if isinstance(item, MessageItem) else None


def _message(item: MessageItem, before: MessageItem | None, zone: tzinfo) -> Iterator[str]:
    message = item.message
    voice = voice_of(message)
    marks = " prompt" * (voice == "person") + " dropped" * item.dropped + " inherited" * bool(message.inherited)
    yield f'<article id="r{item.seq}" class="message unit{marks}"><div class="parts">'
    if voice == "model" and not (before and _speaker(before.message) == _speaker(message)):
        name = message.agent if message.agent and not message.agent_id else "Assistant"
        yield f'<div class="who aside">{_safe(name)} <span>{_safe(message.model or "")}</span></div>'
    if is_folded := voice in ("runtime", "noise"):
        label = "From the runtime" if message.role in ("user", "assistant") else message.role.capitalize()
        yield _fold("quiet unit", label, topic_of(message) if voice == "noise" else message.text)
    for part in item.parts:
        if isinstance(part, CallItem):
            yield from _call(part, zone)
        else:
            yield _block(part, voice)
    yield f'{"</details>" * is_folded}</div><div class="margin aside">{_margin(item, before, zone)}</div></article>\n'


def _speaker(message: ev.Message) -> object:
    return message.role, message.model, message.agent


def _margin(item: MessageItem, before: MessageItem | None, zone: tzinfo) -> str:
    message, html = item.message, ""
    if item.dropped and not (before and before.dropped):
        html += _badge("out of context", "warn")
    if message.inherited and not (before and before.message.inherited):
        html += _badge("inherited")
    if message.stop_reason in _CUT_SHORT:
        html += _badge(str(message.stop_reason), "warn")
    if cost := item.cost:
        html += money(cost) + " "
    return html + _record_link(item.seq, clock(item.ts, zone))


def _block(block: ev.Block, voice: Voice) -> str:
    if isinstance(block, ev.Text):
        if voice == "model":
            return f'<div class="prose said unit">{markdown(block.text)}</div>'
        return f'<div class="typed said unit">{_safe(block.text)}</div>'
    if isinstance(block, ev.Thinking):
        start = _safe(gist(block.thinking).replace("**", "")) or "not recorded"
        return (
            '<details class="thinking quiet unit"><summary><b class="aside">Thinking</b> '
            f'<span class="gist aside">{start}</span></summary>'
            f'<div class="prose">{markdown(block.thinking)}</div></details>'
        )
    if isinstance(block, ev.Image):
        return f'<div class="said unit">{_image(block)}</div>'
    name = block.name if isinstance(block, ev.Extension) else block.type
    return f"{_fold('quiet unit', name, '')}<pre>\n{_safe(_substance(block))}</pre></details>"


def _substance(block: Model) -> str:
    if isinstance(block, ev.Text):
        return block.text
    if isinstance(block, ev.Extension) and isinstance(block.data, str):
        return block.data
    return readable(block.model_dump(exclude={"type"}, exclude_none=True))


def _image(image: ev.Image) -> str:
    if source := image_source(image):
        return f'<img src="{source}" alt="An image in the transcript" loading="lazy">'
    name = one_line(image.url or image.path or image.media_type or "no data", 500)
    return f'<p class="unshown">Image not shown: {_safe(name)}</p>'


def _call(call: CallItem, zone: tzinfo) -> Iterator[str]:
    run, result, arguments = call.run, call.result, lay_out(call.arguments)
    marks = " failed" * call.failed + " edit" * bool(arguments.diff) + " starter" * bool(call.subagents)
    marks += " unanswered" * (run.outcome == "unanswered")
    is_open = run.outcome == "error" or bool(call.steps) or 0 < len(arguments.diff) <= _MAX_OPEN_DIFF
    tool, footer = _safe(run.tool), f"<span>{_safe(run.id)}</span>"
    if (decision := run.decision) and not any(step.tool for step in call.steps):
        footer += f" <span>{_safe(decided(decision.decision, decision.by, decision.reason))}</span>"
    if result:
        footer += " " + _record_link(result.seq, clock(result.ts, zone))
    yield (
        f'<details id="{anchor_of(call)}" class="call unit{marks}" data-tool="{tool}"{" open" * is_open}>'
        f'<summary><b>{tool}</b> <span class="gist aside">{_safe(gist(arguments.gist))}</span> '
        f'<span class="status aside">{_status(call, arguments)}</span></summary>'
        f"{_arguments(arguments)}{''.join(map(_note, call.steps))}{_result(result) if result else ''}"
        f"<footer>{footer}</footer></details>\n"
    )
    for subagent in call.subagents:
        yield from _subagent(subagent, zone)


def _status(call: CallItem, arguments: Arguments) -> str:
    run, html = call.run, ""
    if arguments.diff:
        added, removed = arguments.lines("+"), arguments.lines("-")
        html += f'<span><span class="good">+{added}</span> <span class="bad">&minus;{removed}</span></span> '
    if run.asked and run.decision and run.decision.decision == "approved":
        html += _badge("approved", "good")
    outcome, (took, is_estimate) = run.outcome, run.timing
    if took is not None:
        html += f"{'~' * is_estimate}{duration(took)} "
    return html + (
        _OK if outcome == "ok" else _badge(outcome.replace("_", " "), "bad" if outcome == "error" else "warn")
    )


def _arguments(arguments: Arguments) -> str:
    fields = "".join(f"<dt>{_safe(name)}</dt><dd>{_safe(value)}</dd>" for name, value in arguments.fields)
    diff = "".join(f"<{_DIFF_TAGS[sign]}>{_safe(line)}</{_DIFF_TAGS[sign]}>" for sign, line in arguments.diff)
    return (fields and f'<dl class="fields">{fields}</dl>') + (diff and f'<pre class="diff">{diff}</pre>')


def _result(result: ev.ToolResult) -> str:
    content = result.content
    pieces: Sequence[str | ev.Image] = [] if content in (None, "") else [content]
    if isinstance(content, list) and content and all(isinstance(block, Model) for block in content):
        pieces = [block if isinstance(block, ev.Image) else _substance(block) for block in content]
    html = "".join(_image(each) if isinstance(each, ev.Image) else _output(readable(each)) for each in pieces)
    html = html or '<p class="unshown aside">No output</p>'
    error = result.audit and result.audit.error
    return html + _output(error) if error and error not in result.text else html


def _output(text: str) -> str:
    return f'<pre class="output">\n{_safe(text)}</pre>'


def _subagent(subagent: SubagentItem, zone: tzinfo) -> Iterator[str]:
    calls, cost = subagent.calls, subagent.cost
    failures = sum(call.failed for call in calls)
    status = f"{_badge(f'{failures} failed', 'bad') if failures else ''}<span>{plural(len(calls), 'call')}</span>"
    yield (
        '<details class="subagent unit"><summary><b class="aside">Subagent</b> '
        f'<span class="gist" title="{_safe(subagent.agent_id)}">{_safe(subagent.name or subagent.agent_id)}</span> '
        f'<span class="status aside">{status} {money(cost) if cost.requests else ""}</span></summary>\n'
    )
    yield from _items(subagent.items, zone)
    yield "</details>\n"


def _note(item: NoteItem | DamageItem) -> str:
    wording = describe_item(item)
    sentence = _safe(wording.sentence)
    if isinstance(item, NoteItem) and (summary := item.summary):
        cost, text = summary.cost, markdown(summary.message.text or "The summary was not recorded.")
        body = (
            f"<details open><summary><span>{sentence}</span> {money(cost) if cost else ''}</summary>"
            f'<div id="r{summary.seq}" class="prose summary">{text}</div></details>'
        )
    elif wording.detail is not None:
        body = (
            f'<details class="quiet"><summary><span class="gist">{sentence}</span></summary>'
            f"<pre>\n{_safe(readable(wording.detail))}</pre></details>"
        )
    else:
        body = f"<span>{sentence}</span>"
    marks = wording.kind + " inherited" * bool(isinstance(item, NoteItem) and item.event.inherited)
    return f'<div id="r{item.seq}" class="note unit {marks}">{body} {_record_link(item.seq, f"#{item.seq}")}</div>\n'


def _fold(classes: str, label: str, text: str) -> str:
    """Open a `details`, with the start of `text` beside its label."""
    summary = f'<b>{_safe(label)}</b> <span class="gist aside">{_safe(gist(text))}</span>'
    return f'<details class="{classes}"><summary>{summary}</summary>'


def _badge(words: str, tone: str = "") -> str:
    return f'<span class="badge {tone}">{_safe(words)}</span> '


def _record_link(seq: int | None, label: str) -> str:
    return f'<a class="aside" href="#r{seq}" title="Link to this record">{label}</a>'
