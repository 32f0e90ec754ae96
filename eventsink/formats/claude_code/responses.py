"""This module makes one usage for each API response, although many lines repeat, revise and replay its counts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from eventsink.events import ModelTotal
from eventsink.events.provider_usage import anthropic
from eventsink.events.provider_usage.common import dollars, marked
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import BROKE_OFF, EARLY_COUNT
from eventsink.events.values import Converter, Json, format_decimal
from eventsink.formats.common.fields import count_or_none, name_or_none
from eventsink.formats.common.reading import MALFORMED
from eventsink.formats.common.response_uuids import response_uuid

LOCAL_MODEL = "<synthetic>"

_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_MAX_OPENING_OUTPUT = 32  # the count that opens a stream is a few tokens
_OF_THE_RESPONSE = ("model", "provider", "fallback_usd")
_RUNNING_COUNTS = {
    "input_tokens": "inputTokens",
    "cache_read_tokens": "cacheReadInputTokens",
    "cache_write_tokens": "cacheCreationInputTokens",
    "output_tokens": "outputTokens",
    "web_searches": "webSearchRequests",
}


@dataclass(slots=True)
class _ReportedResponse:
    """This is the best that is known of one response so far. It `is_due` until its usage has been returned."""

    fields: Json  # its uuid, lane, model and time, all from its first line
    prompt: str
    output: int
    is_final: bool
    counts: list[Json]  # its own, then those of its advisors and declined attempts
    is_due: bool = True
    doubt: str = EARLY_COUNT  # why it is a lower bound, unless it is final
    follows: Literal["nothing", "tool result", "prompt"] = "nothing"  # what its lane has been given since

    def revise(self, message: Json, is_final: bool) -> None:
        """Take the counts in `message` if they have more output, or the same output and are final."""
        raw = message["usage"]
        output = raw.get("output_tokens") or 0
        if output > self.output or (output == self.output and is_final and not self.is_final):
            self.counts, self.prompt, self.output = _counts(message), _prompt(raw), output
            self.is_final, self.is_due = is_final or self.is_final, True

    def usages(self) -> Iterator[Json]:
        """Yield the fields of this response's usage, and then of its other billed parts."""
        self.is_due = False
        yield marked(self.fields | self.counts[0], [] if self.is_final else [self.doubt])
        for other in self.counts[1:]:
            usage = {name: value for name, value in self.fields.items() if name not in _OF_THE_RESPONSE} | other
            usage["uuid"] += f":{usage.pop('part')}"
            yield usage


class ResponseCollector:
    """A response collector holds back each lane's latest response while more of its lines may come."""

    def __init__(self) -> None:
        self._by_request: dict[tuple[str, str], _ReportedResponse] = {}
        self._by_prompt: dict[tuple[str, str], _ReportedResponse] = {}
        self._latest: dict[str | None, _ReportedResponse] = {}
        self._by_id: dict[str, list[_ReportedResponse]] = {}
        self._early_results: dict[str | None, Json] = {}  # by lane, a result's usage that was read before its response

    def add(
        self, message: Json, request_id: str | None, shared: Json, cost: object = None, *, was_cut: bool = False
    ) -> list[Json]:
        """Take one line's usage, and return the usages that are now due.

        `shared` holds the line's common fields, and `cost` is the figure that early releases put on it.
        """
        raw, model = message.get("usage"), name_or_none(message.get("model"))
        if not raw or model == LOCAL_MODEL or not any(map(raw.get, _TOKENS)):
            return []  # no request was made: a local message, or a copy whose counts are zero
        message_id = (name_or_none(message.get("id")) or request_id or shared["message_uuid"])[:200]
        lane, prompt = shared.get("agent_id"), _prompt(raw)
        is_final = message.get("stop_reason") is not None and not was_cut
        response = self._find(message_id, request_id, prompt, lane)
        if response is None and (response := self._early_snapshot(message_id, request_id, lane, is_final)):
            self._by_prompt[message_id, prompt] = response
        if response:
            response.revise(message, is_final)
            if was_cut:
                response.doubt = BROKE_OFF
            return list(response.usages()) if response.is_due and response is not self._latest.get(lane) else []
        # A gateway may give one id to every response, and with no request id only the time tells two sessions apart.
        is_reused = (message_id, prompt) in self._by_prompt
        suffix = f":{request_id[:200]}" if request_id and is_reused else "" if request_id else f":{shared.get('ts')}"
        fields = {
            "type": "usage",
            "uuid": response_uuid(f"{message_id}:{prompt}{suffix}"),
            **shared,
            **_model(model),
        }
        if "provider" in fields and type(cost) is float and 0 < cost < 10**9:  # for other models it is a guess
            fields["fallback_usd"] = format_decimal(dollars(cost))
        response = _ReportedResponse(fields, prompt, raw.get("output_tokens") or 0, is_final, _counts(message))
        if was_cut:
            response.doubt = BROKE_OFF
        self._by_prompt[message_id, prompt] = response
        self._by_id.setdefault(message_id, []).append(response)
        if request_id:
            fields["request_id"], self._by_request[message_id, request_id] = request_id, response
        due = self.close(lane)
        self._latest[lane] = response
        if lane in self._early_results:
            self._apply_result(lane, self._early_results.pop(lane))
        return due

    def note_input(self, lane: str | None, *, is_tool_result: bool) -> None:
        """Note that a lane has had a tool result or a prompt, after which a new response may begin."""
        if (response := self._latest.get(lane)) and response.follows != "prompt":
            response.follows = "tool result" if is_tool_result else "prompt"

    def finish_subagent(self, lane: str, raw: Json) -> list[Json]:
        """Revise a subagent's last response with the usage in its result, and return the usages now due.

        The result has the final count, which the subagent's own file may lack.
        """
        self._apply_result(lane, raw)
        return self.close(lane)

    def _apply_result(self, lane: str | None, raw: Json) -> None:
        if (response := self._latest.get(lane)) and response.prompt == _prompt(raw):
            with suppress(*MALFORMED):  # a bad usage must not cost the tool result
                response.revise({"usage": raw}, is_final=True)
        else:
            self._early_results[lane] = raw

    def close(self, lane: str | None, *, only_final: bool = False) -> list[Json]:
        """Return the usages of a lane's latest response if they are due. With `only_final`, it must be final too."""
        response = self._latest.get(lane)
        return list(response.usages()) if response and response.is_due and response.is_final >= only_final else []

    def close_all(self) -> list[Json]:
        """Return the usages that are due in every lane."""
        return [usage for lane in self._latest for usage in self.close(lane)]

    def _find(self, message_id: str, request_id: str | None, prompt: str, lane: str | None) -> _ReportedResponse | None:
        if request_id and (response := self._by_request.get((message_id, request_id))):
            return response
        response = self._by_prompt.get((message_id, prompt))
        # A side question replays its parent under new request ids, but in a lane of its own.
        is_another = response and request_id and "request_id" in response.fields
        return None if is_another and response and response.fields.get("agent_id") == lane else response

    def _early_snapshot(
        self, message_id: str, request_id: str | None, lane: str | None, is_final: bool
    ) -> _ReportedResponse | None:
        """Return the response that a line with other input counts belongs to, if its counts so far were only a guess.

        A gateway may open a stream with the whole prompt as input, and split it into input and cache only at the end.
        Other gateways reuse one message id, so after a tool result only a final line with an id used once will do.
        """
        same_id = self._by_id.get(message_id)
        if not same_id or (response := same_id[-1]) is not self._latest.get(lane):
            return None
        if (response.is_final and response.output) or (request_id and "request_id" in response.fields):
            return None
        if response.follows == "tool result":
            return response if is_final and len(same_id) == 1 else None
        return response if response.follows == "nothing" else None


def was_cut(entry: Json) -> bool:
    """Return whether an assistant line has a stop reason that Claude Code made up when the stream broke off.

    Such a line has the counts that opened the stream. The versions that number a line's block also write
    `stop_details`, but only if the API ended the stream.
    """
    message = entry["message"]
    if "apiBlockIndex" not in entry or "stop_details" in message or not message.get("stop_reason"):
        return False
    return bool(((message.get("usage") or {}).get("output_tokens") or 0) <= _MAX_OPENING_OUTPUT)


def running_totals(cost_state: Json) -> Json:
    """Convert a `cost-state` line into the `by_model` field of a `RunningTotal`."""
    by_model = {}
    for model, figures in cost_state["modelUsage"].items():
        counts = {ours: figures.get(theirs) or 0 for ours, theirs in _RUNNING_COUNTS.items()}
        cost = figures.get("costUSD")
        by_model[model] = Converter().fields(ModelTotal(**counts, cost_usd=None if cost is None else dollars(cost)))
    return by_model


def _prompt(raw: Json) -> str:
    """Return a response's input counts as text. They are the same on all its lines, so they help to identify it."""
    read, written = raw.get("cache_read_input_tokens"), raw.get("cache_creation_input_tokens")
    return f"{raw.get('input_tokens') or 0}.{read or 0}.{written or 0}"


def _model(model: str | None) -> Json:
    """Return a usage's model and provider. A gateway may serve any model, so only Claude gets a provider."""
    if model is None:
        return {}
    return {"model": model, "provider": "anthropic"} if model.startswith("claude") else {"model": model}


def _counts(message: Json) -> list[Json]:
    own, *others = anthropic.read(message, message["usage"], {})
    return [_checked(own), *(_model(name_or_none(other.pop("model"))) | _checked(other) for other in others)]


def _checked(part: Json) -> Json:
    """Return a part's fields as a record has them. The raw usage stays on the line's message."""
    counts = {name: value for name, value in part.items() if value is not None and name != "native"}
    if None in map(count_or_none, (counts.get(name, 0) for name in COUNTS)):
        raise ValueError
    if any(name_or_none(counts[name]) is None for name in ("tier", "region") if name in counts):
        raise TypeError
    if "cost_usd" in counts:
        counts["cost_usd"] = format_decimal(Decimal(counts["cost_usd"]))
    return counts
