"""This module reads what a session did as turns of actions, in an order that does not depend on timing."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, groupby
from typing import Literal, NamedTuple

from eventsink import events as ev
from eventsink.billing.totals import CostTotals
from eventsink.comparison.texts import arguments_text, content_text, value_text
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import Redact
from eventsink.session.deletion import has_only_usage
from eventsink.session.exchanges import ExchangeReader, StoredExchange
from eventsink.session.lost_requests import lost_records
from eventsink.session.masking import masked
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.transcript.items import (
    CallItem,
    MessageItem,
    NoteItem,
    SubagentItem,
    TranscriptItem,
    TranscriptTurn,
    busy_time,
)
from eventsink.transcript.model import TranscriptModel

Kind = Literal[
    "turn",
    "model",
    "settings",
    "instructions",
    "tool",
    "context",
    "message",
    "call",
    "approval",
    "result",
    "failure",
    "compaction",
    "pause",
    "ending",
]
REQUEST_KINDS = frozenset({"model", "settings", "instructions", "tool", "context"})

_DELIVERY_SETTINGS = ("stream", "stream_options", "prompt_cache_key")  # how an answer comes, and not what it is


class Action(NamedTuple):
    """An action is one thing that happened. `name` is a role or a tool, and `lane` says whose subagent did it."""

    kind: Kind
    lane: str | None
    name: str
    text: str
    seq: int


class TurnActions(NamedTuple):
    number: int
    prompt: str
    actions: list[Action]


@dataclass(frozen=True, slots=True)
class RunTotals:
    """These are the figures of one of two sessions that are compared.

    Attributes:
        turns: The prompts in the main lane.
        calls: The tool calls in all lanes.
        failures: The tool calls, requests and runs that failed or were interrupted.
        seconds: How long a model or a tool was working. Work that ran side by side counts once.
        cost: What the session is charged, with its tokens.
    """

    session_id: str
    turns: int
    calls: int
    failures: int
    seconds: float
    cost: CostTotals


class Behaviour(NamedTuple):
    turns: list[TurnActions]
    totals: RunTotals
    has_requests: bool


def read_behaviour(session: StoredSession, redact: Redact | None = None, unordered: Collection[int] = ()) -> Behaviour:
    """Read a session, with each record passed through `redact`. Raises if it is damaged or has only its usage.

    Steps come sorted in the `unordered` turns, which are those that had parallel branches.
    """
    model, reader = TranscriptModel(session.id), ExchangeReader()
    branches: dict[str, str] = {}  # by a request's uuid, what its runtime says of the place that made it
    with session.read() as log:

        def lost() -> Iterator[Record]:  # a generator, so that it sees the state after the last record
            yield from lost_records(log, model.state)

        for record in chain(log.forward(), lost()):
            model.apply(record._replace(fields=masked(record.fields, redact)) if redact else record)
            if unordered and record.fields["type"] == "model_request":
                branches[record.fields["uuid"]] = value_text(record.fields.get("native"))
            try:
                reader.apply(model.load(record.offset).event, model.state)
            except KeyError:  # the model did not keep it
                raise log.invalid_record(record.offset) from None
    meta = model.state.meta
    if has_only_usage(meta) or (meta.cost.requests and not meta.message_count):
        raise InvalidArgumentError(f"Session {session.id!r} holds only its usage, so there is no conversation in it.")
    actions, turns = _ActionReader(reader.exchanges(), unordered, branches), model.turns()
    ends = [*(turn.prompt.seq if turn.prompt else 0 for turn in turns[1:]), meta.head.seq + 1]
    read = list(map(actions.of_turn, turns, ends))
    calls = [call for turn in turns for call in turn.calls]
    failures = sum(each.kind in ("failure", "ending") for turn in read for each in turn.actions)
    failures += sum(call.failed for call in calls)
    seconds = busy_time(span for turn in turns for span in turn.spans()) / timedelta(seconds=1)
    totals = RunTotals(meta.id, meta.turn_count, len(calls), failures, seconds, meta.cost)
    model.discard()
    return Behaviour([turn for turn in read if turn.actions], totals, "model_request" in meta.event_counts)


class _ActionReader:
    """This lists a turn's actions. A result comes with its call, so the order in which tools finish plays no part."""

    def __init__(
        self, exchanges: Sequence[StoredExchange], unordered: Collection[int], branches: dict[str, str]
    ) -> None:
        self._unordered, self._branches = unordered, branches
        self._waiting: defaultdict[str | None, deque[StoredExchange]] = defaultdict(deque)
        for exchange in exchanges:
            self._waiting[exchange.request.agent_id].append(exchange)
        self._texts: dict[str | None, dict[tuple[Kind, str], str]] = {}  # of the requests' parts, by their uuids

    def of_turn(self, turn: TranscriptTurn, end: int) -> TurnActions:
        self._end, self._is_unordered = end, turn.number in self._unordered
        prompt = content_text(turn.prompt.message) if turn.prompt else ""
        return TurnActions(turn.number, prompt, list(self._of_lane(turn.items, None, None)))

    def _of_lane(self, items: Sequence[TranscriptItem], agent_id: str | None, lane: str | None) -> Iterator[Action]:
        waiting, told = self._waiting[agent_id], dict[tuple[Kind, str], str]()

        if self._is_unordered:
            yield from self._sorted_steps(items, waiting, lane)
            return

        def requests_before(seq: int) -> Iterator[Action]:
            """Yield all that the lane's first request of the turn says, and after that only what changes."""
            nonlocal told
            while waiting and (at := waiting[0].request.seq or 0) < seq:
                before, told = told, self._request(waiting.popleft())
                for (kind, name), text in (dict.fromkeys(before, "") | told).items():
                    if before.get((kind, name), "") != text:
                        yield Action(kind, lane, name, text, at)

        for are_subagents, group in groupby(items, lambda item: isinstance(item, SubagentItem)):
            if are_subagents:
                yield from self._of_subagents([item for item in group if isinstance(item, SubagentItem)], lane, None)
                continue
            for item in group:
                yield from requests_before(item.seq)
                yield from self._of_item(item, lane)
        yield from requests_before(self._end)

    def _sorted_steps(
        self, items: Sequence[TranscriptItem], waiting: deque[StoredExchange], lane: str | None
    ) -> Iterator[Action]:
        """Yield each request in full, and then the items. What other branches had added by then plays no part."""
        requests = []
        while waiting and (at := waiting[0].request.seq or 0) < self._end:
            told = self._request(exchange := waiting.popleft())
            actions = [Action(kind, lane, name, text, at) for (kind, name), text in told.items() if text]
            requests.append((self._branches.get(exchange.request.uuid, ""), actions))
        for _, actions in sorted(requests, key=lambda request: request[0]):
            yield from actions
        steps = [list(self._of_item(item, lane)) for item in items]
        yield from chain.from_iterable(sorted(steps, key=lambda step: [(each.name, each.text) for each in step]))
        yield from self._of_subagents([item for item in items if isinstance(item, SubagentItem)], lane, None)

    def _of_item(self, item: TranscriptItem, lane: str | None) -> Iterator[Action]:
        if isinstance(item, MessageItem):
            if text := content_text(message := item.message):
                yield Action("message", lane, message.role, text, item.seq)
            for call in item.calls:
                yield from self._of_item(call, lane)
        elif isinstance(item, CallItem):
            run = item.run
            yield Action("call", lane, run.tool, arguments_text(item.arguments), item.seq)
            for step in item.steps:
                yield from self._of_item(step, lane)
            if run.decision:
                yield Action("approval", lane, run.tool, run.decision.decision, item.seq)
            yield from self._of_subagents(item.subagents, lane, run.tool)
            if result := item.result:
                text = content_text(result) if run.outcome == "ok" else f"{run.outcome}: {content_text(result)}"
                yield Action("result", lane, run.tool, text, result.seq or 0)
        elif isinstance(item, NoteItem) and (note := _note(item.event)):
            yield Action(note[0], lane, "", note[1], item.seq)
            if item.summary:
                yield from self._of_item(item.summary, lane)

    def _of_subagents(self, subagents: Sequence[SubagentItem], lane: str | None, tool: str | None) -> Iterator[Action]:
        """Name each lane by what started it, since its id differs from run to run. Parallel ones come sorted."""
        read = []
        for each in subagents:
            name = "/".join(filter(None, (lane, tool or each.name or "subagent")))
            read.append(list(self._of_lane(each.items, each.agent_id, name)))
        return chain.from_iterable(sorted(read, key=lambda actions: [(each.lane, each.text) for each in actions]))

    def _request(self, exchange: StoredExchange) -> dict[tuple[Kind, str], str]:
        request = exchange.request
        parts = f"{request.model} {request.settings_uuid} {request.instructions_uuid} {request.tools_uuid}"
        if parts not in self._texts:
            settings = {key: value for key, value in (request.settings or {}).items() if key not in _DELIVERY_SETTINGS}
            self._texts[parts] = {
                ("model", ""): request.model or "",
                ("settings", ""): value_text(settings or ""),
                ("instructions", ""): value_text(request.instructions or ""),
            }
            for tool in sorted(request.tools or (), key=_tool_name):
                self._texts[parts]["tool", _tool_name(tool)] = value_text(tool)
        own = (entry for entry in request.context or () if isinstance(entry, dict))
        lines = [f"with {entry.get('role', 'tool')}: {value_text(_without_call_ids(entry))}" for entry in own]
        if self._is_unordered:
            lines.append(f"messages in all: {len(exchange.messages)}")
        elif count := exchange.left_out():
            lines.append(f"without {count} of the earlier messages")
        return self._texts[parts] | {("context", ""): "\n".join(lines)}


def _note(event: ev.Event) -> tuple[Kind, str] | None:
    match event:
        case ev.RequestFinished():
            return "failure", ": ".join(filter(None, (event.status, event.error)))
        case ev.SessionFinished():
            return "ending", ": ".join(filter(None, (event.status, event.error)))
        case ev.Interrupt():
            return "pause", event.reason
        case ev.CompactionBoundary():
            return "compaction", "the context was compacted"
    return None


def _tool_name(definition: object) -> str:
    """Return the name in any provider's definition of a tool. A hosted tool may have only a type."""
    if not isinstance(definition, dict):
        return ""
    inner = definition.get("function")
    return str((inner if isinstance(inner, dict) else definition).get("name") or definition.get("type") or "")


def _without_call_ids(message: dict[str, object]) -> object:
    if not isinstance(content := message.get("content"), list):
        return content
    return [{k: v for k, v in each.items() if k != "id"} if isinstance(each, dict) else each for each in content]
