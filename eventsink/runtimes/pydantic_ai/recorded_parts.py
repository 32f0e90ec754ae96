"""This module finds the parts of a response or a result that a recording holds as messages of their own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic_ai.messages import UserPromptPart

from eventsink.events import Event, Message, ModelRequest, RequestFinished, SessionFinished, ToolResult
from eventsink.runtimes.pydantic_ai.payloads import content_digest, is_prompt_part, join, payload_of


class RecordedParts:
    """These are the messages that no link ties to their request or call.

    Attributes:
        unfinished: What had come of a stream that broke off, by the uuid of its request's end.
        further_content: The `content` of a `ToolReturn`, by the uuid of its result.
    """

    def __init__(self, events: Iterable[Event]) -> None:
        self.unfinished: dict[str, Message] = {}
        self.further_content: dict[str, Message] = {}
        replies: dict[str | None, Message] = {}
        results: defaultdict[str | None, list[ToolResult]] = defaultdict(list)
        for event in events:
            lane = event.agent_id
            match event:
                case ModelRequest() | SessionFinished():
                    replies.pop(lane, None)
                    results[lane].clear()
                case Message(role="assistant"):
                    replies[lane], results[lane] = event, []
                case RequestFinished() if event.status != "ok" and lane in replies:
                    self.unfinished[event.uuid] = replies[lane]
                case ToolResult() if not event.is_error:
                    results[lane].append(event)
                case Message(native={"envelope": envelope} as native) if not envelope and is_prompt_part(native):
                    # Which call added it is not recorded. Handing them out in the calls' order gives the same request.
                    order = [call.id for call in replies[lane].tool_calls] if lane in replies else []
                    waiting = {each.tool_call_id: each for each in results[lane]}
                    if result := next((waiting[call_id] for call_id in order if call_id in waiting), None):
                        results[lane].remove(result)
                        self.further_content[result.uuid] = event
        self._prompts = Counter(
            content_digest(user_content(each)) for each in self.further_content.values() if not each.synthetic
        )

    def take_as_prompt(self, content: Any) -> bool:
        """Return whether the recording has a tool's `content` as a prompt, as it does if no capability marked it.

        The new run then stores it in the same way, so that both have the same turns.
        """
        if is_prompt := bool(self._prompts and self._prompts[key := content_digest(content)]):
            self._prompts[key] -= 1
        return is_prompt


def user_content(message: Message) -> Any:
    """Return a user's message as Pydantic AI was given it."""
    part = join([message.native or payload_of(message)])[0].parts[0]
    return part.content if isinstance(part, UserPromptPart) else message.text
