"""Events that annotate a session and leave its context alone."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from eventsink.events.base import Count, Event, Name

_INTERNAL = "The state is an adapter's own, so transcripts leave it out."


class StateSaved(Event):
    """The latest value under a namespace and key."""

    type: Literal["state_saved"] = "state_saved"
    namespace: str = ""
    key: str
    value: Any = None
    internal: bool | None = Field(default=None, description=_INTERNAL)
    rewinds: bool | None = Field(default=None, description="A rewind puts back the value that the key had then.")


class StateDeleted(Event):
    type: Literal["state_deleted"] = "state_deleted"
    namespace: str = ""
    key: str
    internal: bool | None = Field(default=None, description=_INTERNAL)


class ModelChange(Event):
    type: Literal["model_change"] = "model_change"
    from_model: str | None = None
    from_provider: str | None = None
    to_model: str
    to_provider: str | None = None


class ThinkingLevelChange(Event):
    type: Literal["thinking_level_change"] = "thinking_level_change"
    from_level: str | None = None
    to_level: str


class Label(Event):
    """A bookmark on a message, named by uuid or by its place in the transcript."""

    type: Literal["label"] = "label"
    text: str
    message_uuid: Name | None = None
    message_index: Count | None = None


class Custom(Event):
    """Anything else, under a name of the sender's choice."""

    type: Literal["custom"] = "custom"
    name: str
    data: Any = None


class UnknownEvent(Event):
    """A record that this eventsink does not understand. Its fields are in `model_extra`, and copying keeps them."""
