"""This module divides the chosen responses of one session among purposes and turns, so that the parts add up."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal, localcontext

from eventsink.billing.price_book import PriceBook
from eventsink.billing.rates import Rates, known_cost, rates_in
from eventsink.billing.totals import CostTotals
from eventsink.drivers import kinds
from eventsink.drivers.conversation import BilledRequest, SessionConversation
from eventsink.drivers.kinds import Purpose
from eventsink.drivers.misses import CacheState, ReadRates, cached_tokens, lifetime_of, likely_cause, missed_tokens
from eventsink.drivers.pieces import Piece, definition_of, pieces_of, size_of
from eventsink.drivers.prompts import CarriedPrompt, InputPrice, Weights
from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, Json, hash_arguments
from eventsink.index.catalog.response_queries import ChosenResponse
from eventsink.projections.context import Range, without

_INPUT_COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens")
_SMALLEST_SHARE = Decimal("1e-10")
_WRITING = {kinds.REPLY_SENT: kinds.REPLY, kinds.REASONING_SENT: kinds.REASONING}
_LOST = Purpose("failed_requests", "lost")


@dataclass(slots=True)
class Attributed:
    """This is the money that went on one purpose. It is a lower bound if a response that it has a part of is."""

    measured: Decimal = Decimal(0)
    apportioned: Decimal = Decimal(0)
    is_lower_bound: bool = False

    @property
    def cost(self) -> Decimal:
        return EXACT.add(self.measured, self.apportioned)

    def add(self, other: Attributed) -> None:
        self.measured = EXACT.add(self.measured, other.measured)
        self.apportioned = EXACT.add(self.apportioned, other.apportioned)
        self.is_lower_bound |= other.is_lower_bound


Attribution = dict[tuple[Purpose, int | None], Attributed]  # by purpose and turn


def attribute(conversation: SessionConversation, chosen: Sequence[ChosenResponse], prices: PriceBook) -> Attribution:
    """Return what the `chosen` responses of a conversation went on. The others only move its prompt along."""
    costs: defaultdict[str, CostTotals] = defaultdict(CostTotals)
    requests = conversation.requests()
    attributor = _Attributor(conversation, [each.usage for each in requests.values()], prices)
    with localcontext(EXACT):
        for response in chosen:
            if response.offset is None:
                attributor.charge_whole(_LOST, conversation.request_turns.get(response.uuid), response.cost)
            elif response.uuid in requests:
                costs[response.uuid].add(response.cost)
            else:
                attributor.charge_whole(kinds.UNREADABLE, None, response.cost)
        for uuid, request in requests.items():
            attributor.add(request, costs.get(uuid))
        return attributor.finish()


@dataclass(slots=True)
class _RequestSeries:
    """These requests build on each other. `ranges`, `extras` and `cache` describe the last one."""

    prompt: CarriedPrompt = field(default_factory=CarriedPrompt)
    input_cost: Decimal = Decimal(0)
    ranges: Sequence[Range] = ()
    extras: set[str] = field(default_factory=set)  # the keys of what it was sent besides the lane's messages
    cache: CacheState | None = None


class _Attributor:
    """This takes a session's requests in order. Its arithmetic needs the `EXACT` context."""

    def __init__(self, conversation: SessionConversation, usages: Sequence[Json], prices: PriceBook) -> None:
        self._conversation, self._uses_cache = conversation, any(map(_uses_cache, usages))
        self._read_rates = ReadRates(usages, prices)
        self._found: defaultdict[tuple[Purpose, int | None], Attributed] = defaultdict(Attributed)
        self._main, self._aside = _RequestSeries(), _RequestSeries()

    def charge_whole(self, purpose: Purpose, turn: int | None, cost: CostTotals) -> None:
        self._found[purpose, turn].add(Attributed(cost.cost_usd, is_lower_bound=_may_be_higher(cost)))

    def add(self, request: BilledRequest, cost: CostTotals | None) -> None:
        """Take the next request, and the `cost` that the filters chose of it, if any."""
        purpose = request.purpose or _outside_conversation(request)
        if cost and (whole := purpose or _without_rates(request.usage, cost)):
            self.charge_whole(whole, request.turn, cost)
            cost = None
        if purpose:
            return
        rates, counts = rates_in(request.usage) if cost else {}, _own_counts(request.usage)
        self._send(request, counts, rates)
        self._write(request, counts, rates, is_lower_bound=bool(cost and _may_be_higher(cost)))
        if cost:
            self._charge(kinds.WEB_SEARCHES, request.turn, _cost(counts, rates, "web_searches"))
            self._charge(kinds.REQUEST_FEES, request.turn, _cost(counts, rates, "requests"))
            self._charge(kinds.COMPACTING, request.turn, cost.cost_usd - known_cost(counts, rates)[0])

    def finish(self) -> Attribution:
        for series in (self._main, self._aside):
            self._apportion(series.input_cost, series.prompt.finish())
        return self._found

    def _charge(self, purpose: Purpose, turn: int, dollars: Decimal) -> None:
        if dollars:
            self._found[purpose, turn].measured += dollars

    def _apportion(self, dollars: Decimal, weights: Weights) -> None:
        """Share dollars by weight. What rounding leaves over goes to the largest share."""
        if not dollars:
            return
        if (whole := sum(weights.values())) <= 0:
            self._found[kinds.UNRECORDED_LATER, None].apportioned += dollars
            return
        shares = {key: (dollars * Decimal(each / whole)).quantize(_SMALLEST_SHARE) for key, each in weights.items()}
        shares[max(weights, key=weights.__getitem__)] += dollars - sum(shares.values())
        for key, share in shares.items():
            if share:
                self._found[key].apportioned += share

    def _send(self, request: BilledRequest, counts: Mapping[str, int], rates: Rates) -> None:
        """Charge a request's input: first any cache miss, and then the pieces that it carried."""
        tokens, read = sum(counts[name] for name in _INPUT_COUNTS), counts["cache_read_tokens"]
        if not tokens:
            return
        ranges, added = (
            request.exchange.sent_ranges() if request.exchange else (request.reply.sent if request.reply else (), [])
        )
        series = self._aside if added and not ranges else self._main  # a request for a title is no step of the chat
        new, dropped = self._move_prompt(series, request, ranges, added)
        is_rewritten = bool(dropped - {kinds.SYSTEM_PROMPT})
        before, now = series.cache, _cache_state(request, tokens, series.cache)
        series.cache, missed = now, 0
        if before and rates and self._uses_cache:
            sent_again = min(round(series.prompt.kept_tokens), tokens) if is_rewritten else tokens
            missed = missed_tokens(before, sent_again, read)
        read_rate = self._read_rates.of(request.usage) if rates and (read or missed) else None
        fresh_cost = _cost(counts, rates, "input_tokens", "cache_write_tokens", "cache_write_1h_tokens")
        fresh_rate = fresh_cost / (tokens - read) if tokens > read else Decimal(0)
        if read_rate is None or read_rate >= fresh_rate:
            missed, read_rate = 0, read_rate or Decimal(0)
        premium = (missed * (fresh_rate - read_rate)).quantize(_SMALLEST_SHARE)
        if before and premium:
            miss = Attributed(apportioned=premium) if is_rewritten else Attributed(premium)
            self._found[likely_cause(before, now, dropped), request.turn].add(miss)
        series.input_cost += _cost(counts, rates, *_INPUT_COUNTS) - premium
        price = InputPrice(read + missed, float(read_rate), float(fresh_rate))
        series.prompt.send(new, tokens, price, request.turn, is_whole=request.exchange is not None)

    def _move_prompt(
        self, series: _RequestSeries, request: BilledRequest, ranges: Sequence[Range], added: list[Json]
    ) -> tuple[dict[object, list[Piece]], set[Purpose]]:
        """Drop what a request no longer carries. Return what is new in it, and the purposes of what has left."""
        parts: list[str] = []
        new: dict[object, list[Piece]] = {}
        if request.exchange:
            sent = request.exchange.request
            parts = [uuid for uuid in (sent.tools_uuid, sent.instructions_uuid) if uuid]
            if sent.tools_uuid and sent.tools_uuid not in series.extras:
                new[sent.tools_uuid] = [definition_of(tool, request.turn) for tool in sent.tools or ()]
            if sent.instructions_uuid and sent.instructions_uuid not in series.extras:
                new[sent.instructions_uuid] = [Piece(kinds.SYSTEM_PROMPT, size_of(sent.instructions), request.turn)]
        messages = {hash_arguments(each): each for each in added}
        dropped = series.prompt.drop(self._seqs_in(without(series.ranges, ranges)))
        dropped |= series.prompt.drop(sorted(series.extras.difference(parts, messages))) & {kinds.SYSTEM_PROMPT}
        new |= {seq: self._conversation.pieces[seq] for seq in self._seqs_in(without(ranges, series.ranges))}
        new |= {key: pieces_of(each, request.turn) for key, each in messages.items() if key not in series.extras}
        series.ranges, series.extras = ranges, {*parts, *messages}
        if dropped and any(piece.purpose == kinds.SUMMARY_SENT for pieces in new.values() for piece in pieces):
            dropped.add(kinds.SUMMARY_SENT)  # a compaction may keep all but the system message
        return new, dropped

    def _seqs_in(self, ranges: Sequence[Range]) -> Iterator[int]:
        seqs = self._conversation.main.seqs
        for first, last in ranges:
            yield from seqs[bisect_left(seqs, first) : bisect_right(seqs, last)]

    def _write(self, request: BilledRequest, counts: Mapping[str, int], rates: Rates, *, is_lower_bound: bool) -> None:
        """Charge a request's output. Its reasoning is then as large as the provider said, for when it is sent again."""
        reasoning, turn = counts["reasoning_tokens"], request.turn
        thought = known_cost({"output_tokens": reasoning, "reasoning_tokens": reasoning}, rates)[0]
        self._charge(kinds.REASONING, turn, thought)
        messages = [self._conversation.pieces[seq] for seq in request.reply.seqs] if request.reply else []
        sizes: Weights = defaultdict(float)
        for piece in (piece for pieces in messages for piece in pieces):
            sizes[_WRITING.get(piece.purpose, piece.purpose), turn] += piece.tokens
        shown = sizes.pop((kinds.REASONING, turn), None)
        if shown is not None and not reasoning:  # a provider that shows no thinking still bills it as output
            sizes[kinds.REASONING, turn] = shown or max(counts["output_tokens"] - sum(sizes.values()), 0)
        if messages and (unseen := (reasoning or sizes.get((kinds.REASONING, turn), 0)) - (shown or 0)) > 0:
            messages[-1].append(Piece(kinds.REASONING_SENT, unseen, turn))
        written = _cost(counts, rates, "output_tokens", "reasoning_tokens") - thought
        keys = [key for key, size in sizes.items() if size] or [(kinds.REPLY, turn)]
        if len(keys) == 1:
            self._charge(*keys[0], written)
        else:
            self._apportion(written, sizes)
        for key in keys if is_lower_bound else ():
            self._found[key].is_lower_bound = True


def _outside_conversation(request: BilledRequest) -> Purpose | None:
    if request.usage["type"] != "usage":
        return kinds.UNREADABLE
    if request.usage.get("is_sum"):
        return kinds.SUMS
    return None if request.reply or request.exchange else kinds.NO_MESSAGES


def _without_rates(usage: Json, cost: CostTotals) -> Purpose | None:
    """Return why the chosen cost of a usage cannot be worked out from its counts, if it cannot."""
    if not usage.get("rates"):
        return kinds.UNPRICED if cost.unpriced_requests else kinds.NO_RATES
    counts = {name: getattr(cost, name) for name in (*COUNTS, "requests")}
    is_whole = all(count == usage.get(name, name == "requests") for name, count in counts.items())
    priced = known_cost(_own_counts(usage), rates_in(usage))[0]
    fits = priced <= cost.cost_usd if usage.get("compactions") else priced == cost.cost_usd
    return None if is_whole and fits and min(counts.values()) >= 0 else kinds.OTHER_RATES


def _own_counts(usage: Json) -> dict[str, int]:
    """Return a usage's counts without those of the compactions that the server made on the way."""
    compactions = usage.get("compactions") or ()
    counts = {name: max(usage.get(name, 0) - sum(each.get(name, 0) for each in compactions), 0) for name in COUNTS}
    return counts | {"requests": 1}


def _cost(counts: Mapping[str, int], rates: Rates, *names: str) -> Decimal:
    return known_cost({name: counts[name] for name in names}, rates)[0]


def _cache_state(request: BilledRequest, tokens: int, earlier: CacheState | None) -> CacheState:
    usage, sent = request.usage, request.exchange.request if request.exchange else None
    ts = sent.ts if sent else request.reply.ts if request.reply else datetime.fromisoformat(usage["ts"])
    parts = (sent.instructions_uuid, sent.tools_uuid) if sent else (None, None)
    return CacheState(ts, usage.get("model"), *parts, cached_tokens(usage, tokens), lifetime_of(usage, earlier))


def _uses_cache(usage: Json) -> bool:
    return any(usage.get(name) for name in _INPUT_COUNTS[1:])


def _may_be_higher(cost: CostTotals) -> bool:
    return cost.unpriced_requests > 0 or cost.lower_bound_requests > 0
