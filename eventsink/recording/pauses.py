"""These rules keep an approved call from running twice, or on arguments that redaction has masked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from eventsink.errors import AlreadyResumedError, MaskedArgumentsError
from eventsink.events import ToolCall, hash_arguments
from eventsink.events.blocks import ALL_ARGUMENTS
from eventsink.events.values import Json
from eventsink.projections.state import SessionState
from eventsink.projections.tool_calls import calls_in
from eventsink.storage.reader import LogReader


def open_interrupts(log: LogReader, state: SessionState, lanes: Iterable[str | None]) -> list[Json]:
    """Return the records of the interrupts that these lanes are paused at."""
    seqs = {seq for lane in lanes if (seq := state.lane(lane).interrupt_seq)}
    found = []
    for fields, _, _ in log.backward(state.meta.head) if seqs else ():
        if fields["seq"] in seqs:
            found.append(fields)
        if fields["seq"] <= min(seqs):
            break
    return found


def were_paused(log: LogReader, state: SessionState, call_ids: Collection[str]) -> bool:
    """Return whether the latest call with any of these ids has ever waited in an interrupt."""
    unseen = set(call_ids)
    for fields, _, _ in log.backward(state.meta.head) if unseen and "interrupt" in state.meta.event_counts else ():
        if fields["type"] == "interrupt" and any(call["id"] in unseen for call in fields.get("pending_tool_calls", ())):
            return True
        if fields["type"] == "message" and not fields.get("synthetic"):
            unseen.difference_update(call["id"] for call in calls_in(fields))
            if not unseen:
                break
    return False


def already_resumed(session_id: str) -> AlreadyResumedError:
    return AlreadyResumedError(
        f"The paused run of session {session_id!r} was resumed already, or has been abandoned, so its tools were not "
        "run again. Start a new run, or pass repeat_approved=True to run them again on purpose."
    )


def check_arguments(log: LogReader, state: SessionState, call: ToolCall) -> None:
    """Raise if `call` still has a value that redaction put into the stored call with its id."""
    for made in state.open_calls.by_id.get(call.id, ())[-1:]:
        for stored in calls_in(log.find(made.message_uuid) or {"content": ""}):
            if stored["id"] == call.id:
                refuse_masked(stored, call)


def refuse_masked(stored: Json, call: ToolCall) -> None:
    """Raise if `call` still has a value that redaction put into `stored`, which is its block in the log."""
    if names := _still_masked(stored, call.arguments):
        raise MaskedArgumentsError(
            f"The tool {call.name!r} was not run, because redaction has changed its arguments ({', '.join(names)}) and "
            "the log does not have the real ones. Supply them, or reject the call."
        )


def _still_masked(stored: Json, arguments: object) -> list[str]:
    def part(whole: object, name: str) -> str:
        is_part = name != ALL_ARGUMENTS and isinstance(whole, Mapping)
        return hash_arguments(whole.get(name) if is_part else whole)  # type: ignore[attr-defined]

    return [name for name in stored.get("masked", ()) if part(arguments, name) == part(stored.get("arguments"), name)]
