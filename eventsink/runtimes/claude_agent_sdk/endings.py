"""These functions read from the CLI's entries why a model request did not complete."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from eventsink.events import Event, Message
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.events.values import Json
from eventsink.formats.claude_code.results import INTERRUPTED_BY_USER
from eventsink.recording.failures import is_refusal

_NEVER_CONNECTED = ("ECONNREFUSED", "ConnectionRefused", "ENOTFOUND")
_REFUSALS = ("authentication_failed", "billing_error", "invalid_request", "rate_limit")
_CUT_NOTE = "Your response above was cut off mid-stream"


class Failure(NamedTuple):
    """A failure has the arguments for `Step.fail_request`."""

    error: BaseException | str
    status: Literal["refused", "error", "interrupted"]


CUT = Failure(BROKE_OFF, "error")
STOPPED = Failure("the run was stopped", "interrupted")
UNSENT = Failure("the CLI stopped before it sent the request", "refused")


def of_attempt(entry: Json) -> Failure | None:
    """Return the failure in a notice that the CLI will try a request again."""
    match entry:
        case {"type": "system", "subtype": "api_error", "error": dict(error)}:
            code = connection.get("code") if isinstance(connection := error.get("connection"), dict) else None
            return _api_failure(str(error.get("formatted") or error.get("message")), error.get("status"), code)
    return None


def of_turn(entry: Json) -> Failure | None:
    """Return what becomes of an open request, if the entry says that the agent makes no more in this turn."""
    match entry:
        case {"isApiErrorMessage": True, "message": {"content": [{"text": str(text)}, *_]}}:
            code = details.get("connection_code") if isinstance(details := entry.get("apiErrorParams"), dict) else None
            return _api_failure(text, entry.get("apiErrorStatus"), code, entry.get("error"))
        case {"type": "user", "message": {"content": [{"text": str(text)}]}} if text.startswith(INTERRUPTED_BY_USER):
            return UNSENT if "for tool use" in text else STOPPED
        case {"preventContinuation": True} | {
            "attachment": {"type": "hook_stopped_continuation" | "max_turns_reached"}
        }:
            return UNSENT
    return None


def of_response(entry: Json, *, is_cut: bool) -> Failure | None:
    """Return why the response in an entry is not whole. The CLI gives one that `is_cut` an ordinary stop reason."""
    came = _came(entry)
    if entry.get("isUnmetered"):  # the CLI has kept the text of a broken stream, after its last attempt failed too
        return CUT
    if entry.get("isAbortedMidStream") or came.get("isAborted"):
        return STOPPED
    if came.get("isAnswered") is False:
        status = came.get("status")
        return _api_failure(f"the API answered with status {status}" if status else BROKE_OFF, status, None)
    return CUT if is_cut else None


def tells_of_a_cut(event: Event) -> bool:
    """Return whether this is the message with which the CLI asks the model to go on after a broken stream."""
    return isinstance(event, Message) and bool(event.synthetic) and event.text.startswith(_CUT_NOTE)


def has_counts(entry: Json) -> bool:
    usage = (_came(entry) or entry["message"]).get("usage")
    return isinstance(usage, dict) and any(type(count) is int and count for count in usage.values())


def _came(entry: Json) -> Json:
    """Return how one of a compaction's requests was answered, or nothing for any other entry."""
    match entry:
        case {"attachment": {"came": dict(came)}}:
            return came
    return {}


def _api_failure(text: str, status: Any, connection_code: Any, kind: Any = None) -> Failure:
    if type(status) is int:
        return Failure(text, "refused" if is_refusal(status, "") else "error")
    return Failure(text, "refused" if connection_code in _NEVER_CONNECTED or kind in _REFUSALS else "error")
