"""This module prints a transcript's entries as a conversation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, date, tzinfo

from rich.text import Text

from eventsink import events as ev
from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals, is_charged
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.projections.meta import SessionMeta, starts_turn
from eventsink.projections.tool_runs import Answer, ToolRun
from eventsink.render.notes import decided, describe
from eventsink.render.terminal import content
from eventsink.render.terminal.lookahead import PlacedEntry
from eventsink.render.terminal.screen import BLANK, Line
from eventsink.render.text import as_json, cost_label, dollars, duration, facts, one_line, plural
from eventsink.render.times import local_time
from eventsink.transcript.entries import TranscriptEntry, is_bookkeeping, is_summary
from eventsink.transcript.excerpt import MAX_CALLS, Excerpt
from eventsink.transcript.voices import topic_of, voice_of

_ROLE_STYLES = {"user": "bold cyan", "assistant": "bold green"}
_OUTCOMES = {"ok": ("✓", "green"), "error": ("✗", "red")}
_NO_RESULT = {"unanswered": "no result", "awaiting_approval": "awaiting approval", "rejected": "rejected, no result"}
_BAR = "  │ "
_MAX_NOTE, _MAX_NOISE, _MAX_REMINDER = 200, 80, 50


def heading(meta: SessionMeta) -> Text:
    counts = plural(meta.turn_count, "turn"), plural(meta.message_count, "message")
    origin = meta.parent_session_id and f"from {meta.parent_session_id}"
    summary = one_line(facts(meta.status, meta.model, *counts, cost_label(meta.cost), origin))
    title = meta.goal or (meta.name if not (meta.first_prompt or "").startswith(meta.name or "") else None)
    about = f"  {one_line(title, _MAX_NOTE)}" if title else ""
    return Text.assemble((one_line(meta.id), "bold"), about, "\n", (summary, "dim"))


@dataclass(frozen=True, slots=True)
class RecordFilter:
    """A record filter says what to show. `full` adds bookkeeping and folds nothing. Without `lanes`, all are shown."""

    full: bool = False
    lanes: frozenset[str | None] | None = None

    def in_lane(self, record: Json) -> bool:
        return self.lanes is None or record.get("agent_id") in self.lanes

    def shows(self, record: Json) -> bool:
        return self.in_lane(record) and (self.full or not is_bookkeeping(record))


class TranscriptPrinter:
    """A printer turns the entries of an excerpt, given in order, into lines.

    Args:
        view: What to show.
        excerpt: Where the entries begin. Without one it prints no turn numbers and no costs, which suits a context.
        zone: The time zone of the times.
        turn_costs: What each turn cost in the end. Without them, each usage says what its turn has cost so far.
    """

    def __init__(
        self,
        view: RecordFilter,
        excerpt: Excerpt | None,
        zone: tzinfo = UTC,
        turn_costs: Mapping[int, CostTotals] | None = None,
    ) -> None:
        self._view, self._excerpt, self._zone, self._turn_costs = view, excerpt, zone, turn_costs
        self._turn_so_far: CostTotals | None = None  # known once the turn's prompt has been seen
        self._compaction: ev.CompactionBoundary | None = None  # the latest, and below, the latest noise
        self._noise: ev.Message | None = None
        self._total = replace(excerpt.cost) if excerpt else None
        self._speaker: object = None
        self._lane: str | None = None
        self._day: date | None = None
        self._latest_call: ToolRun | None = None
        self._signatures: BoundedDict[ToolRun, str] = BoundedDict(MAX_CALLS)  # of calls whose result is yet to print

    def break_off(self) -> None:
        """Make the next message name its speaker again, because something else has been printed."""
        self._speaker = self._lane = self._latest_call = None

    def lines(self, placed: PlacedEntry) -> Iterator[Line]:
        entry = placed.entry
        if self._total and is_charged(entry.fields):
            self._total.add(amount := CostTotals.of(entry.fields))
            if self._turn_so_far and entry.charged_turn == entry.turn and not self._lacks_message_of(entry):
                self._turn_so_far.add(amount)
        if placed.is_moved or not self._view.shows(entry.fields):
            return
        event = entry.event
        if self._lane != event.agent_id:
            self.break_off()
            self._lane = event.agent_id
            if event.agent_id:
                yield BLANK
                name = facts("subagent", event.agent != event.agent_id and event.agent, event.agent_id)
                yield Line(Text(one_line(name), "bold blue"), in_subagent=True)
            elif not isinstance(event, ev.Message):
                yield BLANK
        for line in self._lines_of(placed):
            yield line._replace(in_subagent=True) if event.agent_id else line

    def _lines_of(self, placed: PlacedEntry) -> Iterator[Line]:
        match event := placed.entry.event:
            case ev.Message() if self._compaction and is_summary(event, self._compaction):
                yield from self._summary(event)
            case ev.Message() if self._excerpt and not self._view.full and voice_of(event) == "noise":
                self._noise = event
                words = facts("from the runtime" if event.role == "user" else event.role, topic_of(event))
                yield Line(Text(f"{one_line(words, _MAX_NOISE)} (--full)", "dim"), event.seq)
            case ev.Message():
                yield from self._message(event, placed)
            case ev.CompactionBoundary():
                self._compaction = event
                yield from self._describe(placed.entry)
                if (summary := placed.summary or self._noise) and is_summary(summary, event):
                    yield from self._summary(summary)
            case _:
                yield from self._describe(placed.entry)

    def _summary(self, message: ev.Message) -> Iterator[Line]:
        self._speaker = None
        yield Line(Text("summary", "bold magenta"), message.seq)
        yield Line(self._fold(message.text or "(not recorded)", content.SUMMARY), bar=_BAR)

    def _lacks_message_of(self, entry: TranscriptEntry) -> bool:
        return bool(self._excerpt and self._excerpt.lacks_message_of(entry))

    def _describe(self, entry: TranscriptEntry, is_beside_call: bool = False) -> Iterator[Line]:
        event = entry.event
        if isinstance(event, ev.ToolResult) and entry.runs:
            yield from self._result(event, entry, is_beside_call)
        elif isinstance(event, ev.Approval):
            tool = None if is_beside_call else entry.runs[0].tool if entry.runs else event.tool_call_id
            words = facts(decided(event.decision, event.by), tool, event.reason)
            yield Line(Text(f"  {self._short(words)}", "dim" if event.decision == "approved" else "red"), event.seq)
        elif isinstance(event, ev.Usage | ev.UsageCorrection) and self._total:
            yield Line(Text(self._short(self._charge(event, entry, self._total), 2000), "dim"), event.seq)
        else:
            wording = describe(event)
            if wording.rule_style:
                self._speaker = self._latest_call = None
            text = Text(self._short(wording.line or _listed(event)), wording.rule_style or "dim")
            yield Line(text, event.seq, is_rule=bool(wording.rule_style))
            if wording.body:
                yield Line(self._fold(wording.body, content.OUTPUT), bar=_BAR)

    def _charge(self, event: ev.Usage | ev.UsageCorrection, entry: TranscriptEntry, total: CostTotals) -> str:
        """Describe a usage or a correction. If it counts toward another turn than it is stored in, say so."""
        model, cost = event.model or UNKNOWN_MODEL, event.cost_usd
        if isinstance(event, ev.Usage):
            tokens = f"{event.prompt_tokens:,} in, {event.output_tokens:,} out"
            if event.lower_bound and not (event.prompt_tokens or event.output_tokens):
                tokens = event.note or tokens  # it says why there are no counts
            what = facts(model, tokens, cost_label(CostTotals.of(entry.fields)))
        else:
            change = "unpriced" if cost is None else ("+" if cost >= 0 else "") + dollars(cost)
            what = facts("correction", model, event.reason, change)
        if event.inherited:
            return facts(what, "inherited, not charged")
        if self._lacks_message_of(entry):
            what = facts(what, "charged to its message's turn")
        elif entry.charged_turn != entry.turn:
            what = facts(what, f"charged to turn {entry.charged_turn}")
        elif self._turn_so_far:
            what = facts(what, f"turn {cost_label(self._turn_so_far)}")
        return facts(what, f"total {cost_label(total)}")

    def _message(self, message: ev.Message, placed: PlacedEntry) -> Iterator[Line]:
        entry = placed.entry
        if self._total and starts_turn(entry.fields):
            self._speaker = None
            yield BLANK
            self._turn_so_far = CostTotals() if self._turn_costs is None else None
            cost = (self._turn_costs or {}).get(entry.turn)
            words = facts(f"turn {entry.turn}", message.inherited and "inherited", cost and cost_label(cost))
            yield Line(Text(words, "bold"), is_rule=True)
        elif self._speaker != _speaker_of(message) and not message.agent_id:
            yield BLANK
        seq = message.seq
        if self._speaker != _speaker_of(message):
            self._speaker = _speaker_of(message)
            yield Line(self._byline(message), seq)
            seq = None
        for line in self._blocks(message, placed):
            yield line._replace(seq=seq) if seq else line
            seq = None
        if seq:
            yield Line(Text("(empty)", "dim"), seq)

    def _byline(self, message: ev.Message) -> Text:
        moment = local_time(message.ts, self._zone)
        time = f"{moment:%H:%M:%S}" if moment.date() == self._day else f"{moment:%Y-%m-%d %H:%M:%S} {self._zone}"
        self._day = moment.date()
        style = "bold magenta" if message.synthetic else _ROLE_STYLES.get(message.role, "bold magenta")
        details = facts(not message.agent_id and message.agent, message.synthetic and "from the runtime", time)
        return Text.assemble((one_line(message.role), style), "  ", (one_line(details), "dim"))

    def _blocks(self, message: ev.Message, placed: PlacedEntry) -> Iterator[Line]:
        runs = iter(placed.entry.runs)
        fold = content.SPEECH if message.role in _ROLE_STYLES and not message.synthetic else content.OUTPUT
        for block in message.content if isinstance(message.content, list) else [ev.Text(text=message.text)]:
            match block:
                case ev.Text(text=""):
                    pass
                case ev.Text():
                    yield Line(self._fold(block.text, fold), is_markdown=voice_of(message) == "model")
                case ev.Thinking():
                    thought = f"thinking: {block.thinking or '(not recorded)'}"
                    yield Line(self._fold(thought, content.ASIDE, "dim italic"))
                case ev.ToolCall():
                    yield from self._call(block, next(runs), placed)
                case _:
                    yield Line(self._fold(content.attachment(block), content.ASIDE, "dim"))

    def _call(self, block: ev.ToolCall, run: ToolRun, placed: PlacedEntry) -> Iterator[Line]:
        self._latest_call, arguments, name = run, content.long_arguments(block), one_line(block.name)
        signature = self._signatures[run] = content.signature(block)
        yield Line(Text.assemble((f"→ {name}", "bold yellow"), "" if arguments else signature[len(name) :]))
        for argument in arguments:
            yield Line(self._fold(argument, content.OUTPUT), bar="    ")
        followers = placed.followers.get(run, [])
        for follower in followers:
            yield from self._describe(follower, is_beside_call=True)
        if run.answer:
            if not any(each.event.seq == run.answer.seq for each in followers):
                yield Line(Text(f"  result at #{run.answer.seq}", "dim"))
        elif placed.sees_the_end is not None:
            lack = _NO_RESULT[run.outcome] if placed.sees_the_end else "no result nearby"
            yield Line(Text(f"  {lack}", "yellow"))

    def _result(self, result: ev.ToolResult, entry: TranscriptEntry, is_beside_call: bool) -> Iterator[Line]:
        (run,) = entry.runs
        signature = self._signatures.pop(run, "")
        name = one_line(signature, _MAX_REMINDER) if signature and run is not self._latest_call else one_line(run.tool)
        if run.answer and run.answer.seq != result.seq:  # the call was answered again later
            run = replace(run, answer=Answer.of(entry.fields, run.ts))
        outcome, (span, is_estimate) = run.outcome, run.timing
        mark, style = _OUTCOMES.get(outcome, ("✗", "yellow"))
        took = span is not None and f"{'~' if is_estimate else ''}{duration(span)}"
        details = facts(took, not is_beside_call and name)
        yield Line(Text.assemble((f"  {mark} {outcome}", style), (details and f" · {details}", "dim")), result.seq)
        if output := content.output_of(result):
            yield Line(self._fold(output, content.OUTPUT, "" if outcome == "error" else "dim"), bar=_BAR)
        if (error := result.audit and result.audit.error) and error not in result.text:
            yield Line(self._fold(error, content.OUTPUT, "red"), bar=_BAR)
        self._speaker = None

    def _fold(self, text: str, fold: content.Fold, style: str = "") -> Text:
        return content.folded(text, None if self._view.full else fold, style)

    def _short(self, text: str, width: int = _MAX_NOTE) -> str:
        return one_line(text, None if self._view.full else width)


def _listed(event: ev.Event) -> str:
    details = event.model_dump(exclude={*ev.Event.model_fields, "tool_hashes"}, exclude_none=True)
    return f"{event.type} {as_json(details)}" if details else event.type


def _speaker_of(message: ev.Message) -> object:
    return message.role, message.agent, bool(message.synthetic)
