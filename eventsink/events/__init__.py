"""This package holds the event models. Nothing in it does I/O."""

from eventsink.events.base import Event, new_uuid
from eventsink.events.blocks import Block, Extension, Image, SideEffect, Text, Thinking, ToolCall, UnknownBlock
from eventsink.events.codec import parse_event
from eventsink.events.conversation import (
    Approval,
    Audit,
    CompactionBoundary,
    ContextSet,
    Interrupt,
    InterruptCleared,
    Message,
    ToolResult,
)
from eventsink.events.lifecycle import Gap, Repair, SessionFinished, SessionStarted, SessionUpdated
from eventsink.events.notes import (
    Custom,
    Label,
    ModelChange,
    StateDeleted,
    StateSaved,
    ThinkingLevelChange,
    UnknownEvent,
)
from eventsink.events.redaction import map_text, redact_secrets
from eventsink.events.requests import ModelRequest, RequestDetails, RequestFinished, RequestPart, RequestProgress
from eventsink.events.tools import ToolSpec
from eventsink.events.usage import ModelTotal, RunningTotal, Usage, UsageCorrection
from eventsink.events.values import hash_arguments

__all__ = [
    "Approval",
    "Audit",
    "Block",
    "CompactionBoundary",
    "ContextSet",
    "Custom",
    "Event",
    "Extension",
    "Gap",
    "Image",
    "Interrupt",
    "InterruptCleared",
    "Label",
    "Message",
    "ModelChange",
    "ModelRequest",
    "ModelTotal",
    "Repair",
    "RequestDetails",
    "RequestFinished",
    "RequestPart",
    "RequestProgress",
    "RunningTotal",
    "SessionFinished",
    "SessionStarted",
    "SessionUpdated",
    "SideEffect",
    "StateDeleted",
    "StateSaved",
    "Text",
    "Thinking",
    "ThinkingLevelChange",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "UnknownBlock",
    "UnknownEvent",
    "Usage",
    "UsageCorrection",
    "hash_arguments",
    "map_text",
    "new_uuid",
    "parse_event",
    "redact_secrets",
]
