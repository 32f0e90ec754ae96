"""This module finds each response's usage exactly once among Codex's records, running totals, repeats and estimates."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice, takewhile
from typing import NamedTuple

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Custom, Event, ModelTotal, RunningTotal, Usage
from eventsink.events.provider_usage.common import known, marked, not_understood, service_tier, unpriced_fee
from eventsink.events.provider_usage.openai import has_fee, is_web_search
from eventsink.events.values import Json
from eventsink.formats.codex import tools
from eventsink.formats.codex.counts import TOTALLED, CodexCounts, RunningTotals
from eventsink.formats.codex.entries import NAME, RolloutEntries, RolloutEntry, dig, digest, is_unique, text
from eventsink.formats.codex.files import RolloutHeader
from eventsink.formats.common.reading import MALFORMED
from eventsink.formats.common.response_uuids import response_uuid

PROVIDER = "openai"

_AFTER_A_RESPONSE = ("compacted", "token_usage_record", "turn_context", "task_started", "task_complete", "turn_aborted")
_UNKNOWN_TIER = "tier unknown: it was not recorded, and standard is assumed"
_UNKNOWN_COMPACTOR = "a compaction, which may have been sent to the model before this one"
_CUT_OFF = "the response was cut off after searching, and its tokens were not recorded"


class NeedsLaterLinesError(Exception):
    """This is raised for a line that cannot be interpreted until Codex has written the lines after it."""


_KNOWN = known(*CodexCounts._fields, "total_tokens")


class MeterState(NamedTuple):
    """A fork's meter starts from this state. `recorded` holds the responses that the running total has yet to show."""

    model: str | None = None
    total: CodexCounts | None = None
    recorded: tuple[CodexCounts, ...] = ()
    totals: tuple[tuple[CodexCounts, CodexCounts], ...] = ()


@dataclass(slots=True)
class _UnreportedResponse:
    """This is what is known of the response whose usage is still to come."""

    message_uuid: str | None = None
    started_at: datetime | None = None
    searches: int = 0
    fees: list[str] = field(default_factory=list)
    is_summary: bool = False


class UsageMeter:
    """A usage meter follows one rollout and makes its `Usage` events.

    `origin` is the thread where its history began.
    """

    def __init__(self, header: RolloutHeader, entries: RolloutEntries, meter_state: MeterState) -> None:
        self.model, self._total, self._recorded, totals = meter_state
        self._totals = RunningTotals(dict(totals))
        self._unshown: Counter[CodexCounts] = Counter()  # this turn's records that no total has shown, in any order
        self._may_restart = True
        self.origin = header.thread_id
        self.turn_id: str | None = None
        self.prompt_tokens: int | None = None
        self._header, self._entries = header, entries
        self._settings: Json | None = None
        self._response = _UnreportedResponse()
        self._has_turn_context = False
        self._searches_counted_early = 0
        self._identities: Counter[str] = Counter()
        self._spent: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @property
    def meter_state(self) -> MeterState:
        """This is the state for the meter of a file that continues from here."""
        return MeterState(self.model, self._total, self._recorded, tuple(self._totals.seen.items()))

    def apply_settings(self, settings: Json) -> None:
        """Take the service tier and the model from a thread's settings."""
        tier = service_tier(text(settings, "service_tier"))
        self._settings = {"tier": "priority" if tier == "fast" else tier, "model": text(settings, "model")}

    def apply_turn_context(self, context: Json) -> None:
        """Take the model and settings of a `turn_context` line, which starts a new response."""
        self.model = text(context, "model") or self.model
        self._may_restart = True
        if "service_tier" in context:
            self.apply_settings(context)
        self._response, self._has_turn_context = _UnreportedResponse(searches=self._response.searches), True

    def apply_output(self, entry: RolloutEntry) -> None:
        """Add an item that the model wrote to the current response."""
        response = self._response
        if response.message_uuid is None:
            response.message_uuid, response.started_at = entry.uuid, entry.ts
        response.is_summary = is_summary(entry)
        if _is_search(entry) and self._searches_counted_early:
            self._searches_counted_early -= 1
        elif _is_search(entry):
            response.searches += 1
        elif has_fee(entry.payload):
            response.fees.append(unpriced_fee(entry.kind))

    def close_turn(self, entry: RolloutEntry, *, inherited: bool) -> list[Event]:
        """End a turn, and return a usage for the web searches of an unfinished response, which are still billed."""
        response, self._response, self._has_turn_context = self._response, _UnreportedResponse(), False
        self._unshown.clear()
        if inherited or not response.searches:  # a copy may stop short of the usage that its parent has
            return []
        fields = entry.extra_fields("searches") | {"lower_bound": True, "note": _CUT_OFF}
        fields["uuid"] = response_uuid(self._numbered(f"{self.turn_id or self.origin}:searches"))
        return [self._usage(CodexCounts(), self.model, response, fields)]

    def record(self, entry: RolloutEntry) -> list[Event]:
        """Return the usage for a `token_usage_record` line, which is one response, unless it is a repeat."""
        record = entry.payload
        counts, response_id = CodexCounts.of(record["usage"]), text(record, "response_id")
        exactly = f"{response_id}:{digest(record.get('turn_id'), counts, record.get('thread_token_usage'))}"
        if exactly in self._identities:
            return []
        identity = str(response_id) if is_unique(response_id) and response_id not in self._identities else exactly
        try:
            model, caveats = self._model_asked(record)
        except NeedsLaterLinesError:
            self._recorded += (counts,)
            raise
        fields = entry.main_fields(response_uuid(identity)) | {"request_id": response_id} | caveats
        usage = self._usage(counts, model, self._response, marked(fields, not_understood(record["usage"], _KNOWN)))
        self._identities.update({identity, exactly})
        self._unshown[counts] += 1
        self._response, self._recorded = _UnreportedResponse(), (*self._recorded[-100:], counts)
        return [usage]

    def count(self, entry: RolloutEntry, note: str | None) -> list[Event]:
        """Return the usage for a `token_count` line, if the running total has moved and no record covers the change."""
        if not (info := entry.payload.get("info")):
            return []
        total, previous = CodexCounts.of(info["total_token_usage"]), self._total
        if total == previous:
            return []
        last = (
            CodexCounts.of(delta) if (delta := info.get("last_token_usage")) else total.minus(previous or CodexCounts())
        )
        is_repeat = self._is_repeat(total, last if delta else None)
        if not is_repeat:
            self._totals.seen.setdefault(total, last)
            self._may_restart = not any(total)
            if is_repeat := self._unshown[last] > 0:
                self._unshown[last] -= 1
        if last in self._recorded:
            self._total, self._recorded = total, self._recorded[self._recorded.index(last) + 1 :]
            return []
        if not any(last) or self._repeats_parent(entry, total, last):
            self._total = total
            return []
        uuid = response_uuid(self._numbered(f"{self.turn_id or self.origin}:{'-'.join(map(str, total))}"))
        self._total, response = total, self._response
        if is_repeat:  # version 1 counted it under this uuid, and will not if the log has the uuid already
            return [Custom(name=f"{NAME}.{entry.kind}", **entry.main_fields(uuid))]
        if response.message_uuid is None:
            self._searches_counted_early = sum(map(_is_search, takewhile(_is_of_one_response, self._entries.ahead())))
            response = _UnreportedResponse(searches=response.searches + self._searches_counted_early)
        model = self.model or dig(self._settings, "model")
        fields = entry.main_fields(uuid) | {"note": note}
        usage = self._usage(last, model, response, marked(fields, not_understood(delta or {}, _KNOWN)))
        if not entry.inherited and not self._recorded and (previous or not self._has_parent):
            self._totals.expect(total.minus(last), model, is_first=not any(previous or ()))
        self._response = _UnreportedResponse()
        return [usage]

    def running_total(self, last: RolloutEntry) -> list[Event]:
        """Return a `RunningTotal` of this file's own spend, if Codex's total shows more than the file itemises."""
        if not (gaps := list(self._totals.gaps())):
            return []
        spent = deepcopy(self._spent)  # more lines may follow
        for gap, model in gaps:
            _add_spent(spent, gap.disjoint(), model)
        by_model = {model: ModelTotal.model_validate(dict(counts)) for model, counts in spent.items()}
        return [RunningTotal(by_model=by_model, **last.extra_fields("total"))]

    def _is_repeat(self, total: CodexCounts, last: CodexCounts | None) -> bool:
        """Return whether a total has come before, and is not that of a new response which happens to equal it."""
        seen, has_output = self._totals.seen, self._response.message_uuid is not None
        if total not in seen or not any(total):
            return False
        if last not in (None, seen[total]):
            return not has_output
        if total == last and self._may_restart and (has_output or self._precedes_output()) and not self._goes_on(total):
            self._totals.start_again()  # old releases count from zero after a resume
            return False
        return True

    def _precedes_output(self) -> bool:
        """Return whether the next line is the model's, in a release so early that it may write the count first."""
        return not self.turn_id and any(map(is_output, islice(self._entries.ahead(), 1)))

    def _goes_on(self, total: CodexCounts) -> bool:
        """Return whether the next response continues one of the earlier totals, and not `total`."""
        for entry in self._entries.ahead():
            with suppress(*MALFORMED):
                if entry.kind == "token_count":
                    after, last = (CodexCounts.of(entry.payload["info"][f"{n}_token_usage"]) for n in ("total", "last"))
                    if after != total:
                        return after.minus(last) != total and after.minus(last) in self._totals.seen
        return False

    @property
    def _has_parent(self) -> bool:
        return bool(self._header.parent_id or self._header.base_id)

    def _repeats_parent(self, entry: RolloutEntry, total: CodexCounts, last: CodexCounts) -> bool:
        """Return whether a count is the parent's total, which a fork may repeat before its first response."""
        if self._total or entry.inherited or self._response.message_uuid:
            return False
        return bool(self._header.base_id) or (self._has_parent and total != last)

    def _model_asked(self, record: Json) -> tuple[str | None, Json]:
        """Return the model that served a response, and the fields that mark it as uncertain, if it is.

        When the model changes, Codex compacts with the old model but records the new one.
        """
        named, response = text(record, "model"), self._response
        if named in (None, self.model) or not (self.model or self._header.base_id):
            return named or self.model or dig(self._settings, "model"), {}
        following = next((entry.payload for entry in self._entries.ahead() if entry.kind in _AFTER_A_RESPONSE), None)
        if following is None:  # only a compaction is sent before its turn has a context
            is_compaction = not self._has_turn_context and response.message_uuid is None
        else:
            is_compaction = following.get("compaction_response_id", False) == record.get("response_id")
        if not is_compaction and not response.is_summary:
            return named, {}
        earlier = self.model or dig(following, "resume_metadata", "previous_turn_settings", "model")
        if isinstance(earlier, str):
            return earlier, {}
        if following is None:
            raise NeedsLaterLinesError("it is a compaction whose model is named on a line that is not yet written")
        return named, {"lower_bound": True, "note": _UNKNOWN_COMPACTOR}

    def _usage(self, counts: CodexCounts, model: str | None, response: _UnreportedResponse, fields: Json) -> Usage:
        notes = (fields.get("note"), None if self._settings else _UNKNOWN_TIER)
        fields = marked(fields | counts.disjoint() | {"note": "; ".join(filter(None, notes)) or None}, response.fees)
        if response.started_at:
            fields["ts"] = response.started_at
        usage = Usage(
            model=model,
            provider=PROVIDER,
            tier=dig(self._settings, "tier"),
            message_uuid=response.message_uuid,
            web_searches=response.searches,
            **fields,
        )
        if not usage.inherited:
            _add_spent(self._spent, fields, model)
        self.prompt_tokens = counts.input_tokens or self.prompt_tokens
        return usage

    def _numbered(self, identity: str) -> str:
        """Make an identity unique by numbering its repeats. Old releases restart the total on a resume."""
        self._identities[identity] += 1
        return identity if (times := self._identities[identity]) == 1 else f"{identity}:{times}"


def is_summary(entry: RolloutEntry) -> bool:
    """Return whether an item is the output of a compaction."""
    return dig(entry.line.value, "metadata", "compaction_output") is True


def is_output(entry: RolloutEntry) -> bool:
    """Return whether the model wrote an item."""
    return entry.kind == "reasoning" or entry.kind in tools.CALLS or entry.payload.get("role") == "assistant"


def _is_of_one_response(entry: RolloutEntry) -> bool:
    """Return whether an entry belongs to the response before it. Early releases write the count before the items."""
    return entry.is_item and (is_output(entry) or entry.kind in tools.RESULTS)


def _is_search(entry: RolloutEntry) -> bool:
    return entry.kind == "web_search_call" and is_web_search(entry.payload)


def _add_spent(spent: defaultdict[str, Counter[str]], counts: Json, model: str | None) -> None:
    spent[model or UNKNOWN_MODEL].update({name: counts[name] for name in TOTALLED})
