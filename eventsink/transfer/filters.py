"""These filters are applied to a source's events before they are compared with the log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from eventsink.billing.causes import why_uncounted
from eventsink.billing.totals import BILL_TYPES
from eventsink.events.codec import Draft
from eventsink.events.usage import COUNTS
from eventsink.events.values import Json, format_time
from eventsink.session.deletion import dropped_tags, without_tags, without_text
from eventsink.session.engine import Engine
from eventsink.transfer.options import MergeResult

_DETAILS_WITHOUT_TEXT = ("workspace", "model", "provider", "program", "parent_session_id", "tags")


def with_times(drafts: Iterable[Draft], modified_ns: int) -> Iterator[Draft]:
    """Give each event that has no time the time of the event before it.

    Events before the first one with a time get `modified_ns`, the file's own time, and their `ts_given` stays false.
    """
    latest, is_known = format_time(datetime.fromtimestamp(modified_ns / 1e9, UTC)), False
    for draft in drafts:
        if draft.ts_given:
            latest, is_known = draft.fields["ts"], True
            yield draft
        else:
            yield Draft(draft.fields | {"ts": latest}, is_known)


def after_deletion(drafts: Iterator[Draft], engine: Engine, result: MergeResult) -> Iterator[Draft]:
    """Keep only what happened after the session was last deleted, and count the rest in `result.withheld`.

    Only a message, a tool result or a usage brings a deleted session back. A change to its details does not. Tags
    that the deletion dropped stay out.
    """
    deleted = engine.session.deleted_at()
    return drafts if deleted is None else _since(format_time(deleted), drafts, engine, result)


def only_usage(drafts: Iterable[Draft], engine: Engine) -> Iterator[Draft]:
    """Keep only the bill, the unanswered requests and the session's details and final status, all without text."""
    waiting: dict[str, list[Draft]] = {}  # each open request that has not been passed on, with its latest counts
    passed_on = set(engine.state.open_requests.by_uuid)

    def unanswered() -> list[Draft]:
        passed_on.update(waiting)
        return [draft for uuid in list(waiting) for draft in waiting.pop(uuid)]

    for fields, ts_given in drafts:
        kind, request = fields["type"], fields.get("request_uuid", "")
        if kind in ("usage", "request_finished"):
            waiting.pop(request, None)
        elif kind == "session_finished":
            yield from unanswered()
        if kind in BILL_TYPES:
            yield Draft(without_text(fields) | _cause_in_note(fields), ts_given)
        elif kind == "model_request" and not fields.get("inherited"):
            waiting[fields["uuid"]] = [Draft(without_text(fields), ts_given)]
        elif kind == "request_progress" and "usage" in fields and request in waiting:
            waiting[request][1:] = [Draft(_bare(fields) | {"usage": without_text(fields["usage"])}, ts_given)]
        elif kind == "request_finished" and request in passed_on:
            yield Draft(_bare(fields) | {"status": fields["status"]}, ts_given)
        elif kind == "session_started" or (kind == "session_updated" and fields.keys() & _DETAILS_WITHOUT_TEXT):
            yield Draft(_details(fields) | {"ts": fields["ts"]}, ts_given)
        elif kind == "session_finished":
            bare = {name: fields[name] for name in ("type", "uuid", "ts")}
            yield Draft(_bare(bare) | {"status": fields["status"]}, ts_given)
    yield from unanswered()


def _bare(fields: Json) -> Json:
    """Return an event without its text and under another uuid, so that a full import still brings the event itself."""
    return without_text(fields) | {"uuid": f"{fields['uuid']}:usage"}


def _cause_in_note(usage: Json) -> Json:
    """Return why a response without counts has no price. Only its note says, and that is text, which is dropped."""
    is_known = any(map(usage.get, COUNTS)) or usage.keys() & {"cost_usd", "fallback_usd", "price_note"}
    return {"price_note": why_uncounted(usage.get("note", ""))} if usage.get("lower_bound") and not is_known else {}


def _since(cutoff: str, drafts: Iterator[Draft], engine: Engine, result: MergeResult) -> Iterator[Draft]:
    header: Json = {}
    has_begun, dropped = False, dropped_tags(engine.log)
    for draft in drafts:
        fields = draft.fields
        is_later = draft.ts_given and fields["ts"] > cutoff
        if fields["type"] == "session_started":
            header = fields if is_later else _details(fields)
        elif is_later and (has_begun or fields["type"] in ("message", "tool_result", "usage")):
            if header and engine.is_empty:
                yield Draft({"ts": fields["ts"]} | header, True)
            header, has_begun = {}, True
            yield draft._replace(fields=without_tags(fields, dropped))
        else:
            result.withheld += 1


def _details(fields: Json) -> Json:
    return {name: fields[name] for name in ("type", "uuid", "from_now_on", *_DETAILS_WITHOUT_TEXT) if name in fields}
