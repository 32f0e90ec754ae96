"""This module turns a lane's context into a `message_history` that is safe to run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pydantic_ai.messages import ModelMessage, ToolReturnPart

from eventsink.runtimes.pydantic_ai.payloads import Payload, is_prompt_part, join, parts_of, payload_of_part, split
from eventsink.runtimes.pydantic_ai.translation import answered_call
from eventsink.runtimes.pydantic_ai.view import ConversationView
from eventsink.session.history import last_turns, paired, without_surrogates
from eventsink.session.orphans import INTERRUPTED


def message_history(view: ConversationView, lane: str | None, turns: int | None) -> list[ModelMessage]:
    """Return a lane's context, or its last `turns` turns, as Pydantic AI's messages.

    Pydantic AI would run unanswered calls again, so they are answered as interrupted, unless they are deferred.
    """
    context = view.context(lane)
    if turns is None:
        payloads = list(map(view.payload, context))
    else:
        newest_first = ((uuid, view.payload(uuid)) for uuid in reversed(context))
        tail = last_turns(newest_first, lambda each: each[0] not in view.synthetic and is_prompt_part(each[1]), turns)
        payloads = [payload for _, payload in tail]
    messages = join(paired(payloads, _calls, answered_call, _interrupted, view.state.awaiting_approval, is_prompt_part))
    if messages and messages[-1].conversation_id is None:  # a run takes its conversation from the latest message
        messages[-1] = replace(messages[-1], conversation_id=lane or view.state.meta.id)
    return messages


def clean_in_place(messages: Iterable[ModelMessage]) -> None:
    """Replace lone surrogates. The messages stay the same objects, so that a save does not take them for new ones."""
    for message in messages:
        if (cleaned := without_surrogates(payloads := split(message))) != payloads:
            vars(message).update(vars(join(cleaned)[0]))


def _calls(payload: Payload) -> dict[str, str]:
    """Return the tool's name for each call that a payload makes, by the call's id."""
    calls = (part for part in parts_of(payload) if part["part_kind"] == "tool-call")
    return {call["tool_call_id"]: call["tool_name"] for call in calls if call["tool_call_id"]}


def _interrupted(response: Payload, call_id: str) -> Payload:
    result = payload_of_part(ToolReturnPart(_calls(response)[call_id], INTERRUPTED, call_id, outcome="interrupted"))
    result["body"]["timestamp"] = response["body"]["timestamp"]  # so that every read gives the same result
    return result
