"""This module finds the turns of a recording that were not simply one run of the agent on a prompt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from eventsink.events import Event, Message, ModelRequest, SessionFinished, ToolResult
from eventsink.runtimes.pydantic_ai.payloads import payload_of
from eventsink.runtimes.pydantic_ai.translation import to_event


class RecordedTurns:
    """These are the turns that the application, and not the agent, has shaped. Each is known by its number.

    Attributes:
        given: Copies of the messages of each turn that no recorded request produced, such as a fork's history.
        retries: How often a turn's run failed and the agent was run again without a new prompt.
    """

    def __init__(self, events: Sequence[Event]) -> None:
        self.given: dict[int, list[Event]] = {}
        self.retries = Counter[int]()
        has_requests = any(isinstance(each, ModelRequest) for each in events)
        for number, turn in enumerate(_turns(events), 1):
            has_failed = was_asked = False
            for event in turn:
                if isinstance(event, ModelRequest):
                    self.retries[number] += has_failed
                    has_failed, was_asked = False, True
                elif isinstance(event, SessionFinished):
                    has_failed = event.status != "completed"
            said = [each for each in turn if isinstance(each, Message | ToolResult)]
            if has_requests and not was_asked and any(getattr(each, "role", None) == "assistant" for each in said):
                self.given[number] = list(map(_inherited_copy, said))


def _turns(events: Iterable[Event]) -> Iterator[list[Event]]:
    """Yield the main lane's events of each turn. The first also has those before its prompt."""
    turn: list[Event] = []
    has_prompt = False
    for event in (each for each in events if each.agent_id is None):
        if isinstance(event, Message) and event.role == "user" and not event.synthetic:
            if has_prompt:
                yield turn
                turn = []
            has_prompt = True
        turn.append(event)
    yield turn


def _inherited_copy(event: Message | ToolResult) -> Event:
    marks = {"synthetic": True} if isinstance(event, Message) and event.synthetic else {}
    copy = to_event(event.native or payload_of(event), {}, agent=event.agent, inherited=True)
    return copy.replace(**marks)
