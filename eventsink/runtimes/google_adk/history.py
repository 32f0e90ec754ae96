"""This module converts ADK's events into records, and back.

An event's content is stored as messages and tool results. The rest is saved as an *envelope*, in whose `parts` each of
those stands as its uuid. ADK's own requests, such as those for a confirmation, stay in the envelope.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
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
from eventsink.session.history import without_surrogates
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


class StoredEvent:
    """A stored event is one of ADK's events as the log has it. It is validated once, when it is first asked for."""

    def __init__(self, fields: Json, clean_surrogates: bool) -> None:
        self.fields, self._cleans = fields, clean_surrogates

    @cached_property
    def validated(self) -> AdkEvent:
        return AdkEvent.model_validate(without_surrogates(self.fields) if self._cleans else self.fields)


class History:
    """A history folds a main lane's records into ADK's events. It leaves out what has left the context."""

    def __init__(self, clean_surrogates: bool) -> None:
        self._present: dict[str, Message | ToolResult] = {}  # the context, by uuid
        self._cleans, self._is_kept = clean_surrogates, True
        self._events: list[StoredEvent] = []
        self._first_state: Json = {}
        self._changed_state: Json = {}
        self._unanswered: dict[str, tuple[Json, str]] = {}  # by a call's id, the event that made it and its tool's name
        self._unlisted: dict[str, tuple[str, Json]] = {}  # by uuid, each result that no event has, and its caller's id
        self._asked: Json = {}  # by the id of a request for confirmation, its event and its call

    @property
    def state(self) -> Json:
        return self._first_state | self._changed_state

    def extend(self, records: Iterable[Event], in_context: Iterable[Event]) -> None:
        """Take in the next `records`, given those of them that are `in_context`."""
        self._present |= {each.uuid: each for each in in_context if isinstance(each, Message | ToolResult)}
        for record in records:
            if _is_saved(record, "event"):
                self._add_event(dict(record.native))
            elif _is_saved(record, "state"):
                self._first_state.update(record.native or {})
            elif isinstance(record, ToolResult) and record.uuid in self._present:
                self._add_result(record)

    def newest_first(self) -> Iterator[StoredEvent]:
        """Yield the events, and one with results for each whose calls ADK has never seen answered."""
        results: dict[str, list[Json]] = {}
        for caller_id, part in self._unlisted.values():
            results.setdefault(caller_id, []).append(part)
        for call_id, (caller, name) in self._unanswered.items():
            results.setdefault(caller["id"], []).append(_response_part(call_id, name, {"error": INTERRUPTED}))
        for event in reversed(self._events):
            if parts := results.get(event.fields["id"]):
                yield StoredEvent(_results_event(event.fields, parts), self._cleans)
            yield event

    def _add_result(self, result: ToolResult) -> None:
        """Keep a result until an event lists it. None will if its tool raised, or its run ended before other tools."""
        if result.tool_call_id in self._unanswered:
            caller, name = self._unanswered.pop(result.tool_call_id)
            response = parts_of(result)[0]["function_response"]["response"]
            self._unlisted[result.uuid] = caller["id"], _response_part(result.tool_call_id, name, response)

    def _add_event(self, event: Json) -> None:
        pieces, role = event.pop("parts"), event.pop("role")
        if uuids := [each for each in pieces if isinstance(each, str)]:
            self._is_kept = any(uuid in self._present for uuid in uuids)
        for uuid in uuids:
            self._unlisted.pop(uuid, None)
        if self._is_kept:
            parts = [part for piece in pieces for part in _restored(piece, self._present)]
            fields = event | {"content": {"role": role, "parts": parts}} if parts else event
            self._events.append(StoredEvent(fields, self._cleans))
            self._changed_state.update(event.get("actions", {}).get("state_delta") or {})
            _note_calls(event, parts, self._unanswered, self._asked)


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


def _response_part(call_id: str, name: str, response: Json) -> Json:
    return {"function_response": {"id": call_id, "name": name, "response": response}}


def _results_event(caller: Json, parts: list[Json]) -> Json:
    shared = ("invocation_id", "author", "branch", "isolation_scope", "timestamp")
    own = {"id": f"{caller['id']}:results", "content": {"role": "user", "parts": parts}}
    return {name: caller[name] for name in shared if name in caller} | own
