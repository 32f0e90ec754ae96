"""This module turns a lane's context into a `message_history` that is safe to run."""

from __future__ import annotations

from dataclasses import replace

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolReturnPart

from eventsink.runtimes.pydantic_ai.payloads import join
from eventsink.runtimes.pydantic_ai.view import ConversationView
from eventsink.session.orphans import INTERRUPTED


def message_history(view: ConversationView, lane: str | None) -> list[ModelMessage]:
    """Return a lane's context as Pydantic AI's messages.

    Pydantic AI would run the last response's unanswered calls again, so they are answered as interrupted, unless they
    are deferred.
    """
    messages = join(view.payload(each["uuid"]) for each in view.context(lane))
    for index, response in reversed(list(enumerate(messages))):
        if isinstance(response, ModelResponse):
            answered = {getattr(part, "tool_call_id", None) for each in messages[index + 1 :] for part in each.parts}
            results = [
                ToolReturnPart(
                    call.tool_name, INTERRUPTED, call.tool_call_id, timestamp=response.timestamp, outcome="interrupted"
                )
                for call in response.tool_calls
                if call.tool_call_id not in answered and call.tool_call_id not in view.state.awaiting_approval
            ]
            messages += [ModelRequest(results)] if results else []
            break
    if messages and messages[-1].conversation_id is None:  # a run takes its conversation from the latest message
        messages[-1] = replace(messages[-1], conversation_id=lane or view.state.meta.id)
    return messages
