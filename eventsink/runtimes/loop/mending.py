"""This module mends a list before it is sent, so that each call has a result and each result a call."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from eventsink.events import Audit, ToolCall, ToolResult, hash_arguments
from eventsink.events.values import Json
from eventsink.recording.items import ItemEntry
from eventsink.recording.step import Step
from eventsink.runtimes.loop.apis import ModelApi
from eventsink.runtimes.loop.message_list import ListVersion
from eventsink.runtimes.loop.sdk_values import as_sent
from eventsink.runtimes.loop.tools import NOT_APPROVED
from eventsink.session.history import paired
from eventsink.session.orphans import INTERRUPTED


class MendedList(NamedTuple):
    """A mended list has the entries for the caller's list, their items, and the fields of each made-up result."""

    entries: list[Any]
    items: list[Json]
    fields_at: dict[int, Json]


def mend(step: Step, api: ModelApi, version: ListVersion, checked: int) -> MendedList | None:
    """Return the list with its calls and results paired, or None if they are. The first `checked` items are sound.

    A call gets the result that its tool has left in the log. If there is none, the model is told why.
    """
    made_up: list[ToolResult] = []
    new = version.items[checked:]

    @cache
    def matches() -> dict[int, ItemEntry | None]:
        return dict(zip(map(id, version.items), step.internals.conversation.match(version.items), strict=True))

    def answer(caller: Json, call_id: str) -> Json:
        if stored := _stored_result(step, api, matches(), caller, call_id):
            return stored
        is_waiting = (state := step.internals.state) and call_id in state.awaiting_approval
        audit = Audit(exit_status="rejected" if is_waiting else "interrupted")
        name = call.name if (call := _call_in(api, caller, call_id)) else None
        content = NOT_APPROVED if is_waiting else INTERRUPTED
        made_up.append(ToolResult(tool_call_id=call_id, tool_name=name, content=content, is_error=True, audit=audit))
        return api.result_item(made_up[-1], caller)

    def is_prompt(item: Json) -> bool:
        return "role" in item and not api.is_reply(item)

    if (sound := paired(new, api.call_ids, api.answered_call, answer, is_prompt=is_prompt)) == new:
        return None
    messages = api.join([*version.items[:checked], *sound])
    items = api.split(messages)
    fields_at = {
        at: {"is_error": True, "audit": result.audit}
        for result in made_up
        for at in range(checked, len(items))
        if api.answered_call(items[at]) == result.tool_call_id and result.text in str(items[at])
    }
    return MendedList(_with_own_entries(messages, version), items, fields_at)


def _call_in(api: ModelApi, caller: Json, call_id: str) -> ToolCall | None:
    return next((call for call in getattr(api.to_event(caller), "tool_calls", ()) if call.id == call_id), None)


def _stored_result(
    step: Step, api: ModelApi, matches: dict[int, ItemEntry | None], caller: Json, call_id: str
) -> Json | None:
    """Return the result that the log has for a call. Ids are reused, so the message that made it must be found."""
    conversation = step.internals.conversation
    entry, latest = matches[id(caller)], conversation.callers.get(call_id)
    if entry is None and latest and latest not in matches.values():  # the list may have reworded that message
        entry = latest if _call_in(api, latest.item, call_id) == _call_in(api, caller, call_id) else None
    result = conversation.results.get((entry.event.uuid, call_id)) if entry else None
    return result.item if result else None


def _with_own_entries(messages: list[Json], version: ListVersion) -> list[Any]:
    """Return the messages, with the caller's own object for each one that is unchanged."""
    pairs = zip(messages, version.messages, strict=False)
    same = next((at for at, (new, old) in enumerate(pairs) if new != old), min(len(messages), len(version.messages)))
    own: defaultdict[str, list[Any]] = defaultdict(list)
    for given, message in zip(version.given[same:], version.messages[same:], strict=True):
        own[hash_arguments(message)].append(given)
    rest = [found.pop(0) if (found := own[hash_arguments(each)]) else as_sent(each) for each in messages[same:]]
    return version.given[:same] + rest
