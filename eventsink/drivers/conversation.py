"""This module reads a log into its billed requests, each with what it was sent and what it wrote."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from eventsink.billing.bill import Bill
from eventsink.billing.totals import USAGE_TYPES
from eventsink.drivers import kinds
from eventsink.drivers.kinds import Purpose
from eventsink.drivers.pieces import Piece, pieces_of
from eventsink.events import CompactionBoundary, Message, ToolResult, UnknownEvent
from eventsink.events.values import Json, hash_arguments
from eventsink.projections.context import Range, joined
from eventsink.projections.tool_calls import calls_in
from eventsink.projections.tool_runs import ToolRun
from eventsink.session.exchanges import ExchangeReader, StoredExchange
from eventsink.session.history import without_synthetic_calls
from eventsink.session.state import empty_state
from eventsink.storage.chain import Record
from eventsink.transcript.entries import EntryReader, TranscriptEntry, is_bookkeeping, response_uuid

_FAILURES = ("error", "rejected", "interrupted")
_REQUEST_FAILURES = {"refused": "refused", "error": "broke off", "interrupted": "cancelled", "lost": "lost"}


@dataclass(slots=True, eq=False)
class ModelReply:
    """A model reply is the messages that one response became. `sent` is its lane's context just before the first."""

    ts: datetime
    sent: Sequence[Range]
    native_id: object
    seqs: list[int] = field(default_factory=list)
    is_billed: bool = False


@dataclass(slots=True)
class LaneMessages:
    """This has the `seq` of each message and result of a lane. `spoken` counts those that the runtime did not make."""

    seqs: list[int] = field(default_factory=list)
    spoken: int = 0
    reply: ModelReply | None = None
    compacted_at: set[int] = field(default_factory=set)  # values of `spoken`
    next_reply: dict[int, ModelReply] = field(default_factory=dict)  # by `spoken` just before it


@dataclass(slots=True)
class BilledRequest:
    """A billed request is a corrected usage, with what the log says of its request.

    Attributes:
        purpose: What the whole request was for, if it was not a step of the main conversation.
        exchange: The request as it was recorded. Imported sessions have none.
    """

    usage: Json
    turn: int
    purpose: Purpose | None
    reply: ModelReply | None
    exchange: StoredExchange | None


class TurnExtent(NamedTuple):
    """A turn ends with the record `last_seq`, and a transcript shows `shown` of its records."""

    last_seq: int
    shown: int


class _UsagePlace(NamedTuple):
    entry: TranscriptEntry
    spoken: int
    last_reply: ModelReply | None


class SessionConversation:
    """This takes a session's records in order, and keeps the sizes of its messages. Then ask for its `requests`.

    Attributes:
        main: The main lane.
        pieces: The pieces of each message and result, by its `seq`.
        request_turns: The turn of each recorded request, by its uuid.
    """

    def __init__(self, session_id: str) -> None:
        self.state, self._bill = empty_state(session_id), Bill()
        self._entries, self._exchanges = EntryReader(), ExchangeReader()
        self._lanes: defaultdict[str | None, LaneMessages] = defaultdict(LaneMessages)
        self.main = self._lanes[None]
        self.pieces: dict[int, list[Piece]] = {}
        self.turns: dict[int, TurnExtent] = {}
        self.request_turns: dict[str, int] = {}
        self._seqs: dict[str, int] = {}
        self._uuids: dict[int, str] = {}
        self._sources: set[str] = set()  # the requests and messages that a usage has named
        self._replies: dict[str, ModelReply] = {}
        self._usages: dict[str, _UsagePlace] = {}
        self._summaries: set[str] = set()
        self._unlisted: set[str] = set()
        self._inherited_agents: set[str | None] = set()
        self._arguments: dict[ToolRun, str] = {}  # their hash
        self._answered: set[tuple[str, str, str]] = set()

    def apply(self, record: Record) -> None:
        entry = self._entries.read(record)
        fields, event, lane = entry.fields, entry.event, self._lanes[record.fields.get("agent_id")]
        shown = self.turns[entry.turn].shown if entry.turn in self.turns else 0
        self.turns[entry.turn] = TurnExtent(fields["seq"], shown + (not is_bookkeeping(fields)))
        if fields.get("inherited"):
            self._inherited_agents.add(fields.get("agent"))
        if fields["type"] in USAGE_TYPES:
            self._bill.apply(fields)
            if fields["type"] == "usage" or response_uuid(fields) not in self._usages:
                self._usages[response_uuid(fields)] = _UsagePlace(entry, lane.spoken, lane.reply)
        elif fields["type"] == "model_request":
            self.request_turns[fields["uuid"]] = entry.turn
        elif isinstance(event, CompactionBoundary):
            lane.compacted_at.add(lane.spoken)
            self._summaries.update(filter(None, [event.summary_uuid]))
        elif isinstance(event, Message | ToolResult):
            self._add_message(entry, lane, _native_id(record.fields))
        self.state.apply(record.fields, record.end)
        if not isinstance(event, UnknownEvent):
            self._exchanges.apply(event, self.state)

    def requests(self) -> dict[str, BilledRequest]:
        """Return the billed requests by the uuid of their usage, in the log's order. Call it once."""
        for seq in self.pieces.keys() & {self._seqs[uuid] for uuid in self._summaries if uuid in self._seqs}:
            self.pieces[seq] = [piece._replace(purpose=kinds.SUMMARY_SENT) for piece in self.pieces[seq]]
        exchanges = {each.request.uuid: each for each in self._exchanges.exchanges()}
        found = {}
        for uuid, place in self._usages.items():
            usage = self._bill.responses[uuid].corrected()
            exchange = exchanges.get(usage.get("request_uuid", ""))
            found[uuid] = self._request(usage, place, exchange)
        for uuid, request in found.items():  # after the others, which have claimed the replies that they name
            if not (request.reply or request.purpose):
                self._find_reply(request, self._usages[uuid])
            request.purpose = _failure(request.exchange) or request.purpose or self._subagent(request.usage)
        return found

    def _request(self, usage: Json, place: _UsagePlace, exchange: StoredExchange | None) -> BilledRequest:
        request = BilledRequest(usage, place.entry.charged_turn, None, None, exchange)
        named = [usage.get("message_uuid"), *(each.uuid for each in (exchange.replies if exchange else ()))]
        if self._summaries.intersection(named) or usage.get("agent") == "compact" or usage.get("note") == "compaction":
            request.purpose = kinds.COMPACTING
        elif source := usage.get("request_uuid") or usage.get("message_uuid"):
            if source in self._sources:  # an advisor's work, or an attempt that another model declined
                request.purpose = self._subagent(usage) or kinds.EXTRA_USAGE
            elif message := next((each for each in named if each in self._replies), None):
                request.reply = self._claim(message)
            self._sources.add(source)
        return request

    def _claim(self, uuid: str) -> ModelReply:
        """Return the reply that has this message. If that is billed already, the message began another response."""
        reply, seq = self._replies[uuid], self._seqs[uuid]
        if reply.is_billed and 0 < (cut := bisect_left(reply.seqs, seq)) < len(reply.seqs):
            sent = joined([*reply.sent, (reply.seqs[0], seq - 1)])
            reply.seqs, reply = reply.seqs[:cut], ModelReply(reply.ts, sent, None, reply.seqs[cut:])
            self._replies.update((self._uuids[each], reply) for each in reply.seqs)
        reply.is_billed = True
        return reply

    def _find_reply(self, request: BilledRequest, place: _UsagePlace) -> None:
        """A usage that names no reply is for the one before it, or for a compaction beside it, or for the next."""
        lane, is_free = self._lanes[request.usage.get("agent_id")], not request.exchange
        request.reply = _if_unbilled(place.last_reply) if is_free else None
        if not request.reply and place.spoken in lane.compacted_at:
            request.purpose = kinds.COMPACTING
        elif not request.reply and is_free:
            request.reply = _if_unbilled(lane.next_reply.get(place.spoken))

    def _add_message(self, entry: TranscriptEntry, lane: LaneMessages, native_id: object) -> None:
        fields, seq = entry.fields, entry.fields["seq"]
        if not any(without_synthetic_calls([entry.event], self._unlisted)):
            return
        if fields.get("role") == "assistant" and not fields.get("synthetic"):
            self._replies[fields["uuid"]] = self._reply_of(entry, lane, native_id)
        self._seqs[fields["uuid"]], self._uuids[seq] = seq, fields["uuid"]
        lane.seqs.append(seq)
        lane.spoken += not fields.get("synthetic")
        if lane is not self.main:  # a subagent's requests are counted whole
            return
        self.pieces[seq] = pieces_of(fields, entry.turn)
        if fields["type"] == "message":
            for run, call in zip(entry.runs, calls_in(fields), strict=False):
                self._arguments[run] = hash_arguments(call.get("arguments"))
        elif entry.runs:
            self._judge_call(entry.runs[0], fields)

    def _reply_of(self, entry: TranscriptEntry, lane: LaneMessages, native_id: object) -> ModelReply:
        """Programs store one response as several messages: in a row, or around results if they have the same id."""
        reply, seq = lane.reply, entry.fields["seq"]
        if reply and (native_id or reply.native_id):
            goes_on = native_id == reply.native_id
        else:
            goes_on = bool(reply and reply.seqs[-1] == lane.seqs[-1])
        if not (reply and goes_on):
            sent = self.state.lane(entry.event.agent_id).ranges(seq - 1)
            reply = lane.reply = lane.next_reply[lane.spoken] = ModelReply(entry.event.ts, sent, native_id)
        reply.seqs.append(seq)
        return reply

    def _judge_call(self, run: ToolRun, result: Json) -> None:
        """Give a call and its result to the failed or the repeated calls, if that is what they are."""
        kind, pieces = "tool_results", self.pieces[result["seq"]]
        if run.outcome in _FAILURES:
            kind = "failed_calls"
        elif run in self._arguments:
            answer = run.tool, self._arguments[run], hash_arguments(result.get("content"))
            kind = "repeated_calls" if answer in self._answered else kind
            self._answered.add(answer)
        pieces[0] = pieces[0]._replace(purpose=Purpose(kind, run.tool))
        if kind != "tool_results" and run in self._arguments and run.index < len(calls := self.pieces[run.seq]):
            calls[run.index] = calls[run.index]._replace(purpose=pieces[0].purpose)

    def _subagent(self, usage: Json) -> Purpose | None:
        """A subagent has a lane, or a child session. One that inherits is a fork, unless it names a new agent."""
        if "agent_id" in usage:
            return Purpose("subagents", self.state.lane(usage["agent_id"]).agent or usage.get("agent") or "unnamed")
        is_fork = any(self._inherited_agents) if usage.get("agent") else self._inherited_agents
        if self.state.meta.parent_session_id and not is_fork:
            return Purpose("subagents", usage.get("agent") or "unnamed")
        return None


def _if_unbilled(reply: ModelReply | None) -> ModelReply | None:
    """Claim a reply for a usage, unless another has."""
    if reply is None or reply.is_billed:
        return None
    reply.is_billed = True
    return reply


def _native_id(record: Json) -> object:
    match record:
        case {"native": {"message": {"id": found}}}:
            return found
    return None


def _failure(exchange: StoredExchange | None) -> Purpose | None:
    status = exchange.finished.status if exchange and exchange.finished else "ok"
    return None if status == "ok" else Purpose("failed_requests", _REQUEST_FAILURES[status])
