"""This module keeps a lane's context equal to the conversation that the handler sees in a graph's state."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import BaseMessage

from eventsink.runtimes.langgraph import pairing
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import CHANNEL, fields_of, is_message, is_message_list, messages_in


def has_messages(state: Any) -> bool:
    """Return whether a state has a conversation, under the usual key or another."""
    fields = fields_of(state)
    return isinstance(fields.get(CHANNEL), list) or any(map(_is_conversation, fields.values()))


def start(batch: ThreadWrite, namespace: str, given: Any, *, is_state: bool, mend: bool) -> None:
    """Record the state that a node is `given`. With `mend`, put mended conversations in place of any that need it.

    The node's input is its own, so this changes neither the graph's channels nor a checkpoint that is being saved.
    """
    fields = fields_of(given)
    if is_state and (mended := record_state(batch, namespace, given, final=False, mend=mend)):
        fields[CHANNEL] = mended
    for name, value in list(fields.items()) if mend else ():
        if not (is_state and name == CHANNEL) and _is_conversation(value) and pairing.needs_mending(value):
            fields[name] = pairing.mended(batch, value, batch.lane(namespace, value))


def record_state(
    batch: ThreadWrite, namespace: str, state: Any, *, final: bool, mend: bool
) -> list[BaseMessage] | None:
    """Make the state's conversation the context. If it had to be mended first, return it as it is now."""
    conversation, mended = fields_of(state).get(CHANNEL), None
    if not isinstance(conversation, list) or not ((given := messages_in(conversation)) or not conversation):
        return None
    lane = batch.lane(namespace, given)
    batch.thread.lanes[lane].has_state = True
    versions = batch.find_or_record(given, lane, whole=True)
    if mend and pairing.lane_needs_mending(batch.thread, lane, given, len(given)) and is_message_list(conversation):
        mended = pairing.mended(batch, given, lane)
        versions = batch.find_or_record(mended, lane, whole=True)
    batch.set_context(versions, lane, final=final)
    return mended


def _is_conversation(value: Any) -> bool:
    return type(value) is list and bool(value) and is_message(value[0]) and is_message_list(value)
