"""This module reads again the raw usage that a log kept, to find what an earlier release overlooked in it."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from eventsink.billing.bill import Bill, BillProjection, Response
from eventsink.billing.corrections import without_price
from eventsink.errors import InvalidEventError
from eventsink.events import provider_usage
from eventsink.events.codec import to_draft
from eventsink.events.provider_usage import anthropic
from eventsink.events.provider_usage.common import TOKENS, get, marked, reported_cost, service_tier
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import read_usage
from eventsink.events.values import Json, format_decimal
from eventsink.storage.chain import Record

_APIS = {form.native_format: api for api, form in provider_usage.FORMS.items()}
_SHARED_BY_PARTS = (
    *("uuid", "ts", "provider", "agent", "agent_id", "tags", "inherited"),
    *("request_id", "request_uuid", "message_uuid"),
)
_PART = re.compile(r":(advisor|declined)\d+\Z")
_UNREADABLE = (InvalidEventError, TypeError, ValueError, AttributeError, KeyError)


class RawUsage(NamedTuple):
    """A raw usage is what was kept of a response, in the form of `api`. `facts` are fields that were kept apart.

    `counted` has a runtime's own counts, which tell the response from failed attempts that name the same message.
    """

    api: str | None
    response: Json | None
    facts: Json
    counted: Json | None = None

    def is_of(self, usage: Json) -> bool:
        if self.counted is None:
            return not _PART.search(usage["uuid"])
        *prompt, output = _tokens(usage)
        return (sum(prompt), output) == (self.counted.get("input_tokens"), self.counted.get("output_tokens"))


class RawUsages(BillProjection):
    """This projection builds a bill, and finds each response's raw usage: in its own record, or in its message."""

    def reset(self) -> None:
        super().reset()
        self._by_uuid: dict[str, RawUsage] = {}
        self._fullest: dict[tuple[str, str], Json] = {}  # Claude Code writes a response as several lines

    def apply(self, record: Record) -> None:
        fields = record.fields
        if isinstance(native := fields.get("native"), dict):
            with suppress(*_UNREADABLE):
                if raw := self._raw_in(fields, native):
                    self._by_uuid[fields["uuid"]] = raw
        super().apply(record)

    def of(self, usage: Json) -> RawUsage | None:
        if usage.get("native_format") in _APIS:
            return self._by_uuid.get(usage["uuid"])
        # An adapter that puts its requests on record has read its messages already.
        raw = None if "request_uuid" in usage else self._by_uuid.get(usage.get("message_uuid", ""))
        return raw if raw and raw.is_of(usage) else None

    def _raw_in(self, fields: Json, native: Json) -> RawUsage | None:
        match fields["type"], fields.get("native_format"):
            case "usage", form if form in _APIS and "type" not in native:  # else it is one part of a response
                return RawUsage(_APIS[form], native, {})
            case "message", "claude-code" if usage := get(native, "message", "usage"):
                key = str(native["message"].get("id")), str(native.get("requestId") or usage.get("input_tokens"))
                fullest = self._fullest.setdefault(key, {"usage": usage})
                if usage["output_tokens"] >= fullest["usage"]["output_tokens"]:
                    fullest |= {"usage": usage, "stop_details": native["message"].get("stop_details")}
                return RawUsage("anthropic", fullest, {})
            case "message", "langchain" if metadata := native.get("response_metadata"):
                usage = metadata.get("usage") or metadata.get("token_usage")
                return RawUsage(None, usage and {"usage": usage}, _facts(metadata), native["usage_metadata"])
            case "message", "pydantic-ai" if envelope := native.get("envelope"):
                facts = _facts(envelope.get("provider_details") or {})
                if any(count for name, count in (get(envelope, "usage", "details") or {}).items() if "advisor" in name):
                    facts = marked(facts, ["an advisor's tokens were not recorded under its model"])
                return RawUsage(None, None, facts, envelope["usage"])
        return None


class Reread(NamedTuple):
    """These are the responses that were misread, by uuid and as they should be, and the parts that were left out."""

    mended: dict[str, Json]
    left_out: list[Json]


def reread(raws: RawUsages) -> Reread:
    """Compare each response with its raw usage. What the sender overrode or has since corrected stays as it is."""
    result, parts = Reread({}, []), _StoredParts(raws.bill)
    for uuid, response in raws.bill.responses.items():
        raw = raws.of(response.usage) if response.usage["type"] == "usage" else None
        if raw is None or response.totals.requests <= 0 or response.was_reported or parts.is_one(response):
            continue
        with suppress(*_UNREADABLE):
            own, *others = _read(raw, response.usage)
            if mended := _mended(response, own):
                result.mended[uuid] = mended
            for part in others:
                if (stored := parts.take(part)) is None:
                    result.left_out.append(part)
                elif not stored.was_reported and (mended := _mended(stored, part)):
                    result.mended[stored.usage["uuid"]] = mended
    return result


def is_fuller_reading(read: Json, stored: Json) -> bool:
    """Return whether two counts of one raw usage differ only in compactions or cached tokens that `stored` lacks."""
    apart = Counter[str]()
    for compaction in () if "compactions" in stored else read.get("compactions", ()):
        apart.update(compaction)
    uncached, cache_read, written, for_long, output = (read.get(n, 0) - apart[n] - stored.get(n, 0) for n in TOKENS)
    has_no_less_cache = min(cache_read, written + for_long, for_long) >= 0
    return has_no_less_cache and not output and uncached in (0, -(cache_read + written + for_long))


def _facts(details: Json) -> Json:
    """Return what a runtime's details of a response say of its tier, region and cost."""
    setting, traffic = anthropic.setting(details), details.get("traffic_type")
    setting |= {"tier": setting["tier"] or service_tier(traffic), "platform": traffic and "vertex"}
    cost = details | {"cost_details": {"upstream_inference_cost": details.get("upstream_inference_cost")}}
    facts = setting | reported_cost(cost, {})
    if "cost_usd" in facts:
        facts["cost_usd"] = format_decimal(facts["cost_usd"])
    return {name: value for name, value in facts.items() if value}


def _read(raw: RawUsage, usage: Json) -> list[Json]:
    if not raw.response:
        return [{name: usage.get(name, 0) for name in COUNTS} | raw.facts]
    shared = {name: usage[name] for name in (*_SHARED_BY_PARTS, "model") if name in usage}
    own, *others = (to_draft(part).fields for part in read_usage(raw.api, raw.response, **shared))
    return [raw.facts | own, *others]


def _mended(response: Response, read: Json) -> Json | None:
    """Return a response with what `read` adds to it, and without a price unless that reports one. None if nothing."""
    stored = response.corrected()
    changes: Json = {name: read[name] for name in ("tier", "region", "platform") if name in read and name not in stored}
    if is_fuller_reading(read, stored):
        changes |= {name: read[name] for name in TOKENS if read.get(name, 0) != stored.get(name, 0)}
        changes |= {
            name: read[name] for name in ("compactions", "web_searches") if read.get(name) and not stored.get(name)
        }
        changes |= {"cost_usd": read["cost_usd"]} if "cost_usd" in read else {}
    was_ever_marked = response.usage.get("lower_bound") or any(
        c.get("lower_bound_requests") for c in response.corrections
    )
    if read.get("lower_bound") and not was_ever_marked:
        changes |= {"lower_bound": True, "note": read["note"]}
    return without_price(stored) | changes if changes else None


class _StoredParts:
    """This finds the record of an advisor or a declined attempt, which an earlier release gave any uuid."""

    def __init__(self, bill: Bill) -> None:
        self._responses = bill.responses
        self._by_tokens: dict[tuple[int, ...], list[Response]] = {}
        self._taken: set[str] = set()
        for response in bill.responses.values():
            self._by_tokens.setdefault(_tokens(response.usage), []).append(response)

    def is_one(self, response: Response) -> bool:
        return response.usage["uuid"] in self._taken

    def take(self, part: Json) -> Response | None:
        alike = (
            each
            for each in self._by_tokens.get(_tokens(part), ())
            if not self.is_one(each) and part.get("model") in (None, each.usage.get("model"))
        )
        if found := self._responses.get(part["uuid"]) or next(alike, None):
            self._taken.add(found.usage["uuid"])
        return found


def _tokens(usage: Json) -> tuple[int, ...]:
    return tuple(usage.get(name, 0) for name in TOKENS)
