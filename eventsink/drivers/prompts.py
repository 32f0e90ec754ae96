"""This module shares what each request's input cost among the pieces that it carried.

A request visits only the pieces that came or went since the last. The others are charged through a running sum of what
one token has cost to carry: a piece pays for how much that sum grew between its coming and its going.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from eventsink.drivers import kinds
from eventsink.drivers.kinds import Purpose
from eventsink.drivers.pieces import Piece

Weights = defaultdict[tuple[Purpose, int], float]  # dollars, by purpose and turn

_MOST_PER_ESTIMATE = 2  # dense text has up to about twice the tokens that its bytes suggest
_FRAMING_TOKENS = 50  # allowed around each piece, for its role, ids and markup
_UNRECORDED = "unrecorded"


class InputPrice(NamedTuple):
    """A prompt's first `cached` tokens cost `cached_rate` dollars each, and the others `fresh_rate`."""

    cached: int = 0
    cached_rate: float = 0
    fresh_rate: float = 0

    def of(self, start: float, tokens: float) -> float:
        cached = min(max(self.cached - start, 0), tokens)
        return cached * self.cached_rate + (tokens - cached) * self.fresh_rate


@dataclass(slots=True)
class _HeldPiece:
    piece: Piece
    since: float  # the running sum when it came


class CarriedPrompt:
    """This follows a lane's prompt from one request to the next. Pieces are held under keys that the caller chooses."""

    def __init__(self) -> None:
        self.weights: Weights = defaultdict(float)
        self._held: defaultdict[object, list[_HeldPiece]] = defaultdict(list)
        self._tokens = self._cost_per_token = 0.0
        self._hidden = 0.0  # how many of the held tokens the last prompt turned out not to have

    @property
    def kept_tokens(self) -> float:
        return max(self._tokens - self._hidden, 0)

    def drop(self, keys: Iterable[object]) -> set[Purpose]:
        """Stop carrying what is held under these keys, and return its purposes."""
        dropped = set()
        for key in keys:
            for held in self._held.pop(key, ()):
                purpose, tokens, turn = held.piece
                self.weights[purpose, turn] += tokens * (self._cost_per_token - held.since)
                self._hidden *= 1 - tokens / self._tokens if self._tokens > tokens else 0
                self._tokens -= tokens
                dropped.add(purpose)
        return dropped - {kinds.UNRECORDED_LATER}

    def send(
        self, new: Mapping[object, list[Piece]], tokens: int, price: InputPrice, turn: int, *, is_whole: bool
    ) -> None:
        """Charge a prompt of `tokens`, which has what is held and then the `new` pieces.

        `is_whole` says whether the log has the instructions and tools, without which a first prompt cannot be scaled.
        """
        is_first = not self._held
        sized = _fitted(new, tokens - self.kept_tokens, tokens, may_grow=is_whole or not is_first)
        old = max(tokens - sum(piece.tokens for _, piece in sized), 0)
        if (unrecorded := old - self.kept_tokens) >= 1:
            if is_first:
                sized.insert(0, (_UNRECORDED, Piece(kinds.UNRECORDED_START, unrecorded, turn)))
            else:  # it stays for as long as the message that it came with
                sized.append((next(reversed(list(new)), _UNRECORDED), Piece(kinds.UNRECORDED_LATER, unrecorded, turn)))
            old -= unrecorded
        if self._tokens >= 1:
            self._cost_per_token += price.of(0, old) / self._tokens
        self._hidden = max(self._tokens - old, 0)
        for key, piece in sized:
            self.weights[piece.purpose, piece.turn] += price.of(old, piece.tokens)
            self._held[key].append(_HeldPiece(piece, self._cost_per_token))
            old, self._tokens = old + piece.tokens, self._tokens + piece.tokens

    def finish(self) -> Weights:
        self.drop(list(self._held))
        return self.weights


def _fitted(
    new: Mapping[object, list[Piece]], growth: float, prompt: int, *, may_grow: bool
) -> list[tuple[object, Piece]]:
    """Scale the new pieces to the prompt's growth, as far as their sizes make that credible.

    Reasoning gets only what the others leave, since providers do not always send it again.
    """
    pieces = [(key, piece) for key, each in new.items() for piece in each if piece.tokens]
    reasoning = sum(piece.tokens for _, piece in pieces if piece.purpose == kinds.REASONING_SENT)
    estimate = sum(piece.tokens for _, piece in pieces if piece.purpose != kinds.REASONING_SENT)
    for_reasoning = min(max(growth - estimate, 0), reasoning)
    if growth < estimate / _MOST_PER_ESTIMATE:  # something left the prompt unseen, so its growth says nothing
        for_others = min(estimate, prompt)
    else:
        most = estimate * _MOST_PER_ESTIMATE + _FRAMING_TOKENS * len(pieces) if may_grow else estimate
        for_others = min(growth - for_reasoning, most)

    def scaled(piece: Piece) -> Piece:
        factor = for_reasoning / reasoning if piece.purpose == kinds.REASONING_SENT else for_others / estimate
        return piece._replace(tokens=piece.tokens * factor)

    return [(key, scaled(piece)) for key, piece in pieces]
