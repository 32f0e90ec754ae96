"""These events annotate a session, and leave its context alone."""

from __future__ import annotations

from typing import Any, Literal

from eventsink.events.base import Count, Event, Name


class StateSaved(Event):
    """This event saves a value under a key. `SessionReader.saved_state` finds the latest one.

    Attributes:
        namespace: A name that keeps one program's keys apart from another's.
        key: The value's name within the namespace.
        value: Any value.
        internal: Whether the state is an adapter's own, so that transcripts leave it out.
        rewinds: Whether a rewind puts back the value that the key had at that point.
    """

    type: Literal["state_saved"] = "state_saved"
    namespace: str = ""
    key: str
    value: Any = None
    internal: bool | None = None
    rewinds: bool | None = None


class StateDeleted(Event):
    """This event removes a value that `StateSaved` saved. The history keeps it.

    Attributes:
        namespace: The namespace of the value.
        key: The value's name within the namespace.
        internal: Whether the state is an adapter's own, so that transcripts leave it out.
    """

    type: Literal["state_deleted"] = "state_deleted"
    namespace: str = ""
    key: str
    internal: bool | None = None


class ModelChange(Event):
    """This event says that the agent switched to another model.

    Attributes:
        from_model: The earlier model.
        from_provider: The earlier model's provider.
        to_model: The new model.
        to_provider: The new model's provider.
    """

    type: Literal["model_change"] = "model_change"
    from_model: str | None = None
    from_provider: str | None = None
    to_model: str
    to_provider: str | None = None


class ThinkingLevelChange(Event):
    """This event says that the agent changed how much its model reasons.

    Attributes:
        from_level: The earlier level, in the runtime's words.
        to_level: The new level.
    """

    type: Literal["thinking_level_change"] = "thinking_level_change"
    from_level: str | None = None
    to_level: str


class Label(Event):
    """A label is a bookmark on a message.

    Attributes:
        text: What the label says.
        message_uuid: The uuid of the message.
        message_index: The message's place in the transcript, from 0, as another way to name it.
    """

    type: Literal["label"] = "label"
    text: str
    message_uuid: Name | None = None
    message_index: Count | None = None


class Custom(Event):
    """A custom event holds anything that no other event does.

    Attributes:
        name: A name for the kind of event, which the sender chooses.
        data: Any value.
    """

    type: Literal["custom"] = "custom"
    name: str
    data: Any = None


class UnknownEvent(Event):
    """This is a record that this version of eventsink does not understand.

    Its own fields are in `model_extra`, and a copy keeps them.
    """
