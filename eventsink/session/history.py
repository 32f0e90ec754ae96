"""These functions make a stored context fit to send to a model. Most work on a runtime's own items too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, Message, ToolResult
from eventsink.events.values import is_encodable
from eventsink.session.orphans import INTERRUPTED

T = TypeVar("T")
ContextEvent = Message | ToolResult


def without_synthetic_calls(events: Iterable[Event], unlisted: set[str] | None = None) -> Iterator[ContextEvent]:
    """Yield the messages and results among `events`, except for calls that no model made and their results.

    Those calls are recorded for the audit only, and never appear in a runtime's list. A caller that gives the events
    in several parts passes the same set as `unlisted` each time.
    """
    unlisted = set() if unlisted is None else unlisted
    for event in events:
        if isinstance(event, Message):
            if event.synthetic and event.tool_calls:
                unlisted.add(event.uuid)
            else:
                yield event
        elif isinstance(event, ToolResult) and event.call_message_uuid not in unlisted:
            yield event


def sendable(context: Iterable[Event], waiting: Collection[str] = ()) -> list[ContextEvent]:
    """Return a context in which each call has one result, except the calls whose ids are `waiting` for a decision."""

    def calls_of(event: ContextEvent) -> list[str]:
        return [call.id for call in event.tool_calls] if isinstance(event, Message) else []

    def interrupted(message: ContextEvent, call_id: str) -> ContextEvent:
        return ToolResult(tool_call_id=call_id, content=INTERRUPTED, is_error=True, call_message_uuid=message.uuid)

    def is_prompt(event: ContextEvent) -> bool:
        return isinstance(event, Message) and event.role == "user"

    events = without_synthetic_calls(context)
    return paired(events, calls_of, lambda event: getattr(event, "tool_call_id", None), interrupted, waiting, is_prompt)


def paired(
    items: Iterable[T],
    calls_of: Callable[[T], Iterable[str]],
    answered_call: Callable[[T], str | None],
    answer: Callable[[T, str], T],
    waiting: Collection[str] = (),
    is_prompt: Callable[[T], bool] | None = None,
) -> list[T]:
    """Return the items with one result for each call, and no result without a call, as providers require.

    Args:
        items: A list of messages and results, in any form.
        calls_of: Returns the ids of the calls that an item makes.
        answered_call: Returns the id of the call that an item answers, or None.
        answer: Takes an item and the id of a call in it that has no result, and returns a result for that call.
        waiting: The ids of calls that await a decision, and so stay unanswered.
        is_prompt: Returns whether an item is the user's. A result that comes after such an item moves up to its call.
    """
    kept: list[T] = []
    unanswered: dict[str, int] = {}  # the position of each call
    inserts: list[tuple[int, T]] = []  # results, with the positions of their calls
    last_prompt = -1
    for item in items:
        if call_id := answered_call(item):
            if (at := unanswered.pop(call_id, None)) is None:
                continue
            if at < last_prompt:
                inserts.append((at, item))
                continue
        elif is_prompt and is_prompt(item):
            last_prompt = len(kept)
        for call_id in calls_of(item):
            if (at := unanswered.get(call_id)) is not None:  # models reuse ids
                inserts.append((at, answer(kept[at], call_id)))
            unanswered[call_id] = len(kept)
        kept.append(item)
    inserts += [(at, answer(kept[at], call_id)) for call_id, at in unanswered.items() if call_id not in waiting]
    places = [(_end_of_exchange(kept, at, calls_of, answered_call), result) for at, result in inserts]
    for place, result in sorted(places, key=lambda each: each[0])[::-1]:
        kept.insert(place, result)
    return kept


def _end_of_exchange(
    items: Sequence[T], at: int, calls_of: Callable[[T], Iterable[str]], answered_call: Callable[[T], str | None]
) -> int:
    """Return the position after the calls that stand together with the one at `at`, and after their results."""
    while at < len(items) and any(calls_of(items[at])):
        at += 1
    while at < len(items) and answered_call(items[at]):
        at += 1
    return at


def last_turns(newest_first: Iterable[T], is_prompt: Callable[[T], bool], turns: int) -> list[T]:
    """Return the items from the start of the last `turns` turns on, oldest first. It takes no more than it needs."""
    if turns < 0:
        raise InvalidArgumentError(f"turns must be 0 or more, not {turns}.")
    taken = []
    for item in newest_first if turns else ():
        taken.append(item)
        if is_prompt(item) and (turns := turns - 1) == 0:
            break
    return taken[::-1]


def without_surrogates(value: Any) -> Any:
    """Return a copy of JSON-like data with U+FFFD for each lone surrogate, which HTTP clients refuse to encode."""
    if isinstance(value, str):
        return value if is_encodable(value) else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    return type(value)(map(without_surrogates, value)) if type(value) in (list, tuple) else value
