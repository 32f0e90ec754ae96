"""This module records one run of a tool: first its call, and then its result with an audit."""

from __future__ import annotations

from eventsink.events import Audit, ToolCall, hash_arguments
from eventsink.recording.audit import ToolTimer
from eventsink.recording.conversation import Conversation
from eventsink.recording.items import CallKey


class RunningTool:
    """A running tool is a call that is on record and has no result yet. `Step.start_tool` returns it.

    Attributes:
        call: The call that the tool answers.
        message_uuid: The uuid of the message that made the call, if that is known.
        is_listed: Whether the call is in the runtime's list. If not, it is recorded for the audit only.
    """

    def __init__(self, call: ToolCall, message_uuid: str | None, is_listed: bool) -> None:
        """Use `Step.start_tool`."""
        self.call, self.message_uuid, self.is_listed = call, message_uuid, is_listed
        self.internals = ToolTimer(call.side_effect, hash_arguments(call.arguments))

    def audit(self, error: BaseException | None = None) -> Audit:
        """Return the audit of a run that has just ended, with `error` if the tool raised."""
        return self.internals.finish(error)


def free_call(conversation: Conversation, keys: list[CallKey]) -> CallKey | None:
    """Return the first of these calls that a tool may answer: an open one, or else a failed one that is tried again."""
    free = {key: conversation.results.get(key) for key in keys if key not in conversation.running}
    failed = (key for key, result in free.items() if result and getattr(result.event, "is_error", False))
    return next((key for key, result in free.items() if result is None), next(failed, None))
