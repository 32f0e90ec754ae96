"""This module converts ADK's events into records, and back.

An event's content is stored as messages and tool results. The rest is saved as an *envelope*, in whose `parts` each of
those stands as its uuid. ADK's own requests, such as those for a confirmation, stay in the envelope.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from google.adk.events import Event as AdkEvent
from google.adk.sessions import Session
from google.adk.workflow.utils._workflow_hitl_utils import confirmation_interrupt_id
from google.genai.types import Content, FunctionResponse, Part

from eventsink.events import Event, Message, StateSaved, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common import gemini
from eventsink.recording.items import Codec
from eventsink.session.orphans import INTERRUPTED

PROGRAM = "google-adk"
CODEC = Codec(gemini.from_item, gemini.to_item, gemini.answered_call)
OF_A_NODE = confirmation_interrupt_id("")  # a workflow's node asks for confirmation as for input, under such an id
_CONFIRMATION, _INPUT = "adk_request_confirmation", "adk_request_input"
_OWN_REQUESTS = (_CONFIRMATION, _INPUT, "adk_request_credential")


def saved(key: str, value: Json) -> StateSaved:
    return StateSaved(namespace=PROGRAM, key=key, native=value, native_format=PROGRAM, internal=True)


def saved_values(records: Iterable[Event], key: str) -> list[Json]:
    return [each.native for each in records if _is_saved(each, key)]


def lasting(state: Mapping[str, Any]) -> Json:
    return {key: value for key, value in state.items() if not key.startswith("temp:")}


def pieces_of(content: Content | None, waiting: Collection[str] = ()) -> Iterator[tuple[Json, bool]]:
    """Yield a content's items with True, and ADK's own parts and `waiting` calls' results with False."""

    def kind(part: Part) -> str:
        named, response = part.function_call or part.function_response, part.function_response
        if (named and named.name in _OWN_REQUESTS) or (response and response.id in waiting):
            return "own"
        return "result" if response else "message"

    for found, group in groupby(content.parts or () if content else (), kind):
        parts = [part.model_dump(exclude_none=True) for part in group]
        if found == "message":
            yield {"role": (content and content.role) or "user", "parts": parts}, True
        elif found == "result":
            yield from ((item, True) for item in gemini.split_contents([{"role": "user", "parts": parts}]))
        else:
            yield from ((part, False) for part in parts)


def parts_of(record: Message | ToolResult) -> list[Json]:
    return [*gemini.join_items([gemini.to_item(record)])[0]["parts"]]


def stored_events(records: Sequence[Event], context: Collection[str]) -> list[Json]:
    """Return the ADK events in a main lane's records. What has left the `context`, as in a rewind, is left out."""
    present = {each.uuid: each for each in records if isinstance(each, Message | ToolResult) and each.uuid in context}
    listed = {part for each in saved_values(records, "event") for part in each["parts"] if isinstance(part, str)}
    unlisted = present.keys() - listed
    events: list[Json] = []
    unanswered: dict[str, tuple[Json, str]] = {}  # by a call's id, the event that made it and its tool's name
    results: dict[str, list[Json]] = {}  # by an event's id, the results of its calls that ADK has never had
    asked: Json = {}  # by the id of a request for confirmation, its event and its call
    is_kept = True

    def answer(call_id: str, response: Json) -> None:
        caller, name = unanswered.pop(call_id)
        part = {"function_response": {"id": call_id, "name": name, "response": response}}
        results.setdefault(caller["id"], []).append(part)

    for record in records:
        if _is_saved(record, "event"):
            event = dict(record.native)
            pieces, role = event.pop("parts"), event.pop("role")
            if uuids := [each for each in pieces if isinstance(each, str)]:
                is_kept = any(uuid in present for uuid in uuids)
            if is_kept:
                parts = [part for piece in pieces for part in _restored(piece, present)]
                events.append(event | {"content": {"role": role, "parts": parts}} if parts else event)
                _note_calls(event, parts, unanswered, asked)
        elif isinstance(record, ToolResult) and record.uuid in unlisted and record.tool_call_id in unanswered:
            # Its tool raised, or its run ended before the other tools did.
            answer(record.tool_call_id, parts_of(record)[0]["function_response"]["response"])
    for call_id in list(unanswered):
        answer(call_id, {"error": INTERRUPTED})
    return [each for event in events for each in _with_results(event, results.get(event["id"]))]


def requested_calls(events: Iterable[AdkEvent]) -> dict[str, ToolCall]:
    """Return the calls that these events ask to have confirmed, by the id of each request."""
    calls = {}
    for asked in (call for event in events for call in event.get_function_calls()):
        key, given = str(asked.id), asked.args or {}
        if asked.name == _CONFIRMATION:
            call = given["originalFunctionCall"]
            calls[key] = ToolCall(id=call["id"], name=call["name"], arguments=call.get("args"))
        elif asked.name == _INPUT and key.startswith(OF_A_NODE):
            calls[key] = ToolCall(id=key, name=given["payload"]["tool_name"], arguments=given["payload"]["args"])
    return calls


def pending_confirmations(session: Session) -> dict[str, ToolCall]:
    """Return the calls that wait for a confirmation in `session`, by the request ids that `confirmation` takes."""
    waiting: dict[str, ToolCall] = {}
    for event in session.events:
        answered = [each.id for each in event.get_function_responses()]
        if event.author == "user" and event.content and not answered:  # a new prompt abandons the pause
            waiting = {}
        waiting = {key: call for key, call in waiting.items() if key not in answered} | requested_calls([event])
    return waiting


def confirmation(decisions: Mapping[str, bool], payloads: Mapping[str, Any] | None = None) -> Content:
    """Return the message that resumes a paused run.

    Args:
        decisions: Whether each call is approved, by its request's id from `pending_confirmations`.
        payloads: By the same ids, any data for tools that read `tool_confirmation.payload`.
    """
    answers = {key: {"confirmed": each, "payload": (payloads or {}).get(key)} for key, each in decisions.items()}
    names = {key: _INPUT if key.startswith(OF_A_NODE) else _CONFIRMATION for key in decisions}
    responses = (FunctionResponse(id=key, name=names[key], response=each) for key, each in answers.items())
    return Content(role="user", parts=[Part(function_response=each) for each in responses])


def _is_saved(record: Event, key: str) -> bool:
    return isinstance(record, StateSaved) and (record.namespace, record.key) == (PROGRAM, key)


def _restored(piece: Json | str, present: Mapping[str, Message | ToolResult]) -> list[Json]:
    return [piece] if isinstance(piece, dict) else parts_of(present[piece]) if piece in present else []


def _note_calls(event: Json, parts: list[Json], unanswered: dict[str, tuple[Json, str]], asked: Json) -> None:
    for part in parts:
        call, answered = part.get("function_call", {}), part.get("function_response", {}).get("id")
        if call.get("name") == _CONFIRMATION:
            asked[call["id"]] = event, call["args"]["originalFunctionCall"]
        elif call.get("id") not in (None, *event.get("long_running_tool_ids", ())):
            unanswered[call["id"]] = event, call["name"]
        elif answered in asked:  # once it is decided, a call needs a result again
            caller, original = asked[answered]
            unanswered[original["id"]] = event | {"author": caller["author"]}, original["name"]
        unanswered.pop(answered, None)


def _with_results(event: Json, results: list[Json] | None) -> Iterator[Json]:
    yield event
    if results:
        shared = ("invocation_id", "author", "branch", "isolation_scope", "timestamp")
        own = {"id": f"{event['id']}:results", "content": {"role": "user", "parts": results}}
        yield {name: event[name] for name in shared if name in event} | own
