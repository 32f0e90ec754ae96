"""These functions convert events to and from the JSON objects that a log stores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from pydantic import ValidationError

from eventsink.errors import InvalidEventError
from eventsink.events.base import LOG_FIELDS, STORED, Event, invalid_event
from eventsink.events.blocks import ALL_ARGUMENTS, ToolCall
from eventsink.events.conversation import (
    Approval,
    CompactionBoundary,
    ContextSet,
    Interrupt,
    InterruptCleared,
    Message,
    ToolResult,
)
from eventsink.events.lifecycle import Repair, SessionFinished, SessionStarted, SessionUpdated
from eventsink.events.native import decode_native, encode_native, is_json
from eventsink.events.notes import (
    Custom,
    Label,
    ModelChange,
    StateDeleted,
    StateSaved,
    ThinkingLevelChange,
    UnknownEvent,
)
from eventsink.events.requests import ModelRequest, RequestDetails, RequestFinished, RequestPart, RequestProgress
from eventsink.events.usage import RunningTotal, Usage, UsageCorrection
from eventsink.events.values import Converter, Json

EVENT_CLASSES: dict[str, type[Event]] = {
    "message": Message,
    "tool_result": ToolResult,
    "usage": Usage,
    "compaction_boundary": CompactionBoundary,
    "interrupt": Interrupt,
    "approval": Approval,
    "session_started": SessionStarted,
    "session_updated": SessionUpdated,
    "session_finished": SessionFinished,
    "interrupt_cleared": InterruptCleared,
    "state_saved": StateSaved,
    "state_deleted": StateDeleted,
    "context_set": ContextSet,
    "usage_correction": UsageCorrection,
    "running_total": RunningTotal,
    "repair": Repair,
    "model_change": ModelChange,
    "thinking_level_change": ThinkingLevelChange,
    "label": Label,
    "custom": Custom,
    "model_request": ModelRequest,
    "request_details": RequestDetails,
    "request_part": RequestPart,
    "request_progress": RequestProgress,
    "request_finished": RequestFinished,
}


Redact = Callable[[Event], Event]


class Draft(NamedTuple):
    """A draft is an event as JSON, before the writer fills it in. `ts_given` says that the caller chose its time."""

    fields: Json
    ts_given: bool


def to_draft(event: Event, redact: Redact | None = None) -> Draft:
    """Convert an event to JSON, after passing it through `redact` if that is given."""
    if redact:
        fields = to_draft(redact(event)).fields
        if isinstance(event, Message) and event.tool_calls and fields["type"] == "message":
            _note_masked_arguments(event.tool_calls, fields["content"])
        return Draft(fields, "ts" in event.__pydantic_fields_set__)
    if not isinstance(event, expected := EVENT_CLASSES.get(getattr(event, "type", ""), Event)):
        raise InvalidEventError(f"This must be an instance of {expected.__name__}, not of {type(event).__name__}.")
    converter = Converter()
    fields = converter.fields(event)
    if not LOG_FIELDS.isdisjoint(fields):
        fields = {name: value for name, value in fields.items() if name not in LOG_FIELDS}
    if (native := event.native) is not None:
        if is_json(native):
            fields["native"] = native
        else:
            fields["native"], fields["native_encoded"] = encode_native(native, converter), True
    if converter.altered:
        fields["altered"] = True
    return Draft(fields, "ts" in event.__pydantic_fields_set__)


def _note_masked_arguments(calls: list[ToolCall], redacted_content: Any) -> None:
    """Name in each stored call the arguments that redaction changed, so that no tool is run on their masks."""
    stored = [block for block in redacted_content if isinstance(block, dict) and block.get("type") == "tool_call"]
    for call, block in zip(calls, stored, strict=False):
        given, kept = Converter().convert(call.arguments), cast("Any", block.get("arguments"))
        if given != kept:
            is_comparable = isinstance(given, dict) and isinstance(kept, dict) and given.keys() == kept.keys()
            changed = [name for name in kept if kept[name] != given[name]] if is_comparable else [ALL_ARGUMENTS]
            block["masked"] = list(dict.fromkeys([*block.get("masked", ()), *changed]))


def from_record(record: Json) -> Event:
    """Return the event that a record holds. One of an unknown type, or with invalid fields, is an `UnknownEvent`."""
    if "more" in record or "native_encoded" in record:
        record = record.copy()
        record.pop("more", None)
        if record.pop("native_encoded", None) and "native" in record:  # a view may have dropped it
            record["native"] = decode_native(record["native"])
    event: Event
    try:
        cls = EVENT_CLASSES.get(record["type"], UnknownEvent)
        event = cls.__pydantic_validator__.validate_python(record, context=STORED)
    except ValidationError:
        event = UnknownEvent.model_validate(record)
    return event


def parse_event(data: Any) -> Event:
    """Return the event that the JSON object `data` describes.

    It is either a new event, or a whole record, with `seq` and `hash`, that is to be copied. A new event keeps any
    extra fields of the sender's own. A usage or a correction refuses them, since a misspelt count would go uncounted.

    Raises:
        InvalidEventError: The type is unknown, or a field is invalid.
    """
    if not isinstance(data, dict) or not isinstance(data.get("type"), str):
        raise InvalidEventError('An event is a JSON object with a "type", such as {"type":"message",...}.')
    if "seq" in data and "hash" in data:
        return _parse_record(data)
    cls = EVENT_CLASSES.get(data["type"])
    if cls is None:
        raise InvalidEventError(f"Unknown event type {data['type'][:40]!r}. Use one of: {', '.join(EVENT_CLASSES)}.")
    if cls in (Usage, UsageCorrection):
        return cls(**data)
    reserved = LOG_FIELDS | {"native_encoded"}
    own = {name: value for name, value in data.items() if name not in cls.model_fields and name not in reserved}
    event = cls(**{name: value for name, value in data.items() if name not in own})
    return event.model_copy(update=own) if own else event


def _parse_record(record: Json) -> Event:
    try:
        event = from_record(record)
        if not isinstance(event, cls := EVENT_CLASSES.get(event.type, Event)):
            cls.model_validate(record, context=STORED)
    except ValidationError as error:
        raise invalid_event("record", error) from None
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError):
        raise InvalidEventError("Invalid record: its native payload cannot be decoded. Copy it unchanged.") from None
    return event
