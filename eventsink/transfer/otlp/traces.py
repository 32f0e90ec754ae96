"""This module draws a transcript as GenAI traces: one for each turn, with a span for each request, call and subagent.

A backend cannot change a span. So each is made only once what it describes is over, and a correction gets its own.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from blake3 import blake3

from eventsink.billing.totals import CostTotals, is_charged, negated_totals
from eventsink.events.base import derived_uuid
from eventsink.events.usage import COUNTS
from eventsink.events.values import Json, canonical_json, format_time
from eventsink.projections.meta import SessionMeta, default_tags
from eventsink.projections.open_requests import lost_usage_uuid
from eventsink.session.deletion import without_text
from eventsink.transcript.items import BilledResponse, CallItem, MessageItem, Place, SubagentItem, TranscriptTurn
from eventsink.transcript.voices import voice_of
from eventsink.transfer.otlp import attributes as names
from eventsink.transfer.otlp.content import as_messages, as_text

_LOCAL_FIELDS = ("parent_uuid", "request_uuid", "message_uuid", "agent")
_NOT_LOOSE = ("message_uuid", "is_sum")
_WORDS = ("agent", "note", "reason")
_REMEMBERED = ("type", "uuid", "ts", "model", "provider", "lower_bound", "cost_usd", "price_note", *COUNTS)
# These providers have another name in the conventions than in the price list.
_PROVIDERS = {"aws": "aws.bedrock", "google": "gcp.gen_ai", "mistral": "mistral_ai", "x-ai": "x_ai"}


@dataclass(slots=True)
class DrawnSpan:
    """A drawn span reads its text only when `describe` is called, since most have been sent already."""

    id: str
    name: str
    start: datetime
    end: datetime
    describe: Callable[[], Json]
    parent_id: str = ""
    trace_id: str = ""
    prompted_at: str | None = None
    is_request: bool = False
    error: str | None = None
    is_final: bool = True


@dataclass(slots=True)
class _Round:
    """A round is what a model was newly sent, and the messages that its response became."""

    sent: list[MessageItem | CallItem] = field(default_factory=list)
    replies: list[MessageItem] = field(default_factory=list)

    @property
    def sent_seqs(self) -> list[int]:
        return [
            each.run.answer.seq if isinstance(each, CallItem) and each.run.answer else each.seq for each in self.sent
        ]

    def is_continued_by(self, reply: MessageItem) -> bool:
        """Return whether a message is one more part of the same response. Coding agents store each block apart."""
        answers = (call.run.answer for each in self.replies for call in each.calls)
        is_billed_apart = reply.responses and any(each.responses for each in self.replies)
        return not is_billed_apart and not any(answer and answer.seq < reply.seq for answer in answers)


@dataclass
class SessionTraces:
    """This draws one session's turns.

    Attributes:
        asked_at: When each model request was sent, by its uuid.
        lost: The counts of the lost requests that were drawn and are not in the log yet, by uuid.
        billed: The uuids of all the responses that were drawn.
    """

    meta: SessionMeta
    asked_at: Mapping[str, datetime]
    with_text: bool
    lost: dict[str, Json] = field(default_factory=dict)
    billed: set[str] = field(default_factory=set)

    def of_turn(self, turn: TranscriptTurn, is_over: bool, is_last: bool) -> list[DrawnSpan]:
        """Return the spans of a turn that will not change. What a fork inherited is its parent's, and has none."""
        prompt = turn.prompt.message.uuid if turn.prompt else ""
        spans = self._agent(turn, self._id("turn", prompt), "", is_over)
        for span in spans:
            span.trace_id = self._id("trace", prompt, length=16)
            span.prompted_at = format_time(turn.prompt.ts) if turn.prompt and not turn.inherited else None
        return [span for span in spans if span.is_final or (is_over and not is_last)]

    def withdrawal(self, usage: Json) -> DrawnSpan:
        """Return the correction that takes back a request which was sent as lost, and has been answered since."""
        amounts = negated_totals(CostTotals.of(usage)).to_json()
        correction = {"type": "usage_correction", "uuid": derived_uuid(usage["uuid"], "withdrawn"), "ts": usage["ts"]}
        span = self._correction(usage, correction | {"usage_uuid": usage["uuid"]} | amounts, "")
        span.trace_id = self._id("trace", correction["uuid"], length=16)
        return span

    def shared_attributes(self) -> Json:
        meta, tags = self.meta, default_tags(self.meta)
        return _tag_attributes(tags) | {
            "gen_ai.conversation.id": meta.id,
            "session.id": meta.id,
            names.LOG_ID: meta.log_id,
            names.PROGRAM: meta.program,
            names.PARENT_SESSION: meta.parent_session_id,
            names.SESSION_NAME: meta.name if self.with_text else None,
            names.SESSION_TAGS: canonical_json(tags) if tags else None,
        }

    def _id(self, *parts: object, length: int = 8) -> str:
        return blake3(canonical_json([self.meta.id, *parts]).encode()).hexdigest(length)

    def _agent(self, place: Place, span_id: str, parent_id: str, is_over: bool) -> list[DrawnSpan]:
        rounds = _rounds(place)
        spans = list(self._requests(place, rounds, span_id, is_over))
        for item in place.items:
            if isinstance(item, SubagentItem):
                spans += self._subagent(item, span_id, is_over)
            for call in _calls_in(item):
                spans += self._call(call, span_id, is_over)
        messages = [item for item in place.items if isinstance(item, MessageItem) and not item.message.inherited]
        times = [*(each.ts for each in messages), *(moment for span in spans for moment in (span.start, span.end))]
        if not spans and not (messages and isinstance(place, TranscriptTurn) and place.prompt):
            return []
        spans.sort(key=lambda span: span.end)
        lane = {"gen_ai.agent.id": place.agent_id} if isinstance(place, SubagentItem) else {}
        agent = self.meta.program if isinstance(place, TranscriptTurn) else place.name if self.with_text else None

        def describe() -> Json:
            last_reply = [reply for each in rounds for reply in each.replies][-1:]
            asked = [each for each in messages[:1] if each.message.role == "user"]
            text = self._text(_Round([*asked], last_reply))
            if self.with_text:  # Phoenix lists a trace by these two
                for key, items in (("input.value", asked), ("output.value", last_reply)):
                    text[key] = as_text(items[0].message.text) if items else None
            return {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent} | lane | text

        name = f"invoke_agent {agent or ''}".strip()
        return [DrawnSpan(span_id, name, min(times), max(times), describe, parent_id, is_final=is_over), *spans]

    def _subagent(self, subagent: SubagentItem, parent_id: str, is_over: bool) -> list[DrawnSpan]:
        return self._agent(subagent, self._id("agent", subagent.agent_id, subagent.seq), parent_id, is_over)

    def _call(self, call: CallItem, parent_id: str, is_over: bool) -> Iterator[DrawnSpan]:
        run, span_id = call.run, self._id("call", call.run.uuid, call.run.index)
        is_error = call.failed or run.outcome == "unanswered"  # the span is final only once its turn is over

        def describe() -> Json:
            result = call.result if self.with_text else None
            return {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.agent.id": run.agent_id,
                "gen_ai.tool.name": run.tool,
                "gen_ai.tool.call.id": run.id,
                "gen_ai.tool.call.arguments": as_text(call.arguments) if self.with_text else None,
                "gen_ai.tool.call.result": result and as_text(result.text),
                "error.type": run.outcome if is_error else None,
                names.OUTCOME: run.outcome,
            }

        if run.is_own:
            end, took = call.finished_at or run.ts, run.timing[0] or timedelta()
            span = DrawnSpan(span_id, f"execute_tool {run.tool}", end - took, end, describe, parent_id)
            span.is_final = bool(run.answer) or (is_over and not run.waiting)
            if is_error:
                result = call.result if self.with_text else None
                span.error = as_text((result.audit and result.audit.error) or result.text) if result else run.outcome
            yield span
        for subagent in call.subagents:
            yield from self._subagent(subagent, span_id if run.is_own else parent_id, is_over)

    def _requests(self, place: Place, rounds: list[_Round], parent_id: str, is_over: bool) -> Iterator[DrawnSpan]:
        round_of: dict[BilledResponse, _Round] = {}
        for each, paid in _with_responses(rounds, place.responses):
            if paid:
                round_of[paid] = each
            elif not each.replies[0].message.inherited:
                yield self._unbilled(each, parent_id, is_over)
        for response in place.responses:
            records = [response.load(offset).fields for offset in response.offsets]
            usage = next((record for record in records if record["type"] == "usage"), None)
            request = usage and self._request(usage, round_of.get(response, _Round()), parent_id)
            if request and usage and is_charged(usage):
                # Its message may be stored after it.
                request.is_final = is_over or response in round_of or response is not place.responses[-1]
                yield request
            for record in records:
                if record is not usage and is_charged(record):
                    yield self._correction(usage, record, parent_id)

    def _request(self, usage: Json, exchange: _Round, parent_id: str) -> DrawnSpan:
        if usage["seq"] > self.meta.head.seq:  # an import may yet store other counts under the response's own uuid
            usage = usage | {"uuid": lost_usage_uuid(usage["request_uuid"])}
            self.lost[usage["uuid"]] = {name: usage[name] for name in _REMEMBERED if name in usage}
        self.billed.add(usage["uuid"])
        replies = exchange.replies
        end = replies[-1].ts if replies else datetime.fromisoformat(usage["ts"])
        start = self.asked_at.get(usage.get("request_uuid", "")) or (replies and replies[0].began_at) or end

        def describe() -> Json:
            about = {"gen_ai.operation.name": "chat", "gen_ai.response.id": usage.get("request_id")}
            return about | _amounts(usage) | {names.USAGE: self._carried(usage)} | self._text(exchange)

        name = f"chat {usage.get('model') or ''}".strip()
        span_id = self._id("bill", usage["uuid"])
        return DrawnSpan(span_id, name, min(start, end), end, describe, parent_id, is_request=True)

    def _unbilled(self, exchange: _Round, parent_id: str, is_over: bool) -> DrawnSpan:
        first, message = exchange.replies[0], exchange.replies[0].message
        about = {"gen_ai.operation.name": "chat", "gen_ai.request.model": message.model}
        about["gen_ai.agent.id"] = message.agent_id
        name, span_id = f"chat {message.model or ''}".strip(), self._id("reply", message.uuid)
        start, end = first.began_at or first.ts, exchange.replies[-1].ts

        def describe() -> Json:
            return about | self._text(exchange)

        return DrawnSpan(span_id, name, start, end, describe, parent_id, is_request=True, is_final=is_over)

    def _correction(self, usage: Json | None, correction: Json, parent_id: str) -> DrawnSpan:
        """Return a span whose counts are signed differences. It repeats the usage, since it may arrive first."""

        def describe() -> Json:
            carried = {names.CORRECTION: self._carried(correction), names.USAGE: usage and self._carried(usage)}
            return {"gen_ai.operation.name": "chat"} | _amounts(correction) | carried

        moment = datetime.fromisoformat(correction["ts"])
        return DrawnSpan(self._id("bill", correction["uuid"]), "usage correction", moment, moment, describe, parent_id)

    def _carried(self, record: Json) -> str:
        kept = {name: value for name, value in without_text(record).items() if name not in _LOCAL_FIELDS}
        return canonical_json(kept | {name: record[name] for name in _WORDS if self.with_text and name in record})

    def _text(self, exchange: _Round) -> Json:
        if not self.with_text:
            return {}
        return {
            "gen_ai.input.messages": as_messages(exchange.sent),
            "gen_ai.output.messages": as_messages(exchange.replies),
        }


def _calls_in(item: object) -> Iterable[CallItem]:
    return item.calls if isinstance(item, MessageItem) else [item] if isinstance(item, CallItem) else []


def _rounds(place: Place) -> list[_Round]:
    rounds = [_Round()]
    for item in place.items:
        if not isinstance(item, MessageItem):
            continue
        message = item.message
        is_reply = bool(item.responses) or (voice_of(message) == "model" and not message.synthetic)
        if rounds[-1].replies and not (is_reply and rounds[-1].is_continued_by(item)):
            rounds.append(_Round([call for reply in rounds[-1].replies for call in reply.calls if call.run.answer]))
        if is_reply:
            rounds[-1].replies.append(item)
        elif message.role != "assistant":
            rounds[-1].sent.append(item)
    return rounds


def _with_responses(
    rounds: list[_Round], responses: list[BilledResponse]
) -> Iterator[tuple[_Round, BilledResponse | None]]:
    """Pair each round that has a reply with the response that names it, or else with one that is stored beside it."""
    firsts = ((response.load(response.offsets[0]).fields, response) for response in responses)
    loose = {it["seq"]: each for it, each in firsts if it["type"] == "usage" and it.keys().isdisjoint(_NOT_LOOSE)}
    seqs = sorted(loose)
    for each, following in zip(rounds, [*rounds[1:], _Round()], strict=True):
        if not each.replies:
            continue
        named = next((response for reply in each.replies for response in reply.responses), None)
        at = bisect_right(seqs, max(each.sent_seqs, default=each.replies[0].seq))
        is_beside = at < len(seqs) and all(seqs[at] < seq for seq in following.sent_seqs)
        yield each, named or (loose.pop(seqs[at], None) if is_beside else None)


def _amounts(record: Json) -> Json:
    totals, provider = CostTotals.of(record), record.get("provider")
    return _tag_attributes(record.get("tags") or {}) | {
        "gen_ai.agent.id": record.get("agent_id"),
        "gen_ai.provider.name": _PROVIDERS.get(provider or "", provider),
        "gen_ai.request.model": record.get("model"),
        "gen_ai.response.model": record.get("model"),
        "gen_ai.usage.input_tokens": totals.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": totals.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": totals.cache_write_tokens + totals.cache_write_1h_tokens,
        "gen_ai.usage.output_tokens": totals.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": totals.reasoning_tokens,
        "gen_ai.usage.cost": float(totals.cost_usd) if "cost_usd" in record else None,
    }


def _tag_attributes(tags: Mapping[str, object]) -> Json:
    return {names.TAG_PREFIX + name: str(value) for name, value in tags.items()}
