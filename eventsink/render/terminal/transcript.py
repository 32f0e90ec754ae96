"""Records as a conversation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

from rich.text import Text

from eventsink import events as ev
from eventsink.events.values import Json
from eventsink.projections.meta import SessionMeta, starts_turn
from eventsink.render.terminal import content, notes
from eventsink.render.terminal.excerpt import Tally
from eventsink.render.terminal.notes import facts
from eventsink.render.terminal.pairing import Call, Entry
from eventsink.render.terminal.screen import BLANK, Line
from eventsink.render.text import cost_label, duration, one_line, plural

_ROLE_STYLES = {"user": "bold cyan", "assistant": "bold green"}
_OUTCOMES = {"ok": ("✓", "green"), "error": ("✗", "red")}
_BAR = "  │ "
_LONGEST_NOTE, _REMINDER = 200, 50


def heading(meta: SessionMeta) -> Text:
    counts = plural(meta.turn_count, "turn"), plural(meta.message_count, "message")
    origin = meta.parent_session_id and f"from {meta.parent_session_id}"
    summary = one_line(facts(meta.status, meta.model, *counts, cost_label(meta.cost), origin))
    title = meta.goal or (meta.name if not (meta.first_prompt or "").startswith(meta.name or "") else None)
    about = f"  {one_line(title, _LONGEST_NOTE)}" if title else ""
    return Text.assemble((one_line(meta.id), "bold"), about, "\n", (summary, "dim"))


@dataclass(frozen=True, slots=True)
class View:
    """What to show. Without `lanes`, it is all of them."""

    full: bool = False
    lanes: frozenset[str | None] | None = None

    def in_lane(self, record: Json) -> bool:
        return self.lanes is None or record.get("agent_id") in self.lanes

    def shows(self, record: Json) -> bool:
        return self.in_lane(record) and (self.full or not notes.is_bookkeeping(record))


class Transcript:
    """Give it each entry in order. Without a `tally` it has no turn numbers, as suits a context."""

    def __init__(self, view: View, tally: Tally | None) -> None:
        self._view, self._tally = view, tally
        self._speaker: object = None
        self._lane: str | None = None
        self._day: date | None = None
        self._latest_call: Call | None = None

    def break_off(self) -> None:
        """Something else has been printed, so the next message names its speaker again."""
        self._speaker = self._lane = self._latest_call = None

    def lines(self, entry: Entry) -> Iterator[Line]:
        if self._tally:
            self._tally.add(entry.fields)
        if entry.is_moved or not self._view.shows(entry.fields):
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
        for line in self._describe(entry):
            yield line._replace(in_subagent=True) if event.agent_id else line

    def _describe(self, entry: Entry) -> Iterator[Line]:
        event = entry.event
        if isinstance(event, ev.Message):
            yield from self._message(event, entry)
        elif isinstance(event, ev.ToolResult) and entry.about:
            yield from self._result(event, entry.about, entry.is_moved)
        elif isinstance(event, ev.Approval):
            tool = None if entry.is_moved else entry.about.run.tool if entry.about else event.tool_call_id
            words = facts(f"{event.decision} by {event.by}" if event.by else event.decision, tool, event.reason)
            yield Line(Text(f"  {self._short(words)}", "dim" if event.decision == "approved" else "red"), event.seq)
        elif isinstance(event, ev.Usage | ev.UsageCorrection) and self._tally:
            yield Line(Text(self._short(notes.charge(event, entry.fields, self._tally.cost), 2000), "dim"), event.seq)
        elif landmark := notes.landmark(event):
            self._speaker = self._latest_call = None
            yield Line(Text(self._short(landmark[0]), landmark[1]), event.seq, is_rule=True)
        else:
            yield Line(Text(self._short(notes.note(event)), "dim"), event.seq)

    def _message(self, message: ev.Message, entry: Entry) -> Iterator[Line]:
        if self._tally and starts_turn(entry.fields):
            self._speaker = None
            yield BLANK
            yield Line(Text(facts(f"turn {self._tally.turn}", message.inherited and "inherited"), "bold"), is_rule=True)
        elif self._speaker != _speaker_of(message) and not message.agent_id:
            yield BLANK
        seq = message.seq
        if self._speaker != _speaker_of(message):
            self._speaker = _speaker_of(message)
            yield Line(self._byline(message), seq)
            seq = None
        for line in self._blocks(message, entry):
            yield line._replace(seq=seq) if seq else line
            seq = None
        if seq:
            yield Line(Text("(empty)", "dim"), seq)

    def _byline(self, message: ev.Message) -> Text:
        moment = message.ts
        time = f"{moment:%H:%M:%S}" if moment.date() == self._day else f"{moment:%Y-%m-%d %H:%M:%S} UTC"
        self._day = moment.date()
        style = "bold magenta" if message.synthetic else _ROLE_STYLES.get(message.role, "bold magenta")
        details = facts(not message.agent_id and message.agent, message.synthetic and "from the runtime", time)
        return Text.assemble((one_line(message.role), style), "  ", (one_line(details), "dim"))

    def _blocks(self, message: ev.Message, entry: Entry) -> Iterator[Line]:
        calls = iter(entry.calls)
        fold = content.SPEECH if message.role in _ROLE_STYLES and not message.synthetic else content.OUTPUT
        for block in message.content if isinstance(message.content, list) else [ev.Text(text=message.text)]:
            match block:
                case ev.Text(text=""):
                    pass
                case ev.Text():
                    yield Line(self._fold(block.text, fold), is_markdown=True)
                case ev.Thinking():
                    thought = f"thinking: {block.thinking or '(not recorded)'}"
                    yield Line(self._fold(thought, content.ASIDE, "dim italic"))
                case ev.ToolCall():
                    yield from self._call(block, next(calls))
                case _:
                    yield Line(self._fold(content.attachment(block), content.ASIDE, "dim"))

    def _call(self, block: ev.ToolCall, call: Call) -> Iterator[Line]:
        self._latest_call, arguments, name = call, content.long_arguments(block), one_line(block.name)
        yield Line(Text.assemble((f"→ {name}", "bold yellow"), "" if arguments else call.signature[len(name) :]))
        for argument in arguments:
            yield Line(self._fold(argument, content.OUTPUT), bar="    ")
        for follower in call.followers:
            yield from self._describe(follower)
        if call.lack:
            yield Line(Text(f"  {call.lack}", "yellow"))
        elif call.run.answer and not any(isinstance(each.event, ev.ToolResult) for each in call.followers):
            yield Line(Text(f"  result at #{call.run.answer.seq}", "dim"))
        call.followers.clear()  # an open call is remembered for long

    def _result(self, result: ev.ToolResult, call: Call, is_beside_call: bool) -> Iterator[Line]:
        outcome, (span, is_estimate) = call.run.outcome, call.run.timing
        mark, style = _OUTCOMES.get(outcome, ("✗", "yellow"))
        took = span is not None and f"{'~' if is_estimate else ''}{duration(span)}"
        name = (
            one_line(call.run.tool)
            if call is self._latest_call or not call.signature
            else one_line(call.signature, _REMINDER)
        )
        details = facts(took, not is_beside_call and name)
        yield Line(Text.assemble((f"  {mark} {outcome}", style), (details and f" · {details}", "dim")), result.seq)
        if output := content.output_of(result):
            yield Line(self._fold(output, content.OUTPUT, "" if outcome == "error" else "dim"), bar=_BAR)
        self._speaker = None

    def _fold(self, text: str, fold: content.Fold, style: str = "") -> Text:
        return content.folded(text, None if self._view.full else fold, style)

    def _short(self, text: str, width: int = _LONGEST_NOTE) -> str:
        return one_line(text, None if self._view.full else width)


def _speaker_of(message: ev.Message) -> object:
    return message.role, message.agent, bool(message.synthetic)
