"""This module answers the calls that an earlier run left open, since providers refuse a history that has any."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from langchain_core.messages import BaseMessage, ToolMessage

from eventsink.events import Audit, new_uuid
from eventsink.runtimes.langgraph import messages
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import answered_call, call_ids, role_of
from eventsink.runtimes.langgraph.thread import GraphThread
from eventsink.runtimes.langgraph.values import ValueCodec
from eventsink.session.history import last_turns, paired, without_surrogates
from eventsink.session.orphans import INTERRUPTED

_ANSWER_ID = "eventsink-answer-"  # followed by the result's uuid, so that each node is given the same message


def mended(
    batch: ThreadWrite, conversation: list[BaseMessage], lane: str | None, new: Sequence[BaseMessage] = ()
) -> list[BaseMessage]:
    """Return the conversation with a result for each call and a call for each result, in the turns that are over.

    A tool that had returned or raised gives its recorded result. Any other is recorded as interrupted. `new` holds the
    messages that are about to be added.
    """

    def answer(caller: BaseMessage, call_id: str) -> BaseMessage:
        thread = batch.thread
        entry = thread.results.get((versions[id(caller)].entry.uuid, call_id))
        if entry is None:
            uuid, audit = new_uuid(), Audit(exit_status="interrupted")
            version = batch.record(_interrupted(caller, call_id, id=_ANSWER_ID + uuid), lane, audit=audit, uuid=uuid)
        elif given_before := thread.versions.get(_ANSWER_ID + entry.uuid):
            version = given_before[-1]
        else:
            message = messages.from_native(entry.native or {}, batch.values)
            message.id = _ANSWER_ID + entry.uuid
            version = batch.new_version(entry, message, messages.to_native(message, batch.values))
        return messages.duplicate(thread.message(version, batch.values))

    versions = dict(zip(map(id, conversation), batch.find_or_record(conversation, lane, whole=True), strict=True))
    return _with_earlier_turns_paired(conversation, new, answer)


def needs_mending(conversation: list[BaseMessage], new: Sequence[BaseMessage] = ()) -> bool:
    """Return whether `mended` would change a conversation, or a part of one that begins at a prompt."""
    result = _with_earlier_turns_paired(conversation, new, _interrupted)
    return list(map(id, result)) != list(map(id, conversation))


def lane_needs_mending(
    thread: GraphThread, lane: str | None, conversation: list[BaseMessage], shared: int, new: Sequence[BaseMessage] = ()
) -> bool:
    """Do as `needs_mending`, but skip the turns that were checked before.

    The first `shared` messages of the conversation must be those that the lane knows.
    """
    known = thread.lanes[lane].known
    start = known.paired if known.paired <= shared else 0
    if needs_mending(conversation[start:], new):
        return True
    last_prompt = _last_prompt(conversation, start, shared)
    if last_prompt > start and not needs_mending(conversation[start : last_prompt + 1]):
        known.paired = last_prompt
    return False


def history(thread: GraphThread, values: ValueCodec, turns: int | None, clean_surrogates: bool) -> list[BaseMessage]:
    """Return the main lane's context, fit to send to a model."""
    natives = (entry.native for entry in reversed(thread.lanes[None].context) if entry.native)
    newest_first = (
        messages.from_native(without_surrogates(native) if clean_surrogates else native, values) for native in natives
    )
    chosen = list(newest_first)[::-1] if turns is None else last_turns(newest_first, _is_prompt, turns)
    return paired(chosen, call_ids, answered_call, _interrupted, thread.state.awaiting_approval)


def _with_earlier_turns_paired(
    conversation: list[BaseMessage], new: Sequence[BaseMessage], answer: Callable[[BaseMessage, str], BaseMessage]
) -> list[BaseMessage]:
    """Pair the calls and results of the turns that are over. A result that came after a prompt moves up to its call."""
    end = len(conversation) if any(map(_is_prompt, new)) else _last_prompt(conversation, 0, len(conversation))
    earlier: list[BaseMessage] = []
    current: list[BaseMessage] = []
    late: dict[str | None, BaseMessage] = {}
    turn, turn_of_call = 0, dict[str | None, int]()
    for at, message in enumerate(conversation):
        turn += _is_prompt(message)
        turn_of_call |= dict.fromkeys(call_ids(message), turn)
        if turn_of_call.get(call_id := answered_call(message), turn) < turn:
            late[call_id] = message
        else:
            (earlier if at < end else current).append(message)
    waiting = set(filter(None, map(answered_call, new)))
    return paired(earlier, call_ids, answered_call, lambda by, id_: late.get(id_) or answer(by, id_), waiting) + current


def _last_prompt(conversation: list[BaseMessage], start: int, stop: int) -> int:
    return next((at for at in reversed(range(start, stop)) if _is_prompt(conversation[at])), start)


def _is_prompt(message: BaseMessage) -> bool:
    return role_of(message) == "user"


def _interrupted(caller: BaseMessage, call_id: str, **fields: str) -> BaseMessage:
    name = next((call["name"] for call in getattr(caller, "tool_calls", ()) if call["id"] == call_id), None)
    return ToolMessage(INTERRUPTED, tool_call_id=call_id, name=name, status="error", **fields)
