"""This module follows the model's context through Codex's compactions and rollbacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from eventsink.events import CompactionBoundary, ContextSet, Event, Message, ToolResult
from eventsink.events.values import Json
from eventsink.formats.codex import items, tools
from eventsink.formats.codex.entries import RolloutEntry, digest, text


class ContextMessage(NamedTuple):
    """This is a message in the context.

    A user message has a `content_hash`, which finds it in a replacement history.
    """

    uuid: str
    starts_turn: bool = False
    content_hash: str | None = None
    rollout_id: str | None = None


class ModelContext:
    """A model context lists the messages in a rollout's context, starting with those of the files that it continues."""

    def __init__(self, rollout_id: str, messages: Iterable[ContextMessage]) -> None:
        self._rollout_id, self.messages = rollout_id, list(messages)

    def add(self, item: Json, uuid: str) -> None:
        """Append the message that was stored for `item` under `uuid`."""
        self.messages.append(self._message(item, uuid))

    def compact(self, entry: RolloutEntry, tokens_before: int | None) -> tuple[list[Event], list[ContextMessage]]:
        """Return the events that set the context to a compaction's replacement history, and the resulting context."""
        summary, history = text(entry.payload, "message"), entry.payload.get("replacement_history")
        # Name only this file's messages, so that the events are the same whether or not the parent's file exists.
        own = [message for message in self.messages if message.content_hash and message.rollout_id == self._rollout_id]
        prompts = []
        if history is None:  # older releases keep the prompts, and write only the summary
            prompts = [message for message in own if message.starts_turn]
            history = [{"type": "message", "role": "user", "content": summary or ""}]
        kept, originals = {message.uuid for message in prompts}, defaultdict[str | None, list[ContextMessage]](list)
        for message in own:
            originals[message.content_hash].append(message)

        added: list[Event] = []
        messages, summary_uuid = [], None
        for index, item in reversed(list(enumerate(history))):  # of equal messages, Codex keeps the newest
            fields = entry.extra_fields(index)
            message = self._message(item, fields["uuid"])
            if summary_uuid is None and _is_summary(item, summary):
                summary_uuid, message = message.uuid, ContextMessage(message.uuid)
            if originals[message.content_hash]:
                message = originals[message.content_hash].pop()
                kept.add(message.uuid)
            else:
                added.append(_replacement(item, fields))
            messages.append(message)

        messages = prompts + messages[::-1]
        order = [message.uuid for message in messages]
        boundary = CompactionBoundary(
            summary_uuid=summary_uuid,
            kept_uuids=[uuid for uuid in order if uuid in kept] or None,
            tokens_before=tokens_before,
            **entry.main_fields(),
        )
        # A boundary puts the summary first, and Codex puts it last.
        arrangement = ContextSet(ranges=[*order], reason="replacement history", **entry.extra_fields("order"))
        return [boundary, *added[::-1], arrangement], messages

    def roll_back(self, entry: RolloutEntry) -> tuple[list[Event], list[ContextMessage]]:
        """Return the event that removes the last turns from the context, and the resulting context."""
        starts = [index for index, message in enumerate(self.messages) if message.starts_turn]
        count = entry.payload["num_turns"]
        if count <= 0 or not starts:
            return [], self.messages
        cut = starts[-min(count, len(starts))]
        gone = ContextSet(
            remove=[message.uuid for message in self.messages[cut:]], reason="rolled back", **entry.main_fields()
        )
        return [gone], self.messages[:cut]

    def _message(self, item: Json, uuid: str) -> ContextMessage:
        if item.get("type") != "message" or item["role"] != "user":
            return ContextMessage(uuid, item.get("type") in items.FROM_OTHER_AGENTS)
        return ContextMessage(uuid, items.is_prompt(item), digest(item["content"]), self._rollout_id)


def _is_summary(item: Json, summary: str | None) -> bool:
    if item["type"] == "message":
        return summary is not None and items.content(item["content"]) == summary
    return item["type"] in items.SUMMARIES


def _replacement(item: Json, fields: Json) -> Event:
    if item["type"] in tools.RESULTS and item.get("call_id"):
        return ToolResult(tool_call_id=item["call_id"], content=tools.output_of(item), **fields)
    if item["type"] in tools.CALLS and item["type"] not in tools.HOSTED:
        return Message(role="assistant", content=[tools.tool_call(item, fields["uuid"])], synthetic=True, **fields)
    return items.message(item, None, fields | {"synthetic": True})
