"""This module compares two sessions. It aligns their turns, and then the actions within each pair of turns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from eventsink.comparison.alignment import align
from eventsink.comparison.behaviour import REQUEST_KINDS, Action, Behaviour, RunTotals, TurnActions, read_behaviour
from eventsink.comparison.differences import Difference
from eventsink.comparison.texts import Ignore, ignoring
from eventsink.events import redact_secrets
from eventsink.events.codec import Redact
from eventsink.events.report_json import report_json
from eventsink.events.values import Json
from eventsink.garbage import collecting_seldom
from eventsink.session.masking import was_masked
from eventsink.session.reader import SessionReader, stored_session

_NEED_REQUESTS = REQUEST_KINDS | {"failure"}

PairedTurn = tuple[TurnActions | None, TurnActions | None, list[tuple[Action | None, Action | None]]]


@dataclass(frozen=True, slots=True)
class AlignedTurn:
    """An aligned turn is a turn of one session beside its like in the other. A side that lacks it has None.

    Attributes:
        before: The turn's number in the first session.
        after: Its number in the second.
        prompt: The first session's prompt, or else the second's.
        calls: The names of the tools that were called, in pairs.
        is_same: Whether nothing differs in it.
    """

    before: int | None
    after: int | None
    prompt: str
    calls: list[tuple[str | None, str | None]]
    is_same: bool


@dataclass(frozen=True, slots=True)
class Comparison:
    """A comparison says how the second of two sessions behaved otherwise than the first.

    Attributes:
        differences: Where they part, in order. It is empty if they behaved alike.
        turns: All the turns of both, aligned.
        before: The figures of the first session.
        after: The figures of the second.
        not_compared: What one of the sessions does not hold, in words.
    """

    differences: list[Difference]
    turns: list[AlignedTurn]
    before: RunTotals
    after: RunTotals
    not_compared: list[str]

    def to_json(self) -> Json:
        """Return the comparison as `eventsink diff --json` prints it."""
        return {"same": not self.differences} | report_json(self)


def compare_sessions(
    before: SessionReader, after: SessionReader, *, ignore: Ignore = (), redact: Redact | None = None
) -> Comparison:
    """Compare what two sessions did. Ids, times, thinking, cost and the order in which tools finished play no part.

    Args:
        before: The first session.
        after: The second session.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that one of them was stored with, to apply to both. If one was masked by `export --redact`
            or `import --redact`, the default is `redact_secrets`.

    Raises:
        InvalidArgumentError: A session holds only its usage.
        DamagedLogError: A session is damaged.
    """
    mask = ignoring(ignore)
    with collecting_seldom():
        return compare_behaviour(*read_both(before, after, redact), mask)


def read_both(before: SessionReader, after: SessionReader, redact: Redact | None = None) -> tuple[Behaviour, Behaviour]:
    sessions = stored_session(before), stored_session(after)
    redact = redact or (redact_secrets if any(map(was_masked, sessions)) else None)
    return read_behaviour(sessions[0], redact), read_behaviour(sessions[1], redact)


def paired_turns(before: Behaviour, after: Behaviour, mask: Callable[[str], str]) -> Iterator[PairedTurn]:
    """Yield each turn beside its like, with their actions in pairs. A side that lacks one has None."""
    mask = lru_cache(maxsize=256)(mask)  # each turn repeats the instructions
    has_requests = before.has_requests and after.has_requests

    def prepared(turn: TurnActions) -> TurnActions:
        kept = turn.actions if has_requests else [each for each in turn.actions if each.kind not in _NEED_REQUESTS]
        actions = [each if (text := mask(each.text)) == each.text else each._replace(text=text) for each in kept]
        return TurnActions(turn.number, mask(turn.prompt), actions)

    first, second = ([turn for turn in map(prepared, side.turns) if turn.actions] for side in (before, after))
    for a, b in align(first, second, lambda turn: turn.prompt, lambda turn: bool(turn.number)):
        aligned = align(a.actions if a else [], b.actions if b else [], _with_its_text, _subject)
        yield a, b, list(aligned)


def compare_behaviour(before: Behaviour, after: Behaviour, mask: Callable[[str], str]) -> Comparison:
    turns, found = [], list[Difference]()
    for a, b, pairs in paired_turns(before, after, mask):
        calls = [(x and x.name, y and y.name) for x, y in pairs if (each := x or y) and each.kind == "call"]
        own = list(_differences(a, b, pairs))
        turns.append(
            AlignedTurn(a and a.number, b and b.number, a.prompt if a else b.prompt if b else "", calls, not own)
        )
        found += own
    not_compared = [
        f"Session {each.totals.session_id!r} holds no requests, so the model, settings, instructions, "
        "tool definitions, what was sent and failed requests were not compared."
        for each in (before, after)
        if not each.has_requests and (before.has_requests or after.has_requests)
    ]
    return Comparison(_without_repeats(found), turns, before.totals, after.totals, not_compared)


def _subject(action: Action) -> tuple[object, ...]:
    return action.kind, action.lane, action.name


def _with_its_text(action: Action) -> tuple[object, ...]:
    return action[:-1]  # all but the seq


def _differences(
    a: TurnActions | None, b: TurnActions | None, pairs: list[tuple[Action | None, Action | None]]
) -> Iterator[Difference]:
    if not (a and b):
        (only,) = filter(None, (a, b))
        text, seq = only.prompt or only.actions[0].text, only.actions[0].seq
        yield Difference("turn", "", only.number, None, a and text, b and text, a and seq, b and seq)
        return
    for x, y in pairs:
        if (each := x or y) and not (x and y and x.text == y.text):
            yield Difference(
                each.kind, each.name, a.number, each.lane, x and x.text, y and y.text, x and x.seq, y and y.seq
            )


def _without_repeats(differences: list[Difference]) -> list[Difference]:
    """List a change to the requests once, since each turn says again what its first request was."""
    first: dict[object, Difference] = {}
    counts = Counter[object]()
    for number, each in enumerate(differences):
        key = (each.kind, each.name, each.lane, each.before, each.after) if each.kind in REQUEST_KINDS else number
        first.setdefault(key, each)
        counts[key] += 1
    return [replace(each, repeats=counts[key] - 1) for key, each in first.items()]
